"""Move what the ledger holds to InfluxDB. A batch is marked as delivered only after the server has answered."""

import gzip
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import structlog

from condormeter.config import Settings
from condormeter.errors import CondormeterError
from condormeter.influx.client import Influx, InfluxUnavailableError, Refusal
from condormeter.influx.lines import identify
from condormeter.influx.points import record_line
from condormeter.influx.rollups import update_rollups
from condormeter.ledger import outbox
from condormeter.ledger.database import Ledger
from condormeter.ledger.tables import JOBS, NS_PER_SECOND, RUNS

log = structlog.get_logger()
_LAST_NS = 2**63 - 1


def deliver_everything(ledger: Ledger, settings: Settings) -> int:
    """Returns how many points that were."""
    delivery = Delivery(ledger, Influx(settings.influx))
    try:
        update_rollups(ledger, delivery.influx, settings.dag.max_job_types)
        points = outbox.backlog(ledger).backlog_points
        while delivery.send_records() or delivery.send_samples():
            pass
    except InfluxUnavailableError as error:
        raise CondormeterError(
            f"{error}. The records are in the ledger, and the next run or import sends them"
        ) from None
    return points


class Delivery:
    def __init__(self, ledger: Ledger, influx: Influx) -> None:
        self.ledger, self.influx = ledger, influx
        self.refused_points = 0

    def send_records(self) -> bool:
        """One batch of each kind that goes to the main bucket. Returns whether there was any."""
        sent = self._send_spooled(is_sample=False)
        # The next batch is made while the server works on the one before.
        with ThreadPoolExecutor(1) as server:
            pending = []
            for table in outbox.RECORD_TABLES:
                delivered_id = outbox.delivered_id(self.ledger, table)
                last_id, lines = self._lines(table, delivered_id, 0, _LAST_NS)
                if last_id > delivered_id:
                    pending.append(server.submit(self._deliver, table, lines, last_id))
        return bool([each.result() for each in pending]) or sent

    def _deliver(self, table: str, lines: list[str], last_id: int) -> None:
        self._send(table, lines)
        outbox.mark_delivered(self.ledger, table, last_id)

    def send_samples(self) -> bool:
        return self._send_spooled(is_sample=True)

    def resend(self, since_time: int, until_time: int) -> Iterator[int]:
        """Send a time range again, byte for byte. Yields the size of each batch."""
        for table in outbox.RECORD_TABLES:
            last_id, bounds = 0, (since_time * NS_PER_SECOND, min(until_time * NS_PER_SECOND, _LAST_NS))
            while (batch := self._lines(table, last_id, *bounds))[0] > last_id:
                last_id, lines = batch
                self._send(table, lines)
                yield len(lines)

    def resend_refused(self) -> Iterator[int]:
        newest_id = self.ledger.value("SELECT max(id) FROM refused") or 0
        for (origin,) in self.ledger.rows("SELECT DISTINCT origin FROM refused"):
            last_id = 0
            query = "SELECT id, line FROM refused WHERE origin = ? AND id > ? AND id <= ? ORDER BY id LIMIT ?"
            while rows := self.ledger.rows(query, origin, last_id, newest_id, outbox.BATCH_LINES):
                last_id = rows[-1][0]
                self._send(origin, [line for _, line in rows])
                yield len(rows)

    def _lines(self, table: str, after_id: int, since_ns: int, until_ns: int) -> tuple[int, list[str]]:
        condition = f"id > {after_id} AND +stamp_ns >= {since_ns} AND +stamp_ns < {until_ns}"
        batch = f"SELECT id FROM {table} WHERE {condition} ORDER BY id LIMIT {outbox.BATCH_LINES}"
        if (last_id := self.ledger.value(f"SELECT max(id) FROM ({batch})")) is None:
            return after_id, []
        # From here on, a row that changes is written anew under a later id, and keeps its point.
        outbox.mark_offered(self.ledger, table, last_id)
        condition += f" AND id <= {last_id} ORDER BY id"
        with self.ledger.snapshot() as reader:
            if table == "rollups":
                return last_id, [line for (line,) in reader.rows(f"SELECT line FROM rollups WHERE {condition}")]
            rows: list[Any] = (RUNS if table == "runs" else JOBS).select(reader, condition)
        return last_id, list(map(record_line, rows))

    def _bucket(self, origin: str) -> str:
        settings = self.influx.settings
        return (settings.samples_bucket if origin == "samples" else None) or settings.bucket

    def _send(self, origin: str, lines: list[str]) -> None:
        refusals = self.influx.write(self._bucket(origin), outbox.compress(lines)) if lines else []
        with self.ledger.transaction() as sql:
            # What was refused earlier is now either stored, out of date, or refused again.
            if self.ledger.value("SELECT 1 FROM refused LIMIT 1"):
                sql.executemany("DELETE FROM refused WHERE series = ? AND stamp_ns = ?", map(identify, lines))
            self._set_aside(origin, refusals)

    def _send_spooled(self, *, is_sample: bool) -> bool:
        if (batch := outbox.spooled_batch(self.ledger, is_sample)) is None:
            return False
        last_id, bodies = batch
        origin = "samples" if is_sample else "spool"
        body = bodies[0] if len(bodies) == 1 else outbox.compress([gzip.decompress(each).decode() for each in bodies])
        refusals = self.influx.write(self._bucket(origin), body)
        with self.ledger.transaction():
            self._set_aside(origin, refusals)
            outbox.unspool(self.ledger, last_id, is_sample)
        return True

    def _set_aside(self, origin: str, refusals: list[Refusal]) -> None:
        if refusals:
            self.refused_points += len(refusals)
            outbox.set_aside(self.ledger, origin, [(*identify(line), line, reason) for line, reason in refusals])
            cure = "Mend the cause, then run `condormeter resend --refused`"
            log.warning("influx.points_refused", points=len(refusals), reason=refusals[0][1], cure=cure)
