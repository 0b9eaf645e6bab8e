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
from condormeter.alerts.scene import RunningProfiles, Scene
from condormeter.alerts.state import Alerts
from condormeter.collect.job_files import JobFileFollower
from condormeter.collect.waiting import examine_waiting_jobs
from condormeter.errors import CondormeterError
from condormeter.ledger.database import Ledger
from condormeter.ledger.recorder import Recorder
from condormeter.ledger.retention import prune
from condormeter.ledger.rollups.refreshing import refresh_rollups
from condormeter.ledger.schedds import Origin
from condormeter.model.alerts import WHOLE_LEDGER
from condormeter.model.units import SECONDS_PER_DAY, SECONDS_PER_HOUR
from condormeter.outputs.influx.backlog import OUTPUT
from condormeter.outputs.prometheus.metrics import PoolMetrics
from condormeter.service import systemd
from condormeter.service.collectors import CollectorMonitor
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
_ROLLUP_SECONDS = 300
_EXAMINED_POLLS, _EXAMINING_SHARE = 5, 0.1
"""Waiting jobs are examined again after so many polls, unless that would take more than this share of the time."""
_NOTIFY_PAUSE_SECONDS = 60


class Daemon:
    def __init__(self, settings: Settings, ledger: Ledger, workers: Workers, stop: threading.Event) -> None:
        self.settings, self.ledger, self.workers, self.stop = settings, ledger, workers, stop
        self.pools = collector.chosen_pools(settings.pools)
        AdReader(settings.ad_options)  # A wrong expression should stop the start, and not fail every poll.
        self.faults = Faults(stop, ledger.state_dir)
        self._scheduler: Any = None
        self._running_profiles: RunningProfiles = {}
        self._progress = self._next_examination = time.monotonic()
        notifier, recorder = Notifier(ledger, settings), Recorder(ledger, settings.reconciling)
        alerts = Alerts(ledger, AlertEvaluator(settings), notifier)
        pause_seconds = min(_NOTIFY_PAUSE_SECONDS, settings.interval_seconds)
        self._notifications = [
            Sender(route.name, partial(notifier.send_next, route), self.faults, pause_seconds)
            for route in notifier.routes
        ]
        self._influx = InfluxSenders(settings, ledger, self.faults) if settings.influx.url else None
        metrics = PoolMetrics(ledger, settings) if settings.health.port else None
        self.services = Services(settings, recorder, workers, alerts, self.faults, self._influx, metrics)
        self.discovery = Discovery(self.services, self.pools, self._start_polling, self._stop_polling)
        self.monitors = self.discovery.monitors
        self._collectors = {pool: CollectorMonitor(self.services, self.discovery, pool) for pool in self.pools}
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
                    monitor.schedd.pool
                ):
                    threads.submit(self._poll, monitor, is_last=is_last)
            for pool in self.pools:
                threads.submit(self._poll_slots, pool)
            self._follow_files()
        if is_last:
            self._refresh_rollups()
            self._examine_waiting_jobs()
        self._apply_ledger_rules()

    def finish_sending(self) -> None:
        if self._influx:
            self._influx.finish()
        for sender in self._notifications:
            sender.finish()

    def run_once(self) -> None:
        """Poll once and deliver. Raise unless everything was read and delivered."""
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
        self._schedule("rollups", self._refresh_rollups, _ROLLUP_SECONDS, self.settings.interval_seconds)
        interval_seconds = self.settings.interval_seconds
        self._schedule("alert rules", self._apply_ledger_rules, delay_seconds=interval_seconds / 2)
        self._schedule("waiting jobs", self._examine_waiting_jobs, delay_seconds=interval_seconds / 2)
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
        delay_seconds = (
            crc32(monitor.name.encode()) / 2**32 * (self.settings.interval_seconds if len(self.monitors) > 4 else 0)
        )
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
            monitor.poll(self.discovery.options, self.discovery.tags, is_last=is_last)
            if self.services.metrics:
                self.services.metrics.count_runs(list(self.monitors))
        self._wake_notifications()
        self._note_progress()

    def _wake_notifications(self) -> None:
        for sender in self._notifications:
            sender.has_news.set()

    def _apply_ledger_rules(self) -> None:
        monitors, alerts = list(self.monitors.values()), self.services.alerts
        # Without a schedd's running jobs, its batches would seem to do nothing but fail.
        if not any(monitor.health.up for monitor in monitors) or not all(monitor.attempts for monitor in monitors):
            return
        with self.faults.guard("applying the alert rules"):
            running = list(chain.from_iterable(monitor.running for monitor in monitors))
            with self.ledger.snapshot() as reader:
                scene = Scene(WHOLE_LEDGER, int(time.time()), running, reader, self.settings, self._running_profiles)
                breaches = alerts.evaluator.breaches(scene)
            with self.ledger.transaction():
                origin = Origin(self.discovery.tags[self.pools[0]], None)
                self.services.publish(alerts.update(origin, scene, breaches, time.time_ns()))
        self._wake_notifications()

    def _examine_waiting_jobs(self) -> None:
        monitors, began = list(self.monitors.values()), time.monotonic()
        if began >= self._next_examination and all(monitor.attempts for monitor in monitors):
            with self.faults.guard("examining the waiting jobs"):
                schedds = [monitor.schedd for monitor in monitors if monitor.health.up]
                fresh_seconds = _EXAMINED_POLLS * self.settings.interval_seconds if self._scheduler else 0
                examine_waiting_jobs(
                    self.ledger, self.workers, schedds, self.pools, self.discovery.options, fresh_seconds
                )
            self._next_examination = began + (time.monotonic() - began) / _EXAMINING_SHARE

    def _note_progress(self) -> None:
        self._progress = time.monotonic()
        is_discovered = len(self.discovery.has_answered) == len(set(self.pools))
        # Until each schedd's backlog has been read, sums would only be sent to be sent again.
        if self._influx and is_discovered and all(monitor.attempts for monitor in list(self.monitors.values())):
            self._influx.start_sums()

    def _poll_slots(self, pool: str) -> None:
        if self.settings.condor.poll_slots:
            if pool not in self.discovery.has_answered:
                self._discover(pool)  # Its schedds tell which pool it is.
            self._collectors[pool].poll()
            self._wake_notifications()

    def _follow_files(self) -> None:
        for follower in self._followers:
            with self.faults.guard(f"following {follower.directory}"):
                follower.read_new_files(
                    self.discovery.options, self.discovery.tags[self.pools[0]], self.services.wake_senders
                )

    def _refresh_rollups(self) -> None:
        with self.faults.guard("refreshing the rollups"):
            refresh_rollups(self.ledger, self._check_for_stop, leaves_newest=self._scheduler is not None)

    def _check_for_stop(self, *_: object) -> None:
        if self.stop.is_set():
            raise CondormeterError("stopped")

    def _prune(self) -> None:
        retention = self.settings.ledger
        if retention.retention_days:
            with self.faults.guard("pruning"):
                before_time = int(time.time() - retention.retention_days * SECONDS_PER_DAY)
                prune(self.ledger, before_time, [OUTPUT] if self._influx or not retention.prune_without_influx else [])
