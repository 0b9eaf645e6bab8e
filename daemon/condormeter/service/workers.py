"""Run calls to HTCondor in processes that can be killed. The bindings hold the GIL, and can block for ever."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Self, TypeVar, TypeVarTuple

import psutil

from condormeter.config import CondorSettings, credential, read_secret
from condormeter.errors import CondormeterError
from condormeter.model.records import MIB

_GLANCE_SECONDS = 0.25
_QUIET_SECONDS = 0.5
"""A worker that has done nothing for this long is waiting for its peer, so another may use its core."""
_BUSY_TIMEOUTS = 30
"""A worker that keeps busy and reports nothing gets this many timeouts."""
_SUSPECT_CALLS = 8
_MAX_CALLS = 200
_MAX_RESTING_BYTES = 200 * MIB

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class QueryError(CondormeterError):
    """A collector or schedd gave no complete answer."""


class _Worker:
    def __init__(self, environment: dict[str, str]) -> None:
        self.connection, theirs = Pipe()
        lifeline_fd, self._lifeline_fd = os.pipe()
        try:
            self.process = psutil.Popen(
                [sys.executable, "-P", "-m", "condormeter.service.worker", str(theirs.fileno()), str(lifeline_fd)],
                pass_fds=(theirs.fileno(), lifeline_fd),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        finally:
            theirs.close()
            os.close(lifeline_fd)
        self.calls = 0

    def receive(self, timeout_seconds: float, on_quiet: Callable[[], object], stop: threading.Event) -> tuple[str, Any]:
        began = active_at = time.monotonic()
        activity = None
        while not self.connection.poll(_GLANCE_SECONDS) or stop.is_set():
            if stop.is_set():
                raise QueryError("the daemon is stopping")
            now, earlier = time.monotonic(), activity
            activity = self.process.cpu_times()[:2], self.process.num_ctx_switches()
            if activity != earlier or self.process.status() == psutil.STATUS_RUNNING:
                active_at = now
            if now - active_at >= timeout_seconds or now - began > _BUSY_TIMEOUTS * timeout_seconds:
                raise QueryError(f"no answer within {now - began:.0f} s")
            if now - active_at >= _QUIET_SECONDS:
                on_quiet()
        message: tuple[str, Any] = self.connection.recv()
        return message

    def is_worn(self) -> bool:
        """The bindings leak sockets, and memory that a large answer took is not given back."""
        return self.calls >= _MAX_CALLS or self.process.memory_info().rss > _MAX_RESTING_BYTES

    def end(self) -> None:
        self.connection.close()
        os.close(self._lifeline_fd)
        self.process.wait()


class Workers:
    """At most `workers` of them compute at once. Those that wait for a silent peer do not count."""

    def __init__(self, settings: CondorSettings, stop: threading.Event | None = None) -> None:
        self.settings, self._stop = settings, stop or threading.Event()
        self._environment = dict(os.environ)
        self._turns = threading.Semaphore(settings.workers)
        self._suspect_turns = threading.Semaphore(_SUSPECT_CALLS)
        self._suspects: set[Hashable] = set()
        self._lock = threading.Lock()
        self._resting: list[_Worker] = []
        self._cleanup = ExitStack()
        self._token_file = settings.token_file or credential("condor-token")
        if self._token_file:
            # HTCondor takes a directory of tokens, and ignores files that others may read.
            self._token_dir = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="condormeter-")))
            self._environment["_CONDOR_SEC_TOKEN_DIRECTORY"] = str(self._token_dir)
            self._copy_tokens()

    def warm_up(self) -> None:
        """Workers load the bindings while the daemon is still starting."""
        self._resting += [_Worker(self._environment) for _ in range(min(2, self.settings.workers))]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._stop.set()
            resting, self._resting = self._resting, []
        for worker in resting:
            worker.end()
        self._cleanup.close()

    def call(
        self, function: Callable[[Any, *Arguments], Iterator[T]], peer: Hashable, *arguments: *Arguments
    ) -> Iterator[T]:
        """Yields what `function(peer, *arguments)` yields. A peer that has just failed queues apart from the rest."""
        is_suspect = peer in self._suspects
        with ExitStack() as turn:
            turn.enter_context(self._suspect_turns if is_suspect else self._turns)
            worker, is_reusable = self._take(), False
            try:
                worker.connection.send((function, (peer, *arguments)))
                on_quiet = (lambda: None) if is_suspect else turn.close
                while (message := worker.receive(self.settings.timeout_seconds, on_quiet, self._stop))[0] == "item":
                    yield message[1]
                if message[0] == "error":
                    raise QueryError(message[1])
                is_reusable = not worker.is_worn()
                self._suspects.discard(peer)
            except (EOFError, OSError, psutil.Error):
                raise QueryError("the worker process died during the query") from None
            except QueryError:
                self._suspects.add(peer)
                raise
            finally:
                self._give_back(worker, is_reusable)

    def _take(self) -> _Worker:
        with self._lock:
            if self._stop.is_set():
                raise QueryError("the daemon is stopping")
            if not self._resting and self._token_file:
                self._copy_tokens()
            worker = self._resting.pop() if self._resting else _Worker(self._environment)
            worker.calls += 1
            return worker

    def _give_back(self, worker: _Worker, is_reusable: bool) -> None:
        with self._lock:
            if is_reusable and not self._stop.is_set() and len(self._resting) < self.settings.workers:
                self._resting.append(worker)
                return
        worker.end()

    def _copy_tokens(self) -> None:
        """For every new worker, so that a renewed token needs no restart."""
        assert self._token_file is not None
        draft = self._token_dir / ".draft"
        draft.touch(0o600)
        draft.write_text("".join(f"{line.strip()}\n" for line in read_secret(self._token_file).splitlines()))
        draft.rename(self._token_dir / "tokens")
