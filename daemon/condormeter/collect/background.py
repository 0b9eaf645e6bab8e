"""Let a query go on while the daemon works on something else."""

from collections.abc import Iterator
from concurrent.futures import Executor
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")


def in_background(items: Iterator[T], threads: Executor) -> Iterator[T]:
    """Starts to fetch them at once. It never waits for their reader, so it holds no worker longer than it must."""
    fetched: SimpleQueue[T | None] = SimpleQueue()

    def fetch() -> None:
        try:
            for item in items:
                fetched.put(item)
        finally:
            fetched.put(None)

    fetching = threads.submit(fetch)

    def read() -> Iterator[T]:
        while (item := fetched.get()) is not None:
            yield item
        fetching.result()

    return read()
