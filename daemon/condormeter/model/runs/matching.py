"""Tell whether two pieces of evidence with the same job id are about the same job.

Ids repeat across schedds and over the years, and a log has no GlobalJobId, so its times must decide.
"""

from collections.abc import Sequence
from itertools import starmap
from typing import NamedTuple

from msgspec import structs

from condormeter.model.facts import Job, Run
from condormeter.model.runs.chain import in_time_order
from condormeter.model.runs.events import merge_events
from condormeter.model.runs.evidence import EventKind, Evidence, JobLog, Observation

_EXACT_SECONDS = 2
_NEAR_SECONDS = 10
_ZONE_STEP_SECONDS = 900
_MAX_ZONE_DIFFERENCE_SECONDS = 26 * 3600
_MAX_SILENCE_SECONDS = 90 * 86400
_END_SLACK_SECONDS = 60


class _Span(NamedTuple):
    """What a piece of evidence says about when the job was in the queue."""

    schedds: frozenset[str]
    """A renamed schedd has two names."""
    owner: str | None
    """Unless only a log names it."""
    submit_times: tuple[int, ...]
    """With late materialization there are two: the cluster's, and the job's own."""
    first_time: int
    last_time: int
    has_ended: bool


def _zone_error_seconds(logged_time: int, true_times: Sequence[int]) -> int | None:
    """Return how far ahead a log was read: 0, or what a wrong time zone adds. None if the times do not fit."""
    errors = [round((logged_time - time) / _ZONE_STEP_SECONDS) * _ZONE_STEP_SECONDS for time in true_times]
    fitting = (
        error
        for error, time in zip(errors, true_times, strict=True)
        if abs(logged_time - error - time) <= _NEAR_SECONDS and abs(error) <= _MAX_ZONE_DIFFERENCE_SECONDS
    )
    return min(fitting, key=abs, default=None)


def in_right_zone(log: JobLog, ads: list[Observation], submit_time: int | None) -> JobLog:
    if (logged_time := log.submit_time) is None or submit_time is None or (logged_time == submit_time and not ads):
        return log
    error_seconds = _zone_error_seconds(logged_time, _submit_times(ads[-1]) if ads else [submit_time])
    if not error_seconds:
        return log
    # A job can enter the queue a whole number of quarter hours late. Then its other events are on time.
    on_record = {time for ad in ads for time in (ad.execute_time, ad.completion_time, ad.status_time) if time}
    near = range(-_EXACT_SECONDS, _EXACT_SECONDS + 1)

    def agreeing_events(shift: int) -> int:
        return sum(any(event.time - shift + off in on_record for off in near) for event in log.events[1:])

    if agreeing_events(0) > agreeing_events(error_seconds):
        return log
    return structs.replace(
        log, events=[structs.replace(event, time=event.time - error_seconds) for event in log.events]
    )


def is_same_job(one: Evidence, other: Evidence) -> bool:
    if one.observations and other.observations:
        return _are_of_one_job(one.observations, other.observations)
    first, second = _span(one), _span(other)
    if first.schedds and second.schedds and first.schedds.isdisjoint(second.schedds):
        return False
    if first.owner and second.owner and first.owner != second.owner:
        return False
    shift = _shift_seconds(first, second)
    if shift and not (one.logs or other.logs):  # Only a log can have been read in the wrong time zone.
        return False
    if not (one.observations or other.observations) and _are_two_submissions(one.logs, other.logs):
        return False
    if first.has_ended and second.has_ended:
        apart_seconds = second.last_time - first.last_time
        if shift is not None and abs(apart_seconds - shift) <= _END_SLACK_SECONDS:
            return True
        # A job can enter the queue long after its cluster's QDate. Then only its end can tell.
        return bool(one.observations or other.observations) and abs(apart_seconds) <= _EXACT_SECONDS
    if shift is None:
        return False
    if first.submit_times and second.submit_times:
        ended = [span for span in (first, second) if span.has_ended]
        latest_time = max(first.last_time, second.last_time)
        return not ended or bool(shift) or latest_time <= ended[0].last_time + _END_SLACK_SECONDS
    earlier, later = sorted((first, second), key=lambda span: (span.first_time, not span.submit_times))
    if later.submit_times:
        return False
    if earlier.has_ended:
        return later.last_time <= earlier.last_time + _END_SLACK_SECONDS
    return later.first_time - earlier.last_time <= _MAX_SILENCE_SECONDS


def _are_two_submissions(ones: list[JobLog], others: list[JobLog]) -> bool:
    """Tell two submissions apart. One event is in all of a job's logs, and differs only by their time zones."""
    pairs = [(one, other) for one in ones if one.submit_time for other in others if other.submit_time]
    return bool(pairs) and not any(starmap(_is_one_submission, pairs))


def _is_one_submission(one: JobLog, other: JobLog) -> bool:
    apart_seconds = (one.submit_time or 0) - (other.submit_time or 0)
    if one.zone != other.zone or one.zone is None:
        apart_seconds -= _zone_error_seconds(one.submit_time or 0, [other.submit_time or 0]) or 0
    return abs(apart_seconds) <= (_NEAR_SECONDS if one.is_dated_late or other.is_dated_late else _EXACT_SECONDS)


def _are_of_one_job(ones: list[Observation], others: list[Observation]) -> bool:
    """Tell whether ads are of one job. Only the owner is fixed, so any one of several other marks will do."""
    if (ones[0].global_id, ones[0].owner) == (others[0].global_id, others[0].owner):
        return True

    def share(name: str) -> bool:
        return bool({getattr(ad, name) for ad in ones} & {getattr(ad, name) for ad in others} - {None})

    if ones[0].owner and others[0].owner and not share("owner"):
        return False
    return share("global_id") or (share("schedd") and (share("submit_time") or share("start_time")))


def closest(rivals: list[Evidence], evidence: Evidence) -> int | None:
    """Return the index of the only rival whose submission and end both agree to the second or two."""
    own = _span(evidence)

    def agrees(span: _Span) -> bool:
        submits = (abs(a - b) <= _EXACT_SECONDS for a in span.submit_times or [0] for b in own.submit_times or [0])
        ends_differ = span.has_ended and own.has_ended and abs(span.last_time - own.last_time) > _EXACT_SECONDS
        return any(submits) and not ends_differ

    exact = [index for index, rival in enumerate(rivals) if agrees(_span(rival))]
    return exact[0] if len(exact) == 1 else None


def _shift_seconds(first: _Span, second: _Span) -> int | None:
    """Return how far the second one's times are ahead, or None if they were not submitted together."""
    if not first.submit_times or not second.submit_times:
        return 0
    errors = (_zone_error_seconds(time, first.submit_times) for time in second.submit_times)
    return min((error for error in errors if error is not None), key=abs, default=None)


def _submit_times(ad: Observation) -> tuple[int, ...]:
    return tuple(filter(None, (ad.submit_time, ad.queued_time)))


def _span(evidence: Evidence) -> _Span:
    job, names = evidence.restored_job, [evidence.schedd, *(ad.claimed_schedd for ad in evidence.observations[:1])]
    owned: list[Observation | Run | Job] = [*evidence.observations, *evidence.restored_runs, *filter(None, [job])]
    whose = frozenset(filter(None, names)), owned[0].owner if owned else None
    if evidence.observations:
        ad = in_time_order(evidence.observations)[-1]
        last_time = ad.completion_time or ad.seen_time or ad.submit_time or 0
        return _Span(*whose, _submit_times(ad), ad.submit_time or last_time, last_time, ad.is_final)
    if job is not None:
        return _Span(
            *whose, (job.submit_time,) if job.submit_time else (), job.submit_time or job.end_time, job.end_time, True
        )
    if not evidence.logs:
        times = [time for run in evidence.restored_runs for time in (run.start_time, run.end_time)]
        return _Span(*whose, (), min(times), max(times), False)
    events = [event for event in merge_events(evidence.logs) if event.kind is not EventKind.STILL_RUNS]
    submit_times = tuple(event.time for event in events if event.kind is EventKind.SUBMIT)[:1]
    final = next((event for event in events if event.kind in (EventKind.TERMINATE, EventKind.ABORT)), None)
    return _Span(*whose, submit_times, events[0].time, (final or events[-1]).time, final is not None)
