"""The daemon: find the schedds, poll each on its own schedule, and keep the senders fed."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from zlib import crc32

import structlog
from msgspec import Struct, structs

from condormeter.alerts.book import AlertBook
from condormeter.alerts.notify import Notifier
from condormeter.alerts.rules import Judge
from condormeter.config import Settings
from condormeter.errors import CondormeterError
from condormeter.influx import schema
from condormeter.influx.points import point
from condormeter.ledger import gauges
from condormeter.ledger.database import Ledger
from condormeter.ledger.recorder import Recorder
from condormeter.ledger.retention import prune
from condormeter.model.records import MIB, SECONDS_PER_DAY, SECONDS_PER_HOUR
from condormeter.service import systemd
from condormeter.service.faults import Faults, access_cure
from condormeter.service.job_files import JobFileFollower
from condormeter.service.poller import ScheddPoller, Services
from condormeter.service.senders import InfluxSenders, Sender
from condormeter.service.workers import QueryError, Workers
from condormeter.sources import collector
from condormeter.sources.ads import AdReader

log = structlog.get_logger()
_MAX_THREADS = 512
_CLOCK_STEP_SECONDS = 5
_NOTIFY_PAUSE_SECONDS = 60


class Listing(Struct):
    schedd: collector.ScheddAddress
    listed_time: int


class Daemon:
    def __init__(self, settings: Settings, ledger: Ledger, workers: Workers, stop: threading.Event) -> None:
        self.settings, self.ledger, self.workers, self.stop = settings, ledger, workers, stop
        self.pools = collector.chosen_pools(settings.pools)
        self.options = settings.ad_options
        AdReader(self.options)  # A wrong expression should stop the start, and not fail every poll.
        self.faults = Faults(stop)
        self.pollers: dict[str, ScheddPoller] = {}
        self._listed: set[str] = set()
        self._asked_pools: set[str] = set()
        self._scheduler: Any = None
        self._progress = time.monotonic()
        notifier = Notifier(ledger, settings.alerts)
        pause_seconds = min(_NOTIFY_PAUSE_SECONDS, settings.interval_seconds)
        self._notifications = Sender("notifications", notifier.send_next, self.faults, pause_seconds)
        self._influx = (
            InfluxSenders(settings, ledger, self.faults, self._has_caught_up) if settings.influx.url else None
        )
        self.services = Services(
            settings,
            ledger,
            Recorder(ledger, settings.rules),
            workers,
            Judge(settings.alerts, settings.condor.cpu_update_seconds),
            AlertBook(ledger, settings.alerts, notifier),
            self.faults,
            self._influx.wake if self._influx else lambda: None,
        )
        self.services.alerts.keep_only(settings.condor.covers, time.time_ns())
        self._followers = [JobFileFollower(self.services, path) for path in settings.condor.per_job_history_dirs]

    @property
    def makes_progress(self) -> bool:
        """Attempts count, whether or not the pool answers: to restart the daemon would not mend the pool."""
        allowed_seconds = 2 * self.settings.interval_seconds + 2 * self.settings.condor.timeout_seconds
        return time.monotonic() - self._progress < allowed_seconds

    def poll_all(self, *, is_last: bool) -> None:
        with ThreadPoolExecutor(_MAX_THREADS) as threads:
            list(threads.map(self._discover, self.pools))
            for poller in self.pollers.values():
                if poller.name in self._listed or f"collector {poller.schedd.pool}" in self.faults.current:
                    threads.submit(self._poll, poller, is_last=is_last)
            for pool in self.pools:
                threads.submit(self._poll_slots, pool)
        self._follow_files()

    def run_once(self) -> None:
        """Raises unless everything was read and delivered."""
        self.poll_all(is_last=True)
        if self._influx:
            self._influx.finish()
        self._notifications.finish()
        self._prune()
        if self.faults.fatal or self.stop.is_set():
            raise CondormeterError(self.faults.fatal or "stopped before all was read and delivered")
        if self.faults.current:
            failed = ", ".join(sorted(self.faults.current))
            raise CondormeterError(f"failed: {failed}. What was read is kept in the ledger")

    def run(self) -> None:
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

    def _has_caught_up(self) -> bool:
        is_discovered = len(self._asked_pools) == len(set(self.pools))
        return is_discovered and all(poller.attempts for poller in list(self.pollers.values()))

    def _discover(self, pool: str) -> None:
        """Addresses are kept in the ledger, so that polls go on while the collector is down, over a restart too."""
        with self.faults.guard(f"finding the schedds of {pool}"):
            try:
                found, error = list(self.workers.call(collector.find_schedds, pool)), None
            except QueryError as failure:
                found, error = [], str(failure)
            self.faults.report(f"collector {pool}", error, cure=access_cure(error or ""))
            with self.ledger.transaction():
                now = int(time.time())
                listings = self.ledger.get(f"listings:{pool}", dict[str, Listing], {})
                listings.update({schedd.name: Listing(schedd, now) for schedd in found})
                self._listed.update(schedd.name for schedd in found)
                self.options = structs.replace(self.options, known_schedds=self.options.known_schedds | listings.keys())
                for name, listing in list(listings.items()):
                    if not self._adopt(listing, may_forget=error is None):
                        del listings[name]
                self.ledger.put(f"listings:{pool}", listings)
            self._asked_pools.add(pool)
        self._progress = time.monotonic()

    def _adopt(self, listing: Listing, *, may_forget: bool) -> bool:
        """Returns whether the schedd is still worth remembering."""
        schedd, condor = listing.schedd, self.settings.condor
        is_old = may_forget and time.time() - listing.listed_time > condor.forget_schedd_seconds
        if not condor.covers(schedd.name):
            return not is_old
        if (poller := self.pollers.get(schedd.name)) is None:
            poller = self.pollers[schedd.name] = ScheddPoller(self.services, schedd)
            # In a large pool, polls are spread over the interval.
            delay_seconds = (
                crc32(schedd.name.encode()) / 2**32 * self.settings.interval_seconds * (len(self.pollers) > 4)
            )
            self._schedule(f"schedd {schedd.name}", partial(self._poll, poller), delay_seconds=delay_seconds)
        if poller.schedd.pool != schedd.pool and listing.listed_time < time.time() - self.settings.interval_seconds:
            return not is_old  # It has flocked to this pool once, and its own pool knows better.
        poller.relocate(schedd, is_listed=not is_old)
        if not is_old or not poller.attempts or poller.health.up:
            return True
        if not poller.abandon():
            return True
        log.warning("schedd.forgotten", schedd=schedd.name)
        if self._scheduler is not None:
            self._scheduler.remove_job(f"schedd {schedd.name}")
        del self.pollers[schedd.name]
        return False

    def _poll(self, poller: ScheddPoller, *, is_last: bool = False) -> None:
        with self.faults.guard(f"polling {poller.name}"):
            poller.poll(self.options, is_last=is_last)
        self._notifications.has_news.set()
        self._progress = time.monotonic()

    def _poll_slots(self, pool: str) -> None:
        condor, tag = self.settings.condor, self.settings.pool_name or pool
        if not condor.poll_slots:
            return
        with self.faults.guard(f"polling the slots of {pool}"):
            (capacity,) = self.workers.call(collector.read_capacity, pool, condor.usable_memory_mib * MIB)
            with self.ledger.transaction():
                gauges.note_slots(self.ledger, tag, time.time(), capacity)
                self.services.spool([point(schema.SLOTS, (tag,), structs.asdict(capacity), time.time_ns())])

    def _follow_files(self) -> None:
        for follower in self._followers:
            with self.faults.guard(f"following {follower.directory}"):
                follower.read_new_files(self.options, self.settings.pool_name or self.pools[0])

    def _prune(self) -> None:
        retention = self.settings.ledger
        if retention.retention_days:
            with self.faults.guard("pruning"):
                before_time = int(time.time() - retention.retention_days * SECONDS_PER_DAY)
                prune(self.ledger, before_time, needs_delivery=bool(self._influx) or not retention.prune_without_influx)
