"""The runs and jobs that InfluxDB has under one pool tag and schedd. All InfluxQL about them is here."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import msgspec
import structlog

from condormeter.model import measurements
from condormeter.model.facts import Basis, Job, Run, as_json, site_values
from condormeter.model.measurements import stored_tag
from condormeter.model.runs.evidence import job_key
from condormeter.model.units import NS_PER_SECOND
from condormeter.sources.influx.connection import Connection, InfluxQueryError

log = structlog.get_logger()
MOST_POINTS = 5000
_JOB_ID = re.compile(r"\d{1,9}\.\d{1,9}").fullmatch
Series = frozenset[tuple[str, str]]
"""Its tags, as InfluxDB keeps them."""
Stamps = tuple[int, int]
"""The first nanosecond of a stretch, and the first after it."""


def series_of(record: Run | Job) -> Series:
    tags = {name: getattr(record, name) for name in measurements.OF_RECORDS[type(record)].tags}
    return frozenset((name, stored_tag(value)) for name, value in (tags | site_values(record.tags, None)).items())


class StoredRecords:
    def __init__(self, connection: Connection, pool: str | None, schedd: str | None) -> None:
        self.connection, self.pool, self.schedd = connection, pool, schedd

    def totals(self, kind: type[Run | Job], stamps_ns: Stamps, names: Sequence[str]) -> dict[Series, list[Any]]:
        """Return each series' number of points, and then its sum of each of these fields."""
        sums = ", ".join(f'sum("{name}") AS "{name}"' for name in names)
        found = {}
        for series in self._select(f'count("end_time") AS "points", {sums}', kind, stamps_ns, "GROUP BY *"):
            values = dict(zip(series["columns"], series["values"][0], strict=True))
            tags = frozenset((name, tag) for name, tag in series["tags"].items() if tag)
            found[tags] = [values.get(name) or 0 for name in ("points", *names)]
        return found

    def records(
        self, kind: type[Run | Job], stamps_ns: Stamps, site_names: Collection[str]
    ) -> Iterator[tuple[int, Run | Job]]:
        """Yield each with its stamp. One that was superseded has no end time."""
        for series in self._select("*", kind, stamps_ns, "GROUP BY *"):
            for row in series["values"]:
                fields = {name: value for name, value in zip(series["columns"], row, strict=True) if value is not None}
                stamp_ns = fields.pop("time")
                try:
                    record = _record(kind, series["tags"], fields, stamp_ns, site_names)
                except (LookupError, ValueError, msgspec.ValidationError) as error:
                    log.warning("influx.foreign_point", measurement=series["name"], time_ns=stamp_ns, error=repr(error))
                    continue
                record.pool, record.schedd = self.pool, self.schedd
                yield stamp_ns, record

    def job_ends(self, first_ns: int, stop_ns: int) -> Iterator[list[tuple[int, int]]]:
        """Yield each job's key and end time, some at a time."""
        while found := self._select('"job_id", "end_time"', Job, (first_ns, stop_ns), f"LIMIT {MOST_POINTS}"):
            rows = found[0]["values"]
            yield [(job_key(*map(int, id_.split("."))), time) for _, id_, time in rows if time and _JOB_ID(str(id_))]
            first_ns = rows[-1][0] + 1

    def origins(self, schedds: Sequence[str | None], stamps_ns: Stamps) -> Iterator[tuple[str | None, str | None]]:
        """Yield each pool tag and schedd that has jobs, among these schedds or, without any, among all."""
        chosen = " OR ".join(f'"schedd" = {_quoted(name)}' for name in schedds) or "true"
        for series in self._query(f'''SELECT count("end_time") FROM "{measurements.JOB.name}" WHERE ({chosen})
            AND time >= {stamps_ns[0]} AND time < {stamps_ns[1]} GROUP BY "pool", "schedd"'''):
            tags = _known_tags(series["tags"])
            yield tags.get("pool"), tags.get("schedd")

    def job_types(self) -> list[str]:
        """Return those that have a series of their own."""
        statement = f"""SHOW TAG VALUES FROM "{measurements.JOB_TYPE_HOURLY.name}" WITH KEY = "job_type"
            WHERE "schedd" = {_quoted(self.schedd)}"""
        with suppress(InfluxQueryError):  # InfluxDB 3 Core may refuse to look so far back.
            return [unquote(value) for series in self._query(statement) for _, value in series["values"]]
        return []

    def _select(self, selected: str, kind: type[Run | Job], stamps_ns: Stamps, ending: str) -> list[dict[str, Any]]:
        return self._query(
            f'SELECT {selected} FROM "{measurements.OF_RECORDS[kind].name}" WHERE "pool" = {_quoted(self.pool)} '
            f'AND "schedd" = {_quoted(self.schedd)} AND time >= {stamps_ns[0]} AND time < {stamps_ns[1]} {ending}'
        )

    def _query(self, statement: str) -> list[dict[str, Any]]:
        return self.connection.query(self.connection.settings.bucket, statement)


def _record(
    kind: type[Run | Job], tags: dict[str, str], fields: dict[str, Any], stamp_ns: int, site_names: Collection[str]
) -> Run | Job:
    measurement = measurements.OF_RECORDS[kind]
    own = {field.name for field in measurement.fields}.difference(site_names)
    values: dict[str, Any] = {name: tag for name, tag in _known_tags(tags).items() if name in measurement.tags}
    values |= {name: value for name, value in fields.items() if name in own}
    site_tags = {name: unquote(tag) for name, tag in tags.items() if tag and name not in measurement.tags}
    site = {
        name: value if isinstance(value, str) else float(value) for name, value in fields.items() if name not in own
    }
    cluster, proc = map(int, fields["job_id"].split("."))
    values |= {"cluster": cluster, "proc": proc, "tags": as_json(site_tags), "fields": as_json(site)}
    if kind is Run and fields["basis"] != Basis.OBSERVED:
        values["booked_end_time"] = stamp_ns // NS_PER_SECOND
    return msgspec.convert(values, kind)


def _known_tags(tags: dict[str, str]) -> dict[str, str]:
    return {name: unquote(tag) for name, tag in tags.items() if tag not in ("", "none")}


def _quoted(name: str | None) -> str:
    return "'" + stored_tag(name).replace("'", "\\'") + "'"
