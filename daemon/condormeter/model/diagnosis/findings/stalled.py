"""Running jobs that use no CPU at all."""

from typing import Protocol, Self

from condormeter.model.diagnosis.finding import Case, Finding
from condormeter.model.running.jobs import EXECUTION_BEGINS, RunningJob, RunState, used_cores
from condormeter.text import Words, duration


class StallLimits(Protocol):
    stalled_cores: float
    grace_seconds: float
    sustained_seconds: float


def uses_no_cpu(job: RunningJob, limits: StallLimits) -> bool:
    """Judge the time between the job's two latest samples or, with only one, its whole run."""
    used = used_cores(job.previous_sample or EXECUTION_BEGINS, job.sample)
    return used is not None and used < limits.stalled_cores and job.state == RunState.RUNNING and bool(job.cores)


def stalled_seconds(job: RunningJob, limits: StallLimits) -> float | None:
    """Return for how long a job has used no CPU, if it is past its set-up and that has lasted."""
    if not uses_no_cpu(job, limits) or job.executed_seconds < limits.grace_seconds:
        return None
    since = (job.broken_rules or {}).get(Stalled.name) or job.previous_sample or EXECUTION_BEGINS
    seconds = job.executed_seconds - (since.active_seconds or 0)
    return seconds if seconds >= limits.sustained_seconds else None


class Stalled(Finding):
    name = "stalled"

    @classmethod
    def find(cls, case: Case) -> Self | None:
        total = case.total
        if not total.stalled_runs:
            return None
        share = 1 if case.job else total.stalled_runs / total.runs if case.hangs else 0
        return cls(case=case, wasted_core_seconds=total.stalled_seconds * case.cores, run_share=share)

    def words(self) -> Words:
        total = self.case.total
        how_long = duration(total.stalled_seconds / total.stalled_runs)
        if self.case.job:
            return f"It has used no CPU for at least {how_long}. Check whether it hangs."
        jobs = max(1, round(total.stalled_runs))
        return f"Running jobs that use no CPU at all: {jobs:,}, for {how_long} on average. Check whether they hang."
