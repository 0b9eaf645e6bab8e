"""A dagman.out. It spans all submissions of a DAG, and has every node's events and scripts, but no CPU times."""

import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec import structs

from condormeter.model.dags.files import DagEvent, DagEventKind
from condormeter.model.runs.evidence import Event, EventKind, JobLog
from condormeter.sources.ad_values import dag_name, text
from condormeter.sources.files.input_file import Assumption, BrokenFileError, Fault, InputFile, LogOptions
from condormeter.sources.files.job_logs import JobId, JobLogs
from condormeter.sources.files.log_dates import DATE, LogClock, lacks_year

SIGNATURE = re.compile(r"(?m)^[^=\n]*(?:\(CONDOR_DAGMAN\) STARTING UP|Event: ULOG_\w+ for (?:HT)?Condor Node )")
NODES_LOG = re.compile(r"Default node log file is: <(.+)>")
_LINE = re.compile(rf"({DATE}) +(?:\([^)]*\) +)*(.*)")
_ID = r"\((-?\d{1,10})\.(-?\d{1,10})(?:\.-?\d+)?\)"
_EVENT = re.compile(rf"Event: ULOG_(\w+) for (?:HT)?Condor Node (\S+) {_ID}(?: \{{({DATE})\}})?")
_RESULT = re.compile(rf"Node \S+ job proc {_ID} (?:completed successfully|failed with (status|signal) (-?\d{{1,10}}))")
_SCRIPT_START = re.compile(r"Running (PRE|POST) script of (?:Node|Job) (\S+)\.\.\.")
_SCRIPT_END = re.compile(
    r"(PRE|POST) Script of (?i:node|job) (\S+) (?:(completed) successfully|failed with status (-?\d{1,10})|died on)"
)
_SUBMITTING = re.compile(r"Submitting (?:HT)?Condor Node (\S+) job")
_SUBMIT_FAILURE = re.compile(r"(?:Job|Node) submit failed after")
_EXIT = re.compile(r"\*+ .* EXITING WITH STATUS (\d{1,3})")
_OWN_ID = re.compile(r"(?:condor_scheduniv_exec\.|Workflow batch-id: <)(\d{1,9})\.")
_BATCH = re.compile(r"Workflow batch-name: <(.+)>")
_SUB_DAG = re.compile(r"Submitting node (\S+) from file \S+\.condor\.sub")
_RESTART_EXIT_CODE = 3
"""DAGMan exits so when the schedd is to start it again."""
_KINDS = {
    "SUBMIT": EventKind.SUBMIT,
    "EXECUTE": EventKind.EXECUTE,
    "EXECUTABLE_ERROR": EventKind.LOSE,
    "JOB_EVICTED": EventKind.EVICT,
    "JOB_TERMINATED": EventKind.TERMINATE,
    "SHADOW_EXCEPTION": EventKind.LOSE,
    "JOB_ABORTED": EventKind.ABORT,
    "JOB_SUSPENDED": EventKind.SUSPEND,
    "JOB_UNSUSPENDED": EventKind.RESUME,
    "JOB_HELD": EventKind.HOLD,
    "JOB_RELEASED": EventKind.RELEASE,
    "JOB_RECONNECT_FAILED": EventKind.LOSE,
}


def read_dagman_log(file: InputFile, options: LogOptions, dag: str) -> Iterator[JobLog | DagEvent | Fault | Assumption]:
    logs = JobLogs(clock := LogClock(options))
    reader, first, last_date = _MessageReader(dag, clock, logs), _LINE.search(file.head()), ""
    try:
        if first and lacks_year(first[1]) and options.year is None:
            dates = (dated[1] for _, line in file.lines() if (dated := _LINE.match(line)))
            clock.guess_first_year(dates, file.path.stat().st_mtime)
        for number, line in file.lines():
            if (dated := _LINE.match(line)) is None:
                continue
            last_date, message = dated.groups()
            if event := _EVENT.match(message):
                # The exit status follows its event, so a job is handed on only when the next event comes.
                yield from logs.take_ended()
                if event[5] is None and line[-1] != "\n":
                    yield Fault(file.name, number, "the last event is incomplete", is_torn_end=True)
                    continue
            try:
                found = reader.read_event(last_date, event) if event else reader.read_message(last_date, message)
            except ValueError:
                yield Fault(file.name, number, "there is no such date; dates are month first")
            else:
                yield from filter(None, [found])
    except BrokenFileError as error:
        yield Fault(file.name, error.line, error.cause)
    with suppress(ValueError):
        clock.time(last_date)
    yield from logs.finish(clock.last_time, reader.dagman_id)
    yield from clock.assumptions()


class _MessageReader:
    def __init__(self, dag: str, clock: LogClock, logs: JobLogs) -> None:
        self.dag, self.clock, self.logs = dag, clock, logs
        self.dagman_id: int | None = None
        self._batch: str | None = None
        self._sub_dag_nodes: set[str] = set()
        self._last_event: tuple[JobId, Event] | None = None
        self._submitted_node = ""
        self._script_start_times: dict[tuple[str, str], int] = {}
        self._post_script_end_times: dict[str, int] = {}

    def read_event(self, date: str, found: re.Match[str]) -> DagEvent | None:
        name, node, job_id, own_date = found[1], found[2], (int(found[3]), int(found[4])), found[5]
        # In recovery DAGMan reads old events again, and old releases give them no time of their own.
        if own_date is None and "[recovery mode]" in found.string:
            return None
        time = self.clock.time(own_date or date)
        if name == "POST_SCRIPT_TERMINATED":
            self._post_script_end_times[node] = time
        elif name == "PRESKIP":
            return self._dag_event(DagEventKind.PRE_SKIP, node, time, time)
        elif job_id[0] <= 0:  # DAGMan logs a node that needs no job under cluster 0.
            return self._dag_event(DagEventKind.NOOP, node, time, time) if name == "SUBMIT" else None
        elif name in _KINDS and 0 <= job_id[1] < 2**31 and job_id[0] < 2**31:
            self._last_event = job_id, Event(time, _KINDS[name])
            if log := self.logs.add(*self._last_event):
                log.dag, log.dag_node, log.dagman_id, log.batch = self.dag, text(node), self.dagman_id, self._batch
                log.is_dagman, log.is_dated_late = node in self._sub_dag_nodes, own_date is None
        return None

    def read_message(self, date: str, message: str) -> DagEvent | None:
        if found := _RESULT.match(message):
            self._set_exit((int(found[1]), int(found[2])), found[3], max(-(2**32), min(2**32, int(found[4] or 0))))
        elif found := _SUBMITTING.match(message):
            self._submitted_node = found[1]
        elif found := _SCRIPT_START.match(message):
            self._script_start_times.setdefault((found[1], found[2]), self.clock.time(date))
        elif found := _SCRIPT_END.match(message):
            return self._end_script(date, found)
        elif _SUBMIT_FAILURE.match(message) and self._submitted_node:
            time = self.clock.time(date)
            return self._dag_event(DagEventKind.SUBMIT_FAILURE, self._submitted_node, time, time, -1)
        elif (found := _EXIT.match(message)) and int(found[1]) != _RESTART_EXIT_CODE:
            time = self.clock.time(date)
            return self._dag_event(DagEventKind.EXIT, "", time, time, int(found[1]))
        elif "STARTING UP" in message:
            self.dagman_id = int(found[1]) if (found := _OWN_ID.search(message)) else None
            self._script_start_times.clear()
        elif found := _OWN_ID.match(message):
            self.dagman_id = self.dagman_id or int(found[1])
        elif found := _BATCH.match(message):
            self._batch = text(found[1])
        elif found := _SUB_DAG.match(message):
            self._sub_dag_nodes.add(found[1])
        elif found := NODES_LOG.match(message):
            self.dag = dag_name(found[1]) or self.dag
        return None

    def _end_script(self, date: str, found: re.Match[str]) -> DagEvent | None:
        which, node, has_completed, status = found.groups()
        # A POST script's end has the time of its event, as in the nodes log.
        end_time = self.clock.time(date) if which == "PRE" else self._post_script_end_times.pop(node, None)
        if end_time is None:
            return None
        start_time = min(end_time, self._script_start_times.pop((which, node), end_time))
        kind = DagEventKind.PRE_SCRIPT if which == "PRE" else DagEventKind.POST_SCRIPT
        return self._dag_event(kind, node, start_time, end_time, 0 if has_completed else int(status or -1))

    def _dag_event(self, kind: DagEventKind, node: str, start_time: int, end_time: int, exit_code: int = 0) -> DagEvent:
        options = self.logs.options
        origin = {"dagman_id": self.dagman_id, "batch": self._batch, "schedd": options.schedd, "owner": options.owner}
        return structs.replace(DagEvent(self.dag, kind, text(node) or "", start_time, end_time, exit_code), **origin)

    def _set_exit(self, job_id: JobId, failure: str | None, number: int) -> None:
        if self._last_event is not None and self._last_event[0] == job_id:
            event = self._last_event[1]
            if event.kind is EventKind.TERMINATE:
                event.exit_code, event.exit_signal = (None, number) if failure == "signal" else (number, None)
