"""Take back from InfluxDB the runs and jobs that the ledger lacks, because it was lost or restored from a backup.

Both sides add up a few facts over a stretch of time. Only where those totals differ are single points read.
"""

import time
from collections import defaultdict
from collections.abc import Container, Sequence
from contextlib import suppress
from math import isclose
from operator import add
from typing import Any

from condormeter.ledger.database import BULK_JOBS, Ledger
from condormeter.ledger.outbox import delivered_id, records_by_key, totals_by_key
from condormeter.ledger.queries import PRUNED_UNTIL, has_any_job, span_of_ends
from condormeter.ledger.recorder import Recorder, Restored
from condormeter.ledger.revision import write_anew
from condormeter.ledger.schedds import FORMER_NAMES, Origin
from condormeter.ledger.tables import JOBS, RUNS, RecordTable
from condormeter.model.facts import Job, Run
from condormeter.model.units import END_OF_TIME, NS_PER_SECOND, SECONDS_PER_DAY
from condormeter.settings.sections import Settings
from condormeter.sources.influx.connection import Connection, InfluxQueryError
from condormeter.sources.influx.records import MOST_POINTS, Series, Stamps, StoredRecords, series_of

_CHECKED = ("end_time", "wall_seconds", "cpu_seconds", "energy_wh")
_END_SLACK_SECONDS = 60
_DAY_NS = SECONDS_PER_DAY * NS_PER_SECOND
_PRUNED_MARGIN_SECONDS = 3600
"""A pruned job's last run may be stamped a little after the job."""


class Refill:
    def __init__(self, ledger: Ledger, settings: Settings, connection: Connection, output: str, origin: Origin) -> None:
        """The ledger knows its records' stamps under the name `output`."""
        self.ledger, self.settings, self.output, self.origin = ledger, settings, output, origin
        self.stored = StoredRecords(connection, *origin)
        self.restored_points = 0

    def run(self, since_time: int) -> None:
        """Give the ledger all that InfluxDB has from that time on."""
        if horizon := PRUNED_UNTIL.get(self.ledger):
            since_time = max(since_time, horizon + _PRUNED_MARGIN_SECONDS)
        tables: tuple[RecordTable[Any], ...] = (JOBS, RUNS)  # Jobs first, so that runs find theirs.
        for table in tables:
            # Stretches begin small, as InfluxDB 3 Core refuses a query over more than a few days.
            stop_ns, first_ns, length_ns = END_OF_TIME * NS_PER_SECOND, time.time_ns(), _DAY_NS
            while stop_ns > since_time * NS_PER_SECOND:
                first_ns = max(since_time * NS_PER_SECOND, first_ns - length_ns)
                self._compare(table, first_ns, stop_ns, may_split_on_error=length_ns > _DAY_NS)
                stop_ns, length_ns = first_ns, length_ns * 8

    def twins(self, since_time: int, known: Container[Origin]) -> list[Origin]:
        """Return other origins under which InfluxDB has some of our jobs: another pool tag, another name or none."""
        schedd, (first_time, last_time) = self.origin.schedd, span_of_ends(self.ledger)
        names = [schedd, None, *FORMER_NAMES.get(self.ledger, schedd)] if schedd else []
        first_ns = max(0, max(since_time, first_time) - _END_SLACK_SECONDS) * NS_PER_SECOND
        stamps_ns = first_ns, (last_time + _END_SLACK_SECONDS) * NS_PER_SECOND

        def shares_a_job(other: Origin) -> bool:
            # Another pool, with a daemon of its own, may have a schedd of the same name.
            batches = StoredRecords(self.stored.connection, *other).job_ends(*stamps_ns)
            return any(has_any_job(self.ledger, schedd, ends, _END_SLACK_SECONDS) for ends in batches)

        with suppress(InfluxQueryError):  # InfluxDB 3 Core may refuse to look so far back.
            others = map(Origin._make, self.stored.origins(names, stamps_ns))
            return [other for other in others if other not in known and shares_a_job(other)]
        return []

    def _compare(self, table: RecordTable[Any], first_ns: int, stop_ns: int, *, may_split_on_error: bool) -> None:
        try:
            theirs = self.stored.totals(table.kind, (first_ns, stop_ns), _CHECKED)
            points = sum(count for count, *_ in theirs.values())
            if not points or self._has_the_same(table, (first_ns, stop_ns), theirs):
                return
            if points <= MOST_POINTS or stop_ns - first_ns == 1:
                self._read_points(table, (first_ns, stop_ns))
                return
        except InfluxQueryError:
            if not may_split_on_error or stop_ns - first_ns <= _DAY_NS:
                raise
        middle_ns = (first_ns + stop_ns) // 2
        self._compare(table, middle_ns, stop_ns, may_split_on_error=may_split_on_error)
        self._compare(table, first_ns, middle_ns, may_split_on_error=may_split_on_error)

    def _has_the_same(self, table: RecordTable[Any], stamps_ns: Stamps, theirs: dict[Series, list[Any]]) -> bool:
        """Compare series by series, since better evidence can move a record to another owner and change no number."""
        ours = defaultdict[Series, list[float]](lambda: [0.0] * len(_CHECKED))
        with self.ledger.snapshot() as reader:
            for record, totals in totals_by_key(reader, self.output, table, self.origin, stamps_ns, _CHECKED):
                series = series_of(record)
                ours[series] = list(map(add, ours[series], totals))
        return all(_agree(ours[series], totals) for series, (_, *totals) in theirs.items())

    def _read_points(self, table: RecordTable[Any], stamps_ns: Stamps) -> None:
        ledger, recorder = self.ledger, Recorder(self.ledger, self.settings.reconciling)
        # Rows beyond this one may be on their way, so InfluxDB's version of them says nothing.
        sent_id = delivered_id(ledger, self.output, table)
        answer = self.stored.records(table.kind, stamps_ns, self.settings.attributes.types)
        # InfluxDB can give a point twice. Zeroing the second would then erase the first.
        theirs = list({(stamp_ns, series_of(record)): record for stamp_ns, record in answer}.items())
        for first in range(0, len(theirs), BULK_JOBS):
            batch, restored, stale_ids = theirs[first : first + BULK_JOBS], [], []
            with ledger.transaction():
                found = records_by_key(ledger, self.output, table, [stamp_ns for (stamp_ns, _), _ in batch])
                ours = {(stamp_ns, series_of(row.record)): row for stamp_ns, row in found}
                for (stamp_ns, series), record in batch:
                    # A point that was zeroed and then sent again keeps `superseded`, so its end must tell.
                    is_zeroed = not record.end_time
                    if (row := ours.get((stamp_ns, series))) is None:
                        restored += [] if is_zeroed else [Restored(record, stamp_ns, None)]
                    elif row.id > sent_id or (row.superseded and is_zeroed):
                        continue
                    elif row.superseded or is_zeroed:
                        stale_ids.append(row.id)
                    elif not _agree(_checked(row.record), _checked(record)):
                        restored.append(Restored(record, stamp_ns, row.id))
                write_anew(ledger, table, stale_ids)
                if restored:
                    recorder.restore(self.output, restored)
            self.restored_points += len(restored)
            ledger.give_way()


def _checked(record: Run | Job) -> list[float | None]:
    return [getattr(record, name) for name in _CHECKED]


def _agree(ours: Sequence[float | None], theirs: Sequence[float | None]) -> bool:
    """Compare totals but for their last digits, which depend on the order of their parts."""
    return all(
        isclose(one or 0, other or 0, rel_tol=1e-12, abs_tol=1e-6) for one, other in zip(ours, theirs, strict=True)
    )
