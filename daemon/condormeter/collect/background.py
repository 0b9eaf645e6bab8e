"""Let queries go on while their first answers are being stored."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")


def in_background(queries: Sequence[Iterable[T]], threads: Executor) -> Iterator[T]:
    """Start the queries at once. They never wait for their reader, so none holds a worker longer than it must."""
    fetched: SimpleQueue[T | Future[None]] = SimpleQueue()

    def fetch(query: Iterable[T]) -> None:
        for answer in query:
            fetched.put(answer)

    for query in queries:
        threads.submit(fetch, query).add_done_callback(fetched.put)

    def read() -> Iterator[T]:
        for _ in queries:
            while not isinstance(answer := fetched.get(), Future):
                yield answer
            answer.result()

    return read()


@contextmanager
def reading_ahead(
    query: Generator[T, None, None], most_answers: int, last_kind: type[T]
) -> Iterator[tuple[Future[T | None], Iterator[T]]]:
    """Start a query whose answers are too many to hold. Lend its first answer to wait for, and all to read.

    It gets at most so far ahead of its reader, and keeps its worker until all is read. That limits how many schedds
    can have answers waiting. So the reader must wait for no other query.
    """

    def up_to_last() -> Iterator[T]:
        for answer in query:
            yield answer
            if isinstance(answer, last_kind):
                return

    with closing(query), ThreadPoolExecutor(1) as thread:
        answers = up_to_last()
        ahead = deque(thread.submit(next, answers, None) for _ in range(most_answers))

        def read() -> Iterator[T]:
            while (answer := ahead.popleft().result()) is not None:
                ahead.append(thread.submit(next, answers, None))
                yield answer
            yield from query

        try:
            yield ahead[0], read()
        finally:
            thread.shutdown(cancel_futures=True)
