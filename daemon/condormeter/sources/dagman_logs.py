"""A dagman.out. It spans all submissions of a DAG, and has every node's events but no CPU figures."""

import re
from collections.abc import Iterator
from contextlib import suppress

from condormeter.model.evidence import Event, EventKind, JobLog
from condormeter.sources.ads import dag_name, text
from condormeter.sources.input_file import Assumption, BrokenFileError, Fault, InputFile, LogOptions
from condormeter.sources.job_logs import JobLogs
from condormeter.sources.log_dates import DATE, LogClock, lacks_year

SIGNATURE = re.compile(r"\(CONDOR_DAGMAN\) STARTING UP|Event: ULOG_\w+ for (?:HT)?Condor Node ")
NODES_LOG = re.compile(r"Default node log file is: <(.+)>")
_LINE = re.compile(rf"({DATE}) +(?:\([^)]*\) +)*(.*)")
_ID = r"\((\d{1,9})\.(\d{1,9})(?:\.\d+)?\)"
_EVENT = re.compile(rf"Event: ULOG_(\w+) for (?:HT)?Condor Node (\S+) {_ID}(?: \{{({DATE})\}})?")
_RESULT = re.compile(rf"Node \S+ job proc {_ID} (?:completed successfully|failed with (status|signal) (-?\d{{1,9}}))")
_OWN_ID = re.compile(r"(?:condor_scheduniv_exec\.|Workflow batch-id: <)(\d{1,9})\.")
_BATCH = re.compile(r"Workflow batch-name: <(.+)>")
_SUB_DAG = re.compile(r"Submitting node (\S+) from file \S+\.condor\.sub")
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


def read_dagman_log(file: InputFile, options: LogOptions, dag: str) -> Iterator[JobLog | Fault | Assumption]:
    clock, logs = LogClock(options), JobLogs(options)
    first = _LINE.search(file.head())
    dagman_id = batch = last_date = None
    sub_dag_nodes: set[str] = set()
    last_event: tuple[tuple[int, int], Event] | None = None
    try:
        if first and lacks_year(first[1]) and options.year is None:
            dates = (dated[1] for _, line in file.lines() if (dated := _LINE.match(line)))
            clock.guess_first_year(dates, file.path.stat().st_mtime)
        for number, line in file.lines():
            if (dated := _LINE.match(line)) is None:
                continue
            last_date, message = dated.groups()
            if found := _EVENT.match(message):
                # The exit status follows its event, so a job is handed on only when the next event comes.
                yield from logs.take_ended()
                # In recovery DAGMan reads old events again, and old releases give them no time of their own.
                if found[1] not in _KINDS or (found[5] is None and "[recovery mode]" in message):
                    continue
                if found[5] is None and line[-1] != "\n":
                    yield Fault(file.name, number, "the last event is incomplete", is_torn_end=True)
                    continue
                try:
                    event = Event(clock.time(found[5] or dated[1]), _KINDS[found[1]])
                except ValueError:
                    yield Fault(file.name, number, "there is no such date; dates are month first")
                    continue
                last_event = (int(found[3]), int(found[4])), event
                if log := logs.add(*last_event):
                    log.dag, log.dag_node, log.dagman_id, log.batch = dag, text(found[2]), dagman_id, batch
                    log.is_dagman = found[2] in sub_dag_nodes
            elif found := _RESULT.match(message):
                if last_event and last_event[0] == (int(found[1]), int(found[2])):
                    _set_exit(last_event[1], found[3], int(found[4] or 0))
            elif "STARTING UP" in message:
                dagman_id = int(found[1]) if (found := _OWN_ID.search(message)) else None
            elif found := _OWN_ID.match(message):
                dagman_id = dagman_id or int(found[1])
            elif found := _BATCH.match(message):
                batch = text(found[1])
            elif found := _SUB_DAG.match(message):
                sub_dag_nodes.add(found[1])
            elif found := NODES_LOG.match(message):
                dag = dag_name(found[1]) or dag
    except BrokenFileError as error:
        yield Fault(file.name, error.line, error.cause)
    with suppress(ValueError):
        clock.time(last_date or "")
    yield from logs.finish(clock.last_time, dagman_id)
    yield from clock.assumptions()


def _set_exit(event: Event, failure: str | None, number: int) -> None:
    if event.kind is EventKind.TERMINATE:
        event.exit_code, event.exit_signal = (None, number) if failure == "signal" else (number, None)
