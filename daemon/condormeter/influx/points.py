"""The model's values as lines for InfluxDB."""

from collections.abc import Iterable, Mapping
from operator import attrgetter

from msgspec import json, structs

from condormeter.influx import schema
from condormeter.influx.lines import LineWriter
from condormeter.ledger.tables import NS_PER_SECOND, Row, id_nanoseconds, series_of
from condormeter.model.energy import EnergyModel
from condormeter.model.live import LiveRun, Snapshot, snapshot
from condormeter.model.records import Job, Run

WRITERS = {measurement: LineWriter(measurement) for measurement in schema.MEASUREMENTS}
_RUN, _JOB, _RUNNING = WRITERS[schema.RUN], WRITERS[schema.JOB], WRITERS[schema.RUNNING]
_run_values, _job_values = attrgetter(*_RUN.names[:-1]), attrgetter(*_JOB.names[:-2])
_ZEROS = {"float": 0, "integer": 0, "boolean": False}
assert tuple(_RUNNING.names) == Snapshot.__struct_fields__


def point(
    measurement: schema.Measurement,
    tags: Iterable[str | None],
    fields: Mapping[str, object],
    stamp_ns: int,
    site_tags: str | None = None,
) -> str:
    writer = WRITERS[measurement]
    return writer.line(writer.series(*tags, site_tags=site_tags), [fields[name] for name in writer.names], stamp_ns)


def record_line(row: Row[Run] | Row[Job]) -> str:
    record = row.record
    assert row.stamp_ns is not None
    if isinstance(record, Run):
        writer, values = _RUN, (*_run_values(record), None)
    else:
        writer, values = _JOB, (*_job_values(record), 1, None)
    pool, schedd, owner, group, site_tags, result = series_of(record)
    series = writer.series(pool, schedd, owner, group, result, site_tags=site_tags)
    if not row.superseded:
        return writer.line(series, values, row.stamp_ns, record.fields)
    zeroed = [
        None if value is None else _ZEROS.get(field.kind, value)
        for value, field in zip(values, writer.measurement.fields, strict=True)
    ]
    return writer.line(series, [*zeroed[:-1], True], row.stamp_ns, _zeroed_site_fields(record.fields))


def sample_lines(
    runs: Iterable[LiveRun],
    tags: tuple[str | None, str],
    schedd_time: int,
    stamp_second: int,
    taken_ns: set[int],
    energy: EnergyModel,
) -> list[str]:
    """`taken_ns` keeps apart the points of one sample, over as many calls as it takes."""
    lines = []
    for live in runs:
        if live.state != "stopping":
            nanoseconds = id_nanoseconds(live.cluster, live.proc)
            while nanoseconds in taken_ns:
                nanoseconds += 1
            taken_ns.add(nanoseconds)
            series = _RUNNING.series(*tags, live.owner, live.group, site_tags=live.tags)
            values = structs.astuple(snapshot(live, schedd_time, energy))
            lines.append(_RUNNING.line(series, values, stamp_second * NS_PER_SECOND + nanoseconds, live.fields))
    return lines


def _zeroed_site_fields(as_json: str | None) -> str | None:
    numbers = [name for name, value in json.decode(as_json or "{}").items() if not isinstance(value, str)]
    return json.encode(dict.fromkeys(numbers, 0)).decode()
