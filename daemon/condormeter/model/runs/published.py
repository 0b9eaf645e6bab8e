"""Records that an output has: which new ones continue them, and those that only a lost ledger knew.

An output can give a published record new values, but it can neither take a value away nor move the record.
"""

from bisect import bisect_left
from operator import attrgetter
from typing import TypeVar

from msgspec import structs

from condormeter.model.declaration import Total, facts_of
from condormeter.model.facts import Basis, Job, Outcome, Run, Usage
from condormeter.model.runs.merging import merge_runs

_SAME_END_SECONDS = 5
_IN_USAGE = {name for fact in facts_of(Usage).values() for name in fact.product}
_ADDED_UP = {
    kind: [name for name, fact in facts_of(kind).items() if fact.total is Total.SUM or name in _IN_USAGE]
    for kind in (Run, Job)
}

R = TypeVar("R", Run, Job)
_RANKS = {Basis.DERIVED: 0, Basis.OBSERVED: 1, Basis.MEASURED: 2}
_BELONG_TO_THE_END = ("exit_code", "exit_signal", "reason", "reason_code", "reason_subcode", "booked_end_time")


def account_and_result(record: Run | Job) -> tuple[str | None, ...]:
    result = record.outcome if isinstance(record, Run) else record.status
    return record.pool, record.schedd, record.owner, record.group, record.tags, result


def pair(records: list[R], old_records: list[R]) -> list[int | None]:
    """Return, for each record, the index of the old one that it continues."""
    unchanged = {structs.astuple(old): index for index, old in enumerate(old_records)}
    pairs = [unchanged.pop(structs.astuple(record), None) for record in records]
    free = sorted(unchanged.values(), key=lambda index: old_records[index].end_time)
    for place, record in enumerate(records):
        if pairs[place] is None:
            pairs[place] = _take(record, old_records, free)
    return pairs


def _take(record: R, old_records: list[R], free: list[int]) -> int | None:
    since_time = record.start_time - _SAME_END_SECONDS if isinstance(record, Run) else 0
    for place in range(bisect_left(free, since_time, key=lambda index: old_records[index].end_time), len(free)):
        old = old_records[free[place]]
        if _can_revise(old, record):
            return free.pop(place)
        if isinstance(old, Run) and old.start_time > record.end_time + _SAME_END_SECONDS:
            break
    return None


def _can_revise(old: R, new: R) -> bool:
    if account_and_result(old) != account_and_result(new):
        return False
    if any(getattr(old, name) is not None and getattr(new, name) is None for name in _ADDED_UP[type(old)]):
        return False
    if isinstance(old, Job):
        return True
    overlap = old.start_time < new.end_time and new.start_time < old.end_time
    return overlap or old.start_time == new.start_time or abs(old.end_time - new.end_time) <= _SAME_END_SECONDS


def add_restored_runs(own: list[Run], restored: list[Run]) -> list[Run]:
    best: dict[tuple[int, bool, bool], Run] = {}
    for run in sorted(restored, key=lambda run: (run.start_time, _quality(run))):
        # An attempt that failed at once can share its start date with the next one.
        has_failed_at_once = run.outcome == Outcome.NOT_STARTED and run.end_time == run.start_time
        best[run.start_time, run.basis == Basis.DERIVED, has_failed_at_once] = structs.replace(run)
    single = [run for run in best.values() if run.basis != Basis.DERIVED]
    runs = merge_runs(own, single, _improve) if own else single
    # A job's own ads account for all attempts before the latest that they show.
    accounted_time = max((run.start_time for run in own), default=0)
    own_derived = {(run.start_time, run.end_time): run for run in runs if run.basis == Basis.DERIVED}
    for derived in (run for run in best.values() if run.basis == Basis.DERIVED):
        if same := own_derived.get((derived.start_time, derived.end_time)):
            _improve(same, derived)
        elif derived.start_time > accounted_time and not any(_is_replaced(derived, run) for run in single):
            runs.append(derived)
    return sorted(runs, key=attrgetter("start_time", "end_time"))


def _is_replaced(derived: Run, run: Run) -> bool:
    """Tell whether a run takes the place of a derived one, which is dated at its first attempt's start."""
    return run.start_time == derived.start_time and run.end_time > run.start_time


def _quality(run: Run) -> tuple[int, int]:
    return _RANKS[run.basis], run.end_time if run.basis == Basis.OBSERVED else 0


def _improve(run: Run, restored: Run) -> None:
    """Let the version with the better evidence stand, and fill in from the other what it does not know."""
    better, other = (restored, structs.replace(run)) if _quality(restored) > _quality(run) else (run, restored)
    for name in run.__struct_fields__:
        value = getattr(better, name)
        is_comparable = other.outcome == better.outcome or name not in _BELONG_TO_THE_END
        setattr(run, name, getattr(other, name) if value is None and is_comparable else value)
