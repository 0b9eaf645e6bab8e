"""Follow a PER_JOB_HISTORY_DIR without changing it."""

import os
import time
from itertools import islice
from pathlib import Path

import structlog

from condormeter.model.evidence import Observation
from condormeter.service.poller import Services
from condormeter.sources.files import FileReader, UnknownFileError
from condormeter.sources.input_file import Fault, LogOptions
from condormeter.sources.options import AdOptions

log = structlog.get_logger()
_BATCH_FILES = 2000
_SLACK_NS = 2 * 10**9
"""File times are coarse, so files this young are read again at the next poll."""


class JobFileFollower:
    def __init__(self, services: Services, directory: Path) -> None:
        self.services, self.directory = services, directory
        self._key = f"cursor:files:{directory}"

    def read_new_files(self, options: AdOptions, pool: str) -> None:
        ledger, began_ns = self.services.ledger, time.time_ns()
        since_ns = ledger.get(self._key, int, 0)
        if since_ns > began_ns:
            since_ns = 0  # The clock has stepped back.
        reader = FileReader(options, LogOptions())
        with os.scandir(self.directory) as entries:
            new = (
                Path(entry) for entry in entries if entry.name.startswith("history.") and _changed_ns(entry) >= since_ns
            )
            while paths := list(islice(new, _BATCH_FILES)):
                ads = [
                    ad
                    for path in paths
                    for ad in _read(reader, path)
                    if self.services.settings.condor.covers(ad.schedd)
                ]
                self.services.recorder.record(ads, pool=pool)
                self.services.wake_senders()
        ledger.put(self._key, began_ns - _SLACK_NS)


def _changed_ns(entry: os.DirEntry[str]) -> int:
    """The rename into place sets this time. A site's own clean-up may take a file away at any moment."""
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
