"""Send runs, jobs and the spool to InfluxDB. A batch is marked as delivered only after the server has answered.

Several processes may send at once. Each holds a stream's lock from reading a batch until the answer, so that an older
version of a point never overtakes a newer one.
"""

import gzip
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import structlog

from condormeter.ledger.database import Ledger
from condormeter.ledger.directory import locked
from condormeter.ledger.opening import offering
from condormeter.ledger.outbox import (
    RefusedItem,
    add_to_spool,
    delivered_id,
    forget_refusals,
    last_refused_ids,
    mark_delivered,
    oldest_in_spool,
    open_cursors,
    present_ids,
    ready_records,
    records_by_key,
    refused_bodies,
    remove_from_spool,
    save_keys,
    set_aside,
)
from condormeter.ledger.tables import RECORD_TABLES, RecordTable, StoredRecord
from condormeter.model.readings import Reading
from condormeter.model.running.jobs import RunningJob, snapshot
from condormeter.model.units import END_OF_TIME, MIB
from condormeter.outputs.influx.backlog import OUTPUT
from condormeter.outputs.influx.lines import BATCH_LINES, Influx, Refusal, compress, identify
from condormeter.outputs.influx.points import Points, Sampling, natural_stamp_ns
from condormeter.settings.sections import Settings
from condormeter.sources.influx.records import Series, series_of

log = structlog.get_logger()
_MERGED_LINES = 2000


class Delivery:
    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self.ledger, self.settings = ledger, settings
        self.influx, self.points = Influx(settings.influx), Points(settings.attributes.types)
        self.counts = Counter[str]()
        """Points that were `sent`, and those of them that were `refused` or had `expired`."""
        self._counting = threading.Lock()

    def send_records(self) -> bool:
        """Send one batch of each kind that goes to the main bucket. Return whether there was any."""
        open_cursors(self.ledger, OUTPUT)
        was_spooled = self.send_spooled(is_sample=False)
        ledger = self.ledger
        tables = [table for table in RECORD_TABLES if delivered_id(ledger, OUTPUT, table) < ledger.last_id(table.name)]
        # One batch is made while the server works on the other.
        with ThreadPoolExecutor(len(RECORD_TABLES)) as threads:
            return any(list(threads.map(self._send_next, tables))) or was_spooled

    def catch_up(self) -> None:
        """Send the runs and jobs that are ready now. Those that come meanwhile may have to wait."""
        last_ids = [(table, self.ledger.last_id(table.name)) for table in RECORD_TABLES]
        while self.send_records():
            if all(delivered_id(self.ledger, OUTPUT, table) >= last_id for table, last_id in last_ids):
                return

    def send_spooled(self, *, is_sample: bool) -> bool:
        stream = "samples" if is_sample else "spool"
        with self.turn(stream):
            if (batch := oldest_in_spool(self.ledger, _MERGED_LINES, is_sample=is_sample)) is None:
                return False
            last_id, bodies = batch
            body = bodies[0] if len(bodies) == 1 else compress([gzip.decompress(body).decode() for body in bodies])
            refusals = self.influx.write(self._bucket(stream), body)
            with self.ledger.transaction():
                self._note_answer(stream, remove_from_spool(self.ledger, last_id, is_sample=is_sample), refusals)
        return True

    def resend_records(self, since_time: int, until_time: int) -> None:
        """Send records again, byte for byte. No cursor moves, as this may be another bucket than the daemon's."""
        for table in RECORD_TABLES:
            last_id: int | None = 0
            while last_id is not None:
                with self.turn(table.name):
                    last_id = self._send_batch(table, last_id, (since_time, until_time))

    def resend_refused(self) -> None:
        for stream, last_id in last_refused_ids(self.ledger).items():
            while True:
                with self.turn(stream):
                    if not (lines := refused_bodies(self.ledger, stream, last_id, BATCH_LINES)):
                        break
                    self.send(stream, lines)

    def turn(self, stream: str) -> AbstractContextManager[None]:
        return locked(self.ledger.state_dir / f"{OUTPUT}-{stream}.lock")

    def send(self, stream: str, lines: list[str]) -> None:
        if lines:
            refusals = self.influx.write(self._bucket(stream), compress(lines))
            with self.ledger.transaction():
                # What was refused earlier is now either stored, out of date, or refused again.
                forget_refusals(self.ledger, map(identify, lines))
                self._note_answer(stream, len(lines), refusals)

    def _send_next(self, table: RecordTable[Any]) -> bool:
        with self.turn(table.name):
            last_id = self._send_batch(table, delivered_id(self.ledger, OUTPUT, table), (0, END_OF_TIME))
            if last_id is not None:
                mark_delivered(self.ledger, OUTPUT, table, last_id)
        return last_id is not None

    def _send_batch(self, table: RecordTable[Any], after_id: int, end_times: tuple[int, int]) -> int | None:
        """Send one batch, and return the id of its last row."""
        with self.ledger.alone(), self.ledger.snapshot() as reader:
            batch = ready_records(reader, OUTPUT, table, after_id, BATCH_LINES, end_times)
        if not batch:
            return None
        first_id, last_id = batch[0][1].id, batch[-1][1].id
        with offering(self.ledger):
            # A row that has changed meanwhile has a later id now. From here on, one that changes keeps its stamp.
            present = present_ids(self.ledger, table, first_id, last_id)
            new_rows = [row for stamp_ns, row in batch if stamp_ns is None and row.id in present and not row.superseded]
            new_stamps = self._choose_stamps(table, new_rows)
            save_keys(self.ledger, OUTPUT, table, list(new_stamps.items()))
        stamped = ((stamp_ns or new_stamps.get(row.id), row) for stamp_ns, row in batch)
        records = ((row.record, stamp_ns, row.superseded) for stamp_ns, row in stamped if stamp_ns)
        with self.ledger.alone():
            lines = self.points.record_lines(table.kind, records)
        self.send(table.name, lines)
        return last_id

    def _choose_stamps(self, table: RecordTable[Any], rows: list[StoredRecord[Any]]) -> dict[int, int]:
        """Return a stamp for each row id. Where two records would be one point, the later moves on by 1 ns."""

        def points_at(stamps_ns: Iterable[int]) -> set[tuple[int, Series]]:
            return {(key, series_of(row.record)) for key, row in records_by_key(self.ledger, OUTPUT, table, stamps_ns)}

        stamps_ns = {row.id: natural_stamp_ns(row.record) for row in rows}
        taken = points_at(stamps_ns.values())
        if taken or len(set(stamps_ns.values())) < len(rows):
            for row in rows:
                while (point := (stamps_ns[row.id], series_of(row.record))) in taken:
                    stamps_ns[row.id] += 1
                    taken |= points_at([stamps_ns[row.id]])
                taken.add(point)
        return stamps_ns

    def _bucket(self, stream: str) -> str:
        settings = self.settings.influx
        return (settings.samples_bucket if stream == "samples" else None) or settings.bucket

    def _note_answer(self, stream: str, points: int, refusals: list[Refusal]) -> None:
        items = [RefusedItem(*identify(line), line, reason, "retention" in reason) for line, reason in refusals]
        faults = [item for item in items if not item.is_expired]
        with self._counting:
            self.counts.update(sent=points, refused=len(faults), expired=len(items) - len(faults))
        if items:
            set_aside(self.ledger, stream, items)
        if faults:
            fix = "Mend the cause, then run `condormeter resend --refused`"
            log.warning("influx.points_refused", points=len(faults), reason=faults[0].reason, fix=fix)
        if len(items) > len(faults):
            log.info(
                "influx.points_too_old",
                points=len(items) - len(faults),
                reason="they are older than the bucket's retention",
            )


class Spooler:
    def __init__(self, ledger: Ledger, settings: Settings, on_spooled: Callable[[], None]) -> None:
        self.ledger, self.on_spooled = ledger, on_spooled
        self._limit_bytes, self._energy = settings.influx.buffer_mib * MIB, settings.reconciling.energy
        self._points = Points(settings.attributes.types)
        self._plain_points = Points()

    def add_readings(self, readings: list[Reading]) -> None:
        # Readings carry nothing of the site's, so none of their fields has to give way.
        self._add(self._plain_points.reading_lines(readings), is_sample=False)

    def add_sample(self, sample: Sampling, jobs: list[RunningJob], schedd_time: int) -> None:
        for first in range(0, len(jobs), BATCH_LINES):
            batch = ((job, snapshot(job, schedd_time, self._energy)) for job in jobs[first : first + BATCH_LINES])
            self._add(self._points.sample_lines(sample, batch), is_sample=True)

    def _add(self, lines: list[str], *, is_sample: bool) -> None:
        if batches := [lines[first : first + BATCH_LINES] for first in range(0, len(lines), BATCH_LINES)]:
            entries = [(len(batch), compress(batch)) for batch in batches]
            add_to_spool(self.ledger, entries, self._limit_bytes, is_sample=is_sample)
            self.on_spooled()
