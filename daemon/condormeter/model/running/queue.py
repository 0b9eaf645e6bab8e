"""What a poll makes of a queue: from the state before and the ads read, the state after and the evidence to record.

A full pass reads an update of every running job. The polls between two such passes ask only about jobs that have
started or stopped, and a count of all shows whether they have missed one. collect/poll.py does the asking and storing.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct, structs

from condormeter.model.running.jobs import RunningJob, RunState, follow
from condormeter.model.runs.chain import suspended_before_latest_run
from condormeter.model.runs.doubts import believed_sighting
from condormeter.model.runs.evidence import (
    ACTIVE_STATUSES,
    CLOCK_SLACK_SECONDS,
    WAITING_STATUSES,
    Observation,
    Source,
    job_key,
)
from condormeter.model.runs.reconcile import Policy

STOP_SECONDS = 3600
"""A held or removed job keeps its slot for at most so long. A later date in its ad is stale."""
OVERLAP_SECONDS = 60
_FULL_PASS_POLLS = 5
_FULL_PASS_SECONDS = 300
Followed = tuple[RunningJob, Observation]
"""A running job with its latest ad."""


class JobCount(Struct):
    jobs: int
    time: int
    """By the schedd's clock."""


class Queue(Struct):
    """What is known of one schedd's queue between two polls. Jobs go by their keys."""

    running: dict[int, RunningJob] = {}
    time: int = 0
    """The schedd's clock at the latest poll."""
    first_answer_time: int = 0
    """Its clock as that poll began. A job that the poll took for running may have ended since."""
    stopped_since_time: int = 0
    """A job that stopped before then has been seen."""
    options_checksum: int = 0
    """Other settings make other tags, fields and sizes of the same ads."""
    uncounted: dict[int, int] = {}
    """Fingerprints of jobs that are on a slot and count elsewhere."""
    full_pass_time: int = 0
    polls_until_full_pass: int = 0

    def may_skip_full_pass(self, count: JobCount) -> bool:
        return self.time <= count.time < self.full_pass_time + _FULL_PASS_SECONDS


class Scan:
    """One poll's reading of a queue. It changes the queue in place, since a copy of a large one would take too long."""

    def __init__(self, queue: Queue, policy: Policy) -> None:
        self.queue, self.policy = queue, policy
        # If this poll fails halfway, only a full pass can tell what it has missed.
        self.polls_left, queue.polls_until_full_pass = queue.polls_until_full_pass, 0
        self.count: JobCount | None = None
        """Of the jobs on a slot, as the scan began. A full pass needs none."""
        self.schedd_time = self._first_answer_time = 0
        self.unconfirmed: set[int] = set()
        """Jobs that ran at the poll before, and are taken to have ended unless they show again."""
        self.deferred: dict[tuple[int, bool], tuple[Observation, int]] = {}
        """Ads that bear on an earlier record of their job, and so wait for the epoch history.

        By the job's key and whether the ad is stopped. Each has its fingerprint.
        """
        self._change_times: list[int] = []
        self._uncounted_before = queue.uncounted

    def note_answer(self, schedd_time: int) -> None:
        self.schedd_time = max(self.schedd_time, schedd_time)
        self._first_answer_time = self._first_answer_time or schedd_time

    def begin_quick_pass(self, count: JobCount) -> None:
        self.note_answer(count.time)
        self.count, self.polls_left = count, self.polls_left - 1
        self.unconfirmed = {key for key, job in self.queue.running.items() if job.state is not RunState.RUNNING}

    def begin_full_pass(self) -> None:
        self.count, self.unconfirmed, self.polls_left = None, set(self.queue.running), _FULL_PASS_POLLS - 1
        self._uncounted_before, self.queue.uncounted = self.queue.uncounted, {}

    def take_updates(
        self, updates: Iterable[tuple[int, int, bytes]], schedd_time: int
    ) -> tuple[dict[int, RunningJob], dict[int, tuple[int, bytes]], list[int]]:
        """Return the jobs that are as they were, the updates that may tell all that is new, and the other jobs."""
        self.note_answer(schedd_time)
        now, running, unchanged, changed, wanted = self.schedd_time, self.queue.running, {}, {}, []
        for key, fingerprint, update in updates:
            if (job := running.get(key)) is None:
                if self._uncounted_before.get(key) == fingerprint:
                    self.queue.uncounted[key] = fingerprint
                else:
                    wanted.append(key)
            elif job.fingerprint == fingerprint and (job.reread_time is None or job.reread_time > now):
                unchanged[key] = job
            elif job.sample is not None and job.starter_seconds is not None:
                changed[key] = fingerprint, update
            else:
                wanted.append(key)  # The starter's first report brings much more than usage.
        self.unconfirmed.difference_update(unchanged)
        return unchanged, changed, wanted

    def take_same_run(self, key: int, ad: Observation, fingerprint: int) -> Followed:
        previous = self.queue.running[key]
        self.unconfirmed.discard(key)
        return self._follow(previous, ad, fingerprint, previous.suspended_before_seconds)

    def take_ads(
        self,
        ads: Iterable[tuple[int, Observation, int]],
        earlier_ads: Mapping[int, Observation],
        on_record: Mapping[int, list[Observation]],
    ) -> list[Followed]:
        """Return the running jobs to store. Each ad comes between its job's key and its fingerprint."""
        followed = []
        for key, claimed, fingerprint in ads:
            # Only a job's latest ad is kept while it runs, so each is held against the one that it replaces.
            earlier = earlier_ads[key].confirmed_at(self.queue.first_answer_time) if key in earlier_ads else None
            ad = claimed if claimed.is_stopped else believed_sighting(claimed, earlier)
            self._note_change(key, ad)
            if (previous := self.queue.running.get(key)) is not None:
                self.unconfirmed.add(key)
            if ad.is_stopped:
                self.deferred[key, True] = ad, fingerprint
            elif not _has_a_slot(ad):
                continue
            elif ad.counted_elsewhere or not ad.start_time:
                self.queue.uncounted[key] = fingerprint
            elif previous is not None and previous.start_time == ad.start_time:
                followed.append(self.take_same_run(key, ad, fingerprint))
            elif previous is None and ad.is_first_run and key not in on_record:
                followed.append(self._follow(None, ad, fingerprint, 0.0))
            else:  # A run that was given up for lost is on record as ended. If it shows again, that record must go.
                self.deferred[key, False] = ad, fingerprint
        return followed

    def take_history(self, history: Iterable[Observation]) -> tuple[list[int], list[Observation]]:
        """Return the running jobs that have left the queue, and the deferred ads to record with their history."""
        ended, deferred = [], []
        for ad in history:
            key = job_key(ad.cluster, ad.proc)
            self._note_change(key, ad)
            # An old record can have the id of a job that runs now.
            if (job := self.queue.running.get(key)) is not None and (
                ad.start_time == job.start_time or ad.queued_time <= job.start_time <= (ad.seen_time or 0)
            ):
                del self.queue.running[key]
                ended.append(key)
            for place in ((key, False), (key, True)) if self.deferred else ():
                if place in self.deferred and self.deferred[place][0].global_id == ad.global_id:
                    deferred.append(self.deferred.pop(place)[0])
        self.unconfirmed.difference_update(ended)
        return ended, deferred

    @property
    def restarted(self) -> list[tuple[Observation, int]]:
        return [deferred for (_, is_stopped), deferred in self.deferred.items() if not is_stopped]

    @property
    def has_missed_jobs(self) -> bool:
        if self.count is None:
            return False
        on_a_slot = len(self.queue.running) - len(self.unconfirmed) + len(self.restarted) + len(self.queue.uncounted)
        # These may have come after the count.
        late_changes = sum(time >= self.count.time - CLOCK_SLACK_SECONDS for time in self._change_times)
        return abs(self.count.jobs - on_a_slot) > late_changes

    @property
    def awaits_history(self) -> bool:
        """Whether the queue has shown the end of a run that the histories may not have had yet."""
        return bool(self.unconfirmed or self.deferred or self.has_missed_jobs)

    def conclude(
        self, on_record: Mapping[int, list[Observation]], scan_seconds: int, options_checksum: int
    ) -> list[Followed]:
        """Forget the unconfirmed jobs, and return those that have begun again."""
        queue = self.queue
        for key in self.unconfirmed:
            queue.running.pop(key, None)
        followed = [
            self._follow(None, ad, fingerprint, _suspended_before_seconds(ad, on_record))
            for ad, fingerprint in self.restarted
        ]
        if self.schedd_time:
            queue.time, queue.stopped_since_time = self.schedd_time, self.schedd_time - scan_seconds - OVERLAP_SECONDS
            queue.first_answer_time = self._first_answer_time
        if self.count is None:
            queue.full_pass_time, queue.options_checksum = self.schedd_time, options_checksum
        queue.polls_until_full_pass, self.deferred = self.polls_left, {}
        return followed

    def _note_change(self, key: int, ad: Observation) -> None:
        self._change_times.append(max(ad.status_time or 0, ad.start_time or 0))
        self.queue.uncounted.pop(key, None)

    def _follow(
        self, previous: RunningJob | None, ad: Observation, fingerprint: int, suspended_before_seconds: float | None
    ) -> Followed:
        job = follow(previous, ad, fingerprint, suspended_before_seconds, self.policy)
        self.queue.running[job.key] = job
        return job, ad


def last_seen_ads(followed: Sequence[Followed], confirmed_time: int) -> list[Observation]:
    """Return what these runs' last ads tell of their ends."""
    ads = []
    for job, stored in followed:
        ad = structs.replace(stored.confirmed_at(confirmed_time), source=Source.LAST_SEEN, series=job.series)
        if (sample := job.sample) is not None and sample.cpu_seconds > (ad.cpu_seconds or 0):
            # A reconnect has zeroed the ad's CPU time since.
            ad.user_cpu_seconds = sample.cpu_seconds - sample.system_cpu_seconds
            ad.system_cpu_seconds, ad.starter_seconds = sample.system_cpu_seconds, sample.elapsed_seconds
            ad.total_user_cpu_seconds = None
        ads.append(ad)
    return ads


def _has_a_slot(ad: Observation) -> bool:
    stopping_seconds = (ad.seen_time or 0) - (ad.status_time or ad.seen_time or 0)
    return ad.status in ACTIVE_STATUSES or (ad.status not in WAITING_STATUSES and stopping_seconds < STOP_SECONDS)


def _suspended_before_seconds(ad: Observation, on_record: Mapping[int, list[Observation]]) -> float | None:
    if not ad.total_suspended_seconds:
        return 0.0
    known = on_record[job_key(ad.cluster, ad.proc)]
    return suspended_before_latest_run([ad, *(old for old in known if (old.start_time or 0) <= (ad.start_time or 0))])
