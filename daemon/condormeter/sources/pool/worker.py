"""A worker process: it runs the generator functions that the daemon sends, and sends back what they yield."""

import ctypes
import fcntl
import gc
import os
import pwd
import resource
import select
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

_ITEMS_BETWEEN_TRIMS = 5
_STACK_BYTES = 120 * 2**20
"""HTCondor's library walks an expression by recursion. The longest that a schedd takes overflow the usual 8 MiB."""
_give_memory_back = ctypes.CDLL(None).malloc_trim
"""The C library would keep the 100 MiB that a large answer took."""


class LongScans:
    """A query yields this when its peer has answered, and will now be silent for long while it works."""


def die_with_parent(lifeline_fd: int) -> None:
    """Have the kernel kill this process when the pipe closes, even while the bindings hold the GIL."""
    fcntl.fcntl(lifeline_fd, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline_fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline_fd, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([lifeline_fd], [], [], 0)[0]:
        sys.exit()


def serve(connection: Connection, user: str | None = None) -> None:
    import condormeter.sources.pool.history  # noqa: F401 - loads the bindings before the first call needs them

    if user is not None:
        account = pwd.getpwnam(user)
        os.initgroups(user, account.pw_gid)
        os.setgid(account.pw_gid)
        os.setuid(account.pw_uid)
    soft_bytes, hard_bytes = resource.getrlimit(resource.RLIMIT_STACK)
    if 0 < soft_bytes < _STACK_BYTES:
        wanted_bytes = _STACK_BYTES if hard_bytes == resource.RLIM_INFINITY else min(_STACK_BYTES, hard_bytes)
        resource.setrlimit(resource.RLIMIT_STACK, (wanted_bytes, hard_bytes))
    gc.set_threshold(500_000)  # Ads come by the 100,000, and form no cycles.
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            for count, item in enumerate(function(*arguments), 1):
                connection.send(("item", item))
                if not count % _ITEMS_BETWEEN_TRIMS:
                    _give_memory_back(0)
        except Exception as error:
            connection.send(("error", str(error).strip() or type(error).__name__))
        else:
            _give_memory_back(0)
            connection.send(("done", None))


if __name__ == "__main__":
    die_with_parent(int(sys.argv[2]))
    with suppress(ConnectionError):  # The daemon has been killed.
        serve(Connection(int(sys.argv[1])), *sys.argv[3:])
