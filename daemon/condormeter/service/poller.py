"""One poll of one schedd: its queue, its epoch history, its history, and the points that describe this moment."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog
from msgspec import Struct, structs

from condormeter.alerts.book import AlertBook
from condormeter.alerts.rules import Judge
from condormeter.config import Settings
from condormeter.influx import schema
from condormeter.influx.points import point, sample_lines
from condormeter.ledger import gaps, gauges, outbox
from condormeter.ledger.database import Ledger
from condormeter.ledger.recorder import Recorder, note_schedd
from condormeter.ledger.tables import NS_PER_SECOND
from condormeter.model.evidence import Source
from condormeter.model.live import LiveRun
from condormeter.model.records import MIB
from condormeter.model.totals import Account, QueueTotals, WaitingJobs, queue_totals
from condormeter.service.faults import Faults, access_cure
from condormeter.service.tracker import QueueTracker, Scan
from condormeter.service.workers import QueryError, Workers
from condormeter.sources import history, queue
from condormeter.sources.collector import ScheddAddress
from condormeter.sources.options import AdOptions

log = structlog.get_logger()
_EPOCH_RETRY_POLLS = 30


class Services(Struct):
    """What all polls share."""

    settings: Settings
    ledger: Ledger
    recorder: Recorder
    workers: Workers
    judge: Judge
    alerts: AlertBook
    faults: Faults
    wake_senders: Callable[[], None]

    def spool(self, lines: list[str], *, is_sample: bool = False) -> None:
        if lines and self.settings.influx.url:
            outbox.spool(self.ledger, lines, self.settings.influx.buffer_mib * MIB, is_sample=is_sample)
            self.wake_senders()


class ScheddHealth(Struct):
    up: int = 0
    last_success_time: int | None = None
    poll_seconds: float = 0
    ads_read: int = 0
    ads_skipped: int = 0
    gaps: int = 0
    open_gaps: int = 0
    error: str | None = None


class _Sampler:
    """Writes each running job once, as early in the poll as its figures are known."""

    def __init__(self, services: Services, tags: tuple[str | None, str], *, is_due: bool) -> None:
        self.services, self.tags = services, tags
        self.is_due = is_due and bool(services.settings.influx.url)
        self.second = int(time.time())
        self.taken_ns: set[int] = set()
        self.written: set[int] = set()

    def write(self, runs: list[LiveRun], schedd_time: int) -> None:
        if not self.is_due:
            return
        runs = [live for live in runs if live.key not in self.written]
        self.written.update(live.key for live in runs)
        energy = self.services.recorder.rules.energy
        for first in range(0, len(runs), outbox.BATCH_LINES):
            batch = runs[first : first + outbox.BATCH_LINES]
            lines = sample_lines(batch, self.tags, schedd_time, self.second, self.taken_ns, energy)
            self.services.spool(lines, is_sample=True)


class ScheddPoller:
    def __init__(self, services: Services, schedd: ScheddAddress) -> None:
        self.services, self.ledger, self.schedd, self.name = services, services.ledger, schedd, schedd.name
        self.pool = note_schedd(self.ledger, schedd.name, services.settings.pool_name or schedd.pool)
        self.health = self.ledger.get(f"health:{self.name}", ScheddHealth, ScheddHealth())
        self.polls = 0
        self.attempts = 0
        self._tracker: QueueTracker | None = None
        self._names = {self.name}
        """A job keeps the name that its schedd had when it was submitted."""
        self._next_epoch_poll = 0
        self._polling = threading.Lock()
        self._is_abandoned = False

    def poll(self, options: AdOptions, *, is_last: bool = False) -> None:
        with self._polling:
            if not self._is_abandoned:
                self._poll(options, is_last)

    def _poll(self, options: AdOptions, is_last: bool) -> None:
        began = time.monotonic()
        health = ScheddHealth(last_success_time=self.health.last_success_time)
        try:
            with self._attempt(health):
                self._read_everything(options, health, is_last)
        finally:
            self.attempts += 1
        if health.error is None:
            health.up, health.last_success_time = 1, int(time.time())
        health.poll_seconds = time.monotonic() - began
        health.gaps, health.open_gaps = gaps.count_gaps(self.ledger, self.name)
        self.health = health
        self.services.faults.report(f"schedd {self.name}", health.error, cure=access_cure(health.error or ""))
        log.debug("schedd.polled", schedd=self.name, **structs.asdict(health))
        with self.ledger.transaction():
            self.ledger.put(f"health:{self.name}", health)
            if self.services.settings.influx.url:
                fields = structs.asdict(health) | structs.asdict(outbox.backlog(self.ledger))
                self.services.spool([point(schema.HEALTH, (self.pool, self.name), fields, time.time_ns())])

    def relocate(self, schedd: ScheddAddress, *, is_listed: bool) -> None:
        self.schedd, self._is_abandoned = schedd, self._is_abandoned and not is_listed

    def abandon(self) -> bool:
        """Returns whether it is done. A poll in progress is not waited for, but no other follows it."""
        self._is_abandoned = True
        if not self._polling.acquire(blocking=False):
            return False
        try:
            with self._attempt(self.health), self.ledger.transaction():
                self._load_tracker().abandon()
                self.services.recorder.count_poll(self.name, is_last=True)
                self.services.spool(self.services.alerts.update(self.pool, self.name, {}, time.time_ns(), is_last=True))
        finally:
            self._polling.release()
        self.services.faults.report(f"schedd {self.name}", None)
        return True

    @contextmanager
    def _attempt(self, health: ScheddHealth) -> Iterator[None]:
        try:
            yield
        except QueryError as error:
            health.error = health.error or str(error)
        except BaseException:
            self._tracker = None  # It may be ahead of a transaction that was rolled back.
            raise

    def _load_tracker(self) -> QueueTracker:
        services = self.services
        self._tracker = self._tracker or QueueTracker(self.name, services.recorder, services.workers, services.judge)
        return self._tracker

    def _read_everything(self, options: AdOptions, health: ScheddHealth, is_last: bool) -> None:
        services, tracker = self.services, self._load_tracker()
        every = services.settings.sample_every_polls
        sampler = _Sampler(services, (self.pool, self.name), is_due=bool(every) and self.polls % every == 0)
        scan = Scan(sampler.write)
        tracker.scan(self.schedd, options, scan)
        waiting = None
        with self._attempt(health):
            waiting = list(services.workers.call(queue.count_waiting, self.schedd, options))
        health.ads_read = scan.ads_read
        self._note_skipped(health, scan.faults)
        if self.polls >= self._next_epoch_poll:
            with self._attempt(health):
                if not self._read_history(options, Source.EPOCH, health):
                    self._next_epoch_poll = self.polls + _EPOCH_RETRY_POLLS
        self._names |= tracker.conclude(scan)
        self.polls += 1
        sampler.write(list(tracker.live.values()), tracker.queue_time or 0)
        if waiting is not None:
            self._write_totals(tracker, waiting)
        with self._attempt(health):
            if not self._read_history(options, Source.HISTORY, health):
                raise QueryError("the schedd keeps no history, so finished jobs are lost. Set HISTORY on it")
        for name in self._names:
            services.recorder.count_poll(name, is_last=is_last and health.error is None)
        services.wake_senders()

    def _read_history(self, options: AdOptions, source: Source, health: ScheddHealth) -> bool:
        """Returns whether the schedd keeps such a history."""
        services, kind = self.services, "epochs" if source is Source.EPOCH else "history"
        key = f"cursor:{kind}:{self.name}"
        cursor = self.ledger.get(key, history.Cursor, ())
        slice_records = services.settings.condor.history_slice_records
        is_kept = False
        for message in services.workers.call(history.read_history, self.schedd, options, source, cursor, slice_records):
            if isinstance(message, queue.AdBatch):
                ads = message.observations()
                services.recorder.record(ads, pool=self.pool)
                self._names.update(ad.schedd for ad in ads)
                health.ads_read += len(ads)
                self._note_skipped(health, message.faults)
                services.wake_senders()
            elif (is_kept := message.cursor is not None) and (message.cursor != cursor or message.gap):
                # The cursor moves only once all that it covers is recorded. To read a record twice does no harm.
                with self.ledger.transaction():
                    self.ledger.put(key, message.cursor)
                    if (found := message.gap) is not None:
                        gap = gaps.RecordedGap(self.name, kind, found.after_time, found.before_time, found.cause)
                        gaps.add_gap(self.ledger, gap)
                        log.error(
                            "history.gap", schedd=self.name, kind=kind, span=gap.span, cause=gap.cause, cure=gap.cure
                        )
        return is_kept

    def _note_skipped(self, health: ScheddHealth, faults: list[str]) -> None:
        health.ads_skipped += len(faults)
        if faults and health.ads_skipped != self.health.ads_skipped:
            log.warning("ads.skipped", schedd=self.name, ads=len(faults), reason=faults[0])

    def _write_totals(self, tracker: QueueTracker, waiting: list[WaitingJobs]) -> None:
        services, stamp_ns = self.services, time.time_ns()
        accounts = queue_totals(tracker.live.values(), waiting)
        findings = services.judge.findings(tracker.live.values(), tracker.queue_time or 0, accounts)
        key = f"accounts:{self.name}"
        present = sorted(accounts, key=repr)
        with self.ledger.transaction():
            if (before := self.ledger.get(key, list[Account], [])) != present:
                accounts.update({account: QueueTotals() for account in before if account not in accounts})
                self.ledger.put(key, present)
            waiting_cores = sum(totals.idle_cores for totals in accounts.values())
            lines = [
                point(schema.QUEUE, (self.pool, self.name, *account), structs.asdict(totals), stamp_ns)
                for account, totals in accounts.items()
            ]
            if past := gauges.note_waiting(self.ledger, self.name, time.time(), waiting_cores):
                hour_ns = past[0] * NS_PER_SECOND + 1
                lines.append(point(schema.WAITING_HOURLY, (self.pool, self.name), {"waiting_cores": past[1]}, hour_ns))
            services.spool(lines + services.alerts.update(self.pool, self.name, findings, stamp_ns))
