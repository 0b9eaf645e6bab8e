"""Run calls to HTCondor in processes that can be killed. The bindings hold the GIL, and can block for ever."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Self, TypeVar, TypeVarTuple

import psutil

from condormeter.errors import CondormeterError
from condormeter.model.units import MIB
from condormeter.settings.sections import CondorSettings
from condormeter.settings.types import credential, read_secret
from condormeter.sources.pool.worker import LongScans

_LOOK_SECONDS = 0.1
_QUIET_SECONDS = 0.5
"""A worker that has done nothing for this long is waiting for its peer, so another may have its turn."""
_BUSY_TIMEOUTS = 30
"""A worker that keeps busy and reports nothing gets this many timeouts."""
_LONG_SCAN_TIMEOUTS = 20
_CALLS_TO_FAILING_PEERS = 8
_MAX_CALLS = 200
_MAX_RESTING_BYTES = 200 * MIB

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class QueryError(CondormeterError):
    """A collector or schedd gave no complete answer."""

    @property
    def fix(self) -> str:
        token = (
            "make a token with `condor_token_create -identity condormeter@DOMAIN -authz READ`, allow that identity in "
            "ALLOW_READ, and put the token into /etc/condormeter/condor-token for the service's next start, or name "
            "its file in condor.token_file"
        )
        if re.search("(?i)authenticat|authoriz|denied", str(self)):
            return f"It refuses this client: {token}"
        return f"Check that it runs and that this host can reach it. If the pool demands authentication, {token}"


class NoAnswerError(QueryError):
    pass


class Turns:
    """Like a semaphore, but a query that has begun goes before one that has not: its peer will not wait for ever."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._urgent_waiters = 0
        self._lock = threading.Lock()
        # A large pool has a hundred waiting threads. With a line for each kind, a free turn wakes only one.
        self._urgent_line, self._ordinary_line = threading.Condition(self._lock), threading.Condition(self._lock)

    @property
    def is_urgently_wanted(self) -> bool:
        return self._urgent_waiters > self._free

    def take(self, *, is_urgent: bool) -> None:
        with self._lock:
            if is_urgent:
                self._urgent_waiters += 1
                self._urgent_line.wait_for(lambda: self._free > 0)
                self._urgent_waiters -= 1
            else:
                self._ordinary_line.wait_for(lambda: self._free > self._urgent_waiters)
            self._free -= 1

    def give_back(self) -> None:
        with self._lock:
            self._free += 1
            (self._ordinary_line if self._free > self._urgent_waiters else self._urgent_line).notify()


class _Worker:
    def __init__(self, environment: dict[str, str], user: str | None, turns: Turns) -> None:
        self.connection, theirs = Pipe()
        lifeline_fd, self._lifeline_fd = os.pipe()
        arguments = [str(theirs.fileno()), str(lifeline_fd), *filter(None, [user])]
        try:
            self.process = psutil.Popen(
                [sys.executable, "-P", "-m", "condormeter.sources.pool.worker", *arguments],
                pass_fds=(theirs.fileno(), lifeline_fd),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                # A session gets its own share of the CPU. A schedd spins for as long as its reader lags.
                start_new_session=True,
            )
        finally:
            theirs.close()
            os.close(lifeline_fd)
        self.calls, self.is_reusable = 0, True
        self.turns, self.has_turn = turns, False

    def receive(self, timeout_seconds: float, stop: threading.Event) -> tuple[str, Any]:
        began = active_at = time.monotonic()
        activity = self._activity()
        while not self.connection.poll(_LOOK_SECONDS) or stop.is_set():
            if stop.is_set():
                raise QueryError("the daemon is stopping")
            earlier, activity = activity, self._activity()
            is_computing = self.process.status() == psutil.STATUS_RUNNING
            if is_computing and not self.has_turn:
                paused_at = time.monotonic()
                self.await_turn(is_urgent=True)
                began += time.monotonic() - paused_at
            now = time.monotonic()
            if is_computing or activity != earlier:
                active_at = now
            if now - active_at >= timeout_seconds or now - began > _BUSY_TIMEOUTS * timeout_seconds:
                raise NoAnswerError(f"no answer within {now - began:.0f} s")
            if now - active_at >= _QUIET_SECONDS:
                self.give_up_turn()
        message: tuple[str, Any] = self.connection.recv()
        return message

    def await_turn(self, *, is_urgent: bool) -> None:
        """Wait for a turn. The process is paused meanwhile, as it knows nothing of turns."""
        self.process.suspend()
        self.give_up_turn()
        self.turns.take(is_urgent=is_urgent)
        self.has_turn = True
        self.process.resume()

    def give_up_turn(self) -> None:
        if self.has_turn:
            self.has_turn = False
            self.turns.give_back()

    def _activity(self) -> object:
        return self.process.cpu_times()[:2], self.process.num_ctx_switches()

    def needs_replacing(self) -> bool:
        """Tell whether it is worn out. The bindings leak sockets, and memory can be too scattered to give back."""
        return self.calls >= _MAX_CALLS or self.process.memory_info().rss > _MAX_RESTING_BYTES

    def end(self) -> None:
        # A worker that outlived its connection would print a traceback into the daemon's log.
        with suppress(psutil.Error):
            self.process.kill()
        self.process.wait()
        self.connection.close()
        os.close(self._lifeline_fd)


class Workers:
    """At most `workers` of them compute at once. Those that wait for a silent peer do not count."""

    def __init__(
        self,
        settings: CondorSettings,
        stop: threading.Event | None = None,
        *,
        user: str | None = None,
        variables: Mapping[str, str] = {},
    ) -> None:
        """With `user` and `variables`, root can ask as the service would."""
        self.settings, self._stop, self._user = settings, stop or threading.Event(), user
        self._environment = {**os.environ, **variables}
        self._turns = Turns(settings.workers)
        self._failing_calls = threading.Semaphore(_CALLS_TO_FAILING_PEERS)
        self._failing_peers: set[Hashable] = set()
        self._lock = threading.Lock()
        self._resting: list[_Worker] = []
        self._cleanup = ExitStack()
        self._token_file = settings.token_file or credential("condor-token")
        self._tokens: str | None = None
        if self._token_file:
            # HTCondor takes a directory of tokens, and ignores files that others may read.
            self._token_dir = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="condormeter-")))
            self._environment["_CONDOR_SEC_TOKEN_DIRECTORY"] = str(self._token_dir)
            self._copy_tokens()

    def warm_up(self) -> None:
        """Start workers, so that they load the bindings while the daemon is still starting."""
        self._resting += [self._start() for _ in range(min(2, self.settings.workers))]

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
    ) -> Generator[T, None, None]:
        """Yield what `function(peer, *arguments)` yields."""
        with self._borrow(is_failing=peer in self._failing_peers) as worker:
            try:
                worker.connection.send((function, (peer, *arguments)))
                timeout_seconds = self.settings.timeout_seconds
                while (message := worker.receive(timeout_seconds, self._stop))[0] == "item":
                    if isinstance(message[1], LongScans):
                        timeout_seconds = _LONG_SCAN_TIMEOUTS * self.settings.timeout_seconds
                    # Once items come, the peer has sent its answer and will not time out. So this call can wait.
                    if not worker.has_turn or self._turns.is_urgently_wanted:
                        worker.await_turn(is_urgent=False)
                    yield message[1]
                if message[0] == "error":
                    raise QueryError(message[1])
                self._failing_peers.discard(peer)
                worker.is_reusable = not worker.needs_replacing()
            except (EOFError, OSError, psutil.Error):
                raise QueryError("the worker process died during the query") from None
            except QueryError:
                self._failing_peers.add(peer)
                raise

    @contextmanager
    def _borrow(self, *, is_failing: bool) -> Iterator[_Worker]:
        """Lend a worker. A call to a peer that has just failed will most likely wait, so it starts without a turn."""
        with ExitStack() as stack:
            if is_failing:
                stack.enter_context(self._failing_calls)
            else:
                self._turns.take(is_urgent=False)
            try:
                worker = self._take()
            except BaseException:
                if not is_failing:
                    self._turns.give_back()
                raise
            worker.has_turn, worker.is_reusable = not is_failing, False
            try:
                yield worker
            finally:
                self._give_back(worker)

    def _start(self) -> _Worker:
        return _Worker(self._environment, self._user, self._turns)

    def _take(self) -> _Worker:
        with self._lock:
            if self._stop.is_set():
                raise QueryError("the daemon is stopping")
            if self._token_file and self._copy_tokens():
                while self._resting:
                    self._resting.pop().end()
            worker = self._resting.pop() if self._resting else self._start()
            worker.calls += 1
            return worker

    def _give_back(self, worker: _Worker) -> None:
        with self._lock:
            is_kept = worker.is_reusable and not self._stop.is_set() and len(self._resting) < self.settings.workers
            worker.give_up_turn()
            if is_kept:
                self._resting.append(worker)
        if not is_kept:
            worker.end()

    def _copy_tokens(self) -> bool:
        """Copy the tokens, and return whether they are new. A worker keeps the sessions of the old ones."""
        assert self._token_file is not None
        tokens = "".join(f"{line.strip()}\n" for line in read_secret(self._token_file).splitlines())
        if tokens == self._tokens:
            return False
        draft = self._token_dir / ".draft"
        draft.touch(0o600)
        draft.write_text(tokens)
        if self._user:
            shutil.chown(draft, self._user)
            shutil.chown(self._token_dir, self._user)
        draft.rename(self._token_dir / "tokens")
        self._tokens = tokens
        return True
