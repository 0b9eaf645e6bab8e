"""Follow one schedd's queue from poll to poll, and ask it for as little as will do.

A full pass takes the pulse of every running job. The polls between two such passes ask only about jobs that have
started or stopped, and a count of all shows whether they have missed one.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from math import ceil
from time import monotonic

from msgspec import Struct, structs

from condormeter.collect.background import in_background
from condormeter.ledger.recorder import Recorder
from condormeter.ledger.running import RunningStore
from condormeter.ledger.schedds import last_queue_time, set_queue_time
from condormeter.model.running.jobs import RunningJob, RunState, follow
from condormeter.model.runs.chain import suspended_before_latest_run
from condormeter.model.runs.evidence import (
    ACTIVE_STATUSES,
    CLOCK_SLACK_SECONDS,
    WAITING_STATUSES,
    Observation,
    Source,
    job_key,
)
from condormeter.settings.ad_options import AdOptions
from condormeter.sources.pool import pulses, queue
from condormeter.sources.pool.collector import ScheddAddress
from condormeter.sources.pool.workers import Workers

# Each slice costs the schedd a fork and a walk of its queue, and a worker about 150 MiB.
_SLICE_ADS = 25_000
_SLICE_FIRST_RUNS = 52_000
_SLICE_PULSES = 26_000
_OVERLAP_SECONDS = 60
_FULL_PASS_POLLS = 5
_FULL_PASS_SECONDS = 300

_AdQuery = Callable[[ScheddAddress, AdOptions, str], Iterator[queue.AdBatch]]


class QueueWatcher:
    """Hears of running jobs as soon as they are up to date. This one does nothing with them."""

    is_sampling = False
    """Whether it needs the latest figures of all jobs at this poll."""

    def on_full_pass(self) -> None:
        """The figures of any job may be about to change."""

    def review(self, job: RunningJob) -> None:
        """Called before the job is stored, so what it notes in the job is kept."""

    def on_jobs(self, jobs: Mapping[int, RunningJob], schedd_time: int) -> None:
        """By their keys."""


class Scan(Struct):
    """One reading of the queue."""

    schedd: ScheddAddress
    options: AdOptions
    watcher: QueueWatcher
    began: float
    count: queue.JobCount | None = None
    """Of the jobs on a slot, as the scan began. A full pass needs none."""
    change_times: list[int] = []
    """Of the starts and ends that it has seen."""
    polls_left: int = 0
    """After this one, until the next full pass."""
    unconfirmed: set[int] = set()
    """The keys of jobs that ran at the poll before, and are taken to have ended unless they show again."""
    schedd_time: int | None = None
    ads_read: int = 0
    faults: list[str] = []
    deferred: dict[tuple[int, bool], tuple[Observation, int]] = {}
    """Ads that bear on an earlier record of their job, and so wait for the epoch history.

    By the job's key and whether the ad is stopped. Each has its fingerprint.
    """

    def note_change(self, ad: Observation) -> None:
        self.change_times.append(max(ad.status_time or 0, ad.start_time or 0))


class QueueTracker:
    def __init__(self, name: str, recorder: Recorder, workers: Workers) -> None:
        self.name, self.recorder, self.workers, self.ledger = name, recorder, workers, recorder.ledger
        self._store = RunningStore(self.ledger, name)
        self.running = self._store.load()
        self.queue_time = last_queue_time(self.ledger, name)
        self._uncounted: dict[int, int] = {}
        """Fingerprints of jobs that are on a slot and count elsewhere."""
        self._stopped_key, self._options_key = f"stopped_since:{name}", f"ad_options:{name}"
        self._full_pass_time = self._polls_until_full_pass = 0

    def scan(
        self,
        schedd: ScheddAddress,
        options: AdOptions,
        watcher: QueueWatcher,
        meanwhile: Callable[[Scan], None] | None = None,
    ) -> Scan:
        """`meanwhile` is called while the schedd works on the first answer. It may call `take_ended`."""
        scan = Scan(schedd, options, watcher, monotonic())
        # If this poll fails halfway, only a full pass can tell what it has missed.
        polls_left, self._polls_until_full_pass = self._polls_until_full_pass, 0
        with ThreadPoolExecutor(1) as thread:
            fetched = in_background(self._due_pulses(scan, 0 if watcher.is_sampling else polls_left), thread)
            if meanwhile:
                meanwhile(scan)
            batches = chain(list(islice(fetched, 1)), fetched)  # Only then is it known whether there is a count.
            if scan.count is None:
                self._pass_over_all(scan, batches)
            else:
                simply_running = RunState.RUNNING
                scan.unconfirmed = {key for key, job in self.running.items() if job.state is not simply_running}
                self._read_news(scan, batches)
        return scan

    def take_ended(self, scan: Scan, history: list[Observation]) -> list[Observation]:
        """Forget the jobs that have left the queue. Returns their last ads there, to be recorded with `history`."""
        keys, deferred = [], []
        for ad in history:
            key = job_key(ad.cluster, ad.proc)
            scan.note_change(ad)
            self._uncounted.pop(key, None)
            # An old record can have the id of a job that runs now.
            if (job := self.running.get(key)) is not None and (
                ad.start_time == job.start_time or ad.queued_time <= job.start_time <= (ad.seen_time or 0)
            ):
                keys.append(key)
            for place in ((key, False), (key, True)) if scan.deferred else ():
                if place in scan.deferred and scan.deferred[place][0].global_id == ad.global_id:
                    deferred.append(scan.deferred.pop(place)[0])
        scan.unconfirmed.difference_update(keys)
        return self._take_last_seen(keys) + deferred

    def awaits_history(self, scan: Scan) -> bool:
        """Whether the queue has shown the end of a run that the histories may not have had yet."""
        return bool(scan.unconfirmed or scan.deferred or (scan.count and not self._agrees_with(scan.count, scan)))

    def conclude(self, scan: Scan, *, knows_ended: bool) -> set[str]:
        """Record the runs that have ended or begun again. Returns the schedd names that their ads carry."""
        if scan.count is not None and not (knows_ended and self._agrees_with(scan.count, scan)):
            self._pass_over_all(scan, self._all_pulses(scan))
        with self.ledger.transaction():
            evidence = self._take_last_seen(list(scan.unconfirmed)) + [ad for ad, _ in scan.deferred.values()]
            self.recorder.record(evidence)
            restarted = [(ad, fingerprint) for ad, fingerprint in scan.deferred.values() if not ad.is_stopped]
            known = self.recorder.ads_on_record([ad for ad, _ in restarted if ad.total_suspended_seconds])
            self._store.save(
                [
                    self._follow(scan, None, ad, fingerprint, _suspended_before_seconds(ad, known[ad.global_id]))
                    for ad, fingerprint in restarted
                ]
            )
            if scan.schedd_time is not None:
                self.queue_time = scan.schedd_time
                set_queue_time(self.ledger, self.name, scan.schedd_time)
                self.ledger.put(self._stopped_key, scan.schedd_time - ceil(monotonic() - scan.began) - _OVERLAP_SECONDS)
            if scan.count is None:
                self._full_pass_time = scan.schedd_time or 0
                self.ledger.put(self._options_key, scan.options.checksum)
        self._polls_until_full_pass, scan.deferred = scan.polls_left, {}
        return {ad.schedd for ad in evidence}

    def _since_time(self) -> int:
        """A job that stopped before then has been seen."""
        return self.ledger.get(self._stopped_key, int, 0)

    def _agrees_with(self, count: queue.JobCount, scan: Scan) -> bool:
        restarted = sum(not is_stopped for _, is_stopped in scan.deferred)
        on_a_slot = len(self.running) - len(scan.unconfirmed) + restarted + len(self._uncounted)
        # These may have come after the count.
        late_changes = sum(time >= count.time - CLOCK_SLACK_SECONDS for time in scan.change_times)
        return abs(count.jobs - on_a_slot) <= late_changes

    def _due_pulses(self, scan: Scan, polls_left: int) -> Iterator[pulses.Pulses]:
        """Of the jobs that may have news, after a count. Or of all, if a full pass is due."""
        if polls_left:
            (count,) = self.workers.call(queue.count_jobs, scan.schedd, queue.ON_A_SLOT)
            if (self.queue_time or 0) <= count.time < self._full_pass_time + _FULL_PASS_SECONDS:
                scan.count, scan.schedd_time, scan.polls_left = count, count.time, polls_left - 1
                among = queue.may_have_news(self._since_time() + _OVERLAP_SECONDS - CLOCK_SLACK_SECONDS)
                yield from self.workers.call(pulses.read_pulses, scan.schedd, among)
                return
        yield from self._all_pulses(scan)

    def _all_pulses(self, scan: Scan) -> Iterator[pulses.Pulses]:
        if self._knows_jobs(scan):
            for each in queue.ranges_of(sorted(self.running), _SLICE_PULSES):
                yield from self.workers.call(pulses.read_pulses, scan.schedd, f"{each} && {queue.ON_A_SLOT}")

    def _knows_jobs(self, scan: Scan) -> bool:
        """Other settings make other tags and fields of the same ads."""
        return bool(self.running) and self.ledger.get(self._options_key, int, 0) == scan.options.checksum

    def _pass_over_all(self, scan: Scan, batches: Iterable[pulses.Pulses]) -> None:
        scan.count, scan.unconfirmed, scan.polls_left = None, set(self.running), _FULL_PASS_POLLS - 1
        scan.watcher.on_full_pass()
        if self._knows_jobs(scan):
            self._read_news(scan, batches)
        else:
            self._read_everything(scan)

    def _read_everything(self, scan: Scan) -> None:
        self._uncounted = {}
        others = f"(!{queue.FIRST_RUN} && ({queue.ON_A_SLOT} || {queue.stopped_since(self._since_time())}))"
        (first_runs,), (other_jobs,) = (
            self.workers.call(queue.count_jobs, scan.schedd, each) for each in (queue.FIRST_RUN, others)
        )
        scan.schedd_time = first_runs.time or None
        reads = [(queue.read_first_runs, each) for each in _slices(first_runs.jobs, _SLICE_FIRST_RUNS)]
        reads += [(queue.read_jobs, f"{each} && {others}") for each in _slices(other_jobs.jobs, _SLICE_ADS)]
        self._side_by_side([partial(self._read, scan, *each) for each in reads])

    def _read_news(self, scan: Scan, batches: Iterable[pulses.Pulses]) -> None:
        """Take in the pulses. Then fetch whole ads where those do not tell enough, and of stopped jobs."""
        uncounted, wanted = self._uncounted, set[int]()
        if scan.count is None:
            self._uncounted = {}
        for batch in batches:
            wanted.update(self._take_pulses(scan, batch, uncounted))
        keys, stopped = sorted(wanted | scan.unconfirmed), queue.stopped_since(self._since_time())
        constraints = [
            queue.any_of(keys[first : first + _SLICE_ADS]) + ("" if first else f" || {stopped}")
            for first in range(0, len(keys) or 1, _SLICE_ADS)
        ]
        self._side_by_side([partial(self._read, scan, queue.read_jobs, each) for each in constraints])

    def _take_pulses(self, scan: Scan, batch: pulses.Pulses, uncounted: dict[int, int]) -> list[int]:
        """Returns the keys of the jobs whose whole ads are needed."""
        now = scan.schedd_time = max(scan.schedd_time or 0, batch.schedd_time)
        current, wanted, changed = {}, [], {}
        for key, fingerprint, pulse in batch.unpacked():
            if (job := self.running.get(key)) is None:
                if uncounted.get(key) == fingerprint:
                    self._uncounted[key] = fingerprint
                else:
                    wanted.append(key)
            elif job.fingerprint == fingerprint and (job.reread_time is None or job.reread_time > now):
                current[key] = job
            elif job.sample is not None and job.starter_seconds is not None:
                changed[key] = fingerprint, pulse
            else:
                wanted.append(key)  # The starter's first report brings much more than figures.
        if changed:
            with self.ledger.transaction():
                jobs = []
                for key, ad in self._store.ads(list(changed)):
                    (fingerprint, pulse), job = changed[key], self.running[key]
                    if pulses.take_figures(ad, pulse):
                        jobs.append(self._follow(scan, job, ad, fingerprint, job.suspended_before_seconds))
                        current[key] = self.running[key]
                    else:
                        wanted.append(key)
                self._store.save(jobs)
                scan.ads_read += len(jobs)
        scan.unconfirmed.difference_update(current)
        scan.watcher.on_jobs(current, now)
        return wanted

    def _read(self, scan: Scan, query: _AdQuery, constraint: str) -> None:
        for batch in self.workers.call(query, scan.schedd, scan.options, constraint):
            ads, jobs = batch.observations(), []
            keys = [job_key(ad.cluster, ad.proc) for ad in ads]
            with self.ledger.transaction():
                scan.ads_read += len(ads)
                scan.faults += batch.faults
                scan.schedd_time = max(scan.schedd_time or 0, batch.schedd_time or 0) or None
                # A run that was given up for lost is on record as ended. If it shows again, that record must go.
                known = self.recorder.ads_on_record(
                    [ad for ad, key in zip(ads, keys, strict=True) if key not in self.running]
                )
                for ad, key, fingerprint in zip(ads, keys, batch.fingerprints, strict=True):
                    scan.note_change(ad)
                    self._uncounted.pop(key, None)
                    if (previous := self.running.get(key)) is not None:
                        scan.unconfirmed.add(key)
                    if ad.is_stopped:
                        scan.deferred[key, True] = ad, fingerprint
                    elif not _holds_a_slot(ad):
                        continue
                    elif ad.counted_elsewhere or not ad.start_time:
                        self._uncounted[key] = fingerprint
                    elif previous is not None and previous.start_time == ad.start_time:
                        scan.unconfirmed.discard(key)
                        jobs.append(self._follow(scan, previous, ad, fingerprint, previous.suspended_before_seconds))
                    elif previous is None and ad.is_first_run and ad.global_id not in known:
                        jobs.append(self._follow(scan, None, ad, fingerprint, 0.0))
                    else:
                        scan.deferred[key, False] = ad, fingerprint
                self._store.save(jobs)
            if batch.schedd_time:
                scan.watcher.on_jobs({job.key: job for job, _ in jobs}, batch.schedd_time)

    def _follow(
        self,
        scan: Scan,
        previous: RunningJob | None,
        ad: Observation,
        fingerprint: int,
        suspended_before_seconds: float | None,
    ) -> tuple[RunningJob, Observation]:
        job = follow(previous, ad, fingerprint, suspended_before_seconds, self.recorder.policy)
        scan.watcher.review(job)
        self.running[job.key] = job
        return job, ad

    def _take_last_seen(self, keys: list[int]) -> list[Observation]:
        for key in keys:
            self.running.pop(key, None)
        return _take_last_seen(self._store, keys, self.queue_time)

    def _side_by_side(self, tasks: Sequence[Callable[[], None]]) -> None:
        if len(tasks) == 1:
            tasks[0]()
            return
        threads = ThreadPoolExecutor(self.workers.settings.workers)
        try:
            list(threads.map(operator.call, tasks))
        finally:
            threads.shutdown(cancel_futures=True)


def end_running_jobs(recorder: Recorder, schedd: str) -> None:
    """For a schedd that is no longer polled. Its runs end where they were last seen."""
    ledger = recorder.ledger
    with ledger.transaction():
        store = RunningStore(ledger, schedd)
        recorder.record(_take_last_seen(store, list(store.load()), last_queue_time(ledger, schedd)), settle=True)
        recorder.count_poll(schedd, is_last=True)


def _slices(jobs: int, most: int) -> list[str]:
    count = ceil(jobs / most)
    return [queue.slice_of(index, count) for index in range(count)]


def _holds_a_slot(ad: Observation) -> bool:
    stopping_seconds = (ad.seen_time or 0) - (ad.status_time or ad.seen_time or 0)
    return ad.status in ACTIVE_STATUSES or (ad.status not in WAITING_STATUSES and stopping_seconds < queue.STOP_SECONDS)


def _suspended_before_seconds(ad: Observation, known: list[Observation]) -> float | None:
    earlier = (each for each in known if (each.start_time or 0) <= (ad.start_time or 0))
    return suspended_before_latest_run([ad, *earlier]) if ad.total_suspended_seconds else 0.0


def _take_last_seen(store: RunningStore, keys: list[int], confirmed_time: int | None) -> list[Observation]:
    ads = []
    for job, stored in store.take(keys):
        ad = structs.replace(stored, source=Source.LAST_SEEN, seen_time=max(stored.seen_time or 0, confirmed_time or 0))
        if (sample := job.sample) is not None and sample.cpu_seconds > (ad.cpu_seconds or 0):
            # A reconnect has zeroed the ad's figure since.
            ad.user_cpu_seconds = sample.cpu_seconds - sample.system_cpu_seconds
            ad.system_cpu_seconds, ad.starter_seconds = sample.system_cpu_seconds, sample.elapsed_seconds
            ad.total_user_cpu_seconds = None
        ads.append(ad)
    return ads
