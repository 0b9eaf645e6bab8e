"""Why a run ended. The outcome is a tag in InfluxDB, so every kind of record must lead to the same one."""

from condormeter.model.evidence import (
    ACTIVE_STATUSES,
    COMPLETED,
    GRID,
    HELD,
    LOCAL,
    REMOVED,
    SCHEDULER,
    Observation,
    Source,
)

OUTCOMES = {
    "completed": "exited with code 0",
    "failed": "exited with another code, or died of a signal",
    "evicted": "was vacated or preempted",
    "held": "was ended by a hold",
    "removed": "was ended by the job's removal",
    "lost": "lost its shadow or its execute node",
    "not_started": "had a slot but never executed",
    "unknown": "left no record of its end, as every derived run",
}

_FIRST_VACATE_CODE = 1000  # Lower values of VacateReasonCode are hold codes.
_VACATED_BY_REMOVAL = 1023
_EXIT_POLICY_HOLD_CODES = (3, 26)


def exit_outcome(exit_code: int | None, exit_signal: int | None) -> str:
    return "failed" if exit_code or exit_signal is not None else "completed"


def never_executed(ad: Observation) -> bool:
    if ad.universe in (LOCAL, SCHEDULER, GRID) or ad.status == COMPLETED:
        return False
    if ad.execute_time is not None:
        return ad.awaits_execution
    return ad.job_starts == 0 and not ad.cpu_seconds


def recorded_outcome(epoch: Observation | None, stopped: Observation | None, *, held_since: bool) -> str:
    """From the shadow's last word, the first ad after the run, or both."""
    ad = epoch or stopped
    assert ad is not None
    if never_executed(ad):
        return "not_started"
    if stopped is not None:
        if stopped.status == COMPLETED:
            return exit_outcome(stopped.exit_code, stopped.exit_signal)
        if stopped.status in (HELD, REMOVED) and stopped.last_status in (*ACTIVE_STATUSES, None):
            return "held" if stopped.status == HELD else "removed"
        held_since = held_since or stopped.last_status == HELD
    # The time outlives its run, and the next run can start within that second. The code is cleared for each run.
    if ad.vacate_code or (ad.vacate_time or 0) > (ad.start_time or 0):
        if ad.vacate_code == _VACATED_BY_REMOVAL:
            return "removed"
        is_hold = ad.vacate_code < _FIRST_VACATE_CODE if ad.vacate_code else held_since
        return "held" if is_hold else "evicted"
    if ad.hold_code in _EXIT_POLICY_HOLD_CODES or (epoch is None and held_since):
        return "held"
    if ad.exit_code is not None or ad.exit_signal is not None:
        return exit_outcome(ad.exit_code, ad.exit_signal)
    return "unknown" if epoch else "lost"


def inferred_outcome(last_seen: Observation, next_run: Observation) -> str:
    """For a run that ended between two polls, from what it left behind in the next run's ad."""
    if (next_run.holds or 0) > (last_seen.holds or 0):
        return "held"
    may_be_its_own = next_run.source is Source.EPOCH or next_run.is_stopped
    if (last_seen.start_time or 0) < (next_run.vacate_time or 0) <= (next_run.start_time or 0) - may_be_its_own:
        return "evicted"
    if next_run.exit_code and next_run.status in ACTIVE_STATUSES and last_seen.exit_code is None:
        return "failed"
    return "unknown"
