"""One poll of one schedd: its queue, its epoch history and its history."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import structlog
from msgspec import Struct

from condormeter.collect.tracker import QueueTracker, QueueWatcher, Scan
from condormeter.ledger.gaps import add_gap
from condormeter.ledger.recorder import Recorder
from condormeter.model.running.jobs import RunningJob
from condormeter.model.running.totals import WaitingJobs
from condormeter.model.runs.evidence import Observation, Source
from condormeter.model.runs.gaps import HISTORY_KINDS
from condormeter.settings.ad_options import AdOptions
from condormeter.sources.pool import history, queue
from condormeter.sources.pool.collector import ScheddAddress
from condormeter.sources.pool.workers import QueryError, Workers

log = structlog.get_logger()
_EPOCH_RETRY_POLLS = 30
_READ_AHEAD_RECORDS = 5000
_LastAds = Callable[[list[Observation]], list[Observation]]


class PollWatcher(QueueWatcher):
    """Hears what a poll finds, as soon as it is known. This one does nothing with it."""

    def on_queue(self, running: Mapping[int, RunningJob], waiting: list[WaitingJobs] | None, schedd_time: int) -> None:
        """The whole queue is known. `waiting` is None if that query has failed."""

    def on_recorded(self) -> None:
        """The ledger may have new runs and jobs."""


class PollResult(Struct):
    ads_read: int = 0
    faults: list[str] = []
    """Why each ad that was skipped could not be read."""
    error: QueryError | None = None
    """The first. A poll goes on after it, with what does not depend on that query."""


class _Poll(Struct):
    """What the steps of one poll share."""

    tracker: QueueTracker
    options: AdOptions
    watcher: PollWatcher
    pool: str | None
    result: PollResult
    beside: ThreadPoolExecutor
    unanswered: set[Source] = set()
    """The histories whose query has failed. To ask again in this poll could cost another timeout."""
    counting: Future[list[WaitingJobs]] | None = None


class ScheddPoller:
    def __init__(self, schedd: ScheddAddress, recorder: Recorder, workers: Workers) -> None:
        self.schedd, self.recorder, self.workers = schedd, recorder, workers
        self.name, self.ledger = schedd.name, recorder.ledger
        self.polls = 0
        """That have read the queue."""
        self._tracker: QueueTracker | None = None
        self._names = {self.name}
        """A job keeps the name that its schedd had when it was submitted."""
        self._next_epoch_poll = 0
        self._was_whole = False
        """Whether every query of the last poll was answered."""

    @property
    def running(self) -> list[RunningJob]:
        """A copy, for another thread."""
        return list(tracker.running.values()) if (tracker := self._tracker) else []

    def poll(self, options: AdOptions, watcher: PollWatcher, pool: str | None, *, is_last: bool = False) -> PollResult:
        """With `is_last`, no later poll is awaited for better evidence."""
        result, was_whole, self._was_whole = PollResult(), self._was_whole, False
        with self._attempt(result), ThreadPoolExecutor(1) as beside:
            tracker = self._tracker = self._tracker or QueueTracker(self.name, self.recorder, self.workers)
            poll, is_first = _Poll(tracker, options, watcher, pool, result, beside), self.polls == 0
            # A schedd that has just failed may be silent, and then each further query would wait out the timeout.
            scan = tracker.scan(self.schedd, options, watcher, partial(self._read_early, poll) if was_whole else None)
            counting = poll.counting or self._count_waiting(poll)
            if not was_whole or result.error or tracker.awaits_history(scan):
                with self._attempt(result):
                    self._read_epochs(poll)
                if not is_first:  # At the first poll the history can be long, so it comes last.
                    with self._attempt(result):
                        self._read_ended(poll, scan)
            self._names |= tracker.conclude(scan, knows_ended=result.error is None)
            self.polls += 1
            result.ads_read += scan.ads_read
            result.faults += scan.faults
            waiting = None
            with self._attempt(result):
                waiting = counting.result()
            watcher.on_queue(tracker.running, waiting, tracker.queue_time or 0)
            if is_first:
                reading_ahead = beside.submit(self._read_ahead, poll, scan)
                with self._attempt(result):
                    self._read_ended(poll, scan)
                reading_ahead.result()
            for name in self._names:
                self.recorder.count_poll(name, is_last=is_last and result.error is None)
            watcher.on_recorded()
        self._was_whole = result.error is None
        return result

    @contextmanager
    def _attempt(self, result: PollResult) -> Iterator[None]:
        try:
            yield
        except QueryError as error:
            result.error = result.error or error
        except BaseException:
            self._tracker = None  # It may be ahead of a transaction that was rolled back.
            raise

    def _read_early(self, poll: _Poll, scan: Scan) -> None:
        """Most ends since the last poll can be recorded while the schedd walks its queue."""
        with self._attempt(poll.result):
            self._read_epochs(poll)
            self._read_ended(poll, scan)
            poll.counting = self._count_waiting(poll)

    def _count_waiting(self, poll: _Poll) -> Future[list[WaitingJobs]]:
        return poll.beside.submit(list, self.workers.call(queue.count_waiting, self.schedd, poll.options))

    def _read_epochs(self, poll: _Poll) -> None:
        if self.polls >= self._next_epoch_poll and not self._read_history(poll, Source.EPOCH, lambda _: []):
            self._next_epoch_poll = self.polls + _EPOCH_RETRY_POLLS

    def _read_ended(self, poll: _Poll, scan: Scan) -> None:
        """The history tells which jobs have left the queue."""
        if not self._read_history(poll, Source.HISTORY, partial(poll.tracker.take_ended, scan)):
            raise QueryError("the schedd keeps no history, so finished jobs are lost. Set HISTORY on it")

    def _record(self, poll: _Poll, take_last_ads: _LastAds, batch: queue.AdBatch) -> int:
        """Returns how many ads there were."""
        ads = batch.observations()
        with self.ledger.transaction():
            self.recorder.record(take_last_ads(ads) + ads, pool=poll.pool)
            self._names.update(ad.schedd for ad in ads)
        poll.watcher.on_recorded()
        return len(ads)

    def _cursor_key(self, source: Source) -> str:
        return f"cursor:{HISTORY_KINDS[source]}:{self.name}"

    def _read_ahead(self, poll: _Poll, scan: Scan) -> None:
        """The bindings hand over nothing of a long history until they have all. This shows its newest jobs at once."""
        if not self.ledger.get(self._cursor_key(Source.HISTORY), history.Cursor, ()):
            with suppress(QueryError):  # The whole read brings the same records, and reports what is wrong.
                for batch in self.workers.call(history.read_newest, self.schedd, poll.options, _READ_AHEAD_RECORDS):
                    self._record(poll, partial(poll.tracker.take_ended, scan), batch)

    def _read_history(self, poll: _Poll, source: Source, take_last_ads: _LastAds) -> bool:
        """Returns whether the schedd keeps such a history."""
        if source in poll.unanswered:
            raise QueryError(f"no answer about its {HISTORY_KINDS[source]}")
        poll.unanswered.add(source)
        key = self._cursor_key(source)
        cursor, slice_records = self.ledger.get(key, history.Cursor, ()), self.workers.settings.history_slice_records
        is_kept = False
        for message in self.workers.call(
            history.read_history, self.schedd, poll.options, source, cursor, slice_records
        ):
            if isinstance(message, queue.AdBatch):
                poll.result.ads_read += self._record(poll, take_last_ads, message)
                poll.result.faults += message.faults
            elif (is_kept := message.cursor is not None) and (message.cursor != cursor or message.gap):
                # The cursor moves only once all that it covers is recorded. To read a record twice does no harm.
                with self.ledger.transaction():
                    self.ledger.put(key, message.cursor)
                    if (gap := message.gap) is not None:
                        add_gap(self.ledger, gap)
                        log.error(
                            "history.gap",
                            schedd=self.name,
                            kind=gap.kind,
                            span=gap.span,
                            cause=gap.cause,
                            cure=gap.cure,
                        )
        poll.unanswered.remove(source)
        return is_kept
