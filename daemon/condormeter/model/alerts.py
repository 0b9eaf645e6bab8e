"""Alerts and silences, as the ledger keeps them."""

from collections.abc import Callable, Sequence
from enum import IntEnum, StrEnum

from msgspec import Struct

from condormeter.text import printable

WORST_JOBS = 5
WHOLE_LEDGER = ""
"""Stands in the place of a schedd's name for the rules that look at all schedds together."""
DAEMON_ADS = "the collector"
"""And this for the rules about HTCondor's own daemons."""


class SubjectKind(StrEnum):
    BATCH = "batch"
    HOST = "host"
    SCHEDD = "schedd"
    NEGOTIATOR = "negotiator"


class Escalation(IntEnum):
    """How far an alert that goes on has been taken."""

    NONE = 0
    REMINDER = 1
    CONTACT = 2
    ADMINS = 3


class Subject(Struct, frozen=True):
    """What an alert is about. All rules that it breaks make one alert."""

    kind: SubjectKind
    name: str | None
    owner: str | None = None

    @classmethod
    def of_batch(cls, owner: str | None, batch: str | None) -> "Subject":
        return cls(SubjectKind.BATCH, batch, owner)

    @property
    def names(self) -> dict[str, str | None]:
        """As lists show it and silences name it. To them, a daemon is a host."""
        batch, host = (self.name, None) if self.kind == SubjectKind.BATCH else (None, self.name)
        return {"owner": self.owner, "batch": batch, "host": host}

    def describe(self, quote: Callable[[str], str] = printable) -> str:
        name = quote(self.name or "")
        if self.kind != SubjectKind.BATCH:
            return f"{self.kind} {name}"
        return f"{quote(self.owner or 'none')}, {f'batch {name}' if name else 'jobs without a batch name'}"


class Breach(Struct):
    """How one subject breaks one rule, as one poll has found it."""

    subject: Subject
    group: str | None
    jobs: int
    worst_job_ids: list[str]
    summary: str
    advice: str = ""
    """It may quote a job owner's text."""
    wasted_core_seconds: float = 0
    min_wasted_core_seconds: float = 0
    rule: str = ""
    limits_checksum: int = 0
    """To tell a change of the thresholds from a recovery."""
    tags: str | None = None
    fields: str | None = None
    """Those of its worst job."""
    commands: list[str] = []
    """Shell lines with which an administrator can end it. They have nothing of an owner's text."""

    @property
    def owner(self) -> str | None:
        return self.subject.owner


class Silence(Struct):
    """It covers the alerts that have all the names which it gives."""

    id: int
    since_time: int
    until_time: int
    comment: str
    author: str
    owner: str | None = None
    batch: str | None = None
    host: str | None = None
    rule: str | None = None

    def covers(self, subject: Subject, rule: str) -> bool:
        names = subject.names | {"rule": rule}
        return all(getattr(self, key) in (None, names.get(key)) for key in ("owner", "batch", "host", "rule"))


class Alert(Struct):
    subject: Subject
    breaches: dict[str, list[Breach]] = {}
    """The latest, by schedd."""
    clear_times: dict[str, int] = {}
    """Since when a schedd has had none."""
    is_firing: bool = False
    since_time: int | None = None
    announced_rules: list[str] = []
    """Since it began to fire."""
    announced_times: dict[str, int] = {}
    """By rule. They outlast the alert, for the cool-down."""
    groups: list[str] = []
    """Those that its announcements were about."""
    told_time: int | None = None
    """When it was first announced. The steps of the escalation count from then."""
    escalation: Escalation = Escalation.NONE

    @property
    def all_breaches(self) -> list[tuple[str, Breach]]:
        """Each with its schedd, the costliest first."""
        found = [(schedd, breach) for schedd, breaches in self.breaches.items() for breach in breaches]
        return sorted(found, key=lambda pair: (-pair[1].wasted_core_seconds, -pair[1].jobs))

    @property
    def rules(self) -> list[str]:
        return sorted({breach.rule for breaches in self.breaches.values() for breach in breaches})

    def unsilenced_rules(self, silences: Sequence[Silence]) -> list[str]:
        return [rule for rule in self.rules if not any(silence.covers(self.subject, rule) for silence in silences)]


def summary_of(breaches: Sequence[tuple[str, Breach]]) -> str:
    """Join the breaches' sentences. Where there are several, each says which jobs it is about."""

    def label(schedd: str, breach: Breach) -> str:
        names = [f"on {schedd}" if len({schedd for schedd, _ in breaches}) > 1 else ""]
        names += [f"in {breach.group or 'no group'}" if len({own.group for _, own in breaches}) > 1 else ""]
        text = " ".join(filter(None, names))
        return text and f"{text[0].upper()}{text[1:]}: "

    return " ".join(dict.fromkeys(label(schedd, breach) + breach.summary for schedd, breach in breaches[:WORST_JOBS]))
