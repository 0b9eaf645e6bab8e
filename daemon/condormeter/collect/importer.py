"""Bring files into a ledger."""

import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from msgspec import Struct, structs

from condormeter.collect.daemons import note_daemons
from condormeter.errors import CondormeterError
from condormeter.ledger.dags import save_dag_events, save_dag_file
from condormeter.ledger.database import BULK_JOBS, Ledger
from condormeter.ledger.directory import running_daemon
from condormeter.ledger.gauges import note_slots, sole_pool
from condormeter.ledger.recorder import Recorder
from condormeter.ledger.rollups.refreshing import add_to_rollups, refresh_rollups
from condormeter.ledger.schedds import QUEUE_TIME, SCHEDD_VERSION, close_gaps, open_gaps, pools_by_schedd
from condormeter.model.daemons import DaemonStatus
from condormeter.model.dags.files import DagEvent, DagFile
from condormeter.model.diagnosis.requests import parse_version
from condormeter.model.planning.slots import machines_of, pool_capacity
from condormeter.model.runs.evidence import JobLog, Observation
from condormeter.model.runs.gaps import GapCoverage
from condormeter.model.units import MIB
from condormeter.settings.sections import CondorSettings, Settings
from condormeter.sources.files.input_file import Assumption, Fault, LogOptions
from condormeter.sources.files.reader import (
    Batch,
    EndOfFile,
    Input,
    ScheddVersion,
    SlotReading,
    dag_file_beside,
    read_batches,
)
from condormeter.sources.pool.collector import local_pool
from condormeter.sources.pool.workers import Workers

_MAX_SHOWN_FAULTS = 100
_WORTH_A_WORKER_BYTES = 2 * MIB
_RECORDS_TO_ADD_UP = 10_000


class ImportSummary(Struct):
    files: int = 0
    records: int = 0
    changed_jobs: int = 0
    lost_records: int = 0
    """Or whole files."""
    filled_gaps: int = 0


class Importer:
    def __init__(
        self, ledger: Ledger, settings: Settings, log_options: LogOptions, warn: Callable[[str], None]
    ) -> None:
        self.ledger, self.settings, self.log_options, self.warn = ledger, settings, log_options, warn
        self.summary = ImportSummary()
        self._recorder = Recorder(ledger, settings.reconciling)
        # However its collector is spelt today, a ledger's only pool is the one that its files are about.
        self._pool = settings.pool_name or sole_pool(ledger) or next(iter(settings.pools), None) or local_pool()
        self._gaps = GapCoverage(open_gaps(ledger))
        self._changed = bytearray()
        """A byte for each evidence id, since a job may come in many batches and a set of millions would be large."""
        self._slots: list[SlotReading] = []
        self._daemons: list[DaemonStatus] = []
        self._said: set[str] = set()
        self._versions: defaultdict[str, set[str]] = defaultdict(set)

    def run(self, paths: list[Path], on_progress: Callable[[int, int], None]) -> ImportSummary:
        """Import the files. `on_progress` takes the bytes done and the bytes in all."""
        known_schedds = frozenset(pools_by_schedd(self.ledger))
        options = structs.replace(self.settings.ad_options, known_schedds=known_schedds)
        with ExitStack() as cleanup:
            inputs = tuple(input_file for path in paths for input_file in _expand(path, cleanup))
            total_bytes = sum(input_file.size_bytes for input_file in inputs)
            batches = read_batches(inputs, options, self.log_options)
            if total_bytes > _WORTH_A_WORKER_BYTES:
                workers = cleanup.enter_context(Workers(CondorSettings(timeout_seconds=3600)))
                batches = workers.call(read_batches, inputs, options, self.log_options)
            # SQLite adds up what has been recorded while Python works out the next jobs.
            thread, adding = cleanup.enter_context(ThreadPoolExecutor(1)), list[Future[None]]()
            for batch in batches:
                self._take(batch)
                on_progress(batch.done_bytes, total_bytes)
                if self.summary.records > _RECORDS_TO_ADD_UP * (len(adding) + 1) and all(map(Future.done, adding)):
                    adding.append(thread.submit(add_to_rollups, self.ledger))
        for added in adding:
            added.result()
        self._recorder.settle_unpolled()
        # A job has the version that it was submitted with. A poll knows better.
        for schedd in (self._versions.keys() & pools_by_schedd(self.ledger).keys()) - QUEUE_TIME.by_name(
            self.ledger
        ).keys():
            texts = [SCHEDD_VERSION.get(self.ledger, schedd), *self._versions[schedd]]
            SCHEDD_VERSION.put(self.ledger, max(texts, key=lambda text: parse_version(text) or ()), schedd)
        # Beside polls, the daemons that a file lacks would seem to have vanished.
        if self._daemons and self.ledger.is_scratch:
            time = max(status.heard_time or 0 for status in self._daemons)
            note_daemons(self.ledger, self._pool or "none", self._daemons, time, self.settings.alerts)
        refresh_rollups(self.ledger)
        if filled := self._gaps.filled():
            close_gaps(self.ledger, filled)
        self.summary.filled_gaps, self.summary.changed_jobs = len(filled), self._changed.count(1)
        if not self.summary.files:
            raise CondormeterError(f"no file of HTCondor's could be read in {', '.join(map(str, paths))}")
        return self.summary

    def _take(self, batch: Batch) -> None:
        by_job: defaultdict[tuple[int, int], list[Observation | JobLog]] = defaultdict(list)
        dag_events: list[DagEvent] = []
        for item in batch.items:
            if isinstance(item, Observation | JobLog):
                by_job[item.cluster, item.proc].append(item)
            elif isinstance(item, SlotReading):
                self._slots.append(item)
            elif isinstance(item, DaemonStatus):
                self._daemons.append(item)
            elif isinstance(item, ScheddVersion):
                self._versions[item.schedd].add(item.text)
            elif isinstance(item, DagFile):
                save_dag_file(self.ledger, item)
            elif isinstance(item, DagEvent):
                dag_events.append(item)
            elif isinstance(item, Assumption):
                self._say_once(item.text)
            elif isinstance(item, Fault):
                (self.warn if item.is_torn_end else self._lose)(str(item))
            else:
                self._end_file(item)
        if dag_events:
            save_dag_events(self.ledger, dag_events)
        jobs = list(by_job.values())
        # A daemon must not wait long for its turn. Without one, larger transactions are faster.
        step = BULK_JOBS if running_daemon(self.ledger.state_dir) else len(jobs) + 1
        for first in range(0, len(jobs), step):
            self._record(list(chain.from_iterable(jobs[first : first + step])))
            self.ledger.give_way()

    def _record(self, items: list[Observation | JobLog]) -> None:
        ads = [item for item in items if isinstance(item, Observation)]
        logs = [log for log in items if isinstance(log, JobLog)]
        recorded = self._recorder.record(ads, logs, pool=self._pool)
        self._gaps.note(ads)
        self.summary.records += len(items)
        self._changed += bytes(
            max(0, max(recorded.changed_ids + recorded.merged_ids, default=0) + 1 - len(self._changed))
        )
        for ids, has_changed in ((recorded.changed_ids, 1), (recorded.merged_ids, 0)):
            for evidence_id in ids:
                self._changed[evidence_id] = has_changed
        for job_id in recorded.ambiguous_job_ids:
            self._lose(f"job {job_id} of a log is ambiguous, as it fits jobs of several schedds; give --log-schedd")
        for job_id in recorded.unreadable_job_ids:
            self._lose(f"job {job_id} could not be worked out, which is a fault of condormeter's; please report it")
        if recorded.pruned_records:
            self._say_once("Records older than what the ledger has pruned were left out, lest they count twice.")

    def _end_file(self, end: EndOfFile) -> None:
        if end.error:
            self._lose(end.error)
        else:
            self.summary.files += 1
        if self._slots:
            capacity = pool_capacity((slot.slot for slot in self._slots), self.settings.condor.usable_memory_mib * MIB)
            note_slots(
                self.ledger,
                self._pool or "none",
                max(slot.time for slot in self._slots),
                capacity,
                machines_of(slot.slot for slot in self._slots),
            )
            self._slots.clear()

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.warn(message)

    def _lose(self, message: str) -> None:
        self.summary.lost_records += 1
        if self.summary.lost_records <= _MAX_SHOWN_FAULTS:
            self.warn(message)


def _expand(path: Path, cleanup: ExitStack) -> Iterator[Input]:
    def found(file: Path, *, is_named: bool = False, name: str | None = None) -> Input:
        return Input(file, name or str(file), file.stat().st_size, is_named)

    if path.is_dir():
        yield from (found(file) for file in sorted(path.rglob("*")) if file.is_file())
    elif path.is_file() and not (path.is_relative_to("/dev/fd") or path == Path("/dev/stdin")):
        yield found(path, is_named=True)
        if (dag_file := dag_file_beside(path)).suffix == ".dag" and dag_file != path and dag_file.is_file():
            yield found(dag_file)
        elif path.suffix == ".dag":
            logs = (Path(f"{path}{suffix}") for suffix in (".dagman.out", ".nodes.log"))
            yield from (found(log) for log in logs if log.is_file())
    elif str(path) == "-" or path.exists():
        # A log without years is read twice, which a pipe does not allow.
        copy = cleanup.enter_context(tempfile.NamedTemporaryFile(prefix="condormeter-"))  # noqa: SIM115
        shutil.copyfileobj(sys.stdin.buffer if str(path) == "-" else cleanup.enter_context(path.open("rb")), copy)
        copy.flush()
        yield found(Path(copy.name), is_named=True, name="standard input" if str(path) == "-" else str(path))
    else:
        raise CondormeterError(f"there is no file or directory {path}")
