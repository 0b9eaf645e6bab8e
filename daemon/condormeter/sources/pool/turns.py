"""Turns at computing, so that worker processes do not take more cores than a site allows."""

import threading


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
