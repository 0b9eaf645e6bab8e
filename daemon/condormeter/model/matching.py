"""How an idle job fares against a pool's machines."""

from enum import StrEnum

from msgspec import Struct


class Clause(Struct):
    """One of the conditions that a job's Requirements join with &&."""

    text: str
    machines: int
    """That meet it, each with all its resources free."""
    machines_without: int
    """That meet all other clauses."""
    asked: str | None = None
    """The job's own values in it."""
    offered: str | None = None
    """The most that machines have of what it tests."""


class Match(Struct):
    """A job, tested against a pool's machines."""

    machines: int
    clauses: list[Clause]
    suitable: int = 0
    """Machines that meet the job's Requirements."""
    large_enough: int = 0
    """Those of them that have all that it requests."""
    willing: int = 0
    """Those of them whose policy does not refuse this job in particular."""
    open_now: int = 0
    """Those of them whose Requirements are true now."""
    with_room: int = 0
    shortage: str | None = None
    """A request that no suitable machine can meet."""
    start_policy: str | None = None
    """The clause by which a machine refuses the job, for good or for now."""
    rejection: str | None = None
    """The negotiator's last word on it."""
    deferred_until_time: int | None = None
    """It is 0 for a cron job whose next start is unknown."""
    clock_clause: str | None = None
    """One of its Requirements that looks at the time, and is false now."""
    cool_down_until_time: int | None = None
    dedicated_scheduler: str | None = None
    """For a parallel job that no machine is dedicated to: the name that machines would have to give."""
    max_jobs_running: int | None = None
    """If its schedd has reached that limit."""
    full_quota: str | None = None
    """The group that has no room for it in its quota, and takes no surplus."""
    submitter: str | None = None
    submitters_ahead: list[str] = []
    """Those with a better priority who have idle jobs too."""

    @property
    def cause(self) -> "WaitCause | None":
        """Of several, the one that will last longest."""
        said = (self.rejection or "").lower()
        is_refused_a_share = any(words in said for words in ("priority", "fair share", "submitter limit", "preemption"))
        causes = {
            WaitCause.UNMATCHABLE: self.machines and not self.willing,
            WaitCause.DEFERRED: self.deferred_until_time is not None or self.clock_clause,
            WaitCause.COOL_DOWN: self.cool_down_until_time,
            WaitCause.MAX_JOBS_RUNNING: self.max_jobs_running is not None,
            WaitCause.CONCURRENCY_LIMIT: "concurrency limit" in said,
            WaitCause.GROUP_QUOTA: self.full_quota or "quota" in said,
            WaitCause.UNAVAILABLE: self.machines and not self.open_now,
            WaitCause.PRIORITY: is_refused_a_share or (self.submitters_ahead and self.open_now and not self.with_room),
            WaitCause.BUSY: self.open_now and not self.with_room,
            WaitCause.NEXT_CYCLE: self.with_room,
        }
        return next((cause for cause, holds in causes.items() if holds), None)


class WaitCause(StrEnum):
    UNMATCHABLE = "unmatchable"
    DEFERRED = "deferred"
    COOL_DOWN = "cool_down"
    MAX_JOBS_RUNNING = "max_jobs_running"
    CONCURRENCY_LIMIT = "concurrency_limit"
    GROUP_QUOTA = "group_quota"
    UNAVAILABLE = "unavailable"
    PRIORITY = "priority"
    BUSY = "busy"
    NEXT_CYCLE = "next_cycle"


def why_unmatchable(match: Match) -> str:
    machines = "the one machine" if match.machines == 1 else f"any of the {match.machines:,} machines"
    return f"It can never match {machines} now in the pool. {_obstacle(match)}"


def _obstacle(match: Match) -> str:
    if match.dedicated_scheduler:
        return (
            "A parallel job runs only on machines that are dedicated to its schedd, and none has DedicatedScheduler = "
            f'"{match.dedicated_scheduler}". Ask the site, or use the vanilla universe with more cores.'
        )
    if match.large_enough:
        return f"Those that suit it refuse it, by a policy such as {match.start_policy}."
    if match.suitable:
        return match.shortage or "None of those that suit it has all that it requests at once."
    unmet = [clause for clause in match.clauses if not clause.machines]
    if unmet:
        return " ".join(f"No machine meets {clause.text}{_values(clause)}." for clause in unmet)
    clause = max(match.clauses, key=lambda clause: (clause.machines_without, -clause.machines))
    if not clause.machines_without:
        return "Each clause of its Requirements is met somewhere, but no machine meets them all."
    return f"No machine that meets its other requirements meets {clause.text}{_values(clause)}."


def _values(clause: Clause) -> str:
    values = [clause.asked and f"it has {clause.asked}", clause.offered]
    return f": {', and '.join(filter(None, values))}" if any(values) else ""
