"""One poll of one schedd: all the asking and storing. model/running/queue.py decides what the answers mean."""

from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import chain
from math import ceil
from time import monotonic
from typing import Any, NamedTuple

import structlog
from msgspec import Struct

from condormeter.collect.background import in_background, reading_ahead
from condormeter.ledger.database import Ledger, StateColumn
from condormeter.ledger.recorder import Recorder
from condormeter.ledger.running import RunningStore
from condormeter.ledger.schedds import (
    FLOCKING,
    FORMER_NAMES,
    SCHEDD_VERSION,
    Arrivals,
    GroupSpellings,
    add_gap,
    note_former_names,
    pools_by_schedd,
)
from condormeter.model.running.jobs import RunningJob
from condormeter.model.running.queue import OVERLAP_SECONDS, Followed, JobCount, Queue, Scan, last_seen_ads
from condormeter.model.runs.evidence import CLOCK_SLACK_SECONDS, Observation, Source, job_key, split_job_key
from condormeter.model.runs.gaps import HISTORY_KINDS, Gap
from condormeter.model.waiting import WaitingJobs
from condormeter.settings.ad_options import AdOptions
from condormeter.sources.pool import history, queue, updates
from condormeter.sources.pool.collector import ScheddAddress, find_flocking
from condormeter.sources.pool.waiting import count_waiting
from condormeter.sources.pool.workers import QueryError, Workers

log = structlog.get_logger()
# Each slice costs the schedd a fork and a walk of its queue, and a worker about 150 MiB.
_SLICE_ADS = 25_000
_SLICE_FIRST_RUNS = 52_000
_SLICE_UPDATES = 26_000
_EPOCH_RETRY_POLLS = 30
_NEWEST_RECORDS = 20_000
_CURSORS = {
    source: StateColumn("schedds", column, history.Cursor, ())
    for source, column in ((Source.HISTORY, "history_cursor"), (Source.EPOCH, "epoch_cursor"))
}


class ScheddState(Struct):
    """What one poll hands on to the next."""

    known: tuple[Queue, Arrivals] | None = None
    """The ledger has it too, for when a poll has failed badly or the daemon starts."""
    polls: int = 0
    """That have read the queue."""
    next_epoch_poll: int = 0
    was_whole: bool = False
    """Whether every query of the last poll was answered."""


class Progress(NamedTuple):
    """A poll has stored something."""

    jobs: Mapping[int, RunningJob] = {}
    """These running jobs are up to date now."""
    schedd_time: int = 0
    waiting: list[WaitingJobs] | None = None
    """With this, the jobs are all that run."""


class Poll:
    def __init__(
        self,
        state: ScheddState,
        schedd: ScheddAddress,
        options: AdOptions,
        recorder: Recorder,
        workers: Workers,
        mark_broken_rules: Callable[[RunningJob], None] = lambda _: None,
    ) -> None:
        self.state, self.schedd, self.options, self.recorder, self.workers = state, schedd, options, recorder, workers
        self.ledger, self.name, self._mark_broken_rules = recorder.ledger, schedd.name, mark_broken_rules
        self.ads_read = 0
        self.faults: list[str] = []
        """Why each ad that was skipped could not be read."""
        self.error: QueryError | None = None
        """The first. A poll goes on after it, with what does not depend on that query."""
        self.has_counted = False
        """The schedd has answered a query that reads no ad, so it is alive."""
        self._store, self._spellings = RunningStore(self.ledger, self.name), GroupSpellings(self.ledger)
        self.queue, self._arrivals = state.known = state.known or (self._store.load(), Arrivals(self.ledger, self.name))
        self._scan, self._began = Scan(self.queue, recorder.policy), monotonic()
        self._pool = pools_by_schedd(self.ledger).get(self.name)
        self._threads = ThreadPoolExecutor(workers.settings.workers + 1)
        self._counting: Future[list[WaitingJobs]] | None = None
        self._unanswered: set[Source] = set()
        """The histories whose query has failed. To ask again in this poll could cost another timeout."""

    def run(self, *, needs_all_jobs: bool, is_last: bool) -> Generator[Progress, None, None]:
        """Poll the schedd. With `is_last`, no later poll is awaited for better evidence."""
        state, scan = self.state, self._scan
        is_first, was_whole, state.was_whole = state.polls == 0, state.was_whole, False
        with self._attempt(), self._using_threads():
            due_updates = self._due_updates(scan.polls_left > 0 and not needs_all_jobs)
            answers = in_background([due_updates], self._threads)
            # Most ends can be recorded while the schedd walks its queue. But one that has just failed may be silent,
            # and then each further query would wait out the timeout.
            if was_whole:
                with self._attempt():
                    yield from self._read_epochs()
                    yield from self._read_ended()
                    self._count_waiting()
            yield from self._read_queue(answers)
            counting = self._count_waiting()
            if not was_whole or self.error or scan.awaits_history:
                with self._attempt():
                    yield from self._read_epochs()
                if not is_first:  # At the first poll the history can be long, so it comes last.
                    with self._attempt():
                        yield from self._read_ended()
            if scan.count is not None and (self.error or scan.has_missed_jobs):
                yield from self._read_queue(self._all_updates())
            self._conclude()
            state.polls += 1
            waiting = None
            with self._attempt():
                waiting = counting.result()
            yield Progress(self.queue.running, self.queue.time, waiting)
            if is_first:
                with self._attempt():
                    yield from self._read_ended(may_be_long=True)
            if self.error is None and self.queue.time and self._arrivals.is_mark_due(self.queue.time):
                with self._attempt():
                    yield from self._mark_arrivals(waiting or [])
            # A job that was on record before its schedd was renamed keeps the old name.
            for name in (self.name, *FORMER_NAMES.get(self.ledger, self.name)):
                self.recorder.count_poll(name, is_last=is_last and self.error is None)
            yield Progress()
        state.was_whole = self.error is None

    def read_queue_alone(self) -> None:
        with self._using_threads():
            for _ in self._read_queue(iter(()), counts_waiting=False):
                pass
        self._conclude()

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except QueryError as error:
            self.error = self.error or error
        except BaseException:
            self.state.known = None  # It may be ahead of a transaction that was rolled back.
            raise

    @contextmanager
    def _using_threads(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._threads.shutdown(cancel_futures=True)

    @property
    def _knows_jobs(self) -> bool:
        return bool(self.queue.running) and self.queue.options_checksum == self.options.checksum

    def _due_updates(self, may_be_quick: bool) -> Iterator[JobCount | updates.Updates]:
        """Yield a count and the updates of the jobs that may have news. Or those of all, if a full pass is due."""
        # Count before a full pass too. If the pass then stalls, a job's ad is to blame, since the schedd answers.
        if may_be_quick or self._knows_jobs:
            count = self._count(queue.ON_A_SLOT)
            if may_be_quick and self.queue.may_skip_full_pass(count):
                yield count
                since_time = self.queue.stopped_since_time + OVERLAP_SECONDS - CLOCK_SLACK_SECONDS
                yield from self.workers.call(updates.read_updates, self.schedd, queue.may_have_news(since_time))
                return
        yield from self._all_updates()

    def _all_updates(self) -> Iterator[updates.Updates]:
        for ids in (
            queue.ranges_of(sorted(self.queue.running), self.schedd.slice_size(_SLICE_UPDATES))
            if self._knows_jobs
            else ()
        ):
            yield from self.workers.call(updates.read_updates, self.schedd, f"{ids} && {queue.ON_A_SLOT}")

    def _read_queue(
        self, answers: Iterator[JobCount | updates.Updates], *, counts_waiting: bool = True
    ) -> Iterator[Progress]:
        """Take in the updates. Then fetch whole ads where those do not tell enough, and of stopped jobs."""
        scan, wanted = self._scan, set[int]()
        if isinstance(first := next(answers, None), JobCount):
            scan.begin_quick_pass(first)
        else:
            scan.begin_full_pass()
        if scan.count is None and not self._knows_jobs:
            queries = self._queries_of_all_ads(counts_waiting=counts_waiting)
        else:
            for batch in chain([first], answers):
                if isinstance(batch, updates.Updates):
                    yield self._take_updates(batch, wanted)
            queries = self._queries_of_ads(sorted(wanted | scan.unconfirmed))
        for ads in in_background(queries, self._threads):
            if counts_waiting:
                self._count_waiting()  # The schedd has answered, and is free while its ads are stored.
            yield self._take_ads(ads)

    def _queries_of_all_ads(self, *, counts_waiting: bool) -> list[Iterator[queue.AdBatch]]:
        others = f"(!{queue.FIRST_RUN} && ({queue.ON_A_SLOT} || {queue.stopped_since(self.queue.stopped_since_time)}))"
        first_runs = self._count(queue.FIRST_RUN)
        if counts_waiting:
            self._count_waiting()  # The schedd answers, so the slowest query of a long queue can begin.
        other_jobs = self._count(others)
        self._scan.note_answer(first_runs.time)
        reads = [
            (queue.read_first_runs, part)
            for part in queue.slices(ceil(first_runs.jobs / self.schedd.slice_size(_SLICE_FIRST_RUNS)))
        ]
        reads += [
            (queue.read_jobs, f"{part} && {others}")
            for part in queue.slices(ceil(other_jobs.jobs / self.schedd.slice_size(_SLICE_ADS)))
        ]
        return [self.workers.call(read, self.schedd, self.options, constraint) for read, constraint in reads]

    def _queries_of_ads(self, keys: list[int]) -> list[Iterator[queue.AdBatch]]:
        size = self.schedd.slice_size(_SLICE_ADS)
        parts = [queue.any_of(keys[first : first + size]) for first in range(0, len(keys) or 1, size)]
        parts[0] += f" || {queue.stopped_since(self.queue.stopped_since_time)}"
        return [self.workers.call(queue.read_jobs, self.schedd, self.options, part) for part in parts]

    def _count(self, constraint: str) -> JobCount:
        (count,) = self.workers.call(queue.count_jobs, self.schedd, constraint)
        self.has_counted = True
        return count

    def _take_updates(self, batch: updates.Updates, wanted: set[int]) -> Progress:
        """Add the jobs whose whole ads are needed to `wanted`."""
        current, changed, others = self._scan.take_updates(batch.unpacked(), batch.schedd_time)
        wanted.update(others)
        if changed:
            followed, changing_fields = [], self.options.changing_fields
            with self.ledger.transaction():
                for key, ad in self._store.ads(list(changed)).items():
                    fingerprint, update = changed[key]
                    if changing_fields.isdisjoint(ad.fields or ()) and updates.apply_update(ad, update):
                        followed.append(self._scan.take_same_run(key, ad, fingerprint))
                    else:
                        wanted.add(key)
                current |= self._save(followed)
            self.ads_read += len(followed)
        return Progress(current, self._scan.schedd_time)

    def _take_ads(self, batch: queue.AdBatch) -> Progress:
        ads, running = self._opened(batch), self.queue.running
        keys = [job_key(ad.cluster, ad.proc) for ad in ads]
        self._scan.note_answer(batch.schedd_time or 0)
        with self.ledger.transaction():
            earlier_ads = self._store.ads([key for key in keys if key in running] if self._knows_jobs else [])
            on_record = self.recorder.ads_on_record(
                [ad for ad, key in zip(ads, keys, strict=True) if key not in running]
            )
            jobs = self._save(
                self._scan.take_ads(zip(keys, ads, batch.fingerprints, strict=True), earlier_ads, on_record)
            )
        return Progress(jobs, batch.schedd_time) if batch.schedd_time else Progress()

    def _opened(self, batch: queue.AdBatch) -> list[Observation]:
        ads = batch.observations()
        self._arrivals.stamp(ads)
        self.ads_read += len(ads)
        self.faults += batch.faults
        return ads

    def _save(self, followed: list[Followed]) -> dict[int, RunningJob]:
        for job, _ in followed:
            job.group = self._spellings.of(job.group)
            self._mark_broken_rules(job)
        self._store.save(followed)
        return {job.key: job for job, _ in followed}

    def _conclude(self) -> None:
        """Record the runs that have ended or begun again."""
        scan = self._scan
        with self.ledger.transaction():
            last_ads = last_seen_ads(self._store.take(list(scan.unconfirmed)), self.queue.first_answer_time)
            self.recorder.record(last_ads + [ad for ad, _ in scan.deferred.values()])
            on_record = self.recorder.ads_on_record([ad for ad, _ in scan.restarted if ad.total_suspended_seconds])
            self._save(scan.conclude(on_record, ceil(monotonic() - self._began), self.options.checksum))
            if scan.schedd_time:
                self._store.save_times(self.queue)
                self._arrivals.note_poll(scan.schedd_time)

    def _count_waiting(self) -> Future[list[WaitingJobs]]:
        """Start counting the waiting jobs, unless this poll has done so."""
        if self._counting is None:
            query = self.workers.call(count_waiting, self.schedd, self.options)
            self._counting = self._threads.submit(list, chain.from_iterable(query))
        return self._counting

    def _mark_arrivals(self, waiting: list[WaitingJobs]) -> Iterator[Progress]:
        # Each step of the search walks the queue, so it starts from the last of the waiting jobs.
        last_key = max((ids.last_key for own in waiting if own.status for ids in own.ids), default=0)
        known_cluster = max(self._arrivals.highest_cluster, split_job_key(last_key)[0])
        (cluster,) = self.workers.call(queue.find_highest_cluster, self.schedd, known_cluster)
        yield from self._read_ended()  # A higher one may just have left the queue.
        self._arrivals.mark(self.queue.time, cluster)

    def _read_epochs(self) -> Iterator[Progress]:
        if self.state.polls >= self.state.next_epoch_poll and not (yield from self._read_history(Source.EPOCH)):
            self.state.next_epoch_poll = self.state.polls + _EPOCH_RETRY_POLLS

    def _read_ended(self, *, may_be_long: bool = False) -> Iterator[Progress]:
        if not (yield from self._read_history(Source.HISTORY, may_be_long=may_be_long)):
            raise QueryError("the schedd keeps no history, so finished jobs are lost. Set HISTORY on it")

    def _read_newest(self, whole_read: Future[Any]) -> Generator[Progress, None, dict[str, Observation]]:
        """Record the newest jobs, and return their ads. Of a long history, the bindings hand over nothing for long."""
        records, recorded = min(_NEWEST_RECORDS, self._slice_records // 4), dict[str, Observation]()
        newest = self._threads.submit(list, self.workers.call(history.read_newest, self.schedd, self.options, records))
        wait([newest, whole_read], return_when=FIRST_COMPLETED)
        # The whole read brings the same records, and reports what is wrong.
        if (whole_read.done() and not whole_read.exception()) or newest.exception():
            return recorded
        for batch in newest.result():
            self._arrivals.stamp(ads := batch.observations())
            recorded.update((ad.global_id, ad) for ad in ads)
            yield self._record(Source.HISTORY, ads)
        return recorded

    @property
    def _slice_records(self) -> int:
        return self.schedd.slice_size(self.workers.settings.history_slice_records)

    def _read_history(self, source: Source, *, may_be_long: bool = False) -> Generator[Progress, None, bool]:
        """Return whether the schedd keeps such a history."""
        if source in self._unanswered:
            raise QueryError(f"no answer about its {HISTORY_KINDS[source]}")
        self._unanswered.add(source)
        cursor, is_kept, newest = _CURSORS[source].get(self.ledger, self.name), False, dict[str, Observation]()
        query = self.workers.call(history.read_history, self.schedd, self.options, source, cursor, self._slice_records)
        # The schedd scans for the next slice while this one is recorded.
        batches = ceil(self._slice_records / queue.BATCH_ADS)
        with reading_ahead(query, batches, history.Progress) as (first_message, messages):
            if may_be_long and not cursor:
                newest = yield from self._read_newest(first_message)
            for message in messages:
                if isinstance(message, queue.AdBatch):
                    yield self._record(source, [ad for ad in self._opened(message) if newest.get(ad.global_id) != ad])
                elif isinstance(message, history.Progress) and message.cursor is not None:
                    is_kept = True
                    if message.cursor != cursor or message.gap:
                        self._move_cursor(source, message.cursor, message.gap)
        self._unanswered.remove(source)
        return is_kept

    def _record(self, source: Source, ads: list[Observation]) -> Progress:
        ended, deferred = self._scan.take_history(ads) if source is Source.HISTORY else ([], [])
        with self.ledger.transaction():
            last_ads = last_seen_ads(self._store.take(ended), self.queue.first_answer_time)
            self.recorder.record(last_ads + deferred + ads, pool=self._pool)
            if names := {ad.claimed_schedd for ad in ads if not ad.arrived_after_time} - {self.name}:
                note_former_names(self.ledger, self.name, names)
        return Progress()

    def _move_cursor(self, source: Source, cursor: history.Cursor, gap: Gap | None) -> None:
        """Move a cursor past what is recorded by now. To read a record twice does no harm."""
        with self.ledger.transaction():
            _CURSORS[source].put(self.ledger, cursor, self.name)
            if gap is not None:
                add_gap(self.ledger, gap)
                log.error("history.gap", schedd=self.name, kind=gap.kind, span=gap.span, cause=gap.cause, fix=gap.fix)


def end_running_jobs(recorder: Recorder, schedd: str) -> None:
    """End the runs of a schedd that is no longer polled, where they were last seen."""
    with recorder.ledger.transaction():
        known = (store := RunningStore(recorder.ledger, schedd)).load()
        recorder.record(last_seen_ads(store.take(list(known.running)), known.first_answer_time), settle=True)
        recorder.count_poll(schedd, is_last=True)


def learn_about_schedd(
    ledger: Ledger, workers: Workers, schedd: ScheddAddress, tags_by_pool: Mapping[str, str]
) -> None:
    """Note a schedd's version, and the pools that it uses. What is on record stands if it does not tell."""
    SCHEDD_VERSION.put(ledger, schedd.version, schedd.name)
    for flocking in workers.call(find_flocking, schedd, tags_by_pool):
        FLOCKING.put(ledger, flocking, schedd.name)
