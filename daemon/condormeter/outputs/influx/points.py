"""The model's values as points in InfluxDB."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import starmap
from operator import attrgetter

import msgspec
from msgspec import Struct, structs

from condormeter.ledger.schedds import Origin
from condormeter.ledger.sums import SumKey
from condormeter.model import measurements
from condormeter.model.accounts import Flocking
from condormeter.model.facts import Job, Run, Usage, as_json
from condormeter.model.periods import Level
from condormeter.model.readings import Reading
from condormeter.model.running.jobs import RunningJob, Snapshot
from condormeter.model.units import NS_PER_SECOND
from condormeter.outputs.influx.lines import LineWriter, Point

_ZEROS: dict[type, object] = {float: 0, int: 0, bool: False}
_run_values = attrgetter(*(field.name for field in measurements.RUN.fields[:-1]))
_job_values = attrgetter(*(field.name for field in measurements.JOB.fields[:-2]))
_SUM_MEASUREMENTS = {Level.HOUR: measurements.USAGE_HOURLY, Level.DAY: measurements.USAGE_DAILY}


def _id_nanoseconds(cluster: int, proc: int, start_time: int = 0) -> int:
    """Set apart points of one series and second. The multipliers share no factor with 10^9."""
    return (cluster * 100_003 + proc + start_time * 618_033_989) % NS_PER_SECOND


def natural_stamp_ns(record: Run | Job) -> int:
    """Return a stamp that depends on the record alone, so that any daemon gives it the same."""
    if isinstance(record, Job):
        return record.end_time * NS_PER_SECOND + _id_nanoseconds(record.cluster, record.proc)
    second = record.booked_end_time or record.end_time
    return second * NS_PER_SECOND + _id_nanoseconds(record.cluster, record.proc, record.start_time)


def _period_stamp_ns(first_time: int) -> int:
    """Stamp a period one nanosecond in, so that a range which ends on its first second leaves it out."""
    return first_time * NS_PER_SECOND + 1


def _tags(record: Run | Job) -> tuple[str | None, ...]:
    return (
        record.pool,
        record.schedd,
        record.owner,
        record.group,
        record.outcome if isinstance(record, Run) else record.status,
    )


class Sampling(Struct):
    """One sample of a schedd's running jobs, which is written in several parts."""

    pool: str | None
    schedd: str
    time: int
    flocking: Flocking = Flocking()
    taken_ns: set[int] = set()


class Points:
    def __init__(self, site_names: Collection[str] = ()) -> None:
        self._writers = {
            measurement.name: LineWriter(measurement, site_names) for measurement in measurements.MEASUREMENTS
        }
        self._of_records = {
            kind: self._writers[measurement.name] for kind, measurement in measurements.OF_RECORDS.items()
        }

    def record_lines(self, kind: type[Run | Job], records: Iterable[tuple[Run | Job, int, bool]]) -> list[str]:
        """Format records. Each comes with its stamp, and whether it is superseded."""
        return self._of_records[kind].lines(list(starmap(self._record_point, records)))

    def _record_point(self, record: Run | Job, stamp_ns: int, superseded: bool) -> Point:
        values = (*_run_values(record), None) if isinstance(record, Run) else (*_job_values(record), 1, None)
        if not superseded:
            return _tags(record), values, stamp_ns, record.tags, record.fields
        # A point cannot be deleted, so its numbers become zero.
        fields = zip(values[:-1], measurements.OF_RECORDS[type(record)].fields, strict=False)
        zeroed = [None if value is None else _ZEROS.get(field.type, value) for value, field in fields]
        site = {
            name: value if isinstance(value, str) else 0
            for name, value in msgspec.json.decode(record.fields or "{}").items()
        }
        return _tags(record), [*zeroed, True], stamp_ns, record.tags, as_json(site)

    def reading_lines(self, readings: Iterable[Reading]) -> list[str]:
        points, taken = defaultdict[LineWriter, list[Point]](list), Counter[object]()
        for reading in readings:
            writer = self._writers[measurements.OF_READINGS[type(reading.values[0])].name]
            tags = tuple(map(reading.tag, writer.measurement.tags))
            values = {name: value for part in reading.values for name, value in structs.asdict(part).items()}
            is_hourly = writer.measurement is measurements.WAITING_HOURLY
            stamp_ns = _period_stamp_ns(reading.time_ns // NS_PER_SECOND) if is_hourly else reading.time_ns
            # One owner can have several alerts at one poll.
            points[writer].append(
                (tags, [values[name] for name in writer.names], stamp_ns + taken[writer, tags], None, None)
            )
            taken[writer, tags] += 1
        return _lines(points)

    def sample_lines(self, sample: Sampling, jobs: Iterable[tuple[RunningJob, Snapshot]]) -> list[str]:
        points: list[Point] = []
        taken_ns, second_ns = sample.taken_ns, sample.time * NS_PER_SECOND
        for job, now in jobs:
            nanoseconds = _id_nanoseconds(job.cluster, job.proc)
            while nanoseconds in taken_ns:
                nanoseconds += 1
            taken_ns.add(nanoseconds)
            tags = sample.flocking.pool_of(job.remote_pool, sample.pool), sample.schedd, job.owner, job.group
            points.append((tags, structs.astuple(now), second_ns + nanoseconds, job.tags, job.fields))
        return self._writers[measurements.RUNNING.name].lines(points)

    def sum_lines(self, origin: Origin, sums: Mapping[tuple[Level, SumKey], Usage]) -> list[str]:
        points = defaultdict[LineWriter, list[Point]](list)
        for (level, key), usage in sums.items():
            writer = self._writers[(measurements.JOB_TYPE_HOURLY if key.job_type else _SUM_MEASUREMENTS[level]).name]
            tags = (*origin, key.owner, key.group, key.job_type)[: len(writer.measurement.tags)]
            # Every field is written, since a rewrite cannot take one away. The coverage fields tell 0 from unknown.
            values = [getattr(usage, field) or 0 for field in writer.names]
            points[writer].append((tags, values, _period_stamp_ns(key.first_time), key.tags or None, None))
        return _lines(points)


def _lines(points: dict[LineWriter, list[Point]]) -> list[str]:
    return [line for writer, own in points.items() for line in writer.lines(own)]
