"""Job event logs, the global event log and DAG node logs, as one log for each job."""

import re
from collections.abc import Callable, Iterator, Mapping

from condormeter.model.dags.files import DagEvent, DagEventKind
from condormeter.model.runs.causes import RECONNECT_FAILED
from condormeter.model.runs.evidence import EVENT_FACTS, Event, EventKind, JobLog
from condormeter.sources.ad_values import amount, host_name, reason_text, size_bytes, text
from condormeter.sources.files.input_file import Assumption, Fault, InputFile, LogOptions
from condormeter.sources.files.job_logs import EventCode, JobId, JobLogs, LoggedEvent
from condormeter.sources.files.log_dates import LogClock

_KINDS = {
    EventCode.SUBMIT: EventKind.SUBMIT,
    EventCode.EXECUTE: EventKind.EXECUTE,
    EventCode.NODE_EXECUTE: EventKind.EXECUTE,
    EventCode.EXECUTABLE_ERROR: EventKind.LOSE,
    EventCode.EVICTED: EventKind.EVICT,
    EventCode.TERMINATED: EventKind.TERMINATE,
    EventCode.SHADOW_EXCEPTION: EventKind.LOSE,
    EventCode.ABORTED: EventKind.ABORT,
    EventCode.SUSPENDED: EventKind.SUSPEND,
    EventCode.UNSUSPENDED: EventKind.RESUME,
    EventCode.HELD: EventKind.HOLD,
    EventCode.RELEASED: EventKind.RELEASE,
    EventCode.RECONNECT_FAILED: EventKind.LOSE,
}
_DAG_KINDS = {
    EventCode.SUBMIT: DagEventKind.NOOP,
    EventCode.POST_SCRIPT_TERMINATED: DagEventKind.POST_SCRIPT,
    EventCode.PRE_SKIP: DagEventKind.PRE_SKIP,
}
_TRANSFER_KINDS = {
    **dict.fromkeys((1, 2), EventKind.INPUT_STARTS),
    3: EventKind.INPUT_ENDS,
    **dict.fromkeys((4, 5), EventKind.OUTPUT_STARTS),
    6: EventKind.OUTPUT_ENDS,
}
"""By the event's Type: queued, started and finished, for input and then for output."""
_FINAL_CODES = (EventCode.TERMINATED, EventCode.ABORTED)
_EXECUTE_CODES = (EventCode.EXECUTE, EventCode.NODE_EXECUTE)
_FIELDS_BY_TABLE_NAME = {"cpus": "cores", "gpus": "gpus", "cpususage": "used_cores"} | {
    fact.field: fact.field for fact in EVENT_FACTS.values()
}
_CODES = re.compile(r"\bCode (\d{1,9}) Subcode (-?\d{1,9})")
_USAGE = re.compile(r"Usr (\d+) (\d+):(\d+):(\d+), Sys (\d+) (\d+):(\d+):(\d+)")
_ADDRESS = re.compile(r"<(?:.*[?&]alias=([^&>]+)|\[([^\]]+)\]|([^:>]+))")
_RETURN_VALUE = re.compile(r"\(return value (-\d{1,10})\)")
_SLOT_IN_ERROR = re.compile(r"Error from (?:starter on )?(\S+@[^\s:]+)")
_ROUTED_COPY = re.compile(r"(\d+\.\d+)?\s*")
_NODE = re.compile(r'DAG Node: (.+)|DAGNodeName = "([^"]+)"')
_BATCH = re.compile(r'JobBatchName = "((?:[^"\\]|\\.)*)"')

_Form = Callable[[InputFile, LogClock], Iterator[LoggedEvent | Fault]]


def read_event_log(
    file: InputFile, options: LogOptions, dag: str, read_events: _Form
) -> Iterator[JobLog | DagEvent | Fault | Assumption]:
    logs = JobLogs(clock := LogClock(options))
    sorter = _EventSorter(file.name, logs, dag)
    for event in read_events(file, clock):
        if found := event if isinstance(event, Fault) else sorter.add(event):
            yield found
        yield from logs.take_ended()
    yield from logs.finish(clock.last_time)
    yield from clock.assumptions()


class _EventSorter:
    """Puts each event into its job's log."""

    def __init__(self, name: str, logs: JobLogs, dag: str) -> None:
        self.name, self.logs, self.dag = name, logs, dag
        self._submit_hosts: dict[JobId, str] = {}
        self._parallel: dict[JobId, Event] = {}
        """The first node's execute event, with the cores of all nodes so far."""
        self._ended_cores: dict[JobId, float] = {}
        self._clashes: dict[JobId, int] = {}
        """Ids that several schedds use at once in one log, with the number of those jobs that have not ended."""

    def add(self, logged: LoggedEvent) -> Fault | DagEvent | None:
        job_id, code = logged.job_id, logged.code
        # DAGMan logs a node that needs no job under cluster 0.
        is_job = job_id[0] > 0 and 0 <= job_id[1] < 2**31 and job_id[0] < 2**31
        if code in _DAG_KINDS and (code is not EventCode.SUBMIT or not is_job):
            return self._dag_event(logged)
        if not is_job:
            return None
        is_final = code in _FINAL_CODES
        if job_id in self._clashes:
            self._clashes[job_id] += (code is EventCode.SUBMIT) - is_final
            if not self._clashes[job_id]:
                del self._clashes[job_id]
        elif code is EventCode.SUBMIT:
            return self._submit(logged)
        elif code in _EXECUTE_CODES:
            self._execute(logged)
        elif code is EventCode.NODE_TERMINATED:
            self._ended_cores[job_id] = self._ended_cores.get(job_id, 0) + logged.table.get("cpus", 0)
        elif code is EventCode.JOB_AD_INFORMATION:
            self._name_job(logged)
        elif code is EventCode.IMAGE_SIZE:
            self.logs.add_memory_update(job_id, logged.time, logged.table.get("memoryusage", 0))
        elif code is EventCode.FILE_TRANSFER:
            if job_id in self.logs.open and (kind := _TRANSFER_KINDS.get(_code(logged.values.get("Type")) or 0)):
                self.logs.add(job_id, Event(logged.time, kind))
        else:
            event = _end_event(logged)
            event.cores = amount(self._ended_cores.pop(job_id, None)) or event.cores
            self.logs.add(job_id, event)
            if is_final:
                self._submit_hosts.pop(job_id, None)
        return None

    def _dag_event(self, logged: LoggedEvent) -> DagEvent | None:
        if (node := _node_name(logged)) is None:
            return None
        exit_code = 0
        if logged.code is EventCode.POST_SCRIPT_TERMINATED:
            exit_code = _exit_code(logged) if logged.values.get("TerminatedNormally") else -1
        kind, options = _DAG_KINDS[logged.code], self.logs.options
        return DagEvent(
            self.dag, kind, node, logged.time, logged.time, exit_code, schedd=options.schedd, owner=options.owner
        )

    def _submit(self, logged: LoggedEvent) -> Fault | None:
        job_id, host = logged.job_id, str(logged.values.get("SubmitHost", ""))
        if self._submit_hosts.setdefault(job_id, host) != host and job_id in self.logs.open:
            self._clashes[job_id] = 2
            del self._submit_hosts[job_id], self.logs.open[job_id]
            cause = "job {}.{} is ambiguous, as two schedds log under its id; import their history instead"
            return Fault(self.name, logged.line, cause.format(*job_id))
        log = self.logs.add(job_id, Event(logged.time, EventKind.SUBMIT))
        assert log is not None
        if node := _node_name(logged):
            log.dag, log.dag_node = self.dag, node
        if batch := _BATCH.search(logged.notes):
            log.batch = text(re.sub(r"\\(.)", r"\1", batch[1]))
        return None

    def _execute(self, logged: LoggedEvent) -> None:
        job_id, values, event = logged.job_id, logged.values, Event(logged.time, EventKind.EXECUTE)
        address = values.get("ExecuteHost")
        found = _ADDRESS.match(str(address))
        event.host = host_name(values.get("SlotName")) or (found and text(found[1] or found[2] or found[3]))
        if isinstance(slot := values.get("ExecuteProps"), Mapping):
            event.cores, event.gpus = amount(slot.get("Cpus")), amount(slot.get("GPUs"))
            setattr(event, EVENT_FACTS["allocated_memory_bytes"].field, amount(slot.get("Memory")))
        if logged.code is EventCode.NODE_EXECUTE:
            if (nodes := self._parallel.setdefault(job_id, event)) is not event and nodes.cores and event.cores:
                nodes.cores += event.cores
            return
        if (nodes_event := self._parallel.pop(job_id, None)) is not None:
            event.host, event.cores = nodes_event.host, nodes_event.cores
        log = self.logs.add(job_id, event)
        assert log is not None
        log.is_parallel |= nodes_event is not None
        if address is None and logged.notes.rstrip().endswith("on host:"):
            address = ""  # HTCondor's parser leaves an empty host out.
        if isinstance(address, str):
            # A routed job "executes" on its copy or on nothing, and DAGMan runs inside the schedd.
            log.counted_elsewhere |= bool(_ROUTED_COPY.fullmatch(address))
            log.is_dagman |= "sock=schedd" in address or (address == self._submit_hosts.get(job_id) and "?" in address)

    def _name_job(self, logged: LoggedEvent) -> None:
        """Take the job's names from the attributes that a site or an owner has HTCondor log beside an event."""
        if (log := self.logs.open.get(logged.job_id)) is not None:
            log.owner = log.owner or text(logged.values.get("Owner"))
            log.schedd = log.schedd or text((text(logged.values.get("GlobalJobId")) or "").partition("#")[0])


def _node_name(logged: LoggedEvent) -> str | None:
    found = _NODE.search(logged.notes)
    return text(found[1] or found[2]) if found else None


def _end_event(logged: LoggedEvent) -> Event:
    event, get = Event(logged.time, _KINDS[logged.code]), logged.values.get
    if event.kind not in (EventKind.TERMINATE, EventKind.EVICT):
        if event.kind is not EventKind.RELEASE:
            event.reason = reason_text(get("HoldReason") or get("Reason") or get("Message"))
        if event.kind is EventKind.LOSE:  # An attempt that never executed names its host nowhere else.
            named = _SLOT_IN_ERROR.match(event.reason or "")
            event.host = host_name(get("StartdName") or (named and named[1]))
            event.reason_code = RECONNECT_FAILED if logged.code is EventCode.RECONNECT_FAILED else None
        if event.kind is EventKind.HOLD and (code := _code(get("HoldReasonCode"))):
            event.reason_code, event.reason_subcode = code, _code(get("HoldReasonSubCode"))
        return event
    if event.kind is EventKind.EVICT:
        event.reason = reason_text(get("Reason"))
        if codes := _CODES.search(logged.notes.partition("\n")[0]):
            event.reason_code, event.reason_subcode = int(codes[1]) or None, int(codes[2])
        elif code := _code(get("ReasonCode")):
            event.reason_code, event.reason_subcode = code, _code(get("ReasonSubCode"))
        event.kind = EventKind.REQUEUE if get("TerminatedAndRequeued") else event.kind
    if event.kind is not EventKind.EVICT:
        if get("TerminatedNormally"):
            event.exit_code = _exit_code(logged)
        else:
            event.exit_signal = _code(get("TerminatedBySignal")) or 0
    if usage := _USAGE.match(str(get("RunRemoteUsage"))):
        user_seconds, system_seconds = _seconds(*usage.group(1, 2, 3, 4)), _seconds(*usage.group(5, 6, 7, 8))
        if user_seconds is not None and system_seconds is not None:
            event.user_cpu_seconds, event.system_cpu_seconds = user_seconds, system_seconds
    event.input_bytes, event.output_bytes = size_bytes(get("ReceivedBytes")), size_bytes(get("SentBytes"))
    for name, value in logged.table.items():
        if field := _FIELDS_BY_TABLE_NAME.get(name):
            setattr(event, field, amount(value))
    return event


def _exit_code(logged: LoggedEvent) -> int:
    """HTCondor leaves a negative code, as from a crash on Windows, out of an event's ad. Only a text log has it."""
    if (code := _code(logged.values.get("ReturnValue"))) is not None:
        return code
    written = _RETURN_VALUE.search(logged.notes)
    return (written and _code(int(written[1]))) or -1


def _seconds(days: str, hours: str, minutes: str, seconds: str) -> float | None:
    return amount(((int(days) * 24 + int(hours)) * 60 + int(minutes)) * 60 + int(seconds))


def _code(value: object) -> int | None:
    return value if type(value) is int and abs(value) <= 2**32 else None
