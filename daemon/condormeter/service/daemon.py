"""The daemon: find the schedds, poll each on its own schedule, and keep the senders fed."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import chain
from typing import Any
from zlib import crc32

import structlog

from condormeter.alerts.evaluator import AlertEvaluator
from condormeter.alerts.notify import Notifier
from condormeter.alerts.state import Alerts
from condormeter.collect.job_files import JobFileFollower
from condormeter.collect.unmatchable import find_unmatchable
from condormeter.errors import CondormeterError
from condormeter.ledger.database import Ledger
from condormeter.ledger.gauges import note_slots
from condormeter.ledger.recorder import Recorder
from condormeter.ledger.retention import prune
from condormeter.ledger.schedds import Origin
from condormeter.ledger.shares import note_quotas
from condormeter.ledger.sums.hosts import refresh_hosts
from condormeter.model.alerts import WHOLE_LEDGER
from condormeter.model.readings import Reading
from condormeter.model.units import MIB, SECONDS_PER_DAY, SECONDS_PER_HOUR
from condormeter.outputs.influx.backlog import OUTPUT
from condormeter.service import systemd
from condormeter.service.discovery import Discovery
from condormeter.service.faults import Faults
from condormeter.service.monitor import ScheddMonitor, Services
from condormeter.service.senders import InfluxSenders, Sender
from condormeter.settings.sections import Settings
from condormeter.sources.ads import AdReader
from condormeter.sources.pool import collector
from condormeter.sources.pool.workers import Workers

log = structlog.get_logger()
_MAX_THREADS = 512
_CLOCK_STEP_SECONDS = 5
_HOSTS_SECONDS = _MATCH_SECONDS = 900
_NOTIFY_PAUSE_SECONDS = 60


class Daemon:
    def __init__(self, settings: Settings, ledger: Ledger, workers: Workers, stop: threading.Event) -> None:
        self.settings, self.ledger, self.workers, self.stop = settings, ledger, workers, stop
        self.pools = collector.chosen_pools(settings.pools)
        AdReader(settings.ad_options)  # A wrong expression should stop the start, and not fail every poll.
        self.faults = Faults(stop, ledger.state_dir)
        self._scheduler: Any = None
        self._progress = time.monotonic()
        notifier, recorder = Notifier(ledger, settings), Recorder(ledger, settings.policy)
        alerts = Alerts(ledger, AlertEvaluator(settings.alerts), notifier)
        pause_seconds = min(_NOTIFY_PAUSE_SECONDS, settings.interval_seconds)
        self._notifications = [
            Sender(route.name, partial(notifier.send_next, route), self.faults, pause_seconds)
            for route in notifier.routes
        ]
        self._influx = InfluxSenders(settings, ledger, self.faults) if settings.influx.url else None
        self.services = Services(settings, recorder, workers, alerts, self.faults, self._influx)
        self.discovery = Discovery(self.services, self.pools, self._start_polling, self._stop_polling)
        self.monitors = self.discovery.monitors
        self._followers = [
            JobFileFollower(recorder, settings.condor, path) for path in settings.condor.per_job_history_dirs
        ]

    @property
    def makes_progress(self) -> bool:
        """Attempts count, whether or not the pool answers: to restart the daemon would not mend the pool."""
        allowed_seconds = 2 * self.settings.interval_seconds + 2 * self.settings.condor.timeout_seconds
        return time.monotonic() - self._progress < allowed_seconds

    def poll_all(self, *, is_last: bool) -> None:
        with ThreadPoolExecutor(_MAX_THREADS) as threads:
            list(threads.map(self._discover, self.pools))
            for monitor in self.monitors.values():
                if monitor.name in self.discovery.listed_names or not self.discovery.has_answered.get(
                    monitor.poller.schedd.pool
                ):
                    threads.submit(self._poll, monitor, is_last=is_last)
            for pool in self.pools:
                threads.submit(self._poll_slots, pool)
            self._follow_files()
        if is_last:
            self._refresh_hosts()
            self._find_unmatchable()
        self._apply_ledger_rules()

    def finish_sending(self) -> None:
        if self._influx:
            self._influx.finish()
        for sender in self._notifications:
            sender.finish()

    def run_once(self) -> None:
        """Raises unless everything was read and delivered."""
        self.poll_all(is_last=True)
        self.finish_sending()
        self._prune()
        if self.faults.fatal or self.stop.is_set():
            raise CondormeterError(self.faults.fatal or "stopped before all was read and delivered")
        if self.faults.current:
            failed = ", ".join(sorted(self.faults.current))
            raise CondormeterError(f"failed: {failed}. What was read is kept in the ledger")

    def run(self) -> None:
        from apscheduler.events import EVENT_JOB_MAX_INSTANCES
        from apscheduler.executors.pool import ThreadPoolExecutor as Executor
        from apscheduler.schedulers.background import BackgroundScheduler

        # By default, a job that starts a second late is dropped.
        defaults = {"misfire_grace_time": None, "coalesce": True}
        self._scheduler = BackgroundScheduler(
            executors={"default": Executor(_MAX_THREADS)}, job_defaults=defaults, timezone=UTC
        )
        for pool in self.pools:
            self._schedule(f"collector {pool}", partial(self._discover, pool))
            self._schedule(f"slots {pool}", partial(self._poll_slots, pool))
        self._schedule("job files", self._follow_files)
        self._schedule("pruning", self._prune, SECONDS_PER_HOUR)
        self._schedule("hosts", self._refresh_hosts, _HOSTS_SECONDS, _HOSTS_SECONDS)
        interval_seconds = self.settings.interval_seconds
        self._schedule("alert rules", self._apply_ledger_rules, delay_seconds=interval_seconds / 2)
        match_seconds = max(interval_seconds, min(_MATCH_SECONDS, self.settings.alerts.sustained_seconds / 2))
        self._schedule("matching", self._find_unmatchable, match_seconds, min(match_seconds, 2 * interval_seconds))
        self._scheduler.add_listener(self._note_skipped, EVENT_JOB_MAX_INSTANCES)
        self._scheduler.start()
        log.info(
            "daemon.started", pools=self.pools, state_dir=str(self.ledger.state_dir), influx=self.settings.influx.url
        )
        systemd.notify("READY=1")
        clock_offset = time.time() - time.monotonic()
        while not self.stop.wait(1):
            if self.makes_progress:
                systemd.notify("WATCHDOG=1")
            step_seconds = time.time() - time.monotonic() - clock_offset
            clock_offset += step_seconds
            if abs(step_seconds) > _CLOCK_STEP_SECONDS:
                # APScheduler would wait until the clock had caught up with its plans.
                log.warning("clock.stepped", seconds=round(step_seconds))
                for job in self._scheduler.get_jobs():
                    job.modify(next_run_time=datetime.now(UTC))
        systemd.notify("STOPPING=1")
        self._scheduler.shutdown(wait=False)
        if self.faults.fatal:
            raise CondormeterError(self.faults.fatal)

    def _schedule(self, name: str, task: Callable[[], None], seconds: float = 0, delay_seconds: float = 0) -> None:
        if self._scheduler is not None:
            first_time = datetime.now(UTC) + timedelta(seconds=delay_seconds)
            seconds = seconds or self.settings.interval_seconds
            self._scheduler.add_job(task, "interval", id=name, name=name, seconds=seconds, next_run_time=first_time)

    def _start_polling(self, monitor: ScheddMonitor) -> None:
        # In a large pool, polls are spread over the interval.
        delay_seconds = crc32(monitor.name.encode()) / 2**32 * self.settings.interval_seconds * (len(self.monitors) > 4)
        self._schedule(f"schedd {monitor.name}", partial(self._poll, monitor), delay_seconds=delay_seconds)

    def _stop_polling(self, monitor: ScheddMonitor) -> None:
        if self._scheduler is not None:
            self._scheduler.remove_job(f"schedd {monitor.name}")

    def _note_skipped(self, event: Any) -> None:
        if monitor := self.monitors.get(event.job_id.removeprefix("schedd ")):
            monitor.note_skipped_poll()

    def _discover(self, pool: str) -> None:
        with self.faults.guard(f"finding the schedds of {pool}"):
            self.discovery.discover(pool, polls_unlisted=self._scheduler is not None)
        self._note_progress()

    def _poll(self, monitor: ScheddMonitor, *, is_last: bool = False) -> None:
        with self.faults.guard(f"polling {monitor.name}"):
            monitor.poll(self.discovery.options, is_last=is_last)
        self._wake_notifications()
        self._note_progress()

    def _wake_notifications(self) -> None:
        for sender in self._notifications:
            sender.has_news.set()

    def _apply_ledger_rules(self) -> None:
        monitors, alerts = list(self.monitors.values()), self.services.alerts
        # Without a schedd's running jobs, its batches would seem to do nothing but fail.
        if not any(each.health.up for each in monitors) or not all(each.attempts for each in monitors):
            return
        with self.faults.guard("applying the alert rules"):
            running = list(chain.from_iterable(monitor.poller.running for monitor in monitors))
            with self.ledger.snapshot() as reader:
                poll = alerts.evaluator.poll(WHOLE_LEDGER, int(time.time()), running, reader, self.settings.policy)
                breaches = alerts.evaluator.breaches(poll)
            with self.ledger.transaction():
                origin = Origin(self.settings.pool_name or self.pools[0], None)
                self.services.publish(alerts.update(origin, poll, breaches, time.time_ns()))
        self._wake_notifications()

    def _find_unmatchable(self) -> None:
        alerts, monitors = self.settings.alerts, list(self.monitors.values())
        if self.services.alerts.evaluator.is_in_use("unmatchable") and all(each.attempts for each in monitors):
            with self.faults.guard("testing idle jobs against the machines"):
                schedds = [each.poller.schedd for each in monitors if each.idle_jobs != 0]
                idle_seconds = min(each.grace_seconds - each.sustained_seconds for each in (alerts, *alerts.overrides))
                find_unmatchable(self.ledger, self.workers, schedds, self.pools, max(0, idle_seconds))

    def _note_progress(self) -> None:
        self._progress = time.monotonic()
        is_discovered = len(self.discovery.has_answered) == len(set(self.pools))
        # Until each schedd's backlog has been read, sums would only be sent to be sent again.
        if self._influx and is_discovered and all(monitor.attempts for monitor in list(self.monitors.values())):
            self._influx.start_sums()

    def _poll_slots(self, pool: str) -> None:
        condor, tag = self.settings.condor, self.settings.pool_name or pool
        if not condor.poll_slots:
            return
        with self.faults.guard(f"polling the slots of {pool}"):
            ((capacity, machines),) = self.workers.call(collector.read_capacity, pool, condor.usable_memory_mib * MIB)
            with self.ledger.transaction():
                note_slots(self.ledger, tag, time.time(), capacity, machines)
                self.services.publish([Reading((capacity,), time.time_ns(), tag)])
        with self.faults.guard(f"polling the shares of {pool}"):
            shares, time_ns = list(self.workers.call(collector.read_shares, pool)), time.time_ns()
            with self.ledger.transaction():
                note_quotas(self.ledger, tag, time.time(), shares)
                self.services.publish(
                    [Reading((each.share,), time_ns, tag, None, each.owner, each.group) for each in shares]
                )

    def _follow_files(self) -> None:
        for follower in self._followers:
            with self.faults.guard(f"following {follower.directory}"):
                follower.read_new_files(
                    self.discovery.options, self.settings.pool_name or self.pools[0], self.services.wake_senders
                )

    def _refresh_hosts(self) -> None:
        with self.faults.guard("comparing hosts"):
            refresh_hosts(self.ledger)

    def _prune(self) -> None:
        retention = self.settings.ledger
        if retention.retention_days:
            with self.faults.guard("pruning"):
                before_time = int(time.time() - retention.retention_days * SECONDS_PER_DAY)
                prune(self.ledger, before_time, [OUTPUT] if self._influx or not retention.prune_without_influx else [])
