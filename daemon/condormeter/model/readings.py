"""What describes one moment. The daemon hands these to its outputs, and the ledger does not keep them."""

from typing import Annotated

from msgspec import Struct

from condormeter.model.declaration import Fact, Metric


class WaitingCores(Struct):
    waiting_cores: Annotated[float, Fact("cores", "The mean over the hour's polls")]


class Holds(Struct):
    cause: str
    held_jobs: Annotated[int, Fact("jobs", "Jobs that are held for this cause", metric=Metric("held_jobs"))]


class AlertStatus(Struct):
    firing: Annotated[int, Fact("", "1 while the alert fires, 0 as it resolves")]
    subject: Annotated[str, Fact("", "What the alert is about: a batch, a host, a schedd or a negotiator")]
    batch: str | None
    host: str | None
    rules: Annotated[str, Fact("", "The rules that are broken")]
    jobs: Annotated[int, Fact("jobs", "Jobs that break them")]
    wasted_core_seconds: Annotated[float, Fact("core-s", "Left idle, or taken in excess, while the rules were broken")]
    worst_job_ids: Annotated[str, Fact("", "Up to five")]
    advice: Annotated[str, Fact("", "What to change")]
    summary: Annotated[str, Fact("", "What was found")]
    silenced: Annotated[int, Fact("", "1 while silences cover all its rules")]


class ScheddHealth(Struct):
    up: Annotated[int, Fact("", "1 if the latest poll succeeded, else 0", metric=Metric("schedd_up"))] = 0
    last_success_time: Annotated[
        int | None,
        Fact("Unix time", "The end of the last poll that succeeded", metric=Metric("schedd_last_success_time")),
    ] = None
    poll_seconds: Annotated[float, Fact("s", "How long the latest poll took", metric=Metric("schedd_poll_seconds"))] = 0
    skipped_polls: Annotated[
        int,
        Fact("polls", "Ever left out because the poll before was still going", metric=Metric("schedd_skipped_polls")),
    ] = 0
    ads_read: Annotated[int, Fact("ads", "Whole ads that the latest poll read", metric=Metric("schedd_ads_read"))] = 0
    ads_skipped: Annotated[int, Fact("ads", "Ads that it could not read", metric=Metric("schedd_ads_skipped"))] = 0
    gaps: Annotated[int, Fact("gaps", "History gaps ever found", metric=Metric("schedd_gaps"))] = 0
    open_gaps: Annotated[int, Fact("gaps", "Those that no import has filled", metric=Metric("schedd_open_gaps"))] = 0
    error: Annotated[str | None, Fact("", "Why the latest poll failed")] = None
    unreadable_jobs: Annotated[
        int,
        Fact(
            "jobs",
            "Jobs that are left out, as their records could not be worked out",
            metric=Metric("schedd_unreadable_jobs"),
        ),
    ] = 0


class Backlog(Struct):
    backlog_points: Annotated[
        int, Fact("points", "Awaiting delivery, in the whole daemon", metric=Metric("backlog_points"))
    ] = 0
    backlog_age_seconds: Annotated[
        float, Fact("s", "How long the oldest of them has waited", metric=Metric("backlog_age_seconds"))
    ] = 0
    refused_points: Annotated[
        int,
        Fact(
            "points", "Set aside because InfluxDB refused them, but not for their age", metric=Metric("refused_points")
        ),
    ] = 0
    dropped_points: Annotated[
        int, Fact("points", "Ever dropped from a full buffer. Never runs or jobs", metric=Metric("dropped_points"))
    ] = 0
    withheld_sums: Annotated[
        int,
        Fact(
            "sums", "Hourly and daily sums not sent, since they might lower InfluxDB's", metric=Metric("withheld_sums")
        ),
    ] = 0


class Reading(Struct):
    values: tuple[Struct, ...]
    """A struct that a measurement is made of. `ScheddHealth` comes with a `Backlog`."""
    time_ns: int
    pool: str | None
    schedd: str | None = None
    owner: str | None = None
    group: str | None = None

    def tag(self, name: str) -> str | None:
        value: str | None = getattr(self if name in self.__struct_fields__ else self.values[0], name)
        return value
