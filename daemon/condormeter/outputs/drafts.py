"""Exports are written aside and then renamed, so that no reader ever finds half a file."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_FOLDER = ".unfinished"


@contextmanager
def drafts_in(directory: Path) -> Iterator[Path]:
    """Yield a folder on the same file system. What a killed export has left there is removed."""
    directory.mkdir(parents=True, exist_ok=True)
    descriptor, folder = os.open(directory, os.O_RDONLY), directory / _FOLDER
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # Two exports into one directory take turns.
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


def publish(draft: Path, path: Path) -> None:
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.replace(path)
