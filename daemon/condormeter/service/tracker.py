"""Follow one schedd's queue from poll to poll, and fetch whole ads only of the jobs that have news."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import ceil
from time import monotonic
from typing import TypeVar

from msgspec import Struct, structs

from condormeter.alerts.rules import Judge
from condormeter.ledger.live import load_live, save_live, take_live
from condormeter.ledger.recorder import Recorder
from condormeter.model.evidence import ACTIVE_STATUSES, IDLE, Observation, Source, job_key
from condormeter.model.live import LiveRun, follow
from condormeter.service.workers import Workers
from condormeter.sources import queue
from condormeter.sources.collector import ScheddAddress
from condormeter.sources.options import AdOptions

# Each slice costs the schedd a fork and a walk of its queue, and a worker about 150 MiB.
_SLICE_ADS = 25_000
_SLICE_FIRST_RUNS = 52_000
_SLICE_PULSES = 130_000
_OVERLAP_SECONDS = 60

T = TypeVar("T")
_AdQuery = Callable[[ScheddAddress, AdOptions, str], Iterator[queue.AdBatch]]


class Scan(Struct):
    """One reading of the queue."""

    on_runs: Callable[[list[LiveRun], int], None]
    """Hears of runs as soon as they are up to date, with the schedd's time."""
    schedd_time: int | None = None
    ads_read: int = 0
    faults: list[str] = []
    unconfirmed: set[int] = set()
    deferred: list[tuple[Observation, int]] = []
    """Ads that tell of an earlier run, with their fingerprints. They wait for that run's epoch record."""
    began: float = 0


class QueueTracker:
    def __init__(self, name: str, recorder: Recorder, workers: Workers, judge: Judge) -> None:
        self.name, self.recorder, self.workers, self.judge = name, recorder, workers, judge
        self.ledger = recorder.ledger
        self.live = load_live(self.ledger, name)
        self.queue_time: int | None = self.ledger.value("SELECT queue_time FROM schedds WHERE name = ?", name)
        self._uncounted: dict[int, int] = {}
        """Fingerprints of jobs that are on a slot and count elsewhere."""
        self._stopped_key = f"stopped_since:{name}"

    def scan(self, schedd: ScheddAddress, options: AdOptions, scan: Scan) -> None:
        scan.began, scan.unconfirmed = monotonic(), set(self.live)
        stopped = queue.stopped_since(self.ledger.get(self._stopped_key, int, 0))
        if self.live:
            slices = _slices(len(self.live), _SLICE_PULSES)
            keys: list[list[int]] = [[] for _ in slices]
            for key in self.live:
                keys[queue.slice_index(key, len(slices))].append(key)
            uncounted, self._uncounted = self._uncounted, {}

            def read_news(constraint: str, known: list[int]) -> None:
                wanted = self._compare_pulses(schedd, constraint, uncounted, scan)
                wanted += scan.unconfirmed.intersection(known).difference(wanted)
                for first in range(0, len(wanted) or 1, _SLICE_ADS):
                    news = f"{queue.any_of(wanted[first : first + _SLICE_ADS])} || {'false' if first else stopped}"
                    self._read(queue.read_jobs, schedd, options, f"{constraint} && ({news})", scan)

            self._side_by_side([partial(read_news, *each) for each in zip(slices, keys, strict=True)])
            return
        others = f"(!{queue.FIRST_RUN} && ({queue.ON_A_SLOT} || {stopped}))"
        (first_runs,), (other_jobs,) = (
            self.workers.call(queue.count_jobs, schedd, each) for each in (queue.FIRST_RUN, others)
        )
        reads = [(queue.read_first_runs, each) for each in _slices(first_runs, _SLICE_FIRST_RUNS)]
        reads += [(queue.read_jobs, f"{each} && {others}") for each in _slices(other_jobs, _SLICE_ADS)]
        self._side_by_side([partial(self._read, read, schedd, options, each, scan) for read, each in reads])

    def conclude(self, scan: Scan) -> set[str]:
        """Record the runs that have ended or begun again. Returns the schedd names that their ads carry."""
        with self.ledger.transaction() as sql:
            evidence = self._end(scan.unconfirmed) + [ad for ad, _ in scan.deferred]
            self.recorder.record(evidence)
            restarted = [(ad, fingerprint) for ad, fingerprint in scan.deferred if not ad.is_stopped]
            runs = [self._follow(None, ad, mark, self._suspended_before_seconds(ad)) for ad, mark in restarted]
            save_live(self.ledger, self.name, runs)
            if scan.schedd_time is not None:
                self.queue_time = scan.schedd_time
                sql.execute("UPDATE schedds SET queue_time = ? WHERE name = ?", (scan.schedd_time, self.name))
                self.ledger.put(self._stopped_key, scan.schedd_time - ceil(monotonic() - scan.began) - _OVERLAP_SECONDS)
        return {ad.schedd for ad in evidence}

    def abandon(self) -> None:
        """The schedd is gone for good. Its runs end where they were last seen."""
        with self.ledger.transaction():
            self.recorder.record(self._end(self.live), settle=True)

    def _compare_pulses(
        self, schedd: ScheddAddress, constraint: str, uncounted: dict[int, int], scan: Scan
    ) -> list[int]:
        """Confirms the runs that have no news, and returns the keys of the other jobs."""
        (pulses,) = self.workers.call(queue.read_pulses, schedd, f"{constraint} && {queue.ON_A_SLOT}")
        scan.schedd_time = pulses.schedd_time or scan.schedd_time
        # A zero that might have been an earlier run's becomes this run's with age alone.
        aged_time = (scan.schedd_time or 0) - self.judge.update_seconds
        changed = []
        for key, fingerprint in zip(pulses.keys, pulses.fingerprints, strict=True):
            if (live := self.live.get(key)) is not None and live.fingerprint == fingerprint:
                if live.sample is None and live.starter_seconds and live.start_time <= aged_time:
                    changed.append(key)
                else:
                    scan.unconfirmed.discard(key)
            elif uncounted.get(key) == fingerprint:
                self._uncounted[key] = fingerprint
            else:
                changed.append(key)
        return changed

    def _read(self, query: _AdQuery, schedd: ScheddAddress, options: AdOptions, constraint: str, scan: Scan) -> None:
        for batch in self.workers.call(query, schedd, options, constraint):
            ads, runs = batch.observations(), []
            with self.ledger.transaction():
                scan.ads_read += len(ads)
                scan.faults += batch.faults
                scan.schedd_time = max(scan.schedd_time or 0, batch.schedd_time or 0) or None
                for ad, fingerprint in zip(ads, batch.fingerprints, strict=True):
                    key = job_key(ad.cluster, ad.proc)
                    previous = self.live.get(key)
                    if ad.is_stopped:
                        scan.deferred.append((ad, fingerprint))
                    elif ad.counted_elsewhere or not ad.start_time or not _holds_a_slot(ad):
                        self._uncounted[key] = fingerprint
                    elif previous is not None and previous.start_time == ad.start_time:
                        scan.unconfirmed.discard(key)
                        runs.append(self._follow(previous, ad, fingerprint, previous.suspended_before_seconds))
                    elif previous is None and ad.is_first_run:
                        runs.append(self._follow(None, ad, fingerprint, 0.0))
                    else:
                        scan.deferred.append((ad, fingerprint))
                save_live(self.ledger, self.name, runs)
            if batch.schedd_time:
                scan.on_runs([live for _, live, _ in runs], batch.schedd_time)

    def _follow(
        self, previous: LiveRun | None, ad: Observation, fingerprint: int, suspended_before_seconds: float | None
    ) -> tuple[int, LiveRun, Observation]:
        live = follow(previous, ad, fingerprint, suspended_before_seconds, self.judge.update_seconds)
        self.judge.review(live)
        key = job_key(ad.cluster, ad.proc)
        self.live[key] = live
        return key, live, ad

    def _suspended_before_seconds(self, ad: Observation) -> float | None:
        return self.recorder.suspended_before_seconds(ad) if ad.total_suspended_seconds else 0.0

    def _end(self, keys: Iterable[int]) -> list[Observation]:
        keys = list(keys)
        for key in keys:
            del self.live[key]
        return [_last_seen(live, ad, self.queue_time) for live, ad in take_live(self.ledger, self.name, keys)]

    def _side_by_side(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        if len(tasks) < 2:
            return [task() for task in tasks]
        threads = ThreadPoolExecutor(self.workers.settings.workers)
        try:
            return list(threads.map(operator.call, tasks))
        finally:
            threads.shutdown(cancel_futures=True)


def _slices(jobs: int, most: int) -> list[str]:
    count = ceil(jobs / most)
    return [queue.slice_of(index, count) for index in range(count)]


def _holds_a_slot(ad: Observation) -> bool:
    is_stopping = ad.status != IDLE and (ad.seen_time or 0) - (ad.status_time or ad.seen_time or 0) < queue.STOP_SECONDS
    return ad.status in ACTIVE_STATUSES or is_stopping


def _last_seen(live: LiveRun, ad: Observation, confirmed_time: int | None) -> Observation:
    ad = structs.replace(ad, source=Source.LAST_SEEN, seen_time=max(ad.seen_time or 0, confirmed_time or 0))
    if (sample := live.sample) is not None and sample.cpu_seconds > (ad.cpu_seconds or 0):
        # A reconnect has zeroed the ad's figure since.
        ad.user_cpu_seconds = sample.cpu_seconds - sample.system_cpu_seconds
        ad.system_cpu_seconds, ad.starter_seconds = sample.system_cpu_seconds, sample.elapsed_seconds
        ad.total_user_cpu_seconds = None
    return ad
