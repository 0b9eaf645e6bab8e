"""Why a run ended. The outcome is a tag in InfluxDB, so every kind of record must lead to the same one."""

from condormeter.model.facts import Outcome
from condormeter.model.runs.causes import Reason
from condormeter.model.runs.evidence import ACTIVE_STATUSES, JobStatus, Observation, Source, Universe

_FIRST_VACATE_CODE = 1000  # Lower values of VacateReasonCode are hold codes,
_FIRST_VACATE_SUBCODE = -1000  # unless the subcode is this or lower.
_VACATED_BY_REMOVAL = 1023
_EXIT_POLICY_HOLD_CODES = (3, 26)
_REFUSAL_SECONDS = 1
"""A startd that refuses a job does so at once, but that can be in the next second."""


def exit_outcome(exit_code: int | None, exit_signal: int | None) -> Outcome:
    return Outcome.FAILED if exit_code or exit_signal is not None else Outcome.COMPLETED


def never_executed(ad: Observation) -> bool:
    if ad.universe in (Universe.LOCAL, Universe.SCHEDULER, Universe.GRID) or ad.status == JobStatus.COMPLETED:
        return False
    if ad.execute_time is not None:
        return ad.awaits_execution
    return ad.job_starts == 0 and not ad.cpu_seconds


def was_held_on_exit(ad: Observation) -> bool:
    """Tell whether on_exit_hold held it. A periodic hold has the same code, but it vacates the run."""
    was_vacated = ad.vacate_code or (ad.vacate_time or 0) > (ad.start_time or 0)
    return ad.hold_code in _EXIT_POLICY_HOLD_CODES and not was_vacated


def recorded_outcome(epoch: Observation | None, stopped: Observation | None, following: Observation | None) -> Outcome:
    """Judge by the epoch record, the first ad after the run, or both. `following` is the next run's first."""
    ad = epoch or stopped
    assert ad is not None
    if never_executed(ad):
        return Outcome.NOT_STARTED
    is_held_since = following is not None and holds_before_run(following) > (ad.holds or 0)
    if stopped is not None:
        if stopped.status == JobStatus.COMPLETED:
            return exit_outcome(stopped.exit_code, stopped.exit_signal)
        if stopped.status_ended_the_run or stopped.last_status is None:
            if stopped.status == JobStatus.HELD:
                return Outcome.HELD
            if stopped.status == JobStatus.REMOVED:
                return Outcome.REMOVED
        went_straight_to_idle = stopped.last_status in ACTIVE_STATUSES
        is_held_since = (is_held_since and not went_straight_to_idle) or stopped.last_status == JobStatus.HELD
    # The time outlives its run, and the next run can start within that second. The code is cleared for each run.
    if ad.vacate_code == _VACATED_BY_REMOVAL:
        return Outcome.REMOVED
    if ad.vacate_code:
        is_hold = _has_hold_code(ad) and (is_held_since or not _was_requeued(epoch, stopped, following))
        return Outcome.HELD if is_hold else Outcome.EVICTED
    if (ad.vacate_time or 0) > (ad.start_time or 0):
        return Outcome.HELD if is_held_since else Outcome.EVICTED
    if ad.hold_code in _EXIT_POLICY_HOLD_CODES or (epoch is None and is_held_since):
        return Outcome.HELD
    if ad.exit_code is not None or ad.exit_signal is not None:
        return exit_outcome(ad.exit_code, ad.exit_signal)
    return Outcome.UNKNOWN if epoch else Outcome.LOST


def last_hold(ad: Observation) -> Reason:
    if ad.hold_code is not None:
        return Reason(
            ad.hold_reason or (ad.reason if ad.status == JobStatus.HELD else None), ad.hold_code, ad.hold_subcode
        )
    return Reason(ad.hold_reason, ad.last_hold_code, ad.last_hold_subcode)


def recorded_reason(
    outcome: Outcome, epoch: Observation | None, stopped: Observation | None, following: Observation | None
) -> Reason:
    """Return why a run ended. A hold's own words win, as the shadow only learns that its claim has ended."""
    ad = epoch or stopped
    assert ad is not None
    vacate = Reason(ad.reason or (stopped.reason if stopped else None), ad.vacate_code, ad.vacate_subcode)
    if outcome == Outcome.REMOVED:
        return Reason((stopped and stopped.remove_reason) or vacate.text, ad.vacate_code, ad.vacate_subcode)
    if outcome not in (Outcome.HELD, Outcome.NOT_STARTED):
        return vacate
    if epoch is not None and epoch.hold_code:
        return Reason(epoch.hold_reason or epoch.reason, epoch.hold_code, epoch.hold_subcode)
    is_held = stopped is not None and (
        (stopped.status == JobStatus.HELD and (stopped.status_ended_the_run or stopped.last_status is None))
        or (outcome == Outcome.HELD and stopped.last_status == JobStatus.HELD)
    )
    if ad.vacate_code and _has_hold_code(ad) and not (is_held and stopped and stopped.hold_code == ad.vacate_code):
        return vacate
    if stopped is not None and is_held:
        hold = last_hold(stopped)
        return hold._replace(text=hold.text or stopped.reason)
    return (outcome == Outcome.HELD and following and hold_between(ad, following)) or vacate


def hold_between(earlier: Observation | None, later: Observation) -> Reason | None:
    """Return the reason if the job was held just once between two runs. A later ad may be of another hold."""
    is_held_once = later.holds == holds_before_run(later) == ((earlier.holds or 0) if earlier else 0) + 1
    return last_hold(later) if is_held_once and later.last_hold_code and later.hold_code is None else None


def is_hold_code(code: int | None) -> bool:
    return 0 < (code or 0) < _FIRST_VACATE_CODE


def _has_hold_code(ad: Observation) -> bool:
    return (ad.vacate_code or 0) < _FIRST_VACATE_CODE and (ad.vacate_subcode or 0) > _FIRST_VACATE_SUBCODE


def holds_before_run(ad: Observation) -> int:
    """Count the job's holds, without one that came after this ad's own run began. An epoch record never counts that."""
    is_held = ad.status == JobStatus.HELD or ad.hold_code is not None
    was_held = ad.is_stopped and (ad.last_status == JobStatus.HELD or (ad.vacate_code and _has_hold_code(ad)))
    return ad.holds - 1 if ad.holds and ad.source is not Source.EPOCH and (is_held or was_held) else ad.holds or 0


def _was_requeued(epoch: Observation | None, stopped: Observation | None, following: Observation | None) -> bool:
    """Tell whether the schedd answered a hold code by letting the job run again, and counted no hold."""
    earlier_holds = (epoch.holds or 0) if epoch and not epoch.hold_code else 0
    if stopped is not None:
        return (stopped.holds or 0) <= earlier_holds
    return following is not None and holds_before_run(following) <= earlier_holds


def inferred_outcome(last_seen: Observation, next_run: Observation) -> Outcome:
    """Judge a run that ended between two polls by what it left behind in the next run's ad."""
    # Once the next run has ended too, a vacate time at its very start may be its own.
    latest_time = (next_run.start_time or 0) - (1 if next_run.source is Source.EPOCH or next_run.is_stopped else 0)
    if _failed_to_start(last_seen, next_run, latest_time):
        return Outcome.NOT_STARTED
    if last_seen.status == JobStatus.HELD or holds_before_run(next_run) > (last_seen.holds or 0):
        return Outcome.HELD
    if (last_seen.start_time or 0) < (next_run.vacate_time or 0) <= latest_time:
        return Outcome.EVICTED
    if next_run.exit_code and next_run.status in ACTIVE_STATUSES and last_seen.exit_code is None:
        return Outcome.FAILED
    return Outcome.UNKNOWN


def _failed_to_start(last_seen: Observation, next_run: Observation, latest_vacate_time: int) -> bool:
    # A poll does not ask for NumJobStarts of a vanilla job's first run.
    if not (never_executed(last_seen) or (last_seen.universe == Universe.VANILLA and last_seen.execute_time is None)):
        return False
    # The shadow reports an execution at once, and the date stays in the ad until the next one.
    if never_executed(next_run) and next_run.execute_time == last_seen.execute_time:
        return True
    start_time, vacate_time = last_seen.start_time or 0, next_run.vacate_time or 0
    is_at_once = start_time <= vacate_time <= min(start_time + _REFUSAL_SECONDS, latest_vacate_time)
    return is_at_once and vacate_time != last_seen.vacate_time
