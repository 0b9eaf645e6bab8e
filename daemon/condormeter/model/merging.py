"""Join the runs that a job's ads show with those that its log shows."""

from operator import attrgetter

from condormeter.model.records import Run

_SLACK_SECONDS = 2
_END_FIELDS = ("end_time", "booked_end_time", "outcome", "reason", "exit_code", "exit_signal", "basis")


def merge_runs(from_ads: list[Run], logged: list[Run]) -> list[Run]:
    """An ad's record of a run's end beats the log's, which beats polls, which beat subtraction."""
    merged: list[Run] = []
    unmatched = list(logged)
    for run in from_ads:
        if run.basis != "derived" and (entries := [entry for entry in unmatched if _is_same_run(run, entry)]):
            entry = min(entries, key=lambda each: (-_overlap_seconds(run, each), each.start_time))
            unmatched.remove(entry)
            _improve(run, entry)
    for index, run in enumerate(from_ads):
        if run.basis == "derived":
            after, before = from_ads[index - 1].start_time if index else 0, from_ads[index + 1].start_time
            inside = [entry for entry in unmatched if after <= entry.start_time <= before]
            unmatched = [entry for entry in unmatched if entry not in inside]
            merged += _split_derived(run, inside)
        else:
            merged.append(run)
    for entry in unmatched:
        if entry.cores is None:
            entry.cores = from_ads[-1].cores
            entry.measure_over(entry.wall_seconds)
    return sorted(merged + unmatched, key=attrgetter("start_time", "end_time"))


def _overlap_seconds(run: Run, entry: Run) -> int:
    return min(run.end_time, entry.end_time) - max(run.start_time, entry.start_time)


def _is_same_run(run: Run, entry: Run) -> bool:
    """A log starts the clock at execution, so a logged run begins within the ad's."""
    if entry.start_time < run.start_time - _SLACK_SECONDS or entry.end_time < run.start_time:
        return False
    if run.basis == "measured" and (run.outcome == "not_started") != (entry.outcome == "not_started"):
        return False
    end_is_open = run.basis == "observed" and run.booked_end_time is None
    return end_is_open or entry.start_time <= run.end_time + _SLACK_SECONDS


def _improve(run: Run, entry: Run) -> None:
    if run.basis == "observed" and entry.basis == "measured":
        for name in _END_FIELDS:
            setattr(run, name, getattr(entry, name))
        run.wall_seconds, run.suspended_seconds = float(run.end_time - run.start_time), entry.suspended_seconds
        if entry.cpu_seconds is not None:
            run.cpu_seconds, run.system_cpu_seconds = entry.cpu_seconds, entry.system_cpu_seconds
            run.measure_over(run.wall_seconds)
    elif run.basis == "measured" and run.suspended_seconds is None:
        run.suspended_seconds = entry.suspended_seconds
        run.measure_over(run.wall_seconds)


def _split_derived(derived: Run, logged: list[Run]) -> list[Run]:
    """Logged runs take their share out of a derived one, and its machine with them."""
    logged = [entry for entry in logged if entry.wall_seconds is not None or entry.outcome == "not_started"]
    if not logged:
        return [derived]
    for entry in logged:
        entry.cores = derived.cores if entry.cores is None else entry.cores
        entry.hs06_per_core, entry.hs06_per_watt = derived.hs06_per_core, derived.hs06_per_watt
        entry.watts_per_core = derived.watts_per_core
        entry.measure_over(entry.wall_seconds)
    derived.attempts -= len(logged)
    if derived.attempts <= 0:
        return logged
    derived.wall_seconds = max(0.0, (derived.wall_seconds or 0) - sum(entry.wall_seconds or 0 for entry in logged))
    for name in ("cpu_seconds", "suspended_seconds"):
        total, parts = getattr(derived, name), [getattr(entry, name) for entry in logged]
        setattr(derived, name, None if total is None or None in parts else max(0.0, total - sum(parts)))
    if logged[0].start_time <= derived.start_time + derived.wall_seconds + _SLACK_SECONDS:
        derived.start_time = logged[-1].end_time
    derived.booked_end_time = derived.end_time = derived.start_time + round(derived.wall_seconds)
    derived.measure_over(derived.wall_seconds)
    return [*logged, derived]
