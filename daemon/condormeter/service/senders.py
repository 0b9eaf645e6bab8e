"""Threads that empty the ledger's outbox, so that a slow InfluxDB never holds up a poll."""

import threading
import time
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from condormeter.errors import CondormeterError
from condormeter.ledger.database import Ledger
from condormeter.ledger.outbox import open_cursors
from condormeter.outputs.influx.backlog import OUTPUT
from condormeter.outputs.influx.delivery import Spooler
from condormeter.service.faults import Faults
from condormeter.settings.sections import Settings

if TYPE_CHECKING:
    from condormeter.outputs.influx.delivery import Delivery

_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 60
_TRIES_WHEN_FINISHING = 4


class Sender:
    """Repeats a step until it has nothing to do, and backs off while it fails."""

    def __init__(self, subject: str, step: Callable[[], bool], faults: Faults, longest_pause_seconds: float) -> None:
        self.subject, self.step, self.faults = subject, step, faults
        self.longest_pause_seconds = longest_pause_seconds
        self.has_news = threading.Event()
        self._is_finishing = False
        self._thread = threading.Thread(target=self._run, name=subject, daemon=True)
        self._thread.start()

    def ask_to_finish(self) -> None:
        self._is_finishing = True
        self.has_news.set()

    def finish(self) -> None:
        """Wait until all is sent, or for a few more failures."""
        self.ask_to_finish()
        while self._thread.is_alive() and not self.faults.stop.is_set():
            self._thread.join(0.1)

    def _run(self) -> None:
        failures = last_tries = 0
        while not self.faults.stop.is_set():
            self.has_news.clear()
            is_finishing = self._is_finishing
            has_more, retry_after_seconds = self._try()
            if has_more is None:
                failures, last_tries = failures + 1, last_tries + is_finishing
                if last_tries == _TRIES_WHEN_FINISHING:
                    return
                pause_seconds = _FIRST_PAUSE_SECONDS * 2 ** (last_tries if is_finishing else min(failures, 10)) / 2
                self.faults.stop.wait(max(retry_after_seconds, min(pause_seconds, self.longest_pause_seconds)))
                continue
            failures = last_tries = 0
            if not has_more:
                if is_finishing:
                    return
                self.has_news.wait(self.longest_pause_seconds)

    def _try(self) -> tuple[bool | None, float]:
        has_more, retry_after_seconds = None, 0.0
        with self.faults.guard(self.subject):
            try:
                has_more = self.step()
            except CondormeterError as error:
                retry_after_seconds = getattr(error, "retry_after_seconds", 0)
                self.faults.report(self.subject, str(error))
            else:
                self.faults.report(self.subject, None)
        return has_more, retry_after_seconds


class InfluxSenders:
    """Samples and sums have threads of their own, so that neither a missing bucket nor a slow query holds up runs."""

    def __init__(self, settings: Settings, ledger: Ledger, faults: Faults) -> None:
        self.settings, self.ledger, self.faults = settings, ledger, faults
        self.spooler = Spooler(ledger, settings, self.wake)
        open_cursors(ledger, OUTPUT)
        self._next_sums: float | None = None
        """By the monotonic clock."""
        self._is_finishing = False
        pause_seconds = min(_LONGEST_PAUSE_SECONDS, max(1, settings.interval_seconds))
        self._senders = [
            Sender("InfluxDB", self._send_records, faults, pause_seconds),
            Sender("InfluxDB samples", lambda: self._delivery.send_spooled(is_sample=True), faults, pause_seconds),
            Sender("InfluxDB sums", self._send_sums, faults, pause_seconds),
        ]

    def wake(self) -> None:
        for sender in self._senders:
            sender.has_news.set()

    def start_sums(self) -> None:
        if self._next_sums is None:
            self._next_sums = 0
            self.wake()

    def finish(self) -> None:
        self._is_finishing = True
        for sender in self._senders:
            sender.ask_to_finish()
        for sender in self._senders:
            sender.finish()

    @cached_property
    def _delivery(self) -> "Delivery":
        # The client takes half a second to import. Here, that overlaps the first query.
        from condormeter.outputs.influx.delivery import Delivery

        return Delivery(self.ledger, self.settings)

    def _send_records(self) -> bool:
        return self._delivery.send_records()

    def _send_sums(self) -> bool:
        from condormeter.outputs.influx.sums import SumDelivery

        if self._is_finishing or (self._next_sums is not None and time.monotonic() >= self._next_sums):
            withheld = SumDelivery(self._delivery).send_changed()
            self.faults.warn("sums in InfluxDB", withheld.message if withheld.sums else None)
            self._next_sums = time.monotonic() + self.settings.influx.rollup_seconds
        return False
