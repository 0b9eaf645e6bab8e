"""Tell which of a job's new records continue its old ones.

An output may have published an old record. It can give that one new figures, but it can neither take a figure away nor
change whose record it is. Then the old record must be superseded, and the new one published beside it.
"""

from bisect import bisect_left
from typing import TypeVar

from msgspec import structs

from condormeter.model.declaration import Total, facts_of
from condormeter.model.facts import Job, Run, Usage

_SAME_END_SECONDS = 5
_IN_USAGE = {name for fact in facts_of(Usage).values() for name in fact.product}
_ADDED_UP = {
    kind: [name for name, fact in facts_of(kind).items() if fact.total is Total.SUM or name in _IN_USAGE]
    for kind in (Run, Job)
}

R = TypeVar("R", Run, Job)


def account_and_result(record: Run | Job) -> tuple[str | None, ...]:
    result = record.outcome if isinstance(record, Run) else record.status
    return record.pool, record.schedd, record.owner, record.group, record.tags, result


def pair(records: list[R], old_records: list[R]) -> list[int | None]:
    """For each record, the index of the old one that it continues."""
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
