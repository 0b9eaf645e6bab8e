"""Standard output that never keeps a report waiting. The ledger's write-ahead log grows for as long as one reads it."""

import io
import os
import select
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, TextIO, cast

_PATIENCE_SECONDS = 1


class _Unblocked(io.RawIOBase):
    """Once the reader has paused, as `less` does, the rest goes into a temporary file."""

    def __init__(self, out: io.TextIOWrapper, cleanup: ExitStack) -> None:
        self.out, self.cleanup = out, cleanup
        self.spool: IO[bytes] | None = None

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        if self.spool is None and select.select([], [self.out], [], _PATIENCE_SECONDS)[1]:
            # A pipe that is ready takes this much without blocking.
            return os.write(self.out.fileno(), content[: select.PIPE_BUF])
        self.spool = self.spool or self.cleanup.enter_context(tempfile.TemporaryFile(prefix="condormeter-"))  # noqa: SIM115
        return self.spool.write(content)


@contextmanager
def unblocked(out: TextIO) -> Iterator[TextIO]:
    """Yield a stream that never blocks. What has had to wait is written on leaving."""
    if not isinstance(out, io.TextIOWrapper) or out.seekable():
        yield out
        return
    with ExitStack() as cleanup:
        raw = _Unblocked(out, cleanup)
        with io.TextIOWrapper(io.BufferedWriter(raw), out.encoding, out.errors) as text:
            yield cast(TextIO, text)
        if raw.spool is not None:
            raw.spool.seek(0)
            shutil.copyfileobj(raw.spool, out.buffer)
            out.flush()
