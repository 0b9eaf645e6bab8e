"""Turn one schedd's polls into what outputs and alerts take: samples, totals, violations and health."""

import sqlite3
import threading
import time
from collections.abc import Mapping

import structlog
from msgspec import Struct, structs

from condormeter.alerts.poll import RunningFigures
from condormeter.alerts.state import Alerts
from condormeter.collect.poller import PollResult, PollWatcher, ScheddPoller
from condormeter.collect.tracker import end_running_jobs
from condormeter.ledger.errors import explain
from condormeter.ledger.gaps import count_gaps
from condormeter.ledger.gauges import note_waiting
from condormeter.ledger.present import last_totals, save_totals
from condormeter.ledger.recorder import Recorder
from condormeter.ledger.schedds import Origin, note_schedd, pools_by_schedd
from condormeter.ledger.shares import note_waiting_accounts
from condormeter.model.readings import Reading, ScheddHealth, WaitingCores
from condormeter.model.running.jobs import RunningJob, RunState
from condormeter.model.running.totals import Account, QueueTotals, WaitingJobs, queue_totals
from condormeter.model.units import NS_PER_SECOND
from condormeter.outputs.influx.backlog import backlog
from condormeter.outputs.influx.points import Sampling
from condormeter.service.faults import Faults
from condormeter.service.senders import InfluxSenders
from condormeter.settings.ad_options import AdOptions
from condormeter.settings.sections import Settings
from condormeter.sources.pool.collector import ScheddAddress
from condormeter.sources.pool.workers import Workers

log = structlog.get_logger()


class Services(Struct):
    """What all schedds share."""

    settings: Settings
    recorder: Recorder
    workers: Workers
    alerts: Alerts
    faults: Faults
    influx: InfluxSenders | None

    def publish(self, readings: list[Reading]) -> None:
        if self.influx:
            self.influx.spooler.add_readings(readings)

    def wake_senders(self) -> None:
        if self.influx:
            self.influx.wake()

    def give_up(self, schedd: str) -> None:
        """Ends the runs and resolves the alerts of a schedd that is no longer polled."""
        ledger = self.recorder.ledger
        with ledger.transaction():
            end_running_jobs(self.recorder, schedd)
            save_totals(ledger, schedd, {})
            origin = Origin(pools_by_schedd(ledger).get(schedd), schedd)
            self.publish(self.alerts.close(origin, time.time_ns()))
        self.faults.report(f"schedd {schedd}", None)
        self.wake_senders()


class ScheddMonitor(PollWatcher):
    def __init__(self, services: Services, schedd: ScheddAddress, sample_offset_polls: int) -> None:
        self.services, self.ledger, self.name = services, services.recorder.ledger, schedd.name
        self.poller = ScheddPoller(schedd, services.recorder, services.workers)
        self.origin = Origin(note_schedd(self.ledger, self.name, services.settings.pool_name or schedd.pool), self.name)
        self.health = self.ledger.get(f"health:{self.name}", ScheddHealth, ScheddHealth())
        self.attempts = 0
        self.idle_jobs: int | None = None
        self._skipped_polls = 0
        """During the present poll."""
        self._sample_offset_polls = sample_offset_polls
        """Schedds take turns to sample. If all of a large pool did so in one interval, their polls would overrun it."""
        self._sampling: Sampling | None = None
        self._sampled_keys: set[int] = set()
        self._running_figures: RunningFigures = {}
        self._polling = threading.Lock()
        self._is_given_up = False

    def poll(self, options: AdOptions, *, is_last: bool = False) -> None:
        with self._polling:
            if self._is_given_up:
                return
            began, every = time.monotonic(), self.services.settings.sample_every_polls
            polls = self.poller.polls
            self.is_sampling = is_due = bool(every) and (polls == 0 or (polls + self._sample_offset_polls) % every == 0)
            self._sampling = Sampling(self.origin.pool, self.name, int(time.time())) if is_due else None
            try:
                result = self.poller.poll(options, self, self.origin.pool, is_last=is_last)
            except Exception as error:
                cause = explain(error, self.ledger.state_dir) if isinstance(error, sqlite3.Error) else repr(error)
                self._note_health(PollResult(), cause, time.monotonic() - began)
                raise
            finally:
                self._sampled_keys = set()
            failure = str(result.error) if result.error else None
            self.services.faults.report(f"schedd {self.name}", failure, cure=result.error and result.error.cure)
            self._note_health(result, failure, time.monotonic() - began)

    def note_skipped_poll(self) -> None:
        self._skipped_polls += 1
        if self._skipped_polls == 1:
            cure = "If this goes on, raise interval_seconds or condor.workers, or share the schedds among daemons"
            log.warning("poll.skipped", schedd=self.name, reason="the poll before it is still going", cure=cure)

    def relocate(self, schedd: ScheddAddress, *, is_listed: bool) -> None:
        self.poller.schedd, self._is_given_up = schedd, self._is_given_up and not is_listed

    def give_up(self) -> bool:
        """Returns whether it is done. A poll in progress is not waited for, but no other follows it."""
        self._is_given_up = True
        if not self._polling.acquire(blocking=False):
            return False
        try:
            self.services.give_up(self.name)
        finally:
            self._polling.release()
        return True

    def on_full_pass(self) -> None:
        self._running_figures = {}

    def review(self, job: RunningJob) -> None:
        self.services.alerts.evaluator.review(job)

    def on_jobs(self, jobs: Mapping[int, RunningJob], schedd_time: int) -> None:
        """Each job is sampled once, as early in the poll as its figures are known."""
        if self._sampling and self.services.influx:
            stopping, sampled = RunState.STOPPING, self._sampled_keys
            new = {key: job for key, job in jobs.items() if key not in sampled and job.state is not stopping}
            sampled.update(new)
            self.services.influx.spooler.add_sample(self._sampling, list(new.values()), schedd_time)

    def on_recorded(self) -> None:
        self.services.wake_senders()

    def on_queue(self, running: Mapping[int, RunningJob], waiting: list[WaitingJobs] | None, schedd_time: int) -> None:
        self.on_jobs(running, schedd_time)
        if waiting is None:
            return
        services, evaluator, time_ns = self.services, self.services.alerts.evaluator, time.time_ns()
        accounts = queue_totals(running.values(), waiting)
        self.idle_jobs = sum(totals.idle_jobs for totals in accounts.values())
        with self.ledger.snapshot() as reader:
            poll = evaluator.poll(self.name, schedd_time, running.values(), reader, services.recorder.policy)
            poll.running_figures = self._running_figures
            breaches = evaluator.breaches(poll)
        for breach in breaches:
            totals, counter = accounts[breach.subject.owner, breach.group], f"{breach.rule}_jobs"
            if hasattr(totals, counter):
                setattr(totals, counter, getattr(totals, counter) + breach.jobs)
        with self.ledger.transaction():
            readings = services.alerts.update(self.origin, poll, breaches, time_ns)
            services.publish(self._queue_readings(accounts, time_ns) + readings)

    def _queue_readings(self, accounts: dict[Account, QueueTotals], time_ns: int) -> list[Reading]:
        before = last_totals(self.ledger, self.name)
        if before != accounts:
            save_totals(self.ledger, self.name, accounts)
        accounts.update({account: QueueTotals() for account in before if account not in accounts})
        readings = [Reading((totals,), time_ns, *self.origin, *account) for account, totals in accounts.items()]
        waiting = {account: totals.idle_cores + totals.unmaterialized_cores for account, totals in accounts.items()}
        note_waiting_accounts(self.ledger, self.name, time_ns / NS_PER_SECOND, waiting)
        if past := note_waiting(self.ledger, self.name, time_ns / NS_PER_SECOND, sum(waiting.values())):
            hour_time, mean_cores = past
            readings.append(Reading((WaitingCores(mean_cores),), hour_time * NS_PER_SECOND, *self.origin))
        return readings

    def _note_health(self, result: PollResult, error: str | None, poll_seconds: float) -> None:
        """The figures in memory come first, since the ledger may be what has failed."""
        before, skipped_polls, self._skipped_polls = self.health, self._skipped_polls, 0
        self.health = health = structs.replace(
            before,
            up=int(error is None),
            last_success_time=int(time.time()) if error is None else before.last_success_time,
            poll_seconds=poll_seconds,
            skipped_polls=before.skipped_polls + skipped_polls,
            ads_read=result.ads_read,
            ads_skipped=len(result.faults),
            error=error,
        )
        try:
            health.gaps, health.open_gaps = count_gaps(self.ledger, self.name)
        finally:
            self.attempts += 1
        if result.faults and health.ads_skipped != before.ads_skipped:
            log.warning("ads.skipped", schedd=self.name, ads=health.ads_skipped, reason=result.faults[0])
        log.debug("schedd.polled", schedd=self.name, **structs.asdict(health))
        with self.ledger.transaction():
            self.ledger.put(f"health:{self.name}", health)
            if self.services.influx:
                self.services.publish([Reading((health, backlog(self.ledger)), time.time_ns(), *self.origin)])
