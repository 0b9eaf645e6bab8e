"""The events of a job event log in any form, gathered into one log for each job."""

import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from itertools import takewhile
from typing import Any

from msgspec import Struct

from condormeter.model.runs.evidence import EVENT_FACTS, Event, EventKind, JobLog
from condormeter.sources.ad_values import amount, read_values, text
from condormeter.sources.files.ad_files import FileAd, read_json_ads, read_xml_ads
from condormeter.sources.files.input_file import Assumption, BrokenFileError, Fault, InputFile
from condormeter.sources.files.log_dates import LogClock

_MAX_JOBS_IN_MEMORY = 50_000
_ON_A_SLOT = (EventKind.EXECUTE, EventKind.SUSPEND, EventKind.RESUME)
_FINAL_KINDS = (EventKind.TERMINATE, EventKind.ABORT)

JobId = tuple[int, int]

XML_SIGNATURE = re.compile(r'<a n="EventTypeNumber">')


class JobLogs:
    def __init__(self, clock: LogClock) -> None:
        self.clock, self.options = clock, clock.options
        self.open: OrderedDict[JobId, JobLog] = OrderedDict()
        self._ended: OrderedDict[JobId, None] = OrderedDict()
        self._done: list[JobLog] = []
        self._unknown: set[str] = set()

    def add(self, job_id: JobId, event: Event) -> JobLog | None:
        """Return the job's log, unless the event only repeats an end."""
        log = self.open.get(job_id)
        if log is not None and event.kind is EventKind.SUBMIT and log.submit_time not in (None, event.time):
            self._done.append(self.open.pop(job_id))  # The id has come round again.
            log = None
        if log is None:
            if job_id in self._ended and event.kind not in (EventKind.SUBMIT, EventKind.EXECUTE):
                return None
            log = self.open[job_id] = JobLog(*job_id, [], schedd=self.options.schedd, owner=self.options.owner)
            log.zone = self.clock.zone_name
        log.events.append(event)
        if event.kind in _FINAL_KINDS:
            self._done.append(self.open.pop(job_id))
            self._ended[job_id] = None
            if len(self._ended) > _MAX_JOBS_IN_MEMORY:
                self._ended.popitem(last=False)
        elif len(self.open) > _MAX_JOBS_IN_MEMORY:
            self._done.append(self.open.popitem(last=False)[1])  # The ledger joins it with the rest.
        return log

    def add_memory_update(self, job_id: JobId, time: int, memory_mib: float) -> None:
        """Keep a run's latest peak, and an earlier one for each tenth by which it has grown."""
        if (log := self.open.get(job_id)) is None:
            return
        field = EVENT_FACTS["memory_bytes"].field
        updates = takewhile(lambda event: event.kind is EventKind.MEMORY_UPDATE, reversed(log.events[-2:]))
        peaks_mib = [getattr(event, field) for event in updates]
        if not peaks_mib or memory_mib > peaks_mib[0]:
            if peaks_mib[1:] and memory_mib < 1.1 * peaks_mib[1]:
                log.events.pop()
            log.events.append(Event(time, EventKind.MEMORY_UPDATE))
            setattr(log.events[-1], field, memory_mib)

    def take_ended(self) -> list[JobLog]:
        if done := self._done:
            self._done = []
            self._note_unknown(done)
        return done

    def _note_unknown(self, logs: Iterable[JobLog]) -> None:
        for log in logs:
            for name in ("schedd", "owner"):
                if getattr(log, name) is None:
                    self._unknown.add(name)

    def finish(self, last_time: int, dagman_id: int | None = None) -> Iterator[JobLog | Assumption]:
        """Yield the logs as of `last_time`. A dagman.out speaks only for its latest DAGMan's jobs."""
        yield from self.take_ended()
        for log in self.open.values():
            last = next(event for event in reversed(log.events) if not event.kind.is_progress)
            if last.kind in _ON_A_SLOT and last.time < last_time and log.dagman_id == dagman_id:
                log.events.append(Event(last_time, EventKind.STILL_RUNS))
        yield from self.open.values()
        self._note_unknown(self.open.values())
        unknown = [name for name in ("schedd", "owner") if name in self._unknown]
        if unknown:
            options = " and ".join(f"--log-{name}" for name in unknown)
            yield Assumption(
                f"Logs name no {' or '.join(unknown)}; unless another record does, it is unknown. See {options}."
            )


class EventCode(IntEnum):
    """HTCondor's numbers of the events that are read."""

    SUBMIT = 0
    EXECUTE = 1
    EXECUTABLE_ERROR = 2
    EVICTED = 4
    TERMINATED = 5
    IMAGE_SIZE = 6
    SHADOW_EXCEPTION = 7
    ABORTED = 9
    SUSPENDED = 10
    UNSUSPENDED = 11
    HELD = 12
    RELEASED = 13
    NODE_EXECUTE = 14
    NODE_TERMINATED = 15
    POST_SCRIPT_TERMINATED = 16
    RECONNECT_FAILED = 24
    JOB_AD_INFORMATION = 28
    PRE_SKIP = 34
    FILE_TRANSFER = 40


EVENT_CODES = {code.value: code for code in EventCode}


class LoggedEvent(Struct, gc=False):
    line: int
    code: EventCode
    job_id: JobId
    time: int
    values: Mapping[str, Any] = {}
    """By the names that HTCondor gives them in an event's ad."""
    table: dict[str, float] = {}
    """The numbers of its resource table by those names in lower case: cpus, requestcpus, cpususage and so on."""
    notes: str = ""
    """The text that names a DAG node or a batch."""


def read_json_events(file: InputFile, clock: LogClock) -> Iterator[LoggedEvent | Fault]:
    return _as_events(file, read_json_ads(file), clock)


def read_xml_events(file: InputFile, clock: LogClock) -> Iterator[LoggedEvent | Fault]:
    return _as_events(file, read_xml_ads(file), clock)


def _as_events(file: InputFile, ads: Iterator[FileAd | Fault], clock: LogClock) -> Iterator[LoggedEvent | Fault]:
    try:
        for record in ads:
            try:
                yield from [record] if isinstance(record, Fault) else _as_event(record, clock)
            except (KeyError, TypeError, ValueError):
                yield Fault(file.name, record.line, "the event has no valid type, job id or time; it was left out")
    except BrokenFileError as error:
        yield Fault(file.name, error.line, error.cause)


def _as_event(record: FileAd, clock: LogClock) -> list[LoggedEvent]:
    ad, values = record.ad, read_values(record.ad, ())
    job_id, time = (int(values["cluster"]), int(values["proc"])), clock.time(values["eventtime"])
    table = {name: number for name, value in values.items() if (number := amount(value)) is not None}
    notes = "\n".join(str(ad[name]) for name in ("LogNotes", "StructuredNotes") if name in ad)
    if node := text(values.get("dagnodename")):
        notes = f"DAG Node: {node}\n{notes}"
    # An information event repeats the event that caused it. That one may not be in the file.
    numbers = [int(values.get("triggereventtypenumber", -1)), int(values["eventtypenumber"])]
    return [
        LoggedEvent(record.line, EVENT_CODES[number], job_id, time, ad, table, notes)
        for number in numbers
        if number in EVENT_CODES and (number is numbers[1] or number != EventCode.NODE_EXECUTE)
    ]
