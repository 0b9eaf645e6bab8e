"""Bring files into a ledger."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from msgspec import Struct, structs

from condormeter.config import CondorSettings, Settings
from condormeter.errors import CondormeterError
from condormeter.ledger import dags, gaps, gauges
from condormeter.ledger.database import Ledger
from condormeter.ledger.recorder import Recorder
from condormeter.model.evidence import JobLog, Observation, Source
from condormeter.model.records import MIB
from condormeter.model.totals import pool_capacity
from condormeter.model.workflows import DagLayout
from condormeter.service.workers import Workers
from condormeter.sources.collector import local_pool
from condormeter.sources.file_batches import Batch, EndOfFile, Input, read_batches
from condormeter.sources.files import SlotReading, dag_file_beside
from condormeter.sources.input_file import Assumption, Fault, LogOptions

_MAX_SHOWN_FAULTS = 100
_WORTH_A_WORKER_BYTES = 2 * MIB
_HISTORY_KINDS = {Source.HISTORY: "history", Source.EPOCH: "epochs"}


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
        self._recorder = Recorder(ledger, settings.rules)
        self._pool = settings.pool_name or next(iter(settings.pools), None) or local_pool()
        self._gaps = gaps.GapWatch(ledger)
        self._slots: list[SlotReading] = []
        self._said: set[str] = set()

    def run(self, paths: list[Path], on_progress: Callable[[int, int], None]) -> ImportSummary:
        """`on_progress` takes the bytes done and the bytes in all."""
        known_schedds = frozenset(name for (name,) in self.ledger.rows("SELECT name FROM schedds"))
        options = structs.replace(self.settings.ad_options, known_schedds=known_schedds)
        with ExitStack() as cleanup:
            inputs = tuple(each for path in paths for each in _expand(path, cleanup))
            total_bytes = sum(each.size_bytes for each in inputs)
            batches = read_batches(inputs, options, self.log_options)
            if total_bytes > _WORTH_A_WORKER_BYTES:
                workers = cleanup.enter_context(Workers(CondorSettings(timeout_seconds=3600)))
                batches = workers.call(read_batches, inputs, options, self.log_options)
            for batch in batches:
                self._take(batch)
                on_progress(batch.done_bytes, total_bytes)
        self._recorder.settle_all()
        self.summary.filled_gaps = self._gaps.close_filled()
        if not self.summary.files:
            raise CondormeterError(f"no file of HTCondor's could be read in {', '.join(map(str, paths))}")
        return self.summary

    def _take(self, batch: Batch) -> None:
        ads, logs = [], []
        for item in batch.items:
            if isinstance(item, Observation):
                ads.append(item)
                if (kind := _HISTORY_KINDS.get(item.source)) and item.seen_time:
                    self._gaps.note(item.schedd, kind, item.seen_time)
            elif isinstance(item, JobLog):
                logs.append(item)
            elif isinstance(item, SlotReading):
                self._slots.append(item)
            elif isinstance(item, DagLayout):
                dags.save_layout(self.ledger, item)
            elif isinstance(item, Assumption):
                self._say_once(item.text)
            elif isinstance(item, Fault):
                (self.warn if item.is_torn_end else self._lose)(str(item))
            else:
                self._end_file(item)
        recorded = self._recorder.record(ads, logs, pool=self._pool)
        self.summary.records += len(ads) + len(logs)
        self.summary.changed_jobs += recorded.changed_jobs
        for job_id in recorded.ambiguous_job_ids:
            self._lose(f"job {job_id} of a log is ambiguous, as it fits jobs of several schedds; give --log-schedd")
        if recorded.pruned_records:
            self._say_once("Records older than what the ledger has pruned were left out, lest they count twice.")

    def _end_file(self, end: EndOfFile) -> None:
        if end.error:
            self._lose(end.error)
        else:
            self.summary.files += 1
        if self._slots:
            capacity = pool_capacity((each.slot for each in self._slots), self.settings.condor.usable_memory_mib * MIB)
            gauges.note_slots(self.ledger, self._pool or "none", max(each.time for each in self._slots), capacity)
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
        yield from (found(each) for each in sorted(path.rglob("*")) if each.is_file())
    elif path.is_file() and not path.is_relative_to("/dev"):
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
