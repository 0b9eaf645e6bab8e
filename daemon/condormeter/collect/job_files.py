"""Follow a PER_JOB_HISTORY_DIR without changing it."""

import os
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import structlog

from condormeter.ledger.database import StateColumn
from condormeter.ledger.recorder import Recorder
from condormeter.model.runs.evidence import Observation
from condormeter.settings.ad_options import AdOptions
from condormeter.settings.sections import CondorSettings
from condormeter.sources.files.input_file import Fault, LogOptions
from condormeter.sources.files.reader import FileReader, UnknownFileError

log = structlog.get_logger()
_SINCE_NS = StateColumn("history_dirs", "since_ns", int, 0)
_BATCH_FILES = 2000
_SLACK_NS = 2 * 10**9
"""File times are coarse, so files this young are read again at the next poll."""


class JobFileFollower:
    def __init__(self, recorder: Recorder, settings: CondorSettings, directory: Path) -> None:
        self.recorder, self.settings, self.directory = recorder, settings, directory

    def read_new_files(self, options: AdOptions, pool: str, on_recorded: Callable[[], None]) -> None:
        ledger, began_ns = self.recorder.ledger, time.time_ns()
        since_ns = _SINCE_NS.get(ledger, str(self.directory))
        if since_ns > began_ns:
            since_ns = 0  # The clock has stepped back.
        reader = FileReader(options, LogOptions())
        with os.scandir(self.directory) as entries:
            new = (
                Path(entry) for entry in entries if entry.name.startswith("history.") and _changed_ns(entry) >= since_ns
            )
            while paths := list(islice(new, _BATCH_FILES)):
                ads = [ad for path in paths for ad in _read(reader, path) if self.settings.covers(ad.schedd)]
                self.recorder.record(ads, pool=pool)
                on_recorded()
        _SINCE_NS.put(ledger, began_ns - _SLACK_NS, str(self.directory))


def _changed_ns(entry: os.DirEntry[str]) -> int:
    """Return when a file was renamed into place. A site's own clean-up may take it away at any moment."""
    try:
        return entry.stat().st_ctime_ns
    except FileNotFoundError:
        return -1


def _read(reader: FileReader, path: Path) -> list[Observation]:
    try:
        items = list(reader.read(path))
    except (UnknownFileError, FileNotFoundError) as error:
        items = [Fault(str(path), 1, str(error))]
    for item in items:
        if isinstance(item, Fault):
            log.warning("job_file.skipped", fault=str(item))
    return [item for item in items if isinstance(item, Observation)]
