"""A file to import, plain or gzipped, as numbered lines of text."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from zoneinfo import ZoneInfo

from msgspec import Struct

MAX_RECORD_CHARACTERS = 4 * 2**20
LIMIT = f"{MAX_RECORD_CHARACTERS // 2**20} MiB"
_HEAD_CHARACTERS = 2**18
_BLOCK_CHARACTERS = 2**16


class Fault(Struct, frozen=True):
    """A record that was left out."""

    path: str
    line: int
    cause: str
    is_torn_end: bool = False
    """As in any file that HTCondor is writing to. Nothing is lost: the next import finds the record whole."""

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.cause}"


class Assumption(Struct, frozen=True):
    text: str


class LogOptions(Struct, frozen=True):
    """What event logs do not say."""

    timezone: ZoneInfo | None = None
    year: int | None = None
    schedd: str | None = None
    owner: str | None = None


class BrokenFileError(Exception):
    """Nothing beyond this point can be read."""

    def __init__(self, line: int, cause: str) -> None:
        self.line, self.cause = line, cause


class _Unzipped(gzip.GzipFile):
    """Ends where the data breaks, so that all before that point is read."""

    error: Exception | None = None

    def read1(self, size: int = -1) -> bytes:
        try:
            return b"" if self.error else super().read1(size)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            self.error = error
            return b""


class InputFile:
    def __init__(
        self, path: Path, name: str | None = None, on_progress: Callable[[int], None] = lambda _: None
    ) -> None:
        self.path, self.name, self.on_progress = path, name or str(path), on_progress

    def head(self) -> str:
        head = ""
        with suppress(BrokenFileError):
            for block in self.blocks():
                if len(head := head + block) > _HEAD_CHARACTERS:
                    break
        return head

    def lines(self) -> Iterator[tuple[int, str]]:
        number = 1
        for block in self.blocks():
            yield from enumerate(io.StringIO(block), number)
            number += block.count("\n")

    def blocks(self) -> Iterator[str]:
        """Yield whole lines. One beyond the limit comes in pieces, lest it fill memory."""
        lines = blank_characters = 0
        with self.path.open("rb") as raw:
            unzipped = _Unzipped(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else None
            text = io.TextIOWrapper(unzipped or raw, encoding="utf-8-sig", errors="replace")
            while block := text.read(_BLOCK_CHARACTERS) + text.readline(MAX_RECORD_CHARACTERS):
                if unzipped and unzipped.error:
                    block = block[: block.rfind("\n") + 1]
                blank_characters = blank_characters + len(block) if block.isspace() else 0
                if blank_characters > MAX_RECORD_CHARACTERS:
                    raise BrokenFileError(lines + 1, f"blank lines go on for more than the limit of {LIMIT}")
                self.on_progress(raw.tell())
                yield block
                lines += block.count("\n")
        if unzipped and unzipped.error:
            raise BrokenFileError(lines + 1, f"the compressed data ends or breaks here ({unzipped.error})")
