"""Runs, read from a job's log events."""

import re
from bisect import bisect_left
from collections import defaultdict
from itertools import groupby, pairwise
from operator import attrgetter

from msgspec import Struct

from condormeter.model.declaration import Scope
from condormeter.model.facts import Basis, Outcome, Run, Status
from condormeter.model.runs.causes import Reason
from condormeter.model.runs.evidence import EVENT_FACTS, Event, EventKind, JobLog, merged
from condormeter.model.runs.outcomes import exit_outcome
from condormeter.model.runs.sample import is_false_zero
from condormeter.model.runs.series import packed, point_at
from condormeter.model.units import MIB, to_bytes

_OUTCOMES = {
    EventKind.EVICT: Outcome.EVICTED,
    EventKind.LOSE: Outcome.LOST,
    EventKind.HOLD: Outcome.HELD,
    EventKind.ABORT: Outcome.REMOVED,
}
_ENDS_A_RUN = frozenset({*_OUTCOMES, EventKind.REQUEUE, EventKind.TERMINATE})
_ENDS_THE_JOB = {EventKind.TERMINATE: Status.COMPLETED, EventKind.ABORT: Status.REMOVED}
_LIFTS_A_HOLD = (EventKind.RELEASE, EventKind.EXECUTE)
_PROGRESS = frozenset(kind for kind in EventKind if kind.is_progress)
_MAY_BE_ABOUT_MEMORY = (3, 21, 26, 34)
"""After a hold with one of these codes, the request may have been raised."""
_MEMORY_LIMIT = re.compile(r"memory limit of (\d{1,9}) megabytes(?:\. \D{1,30} usage: (\d{1,9}) megabytes)?")
_UNMEASURED_SECONDS = 60
_SAME_CAUSE_SECONDS = 5
"""A hold or a removal is logged as an eviction first, and as itself within this time."""
_MAX_UNLOGGED_SECONDS = 600
"""A run whose end was not logged lasts until the next begins, unless that could be wrong by more than this."""
_FACTS_OF_THE_JOB = [fact for fact in EVENT_FACTS.values() if fact.scope is Scope.JOB]
_time = attrgetter("time")

Hold = tuple[int, int | None]
"""Its start, and its end if it has one."""


class LoggedJob(Struct):
    runs: list[Run] = []
    holds: list[Hold] = []
    status: Status = Status.IDLE
    last_time: int = 0
    final: Event | None = None
    standing_hold: Event | None = None
    """The hold that it is in, or was in when it was removed."""
    has_hold_ended_a_run: bool = False


def merge_events(logs: list[JobLog]) -> list[Event]:
    """Return the events of overlapping logs in order of time, each once."""
    if len(logs) == 1 and all(one.time < other.time for one, other in pairwise(logs[0].events)):
        return logs[0].events
    events = {event.identity: event for event in merged(event for log in logs for event in log.events)}
    # A dagman.out logs a requeue as a plain eviction.
    return [
        events[time, kind]
        for time, kind in sorted(events)
        if kind is not EventKind.EVICT or (time, EventKind.REQUEUE) not in events
    ]


def runs_from_events(events: list[Event]) -> LoggedJob:
    reader = _EventReader()
    progress = [event for event in events if event.kind in _PROGRESS]
    others = [event for event in events if event.kind not in _PROGRESS] if progress else events
    for _, group in groupby(others, _time):
        same_second = list(group)
        # Within one second, the job's state tells what must have come last.
        if reader.open_run is not None and len(same_second) > 1:
            same_second.sort(key=lambda event: event.kind in _LIFTS_A_HOLD)
        elif len(same_second) > 1 and reader.job.status != Status.HELD:
            has_hold = any(event.kind is EventKind.HOLD for event in same_second)
            same_second.sort(key=lambda event: has_hold and event.kind is EventKind.RELEASE)
        for event in same_second:
            # A termination can be logged twice, and a finished job can still be removed.
            if reader.job.final is None:
                reader.add(event)
    job = reader.finish([event for event in progress if event.kind is EventKind.MEMORY_UPDATE])
    _add_transfers(job.runs, [event for event in progress if event.kind is not EventKind.MEMORY_UPDATE])
    return job


def _add_memory(run: Run, updates: list[Event]) -> bool:
    """Give a run the memory that its updates and its hold name. Return whether it has had an update."""
    first, stop = (bisect_left(updates, time, key=_time) for time in (run.start_time, run.end_time + 1))
    peaks = [(event.time - run.start_time, EVENT_FACTS["memory_bytes"].read(event)) for event in updates[first:stop]]
    run.series = packed(point_at(seconds, None, peak_bytes) for seconds, peak_bytes in peaks if peak_bytes)
    if named := _MEMORY_LIMIT.search(run.reason or ""):
        run.allocated_memory_bytes = run.allocated_memory_bytes or int(named[1]) * MIB
        peaks.append((0, int(named[2] or 0) * MIB))
    run.memory_bytes = max([run.memory_bytes or 0, *(peak_bytes or 0 for _, peak_bytes in peaks)]) or None
    return first < stop


def _add_transfers(runs: list[Run], transfers: list[Event]) -> None:
    """Give runs their transfers. A log starts a run's clock at execution, so the input comes before it."""
    since_time = 0
    for run in runs if transfers else ():
        first, stop = (bisect_left(transfers, time, key=_time) for time in (since_time, run.end_time + 1))
        times: defaultdict[EventKind, list[int]] = defaultdict(list)
        for event in transfers[first:stop]:
            times[event.kind].append(event.time)
        if began := [time for time in times[EventKind.INPUT_STARTS] if time <= run.start_time]:
            ended = [time for time in times[EventKind.INPUT_ENDS] if began[0] <= time <= run.start_time]
            run.input_seconds = float(max(ended, default=run.start_time) - began[0])
        # A job that checkpoints sends its output several times. To enter the transfer queue is a start too.
        reached_time, ends = 0, times[EventKind.OUTPUT_ENDS]
        for time in times[EventKind.OUTPUT_STARTS]:
            if time >= run.start_time and time > reached_time:
                reached_time = min(ends[bisect_left(ends, time) :], default=run.end_time)
                run.output_seconds = (run.output_seconds or 0.0) + reached_time - time
        since_time = run.end_time


class _EventReader:
    def __init__(self) -> None:
        self.job = LoggedJob()
        self.open_run: Run | None = None
        self._suspend_time: int | None = None
        self._previous: Event | None = None
        self._without_memory_usage: set[int] = set()
        """The end times of runs whose table leaves the memory usage blank."""

    def add(self, event: Event) -> None:
        job, kind = self.job, event.kind
        if kind is EventKind.STILL_RUNS and self.open_run is None:
            return
        job.last_time = event.time
        if (
            EVENT_FACTS["requested_memory_bytes"].read(event)
            and getattr(event, EVENT_FACTS["memory_bytes"].field) is None
        ):
            self._without_memory_usage.add(event.time)
        if kind in _ENDS_A_RUN:
            self._end(event)
        elif kind is EventKind.EXECUTE:
            self._begin(event)
        elif kind is EventKind.SUSPEND:
            self._suspend_time = self._suspend_time or event.time
        elif kind is EventKind.RESUME:
            self._resume(event.time)
        elif kind is EventKind.RELEASE and self._previous and self._previous.kind is EventKind.SUBMIT:
            job.holds.append((self._previous.time, event.time))  # A job that is submitted on hold logs no hold.
        if job.status == Status.HELD and kind in (EventKind.RELEASE, EventKind.EXECUTE, EventKind.ABORT):
            job.holds[-1] = (job.holds[-1][0], event.time)
            job.status = Status.IDLE
        if kind in _LIFTS_A_HOLD:
            job.standing_hold, job.has_hold_ended_a_run = None, False
        if kind is EventKind.HOLD and job.status != Status.HELD:
            job.standing_hold = event
            job.holds.append((event.time, None))
            job.status = Status.HELD
        elif kind in _ENDS_THE_JOB:
            job.status, job.final = _ENDS_THE_JOB[kind], event
        self._previous = event

    def finish(self, memory_updates: list[Event]) -> LoggedJob:
        runs = self.job.runs
        if (run := self.open_run) is not None:
            self.job.status = Status.RUNNING
            self.job.last_time = max([self.job.last_time, *map(_time, memory_updates[-1:])])
            self._stop_clock(run, self.job.last_time)
        # Only some events give a job's size and requests: in older logs, only its termination.
        sized = next((other for other in reversed(runs) if other.cores is not None), None)
        asking = next((other for other in reversed(runs) if other.requested_memory_bytes), None)
        for run in runs:
            if run.cores is None and sized is not None:
                run.cores, run.gpus = sized.cores, sized.gpus
            if asking and not run.requested_memory_bytes and run.reason_code not in _MAY_BE_ABOUT_MEMORY:
                run.requested_memory_bytes = asking.requested_memory_bytes
            has_update = bool(memory_updates or run.reason) and _add_memory(run, memory_updates)
            # The starter could not look into the job, as happens with containers.
            is_unmeasured = run.end_time in self._without_memory_usage and not has_update
            if is_unmeasured and run.cpu_seconds == 0 and (run.wall_seconds or 0) > _UNMEASURED_SECONDS:
                run.cpu_seconds = run.system_cpu_seconds = None
            run.measure_over(run.wall_seconds)
        return self.job

    def _begin(self, event: Event) -> None:
        if (unended := self.open_run) is not None:
            self._stop_clock(unended, event.time)
            unended.outcome = Outcome.LOST
            if event.time - unended.start_time > _MAX_UNLOGGED_SECONDS:
                unended.end_time, unended.wall_seconds = unended.start_time, None
        self.open_run = Run(
            start_time=event.time,
            execute_time=event.time,
            host=event.host,
            cores=event.cores,
            gpus=event.gpus,
            allocated_memory_bytes=EVENT_FACTS["allocated_memory_bytes"].read(event),
            suspended_seconds=0.0,
            outcome=Outcome.RUNNING,
        )
        self.job.runs.append(self.open_run)

    def _resume(self, time: int) -> None:
        if self.open_run is not None and self._suspend_time is not None:
            self.open_run.suspended_seconds = (self.open_run.suspended_seconds or 0) + time - self._suspend_time
        self._suspend_time = None

    def _stop_clock(self, run: Run, time: int) -> None:
        self._resume(time)
        run.booked_end_time = run.end_time = time
        run.wall_seconds = float(time - run.start_time)

    def _end(self, event: Event) -> None:
        runs, run = self.job.runs, self.open_run
        outcome = _OUTCOMES.get(event.kind) or exit_outcome(event.exit_code, event.exit_signal)
        just_ended = bool(runs) and event.time - runs[-1].end_time <= _SAME_CAUSE_SECONDS
        if run is not None:
            self._stop_clock(run, event.time)
        elif event.kind in (EventKind.HOLD, EventKind.ABORT):
            if just_ended and runs[-1].outcome in (Outcome.EVICTED, Outcome.LOST):
                runs[-1].outcome = outcome
            elif not (just_ended and runs[-1].outcome == Outcome.NOT_STARTED and event.kind is EventKind.HOLD):
                return
            Reason(event.reason or runs[-1].reason, event.reason_code, event.reason_subcode).give_to(runs[-1])
            self.job.has_hold_ended_a_run = event.kind is EventKind.HOLD
            return
        elif just_ended and event.kind is not EventKind.TERMINATE:
            # The schedd can log a hold or a removal before the shadow logs the eviction, which has the usage.
            if runs[-1].cpu_seconds is None:
                _read_usage(runs[-1], event)
            return
        else:
            # No execute event. Either the log begins later, or the attempt failed before it.
            run = Run(start_time=event.time, end_time=event.time, booked_end_time=event.time, host=event.host)
            if event.kind in (EventKind.EVICT, EventKind.LOSE) and not event.user_cpu_seconds:
                outcome = Outcome.NOT_STARTED
            runs.append(run)
        self.open_run = None
        self.job.has_hold_ended_a_run = event.kind is EventKind.HOLD
        run.basis, run.outcome = Basis.MEASURED, outcome
        Reason(event.reason, event.reason_code, event.reason_subcode).give_to(run)
        run.exit_code, run.exit_signal = event.exit_code, event.exit_signal
        _read_usage(run, event)


def _read_usage(run: Run, event: Event) -> None:
    if event.user_cpu_seconds is not None:
        cpu_seconds = event.user_cpu_seconds + (event.system_cpu_seconds or 0)
        # A grid job's log may have neither its execution nor its CPU time.
        is_unreported = not cpu_seconds and run.wall_seconds is None and run.outcome != Outcome.NOT_STARTED
        if not (is_unreported or is_false_zero(cpu_seconds, event.used_cores, run.wall_seconds)):
            run.cpu_seconds, run.system_cpu_seconds = cpu_seconds, event.system_cpu_seconds
    run.cores, run.gpus = run.cores or event.cores, run.gpus or event.gpus
    run.input_bytes, run.output_bytes = to_bytes(event.input_bytes, 1), to_bytes(event.output_bytes, 1)
    for fact in _FACTS_OF_THE_JOB if run.outcome == Outcome.NOT_STARTED else EVENT_FACTS.values():
        if (value := fact.read(event)) is not None:
            setattr(run, fact.name, value)
