"""Threads that empty the ledger's outbox, so that a slow InfluxDB never holds up a poll."""

import threading
import time
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from condormeter.config import Settings
from condormeter.errors import CondormeterError
from condormeter.influx.rollups import update_rollups
from condormeter.ledger.database import Ledger
from condormeter.service.faults import Faults

if TYPE_CHECKING:
    from condormeter.influx.delivery import Delivery

_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 60
_TRIES_WHEN_FINISHING = 4
_ROLLUP_DAYS = 7
"""At a time, so that a long import does not hold up delivery."""


class Sender:
    """Repeats a step until it has nothing to do, and backs off while it fails."""

    def __init__(self, subject: str, step: Callable[[], bool], faults: Faults, longest_pause_seconds: float) -> None:
        self.subject, self.step, self.faults = subject, step, faults
        self.longest_pause_seconds = longest_pause_seconds
        self.has_news = threading.Event()
        self._is_finishing = False
        self._thread = threading.Thread(target=self._run, name=subject, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Returns once all is sent, or after a few more failures."""
        self._is_finishing = True
        self.has_news.set()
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
    """Samples have a thread of their own, so that a missing samples bucket cannot block runs and jobs."""

    def __init__(self, settings: Settings, ledger: Ledger, faults: Faults, has_caught_up: Callable[[], bool]) -> None:
        self.settings, self.ledger, self.has_caught_up = settings, ledger, has_caught_up
        self._next_rollup = 0.0
        self._is_finishing = False
        pause_seconds = min(_LONGEST_PAUSE_SECONDS, max(1, settings.interval_seconds))
        self._senders = [
            Sender("InfluxDB", self._send_records, faults, pause_seconds),
            Sender("InfluxDB samples", self._send_samples, faults, pause_seconds),
        ]

    def wake(self) -> None:
        for sender in self._senders:
            sender.has_news.set()

    def finish(self) -> None:
        self._is_finishing = True
        for sender in self._senders:
            sender.finish()

    @cached_property
    def _delivery(self) -> "Delivery":
        # The client takes half a second to import. Here, that overlaps the first query.
        from condormeter.influx.client import Influx
        from condormeter.influx.delivery import Delivery

        return Delivery(self.ledger, Influx(self.settings.influx))

    def _send_samples(self) -> bool:
        return self._delivery.send_samples()

    def _send_records(self) -> bool:
        has_more = False
        if self._is_finishing or (time.monotonic() >= self._next_rollup and self.has_caught_up()):
            has_more = update_rollups(self.ledger, self._delivery.influx, self.settings.dag.max_job_types, _ROLLUP_DAYS)
            self._next_rollup = time.monotonic() + (0 if has_more else self.settings.influx.rollup_seconds)
        return self._delivery.send_records() or has_more
