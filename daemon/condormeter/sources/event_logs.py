"""Job event logs, the global event log and DAG node logs.

JobEventLog guesses the year and the zone, and names no line. So events are cut out and dated here, and it parses
their bodies from a scratch file.
"""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import htcondor2
from msgspec import Struct

from condormeter.model.evidence import Event, EventKind, JobLog
from condormeter.sources.ads import amount, host_name, text
from condormeter.sources.input_file import (
    MAX_RECORD_CHARACTERS,
    Assumption,
    BrokenFileError,
    Fault,
    InputFile,
    LogOptions,
)
from condormeter.sources.job_logs import JobId, JobLogs
from condormeter.sources.log_dates import DATE, LogClock, lacks_year

HEADER = re.compile(rf"(\d{{3}}) \((-?\d{{1,10}})\.(-?\d{{1,10}})\.-?\d+\) +({DATE}) ")
_SUBMITS, _NODE_EXECUTES = 0, 14
_KINDS = {
    _SUBMITS: EventKind.SUBMIT,
    1: EventKind.EXECUTE,
    2: EventKind.LOSE,
    4: EventKind.EVICT,
    5: EventKind.TERMINATE,
    7: EventKind.LOSE,
    9: EventKind.ABORT,
    10: EventKind.SUSPEND,
    11: EventKind.RESUME,
    12: EventKind.HOLD,
    13: EventKind.RELEASE,
    _NODE_EXECUTES: EventKind.EXECUTE,
    24: EventKind.LOSE,
}
_CHUNK_EVENTS = 1000
_USAGE = re.compile(r"Usr (\d+) (\d+):(\d+):(\d+), Sys (\d+) (\d+):(\d+):(\d+)")
_ADDRESS = re.compile(r"<(?:.*[?&]alias=([^&>]+)|\[([^\]]+)\]|([^:>]+))")
_ROUTED_COPY = re.compile(r"(\d+\.\d+)?\s*")
# Releases before 25 pass over the notes that 25 writes, so a submit event is read from its text.
_NODE = re.compile(r'DAG Node: (.+)|DAGNodeName = "([^"]+)"')
_BATCH = re.compile(r'JobBatchName = "((?:[^"\\]|\\.)*)"')

Item = JobLog | Fault | Assumption


class _Raw(Struct, gc=False):
    line: int
    code: int
    job_id: JobId
    time: int
    text: str


def read_event_log(file: InputFile, options: LogOptions, dag: str | None) -> Iterator[Item]:
    clock = LogClock(options)
    first = next(filter(None, map(HEADER.match, file.head().splitlines())))
    if lacks_year(first[4]) and options.year is None:
        with suppress(BrokenFileError):
            dates = (header[4] for _, line in file.lines() if (header := HEADER.match(line)))
            clock.guess_first_year(dates, file.path.stat().st_mtime)
    listener, pieces = _Listener(file.name, JobLogs(options), dag), _cut(file, clock)
    with tempfile.TemporaryDirectory(prefix="condormeter-") as scratch:
        while chunk := list(islice(pieces, _CHUNK_EVENTS)):
            yield from (each for each in chunk if isinstance(each, Fault))
            events = [each for each in chunk if isinstance(each, _Raw)]
            bodies = _parse([raw for raw in events if raw.code != _SUBMITS], Path(scratch, "events"))
            for raw in events:
                if fault := listener.hear(raw, {} if raw.code == _SUBMITS else next(bodies)):
                    yield fault
            yield from listener.logs.take_ended()
    yield from listener.logs.finish(clock.last_time)
    yield from clock.assumptions()


def _cut(file: InputFile, clock: LogClock) -> Iterator[_Raw | Fault]:
    header, body = None, [""]
    first = size = 0
    is_lost = False
    try:
        for number, line in file.lines():
            if line[0].isdigit() and (found := HEADER.match(line)):
                if header is not None:
                    yield Fault(file.name, first, "the event is cut short, and was left out")
                header, first, size, is_lost = found, number, 0, False
                body = [f"{found[1]} (1.0.0) 2000-01-01 00:00:00 {line[found.end() :]}".rstrip("\n")]
            elif not (line := line.rstrip()):
                continue
            elif header is None:
                if not is_lost and line[0] != "#":
                    is_lost, first = True, number
                    yield Fault(
                        file.name,
                        number,
                        "not the start of an event",
                        is_torn_end=len(line) < 40 and line[:3].isdigit(),
                    )
            elif line != "...":
                body.append(line)
                if (size := size + len(line)) >= MAX_RECORD_CHARACTERS:
                    raise BrokenFileError(first, "an event is longer than the limit of 4 MiB")
            else:
                code, job_id = int(header[1]), (int(header[2]), int(header[3]))
                try:
                    time = clock.time(header[4])
                except ValueError:
                    yield Fault(
                        file.name, first, f"there is no date {header[4]}; dates are month first. See --log-year"
                    )
                else:
                    if code in _KINDS and 0 <= min(job_id) <= max(job_id) < 2**31:
                        yield _Raw(first, code, job_id, time, "\n".join(body))
                header = None
    except BrokenFileError as error:
        yield Fault(file.name, error.line, error.cause)
    else:
        if header is not None:
            yield Fault(file.name, first, "the last event is incomplete", is_torn_end=True)


def _parse(events: list[_Raw], path: Path) -> Iterator[Mapping[str, Any] | None]:
    """After a bad event the parser starts afresh, since it may have read into the next one."""
    while events:
        path.write_text("".join(f"{event.text}\n...\n" for event in events), encoding="utf-8")
        count = 0
        with suppress(htcondor2.HTCondorException, ValueError), htcondor2.JobEventLog(str(path)) as log:
            for values in islice(log.events(0), len(events)):
                yield values
                count += 1
        if count < len(events):
            yield None
        events = events[count + 1 :]


class _Listener:
    def __init__(self, name: str, logs: JobLogs, dag: str | None) -> None:
        self.name, self.logs, self.dag = name, logs, dag
        self._submit_hosts: dict[JobId, str] = {}
        self._parallel: dict[JobId, Event] = {}
        self._clashes: dict[JobId, int] = {}
        """Ids that several schedds use at once in one log, with the number of those jobs that have not ended."""

    def hear(self, raw: _Raw, values: Mapping[str, Any] | None) -> Fault | None:
        if values is None:
            return Fault(self.name, raw.line, "HTCondor's parser refuses this event; it was left out")
        job_id, event = raw.job_id, Event(raw.time, _KINDS[raw.code])
        is_final = event.kind in (EventKind.TERMINATE, EventKind.ABORT)
        if job_id in self._clashes:
            self._clashes[job_id] += (event.kind is EventKind.SUBMIT) - is_final
            if not self._clashes[job_id]:
                del self._clashes[job_id]
        elif event.kind is EventKind.SUBMIT:
            return self._submit(raw, event, raw.text.partition("\n")[0].partition("host: ")[2].strip())
        elif event.kind is EventKind.EXECUTE:
            self._execute(raw, event, values)
        else:
            _describe_end(event, values)
            self.logs.add(job_id, event)
            if is_final:
                self._submit_hosts.pop(job_id, None)
        return None

    def _submit(self, raw: _Raw, event: Event, host: str) -> Fault | None:
        if self._submit_hosts.setdefault(raw.job_id, host) != host and raw.job_id in self.logs.open:
            self._clashes[raw.job_id] = 2
            del self._submit_hosts[raw.job_id], self.logs.open[raw.job_id]
            cause = "job {}.{} is ambiguous, as two schedds log under its id; import their history instead"
            return Fault(self.name, raw.line, cause.format(*raw.job_id))
        log = self.logs.add(raw.job_id, event)
        assert log is not None
        if node := _NODE.search(raw.text):
            log.dag, log.dag_node = self.dag, text(node[1] or node[2])
        if batch := _BATCH.search(raw.text):
            log.batch = text(re.sub(r"\\(.)", r"\1", batch[1]))
        return None

    def _execute(self, raw: _Raw, event: Event, values: Mapping[str, Any]) -> None:
        address = str(values.get("ExecuteHost", ""))
        found = _ADDRESS.match(address)
        event.host = host_name(values.get("SlotName")) or (found and text(found[1] or found[2] or found[3]))
        if (slot := values.get("ExecuteProps")) is not None:
            event.cores, event.gpus = amount(slot.get("Cpus")), amount(slot.get("GPUs"))
        if raw.code == _NODE_EXECUTES:
            if (nodes := self._parallel.setdefault(raw.job_id, event)) is not event and nodes.cores and event.cores:
                nodes.cores += event.cores
            return
        if (nodes_event := self._parallel.pop(raw.job_id, None)) is not None:
            event.host, event.cores = nodes_event.host, nodes_event.cores
        log = self.logs.add(raw.job_id, event)
        assert log is not None
        # A routed job "executes" on its copy or on nothing, and DAGMan runs inside the schedd.
        log.counted_elsewhere |= bool(_ROUTED_COPY.fullmatch(address))
        log.is_dagman |= "sock=schedd" in address or (address == self._submit_hosts.get(raw.job_id) and "?" in address)


def _describe_end(event: Event, values: Mapping[str, Any]) -> None:
    get = values.get
    if event.kind not in (EventKind.TERMINATE, EventKind.EVICT):
        if event.kind is not EventKind.RELEASE:
            event.reason = text(get("HoldReason") or get("Reason") or get("Message"))
        return
    if event.kind is EventKind.EVICT:
        event.reason = text(get("Reason"))
        event.kind = EventKind.REQUEUE if get("TerminatedAndRequeued") else event.kind
    if event.kind is not EventKind.EVICT:
        if get("TerminatedNormally"):
            event.exit_code = get("ReturnValue")
        else:
            event.exit_signal = get("TerminatedBySignal") or 0
    if usage := _USAGE.match(str(get("RunRemoteUsage"))):
        parts = list(map(int, usage.groups()))
        event.user_cpu_seconds, event.system_cpu_seconds = (
            amount(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
            for days, hours, minutes, seconds in (parts[:4], parts[4:])
        )
    event.cores, event.gpus, event.gpu_usage = amount(get("Cpus")), amount(get("GPUs")), amount(get("GPUsUsage"))
    event.requested_memory_mib, event.resident_mib = amount(get("RequestMemory")), amount(get("MemoryUsage")) or None
