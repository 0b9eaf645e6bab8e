"""Runs, read from a job's log events."""

from itertools import groupby
from operator import attrgetter

from msgspec import Struct, msgpack, structs

from condormeter.model.evidence import Event, EventKind, JobLog
from condormeter.model.outcomes import exit_outcome
from condormeter.model.records import MIB, Run, to_bytes

_OUTCOMES = {EventKind.EVICT: "evicted", EventKind.LOSE: "lost", EventKind.HOLD: "held", EventKind.ABORT: "removed"}
_ENDS_A_RUN = frozenset({*_OUTCOMES, EventKind.REQUEUE, EventKind.TERMINATE})
_SAME_CAUSE_SECONDS = 5
"""A hold or a removal is logged as an eviction first, and as itself within this time."""
_MAX_UNWITNESSED_SECONDS = 600
"""A run whose end was not logged lasts until the next begins, unless that could be wrong by more than this."""

Hold = tuple[int, int | None]


class Story(Struct):
    runs: list[Run] = []
    holds: list[Hold] = []
    status: str = "idle"
    last_time: int = 0
    final: Event | None = None


def merge_events(logs: list[JobLog]) -> list[Event]:
    """Logs overlap and events repeat. Of two versions of an event, the fuller one stays."""
    events = [event for log in logs for event in log.events]
    merged: dict[tuple[int, EventKind], Event] = {}
    for event in events:
        key = event.time, event.kind
        merged[key] = max(merged[key], event, key=_fullness) if key in merged else event
    # A dagman.out logs a requeue as a plain eviction.
    return [
        merged[time, kind]
        for time, kind in sorted(merged)
        if kind is not EventKind.EVICT or (time, EventKind.REQUEUE) not in merged
    ]


def _fullness(event: Event) -> tuple[int, bytes]:
    return -structs.astuple(event).count(None), msgpack.encode(event)


def tell(events: list[Event]) -> Story:
    teller = _Teller()
    for _, group in groupby(events, attrgetter("time")):
        same_second = list(group)
        if teller.open_run is not None and len(same_second) > 1:
            same_second.sort(key=lambda event: event.kind in (EventKind.RELEASE, EventKind.EXECUTE))
        elif len(same_second) > 1 and teller.story.status != "held":
            same_second.sort(key=lambda event: event.kind is EventKind.RELEASE)
        for event in same_second:
            # A termination can be logged twice, and a finished job can still be removed.
            if teller.story.final is None:
                teller.hear(event)
    return teller.finish()


class _Teller:
    def __init__(self) -> None:
        self.story = Story()
        self.open_run: Run | None = None
        self.suspend_time: int | None = None

    def hear(self, event: Event) -> None:
        story, kind = self.story, event.kind
        if kind is EventKind.STILL_RUNS and self.open_run is None:
            return
        story.last_time = event.time
        if kind is EventKind.EXECUTE:
            self._begin(event)
        elif kind is EventKind.SUSPEND:
            self.suspend_time = self.suspend_time or event.time
        elif kind is EventKind.RESUME:
            self._resume(event.time)
        elif kind in _ENDS_A_RUN:
            self._end(event)
        if story.status == "held" and kind in (EventKind.RELEASE, EventKind.EXECUTE, EventKind.ABORT):
            story.holds[-1] = (story.holds[-1][0], event.time)
            story.status = "idle"
        if kind is EventKind.HOLD and story.status != "held":
            story.holds.append((event.time, None))
            story.status = "held"
        elif kind in (EventKind.TERMINATE, EventKind.ABORT):
            story.status = "completed" if kind is EventKind.TERMINATE else "removed"
            story.final = event

    def finish(self) -> Story:
        runs = self.story.runs
        if (run := self.open_run) is not None:
            self.story.status = "running"
            self._stop_clock(run, self.story.last_time)
        for run in runs:
            # Older logs give a job's size only when it terminates.
            if run.cores is None:
                sized = next((other for other in reversed(runs) if other.cores is not None), run)
                run.cores, run.gpus = sized.cores, sized.gpus
            run.measure_over(run.wall_seconds)
        return self.story

    def _begin(self, event: Event) -> None:
        if (unended := self.open_run) is not None:
            self._stop_clock(unended, event.time)
            unended.outcome = "lost"
            if event.time - unended.start_time > _MAX_UNWITNESSED_SECONDS:
                unended.end_time, unended.wall_seconds = unended.start_time, None
        self.open_run = Run(
            start_time=event.time,
            host=event.host,
            cores=event.cores,
            gpus=event.gpus,
            suspended_seconds=0.0,
            outcome="running",
        )
        self.story.runs.append(self.open_run)

    def _resume(self, time: int) -> None:
        if self.open_run is not None and self.suspend_time is not None:
            self.open_run.suspended_seconds = (self.open_run.suspended_seconds or 0) + time - self.suspend_time
        self.suspend_time = None

    def _stop_clock(self, run: Run, time: int) -> None:
        self._resume(time)
        run.booked_end_time = run.end_time = time
        run.wall_seconds = float(time - run.start_time)

    def _end(self, event: Event) -> None:
        runs, run = self.story.runs, self.open_run
        outcome = _OUTCOMES.get(event.kind) or exit_outcome(event.exit_code, event.exit_signal)
        just_ended = bool(runs) and event.time - runs[-1].end_time <= _SAME_CAUSE_SECONDS
        if run is not None:
            self._stop_clock(run, event.time)
        elif event.kind in (EventKind.HOLD, EventKind.ABORT):
            if just_ended and runs[-1].outcome in ("evicted", "lost"):
                runs[-1].outcome, runs[-1].reason = outcome, event.reason or runs[-1].reason
            return
        elif just_ended and event.kind is not EventKind.TERMINATE:
            return
        else:
            # No execute event. Either the log begins later, or the attempt failed before it.
            run = Run(start_time=event.time, end_time=event.time, booked_end_time=event.time)
            if event.kind in (EventKind.EVICT, EventKind.LOSE) and not event.user_cpu_seconds:
                outcome = "not_started"
            runs.append(run)
        self.open_run = None
        run.basis, run.outcome, run.reason = "measured", outcome, event.reason
        run.exit_code, run.exit_signal = event.exit_code, event.exit_signal
        if event.user_cpu_seconds is not None:
            run.cpu_seconds = event.user_cpu_seconds + (event.system_cpu_seconds or 0)
            run.system_cpu_seconds = event.system_cpu_seconds
        run.cores, run.gpus, run.gpu_usage = run.cores or event.cores, run.gpus or event.gpus, event.gpu_usage
        run.requested_memory_bytes = to_bytes(event.requested_memory_mib, MIB)
        run.memory_bytes = to_bytes(event.resident_mib, MIB)
