"""Join the runs that a job's ads show with runs from another source: its log, or what a lost ledger published."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from operator import attrgetter

from condormeter.model.facts import Basis, Outcome, Run
from condormeter.model.runs.causes import Reason
from condormeter.model.runs.outcomes import is_hold_code

_SLACK_SECONDS = 2
_END_FIELDS = ("end_time", "booked_end_time", "outcome", "exit_code", "exit_signal", "basis")
_MAY_BE_IN_LOGS_ALONE = (
    *("execute_time", "input_seconds", "output_seconds", "input_bytes", "output_bytes"),
    *("disk_bytes", "requested_disk_bytes", "gpu_usage", "gpu_memory_bytes"),
)
_start_time = attrgetter("start_time")


def merge_runs(own: list[Run], others: list[Run], improve: Callable[[Run, Run], None]) -> list[Run]:
    """Join two lists in order of time. `improve` gets a run of our own, and the other source's version."""
    unmatched = list(others)
    for run in own:
        if run.basis != Basis.DERIVED and (index := _find(run, unmatched)) is not None:
            improve(run, unmatched.pop(index))
    runs: list[Run] = []
    for index, run in enumerate(own):
        if run.basis == Basis.DERIVED:
            after_time = own[index - 1].start_time if index else 0
            before_time = own[index + 1].start_time if index + 1 < len(own) else run.end_time
            first = bisect_left(unmatched, after_time, key=_start_time)
            inside = slice(first, bisect_right(unmatched, before_time, key=_start_time))
            runs += _split_derived(run, unmatched[inside])
            del unmatched[inside]
        else:
            runs.append(run)
    for other in unmatched:
        if other.cores is None:
            other.cores = own[-1].cores
            other.measure_over(other.wall_seconds)
    return sorted(runs + unmatched, key=attrgetter("start_time", "end_time"))


def _find(run: Run, others: list[Run]) -> int | None:
    """Find the logged run that overlaps longest. A log starts the clock at execution, so later than the ad."""
    first = bisect_left(others, run.start_time - _SLACK_SECONDS, key=_start_time)
    stop = bisect_right(others, run.end_time + _SLACK_SECONDS, key=_start_time)
    if run.basis == Basis.OBSERVED and run.booked_end_time is None:
        stop += 1  # It may have executed only after the last poll that saw it.
    found = [index for index in range(first, min(stop, len(others))) if _can_be_same(run, others[index])]
    return max(found, key=lambda index: _overlap_seconds(run, others[index]), default=None)


def _overlap_seconds(run: Run, other: Run) -> int:
    return min(run.end_time, other.end_time) - max(run.start_time, other.start_time)


def _can_be_same(run: Run, other: Run) -> bool:
    agree_on_start = (run.outcome == Outcome.NOT_STARTED) == (other.outcome == Outcome.NOT_STARTED)
    return other.end_time >= run.start_time and (run.basis != Basis.MEASURED or agree_on_start)


def improve_from_log(run: Run, logged: Run) -> None:
    """Take from the log what it knows better. An ad's record of the end beats the log's, which beats polls."""
    for name in _MAY_BE_IN_LOGS_ALONE:
        if getattr(logged, name) is not None and (run.basis == Basis.OBSERVED or getattr(run, name) is None):
            setattr(run, name, getattr(logged, name))
    run.series = run.series or logged.series
    has_better_code = is_hold_code(logged.reason_code) and not is_hold_code(run.reason_code)
    is_better = has_better_code or (logged.reason_code and not run.reason_code) or not run.reason
    if logged.basis == Basis.MEASURED and (
        run.basis == Basis.OBSERVED or (is_better and logged.outcome == run.outcome)
    ):
        Reason(logged.reason, logged.reason_code or run.reason_code, logged.reason_subcode).give_to(run)
    if run.basis == Basis.OBSERVED and logged.basis == Basis.MEASURED:
        for name in _END_FIELDS:
            setattr(run, name, getattr(logged, name))
        run.wall_seconds, run.suspended_seconds = float(run.end_time - run.start_time), logged.suspended_seconds
        if logged.cpu_seconds is not None:
            run.cpu_seconds, run.system_cpu_seconds = logged.cpu_seconds, logged.system_cpu_seconds
            run.measure_over(run.wall_seconds)
    elif run.basis == Basis.MEASURED and run.suspended_seconds is None:
        run.suspended_seconds = logged.suspended_seconds
        run.measure_over(run.wall_seconds)


def _split_derived(derived: Run, known: list[Run]) -> list[Run]:
    """Take the known runs' share out of a derived one, and its machine with them."""
    known = [run for run in known if run.wall_seconds is not None or run.outcome == Outcome.NOT_STARTED]
    if not known:
        return [derived]
    for run in known:
        run.cores = derived.cores if run.cores is None else run.cores
        if run.hs06_per_core is None:
            run.hs06_per_core, run.hs06_per_watt = derived.hs06_per_core, derived.hs06_per_watt
            run.watts_per_core = derived.watts_per_core
        if run.measured_core_seconds is None:
            run.measure_over(run.wall_seconds)
    derived.attempts -= len(known)
    if derived.attempts <= 0:
        return known
    derived.wall_seconds = max(0.0, (derived.wall_seconds or 0) - sum(run.wall_seconds or 0 for run in known))
    Reason().give_to(derived)
    derived.input_bytes = derived.output_bytes = None
    for name in ("cpu_seconds", "suspended_seconds"):
        whole, parts = getattr(derived, name), [getattr(run, name) for run in known]
        setattr(derived, name, None if whole is None or None in parts else max(0.0, whole - sum(parts)))
    if known[0].start_time <= derived.start_time + derived.wall_seconds + _SLACK_SECONDS:
        derived.start_time = known[-1].end_time
    derived.booked_end_time = derived.end_time = derived.start_time + round(derived.wall_seconds)
    derived.measure_over(derived.wall_seconds)
    return [*known, derived]
