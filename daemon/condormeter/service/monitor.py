"""Turn one schedd's polls into what outputs and alerts take: samples, totals, violations and health."""

import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import closing
from itertools import repeat

import structlog
from msgspec import Struct, structs

from condormeter.alerts.scene import RunningProfiles, Scene
from condormeter.alerts.state import Alerts
from condormeter.collect.poll import Poll, ScheddState, end_running_jobs, learn_about_schedd
from condormeter.ledger.directory import explain
from condormeter.ledger.filters import Filter
from condormeter.ledger.gauges import OTHER_WAITING_GAUGES, add_readings, note_waiting, note_waiting_accounts
from condormeter.ledger.queries import unreadable_job_ids
from condormeter.ledger.recorder import Recorder
from condormeter.ledger.schedds import (
    FIRST_POLL_TIME,
    FLOCKING,
    HEALTH,
    QUEUE_TOTALS,
    GroupSpellings,
    Origin,
    count_gaps,
    note_schedd,
    pools_by_schedd,
)
from condormeter.ledger.waiting import WAITING_JOBS
from condormeter.model.accounts import Flocking
from condormeter.model.readings import Holds, Reading, WaitingCores
from condormeter.model.running.jobs import RunningJob, RunState
from condormeter.model.running.totals import Account, QueueTotals, queue_totals
from condormeter.model.units import NS_PER_SECOND, SECONDS_PER_DAY, SECONDS_PER_HOUR
from condormeter.model.waiting import WaitingJobs
from condormeter.outputs.influx.backlog import backlog
from condormeter.outputs.influx.points import Sampling
from condormeter.outputs.prometheus.metrics import PoolMetrics
from condormeter.service.faults import Faults
from condormeter.service.senders import InfluxSenders
from condormeter.settings.ad_options import AdOptions
from condormeter.settings.sections import Settings
from condormeter.sources.pool.collector import ScheddAddress
from condormeter.sources.pool.workers import NoAnswerError, QueryError, Workers

log = structlog.get_logger()


class Services(Struct):
    """What all schedds share."""

    settings: Settings
    recorder: Recorder
    workers: Workers
    alerts: Alerts
    faults: Faults
    influx: InfluxSenders | None
    metrics: PoolMetrics | None

    def publish(self, readings: list[Reading], source: tuple[str, str] | None = None) -> None:
        """With a source, they also take the place of its earlier readings in the metrics."""
        if self.influx:
            self.influx.spooler.add_readings(readings)
        if self.metrics and source:
            self.metrics.put(source, readings)

    def withdraw(self, source: tuple[str, str]) -> None:
        if self.metrics:
            self.metrics.drop(source)

    def wake_senders(self) -> None:
        if self.influx:
            self.influx.wake()

    def give_up(self, schedd: str) -> None:
        """End the runs and resolves the alerts of a schedd that is no longer polled."""
        ledger = self.recorder.ledger
        with ledger.transaction():
            end_running_jobs(self.recorder, schedd)
            QUEUE_TOTALS.put(ledger, [], schedd)
            WAITING_JOBS.put(ledger, [], schedd)
            origin = Origin(pools_by_schedd(ledger).get(schedd), schedd)
            self.publish(self.alerts.close(origin, time.time_ns()))
        self.faults.report(f"schedd {schedd}", None)
        self.withdraw(("schedd", schedd))
        self.wake_senders()


class ScheddMonitor:
    def __init__(self, services: Services, schedd: ScheddAddress, pool_tag: str, sample_offset_polls: int) -> None:
        self.services, self.ledger, self.name = services, services.recorder.ledger, schedd.name
        self.schedd, self._state = schedd, ScheddState()
        self.origin = Origin(note_schedd(self.ledger, self.name, pool_tag), self.name)
        self.health = HEALTH.get(self.ledger, self.name)
        self.attempts = 0
        self._waiting: list[WaitingJobs] | None = None
        self._skipped_polls = 0
        """During the present poll."""
        self._sample_offset_polls = sample_offset_polls
        """Schedds take turns to sample. If all of a large pool did so in one interval, their polls would overrun it."""
        self._running_profiles: RunningProfiles = {}
        self._polling = threading.Lock()
        self._is_given_up, self._whole_ads_until = False, 0.0
        self._flocking = FLOCKING.by_name(self.ledger).get(self.name, Flocking())
        self._flocking_asked: object = None

    @property
    def running(self) -> list[RunningJob]:
        """A copy, for another thread."""
        return list(self._ours(list(known[0].running.values()))) if (known := self._state.known) else []

    def poll(self, options: AdOptions, tags_by_pool: Mapping[str, str], *, is_last: bool = False) -> None:
        with self._polling:
            if self._is_given_up:
                return
            began, services = time.monotonic(), self.services
            try:
                self._follow_flocking(tags_by_pool)
                poll = self._read(options, is_last)
                if isinstance(poll.error, NoAnswerError) and poll.has_counted and not poll.schedd.sends_whole_ads:
                    log.warning("poll.whole_ads", schedd=self.name, reason="a job's expression may stall projections")
                    self._whole_ads_until = time.monotonic() + SECONDS_PER_DAY
                    poll = self._read(options, is_last)
                if isinstance(poll.error, NoAnswerError):
                    self._whole_ads_until = 0
                ads_read, faults, failure = poll.ads_read, poll.faults, poll.error
            except QueryError as error:
                ads_read, faults, failure = 0, [], error
            except Exception as error:
                cause = explain(error, self.ledger.state_dir) if isinstance(error, sqlite3.Error) else repr(error)
                self._note_health(0, [], cause, time.monotonic() - began)
                raise
            reason = str(failure) if failure else None
            services.faults.report(f"schedd {self.name}", reason, fix=failure and failure.fix)
            self._note_health(ads_read, faults, reason, time.monotonic() - began)

    def _read(self, options: AdOptions, is_last: bool) -> Poll:
        services = self.services
        schedd = structs.replace(self.schedd, sends_whole_ads=time.monotonic() < self._whole_ads_until)
        poll = Poll(self._state, schedd, options, services.recorder, services.workers, services.alerts.evaluator.review)
        every, polls, influx = services.settings.sample_every_polls, self._state.polls, services.influx
        is_sampling = bool(every) and (polls == 0 or (polls + self._sample_offset_polls) % every == 0)
        sampling, sampled = Sampling(self.origin.pool, self.name, int(time.time()), self._flocking), set[int]()
        with closing(poll.run(needs_all_jobs=is_sampling, is_last=is_last)) as steps:
            for jobs, schedd_time, waiting in steps:
                if is_sampling and influx and jobs:  # Each job is sampled once, as early as its usage is known.
                    new = [
                        job for key, job in jobs.items() if key not in sampled and job.state is not RunState.STOPPING
                    ]
                    sampled.update(jobs)
                    influx.spooler.add_sample(sampling, new, schedd_time)
                if waiting is not None:
                    self._judge_queue(jobs.values(), waiting, schedd_time)
                services.wake_senders()
        return poll

    def _follow_flocking(self, tags_by_pool: Mapping[str, str]) -> None:
        """Ask for the schedd's pools hourly, and whenever it may have been set up anew."""
        schedd = self.schedd
        occasion = int(time.time()) // SECONDS_PER_HOUR, schedd.address, schedd.collector_host, tags_by_pool
        if occasion != self._flocking_asked:
            learn_about_schedd(self.ledger, self.services.workers, schedd, tags_by_pool)
            self._flocking, self._flocking_asked = FLOCKING.by_name(self.ledger).get(self.name, Flocking()), occasion

    def _ours(self, jobs: Collection[RunningJob]) -> Collection[RunningJob]:
        """Leave out what a visitor runs elsewhere, which is no part of this pool's totals and alerts."""
        flocking = self._flocking
        if not flocking.is_visitor:
            return jobs
        return [job for job in jobs if flocking.pool_of(job.remote_pool, None) not in flocking.unpolled]

    def note_skipped_poll(self) -> None:
        self._skipped_polls += 1
        if self._skipped_polls == 1:
            fix = "If this goes on, raise interval_seconds or condor.workers, or share the schedds among daemons"
            log.warning("poll.skipped", schedd=self.name, reason="the poll before it is still going", fix=fix)

    def relocate(self, schedd: ScheddAddress, *, is_listed: bool) -> None:
        self.schedd, self._is_given_up = schedd, self._is_given_up and not is_listed

    def give_up(self) -> bool:
        """Stop polling, and return whether that is done. A poll in progress is not waited for."""
        self._is_given_up, self._waiting = True, None
        if not self._polling.acquire(blocking=False):
            return False
        try:
            self.services.give_up(self.name)
        finally:
            self._polling.release()
        return True

    def _judge_queue(self, running: Collection[RunningJob], waiting: list[WaitingJobs], schedd_time: int) -> None:
        services, evaluator, time_ns = self.services, self.services.alerts.evaluator, time.time_ns()
        ours, spellings = self._ours(running), GroupSpellings(self.ledger)
        # A visitor's idle jobs wait for their own pool first.
        waiting = [
            structs.replace(other, group=spellings.of(other.group))
            for other in waiting
            if not self._flocking.is_visitor
        ]
        accounts = queue_totals(ours, waiting)
        with self.ledger.snapshot() as reader:
            scene = Scene(self.name, schedd_time, ours, reader, services.settings, self._running_profiles)
            breaches = evaluator.breaches(scene)
        for breach in breaches:
            totals, counter = accounts[breach.subject.owner, breach.group], f"{breach.rule}_jobs"
            if hasattr(totals, counter):
                setattr(totals, counter, getattr(totals, counter) + breach.jobs)
        with self.ledger.transaction():
            if waiting != self._waiting:
                WAITING_JOBS.put(self.ledger, waiting, self.name)
            readings = services.alerts.update(self.origin, scene, breaches, time_ns)
            services.publish(self._note_totals(accounts, time_ns) + readings)
            present = self._present_readings(accounts, waiting, time_ns)
            services.publish(present)
        if services.metrics:
            # An empty queue has zeros, unlike one that is unknown.
            services.metrics.put(("schedd", self.name), present or [Reading((QueueTotals(),), time_ns, *self.origin)])
        self._waiting = waiting

    def _present_readings(
        self, accounts: dict[Account, QueueTotals], waiting: list[WaitingJobs], time_ns: int
    ) -> list[Reading]:
        holds = Counter({(own.owner, own.group, str(own.cause)): 0 for own in self._waiting or () if own.cause})
        for own in (own for own in waiting if own.cause):
            holds[own.owner, own.group, str(own.cause)] += own.jobs
        readings = [Reading((totals,), time_ns, *self.origin, *account) for account, totals in accounts.items()]
        return readings + [
            Reading((Holds(cause, jobs),), time_ns, *self.origin, owner, group)
            for (owner, group, cause), jobs in holds.items()
        ]

    def _note_totals(self, accounts: dict[Account, QueueTotals], time_ns: int) -> list[Reading]:
        """Store the totals, and add zeros for accounts that have emptied. Return the means of an hour that is over."""
        before = dict(QUEUE_TOTALS.get(self.ledger, self.name))
        if before != accounts:
            QUEUE_TOTALS.put(self.ledger, list(accounts.items()), self.name)
        accounts.update({account: QueueTotals() for account in before if account not in accounts})
        waiting = {account: totals.idle_cores + totals.unmaterialized_cores for account, totals in accounts.items()}
        note_waiting_accounts(self.ledger, self.name, time_ns / NS_PER_SECOND, waiting)
        amounts = (sum(getattr(totals, name) for totals in accounts.values()) for name in OTHER_WAITING_GAUGES)
        add_readings(self.ledger, time_ns / NS_PER_SECOND, zip(OTHER_WAITING_GAUGES, repeat(self.name), amounts))
        if past := note_waiting(self.ledger, self.name, time_ns / NS_PER_SECOND, sum(waiting.values())):
            hour_time, mean_cores = past
            return [Reading((WaitingCores(mean_cores),), hour_time * NS_PER_SECOND, *self.origin)]
        return []

    def _note_health(self, ads_read: int, faults: list[str], error: str | None, poll_seconds: float) -> None:
        """Note how a poll went: in memory first, since the ledger may be what has failed."""
        before, skipped_polls, self._skipped_polls = self.health, self._skipped_polls, 0
        self.health = health = structs.replace(
            before,
            up=int(error is None),
            last_success_time=int(time.time()) if error is None else before.last_success_time,
            poll_seconds=poll_seconds,
            skipped_polls=before.skipped_polls + skipped_polls,
            ads_read=ads_read,
            ads_skipped=len(faults),
            error=error,
        )
        if error is not None:
            self.services.withdraw(("schedd", self.name))
        try:
            health.gaps, health.open_gaps = count_gaps(self.ledger, self.name)
            health.unreadable_jobs = len(unreadable_job_ids(self.ledger, Filter(schedd=self.name)))
        finally:
            self.attempts += 1
        if faults and health.ads_skipped != before.ads_skipped:
            log.warning("ads.skipped", schedd=self.name, ads=health.ads_skipped, reason=faults[0])
        log.debug("schedd.polled", schedd=self.name, **structs.asdict(health))
        with self.ledger.transaction():
            HEALTH.put(self.ledger, health, self.name)
            if error is None and before.last_success_time is None:
                FIRST_POLL_TIME.put(self.ledger, int(time.time()), self.name)
            if self.services.influx:
                self.services.publish([Reading((health, backlog(self.ledger)), time.time_ns(), *self.origin)])
