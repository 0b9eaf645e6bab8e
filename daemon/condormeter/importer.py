"""Bring files into a ledger."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec import Struct, structs

from condormeter.config import Settings
from condormeter.errors import CondormeterError
from condormeter.ledger import gaps, gauges
from condormeter.ledger.database import Ledger
from condormeter.ledger.recorder import Recorder
from condormeter.model.evidence import JobLog, Observation, Source
from condormeter.model.records import MIB
from condormeter.model.totals import pool_capacity
from condormeter.model.workflows import DagLayout
from condormeter.sources.collector import local_pool
from condormeter.sources.files import FileReader, Item, SlotReading, UnknownFileError, dag_file_beside
from condormeter.sources.input_file import Assumption, Fault, LogOptions

_BATCH_RECORDS = 2500
_MAX_SHOWN_FAULTS = 100
_MAX_FILES_PEEKED = 200
_HISTORY_KINDS = {Source.HISTORY: "history", Source.EPOCH: "epochs"}


class ImportSummary(Struct):
    files: int = 0
    records: int = 0
    changed_jobs: int = 0
    lost_records: int = 0
    """Or whole files."""
    filled_gaps: int = 0
    layouts: list[DagLayout] = []


class _Input(Struct):
    path: Path
    name: str
    is_named: bool
    """By the user, and not merely found in a directory."""


class Importer:
    def __init__(
        self, ledger: Ledger, settings: Settings, log_options: LogOptions, warn: Callable[[str], None]
    ) -> None:
        self.ledger, self.settings, self.warn = ledger, settings, warn
        self.summary = ImportSummary()
        self._recorder = Recorder(ledger, settings.rules)
        known_schedds = frozenset(name for (name,) in ledger.rows("SELECT name FROM schedds"))
        self._reader = FileReader(structs.replace(settings.ad_options, known_schedds=known_schedds), log_options)
        self._pool = settings.pool_name or next(iter(settings.pools), None) or local_pool()
        self._ads: list[Observation] = []
        self._logs: list[JobLog] = []
        self._slots: list[SlotReading] = []
        self._said: set[str] = set()
        self._gaps = gaps.GapWatch(ledger)

    def run(self, paths: list[Path], on_progress: Callable[[int, int], None]) -> ImportSummary:
        """`on_progress` takes the bytes done and the bytes in all."""
        with ExitStack() as cleanup:
            inputs = [each for path in paths for each in _expand(path, cleanup)]
            for each in inputs[:_MAX_FILES_PEEKED]:
                with suppress(OSError):
                    self._reader.learn_schedds(each.path)
            sizes = [each.path.stat().st_size for each in inputs]
            done_bytes, total_bytes = 0, sum(sizes)
            for each, size_bytes in zip(inputs, sizes, strict=True):
                self._read(each, lambda position, before=done_bytes: on_progress(before + position, total_bytes))  # type: ignore[misc]
                done_bytes += size_bytes
                on_progress(done_bytes, total_bytes)
        self._flush()
        self._recorder.settle_all()
        self.summary.filled_gaps = self._gaps.close_filled()
        if not self.summary.files:
            raise CondormeterError(f"no file of HTCondor's could be read in {', '.join(map(str, paths))}")
        return self.summary

    def _read(self, each: _Input, on_progress: Callable[[int], None]) -> None:
        try:
            for item in self._reader.read(each.path, each.name, on_progress):
                self._take(item)
        except UnknownFileError as error:
            if each.is_named:
                self._lose(str(error))
        except OSError as error:
            self._lose(f"cannot read {each.name}: {error.strerror}")
        else:
            self.summary.files += 1
        if self._slots:
            capacity = pool_capacity((each.slot for each in self._slots), self.settings.condor.usable_memory_mib * MIB)
            gauges.note_slots(self.ledger, self._pool or "none", max(each.time for each in self._slots), capacity)
            self._slots.clear()

    def _take(self, item: Item) -> None:
        if isinstance(item, Observation):
            self._ads.append(item)
            if (kind := _HISTORY_KINDS.get(item.source)) and item.seen_time:
                self._gaps.note(item.schedd, kind, item.seen_time)
        elif isinstance(item, JobLog):
            self._logs.append(item)
        elif isinstance(item, SlotReading):
            self._slots.append(item)
        elif isinstance(item, DagLayout):
            self.summary.layouts.append(item)
        elif isinstance(item, Assumption):
            self._say_once(item.text)
        elif isinstance(item, Fault):
            (self.warn if item.is_torn_end else self._lose)(str(item))
        if len(self._ads) + len(self._logs) >= _BATCH_RECORDS:
            self._flush()

    def _flush(self) -> None:
        recorded = self._recorder.record(self._ads, self._logs, pool=self._pool)
        self.summary.records += len(self._ads) + len(self._logs)
        self.summary.changed_jobs += recorded.changed_jobs
        for job_id in recorded.ambiguous_job_ids:
            self._lose(f"job {job_id} of a log is ambiguous, as it fits jobs of several schedds; give --log-schedd")
        if recorded.pruned_records:
            self._say_once("Records older than what the ledger has pruned were left out, lest they count twice.")
        self._ads, self._logs = [], []

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.warn(message)

    def _lose(self, message: str) -> None:
        self.summary.lost_records += 1
        if self.summary.lost_records <= _MAX_SHOWN_FAULTS:
            self.warn(message)


def _expand(path: Path, cleanup: ExitStack) -> Iterator[_Input]:
    if path.is_dir():
        yield from (_Input(each, str(each), is_named=False) for each in sorted(path.rglob("*")) if each.is_file())
    elif path.is_file():
        yield _Input(path, str(path), is_named=True)
        if (dag_file := dag_file_beside(path)).suffix == ".dag" and dag_file != path and dag_file.is_file():
            yield _Input(dag_file, str(dag_file), is_named=False)
    elif str(path) == "-" or path.exists():
        # A log without years is read twice, which a pipe does not allow.
        copy = cleanup.enter_context(tempfile.NamedTemporaryFile(prefix="condormeter-"))  # noqa: SIM115
        shutil.copyfileobj(sys.stdin.buffer if str(path) == "-" else cleanup.enter_context(path.open("rb")), copy)
        copy.flush()
        yield _Input(Path(copy.name), "standard input" if str(path) == "-" else str(path), is_named=True)
    else:
        raise CondormeterError(f"there is no file or directory {path}")
