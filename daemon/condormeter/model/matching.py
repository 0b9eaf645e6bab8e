"""Tell whether two pieces of evidence with the same job id are about the same job.

Ids repeat across schedds and over the years, and a log has no GlobalJobId, so its times must decide.
"""

from typing import NamedTuple

from condormeter.model.chain import in_time_order
from condormeter.model.events import merge_events
from condormeter.model.evidence import COMPLETED, REMOVED, EventKind, Evidence

_EXACT_SECONDS = 2
_NEAR_SECONDS = 10
_ZONE_STEP_SECONDS = 900
_MAX_ZONE_DIFFERENCE_SECONDS = 26 * 3600
_MAX_SILENCE_SECONDS = 90 * 86400
_END_SLACK_SECONDS = 60


class _Life(NamedTuple):
    schedd: str | None
    submit_time: int | None
    first_time: int
    last_time: int
    has_ended: bool


def zone_error_seconds(logged_submit_time: int | None, true_submit_time: int | None) -> int:
    """How far ahead a log was read, if the submit times differ by just what a wrong time zone would add."""
    if logged_submit_time is None or true_submit_time is None:
        return 0
    difference = logged_submit_time - true_submit_time
    error = round(difference / _ZONE_STEP_SECONDS) * _ZONE_STEP_SECONDS
    return error if abs(difference - error) <= _NEAR_SECONDS and abs(error) <= _MAX_ZONE_DIFFERENCE_SECONDS else 0


def is_same_job(one: Evidence, other: Evidence) -> bool:
    if one.observations and other.observations:
        return one.observations[0].global_id == other.observations[0].global_id
    first, second = _life(one), _life(other)
    if first.schedd and second.schedd and first.schedd != second.schedd:
        return False
    shift = zone_error_seconds(second.submit_time, first.submit_time)
    if first.has_ended and second.has_ended:
        apart_seconds = abs(second.last_time - shift - first.last_time)
        if _could_share_submit(first, second, shift):
            return apart_seconds <= _END_SLACK_SECONDS
        # A job can enter the queue long after its cluster's QDate. Then its end is the only witness.
        return bool(one.observations or other.observations) and apart_seconds <= _EXACT_SECONDS
    if not _could_share_submit(first, second, shift):
        return False
    if first.submit_time is not None and second.submit_time is not None:
        ended = [life for life in (first, second) if life.has_ended]
        return (
            not ended
            or bool(shift)
            or max(first.last_time, second.last_time) <= ended[0].last_time + _END_SLACK_SECONDS
        )
    earlier, later = sorted((first, second), key=lambda life: (life.first_time, life.submit_time is None))
    if later.submit_time is not None:
        return False
    if earlier.has_ended:
        return later.last_time <= earlier.last_time + _END_SLACK_SECONDS
    return later.first_time - earlier.last_time <= _MAX_SILENCE_SECONDS


def closest(rivals: list[Evidence], evidence: Evidence) -> int | None:
    """The index of the only rival whose submission and end both agree to the second or two."""
    own = _life(evidence)
    exact = [
        index
        for index, life in enumerate(map(_life, rivals))
        if abs((life.submit_time or 0) - (own.submit_time or 0)) <= _EXACT_SECONDS
        and (not (life.has_ended and own.has_ended) or abs(life.last_time - own.last_time) <= _EXACT_SECONDS)
    ]
    return exact[0] if len(exact) == 1 else None


def _could_share_submit(first: _Life, second: _Life, shift: int) -> bool:
    if first.submit_time is None or second.submit_time is None:
        return True
    return abs(second.submit_time - shift - first.submit_time) <= _NEAR_SECONDS


def _life(evidence: Evidence) -> _Life:
    if evidence.observations:
        ad = in_time_order(evidence.observations)[-1]
        last_time = ad.completion_time or ad.seen_time or ad.submit_time or 0
        has_ended = ad.is_stopped and ad.status in (COMPLETED, REMOVED)
        return _Life(ad.schedd, ad.submit_time, ad.submit_time or last_time, last_time, has_ended)
    events = [event for event in merge_events(evidence.logs) if event.kind is not EventKind.STILL_RUNS]
    submit_time = next((event.time for event in events if event.kind is EventKind.SUBMIT), None)
    final = next((event for event in events if event.kind in (EventKind.TERMINATE, EventKind.ABORT)), None)
    schedd = min((log.schedd for log in evidence.logs if log.schedd), default=None)
    return _Life(schedd, submit_time, events[0].time, (final or events[-1]).time, final is not None)
