"""Read a schedd's history and epoch history onwards from a cursor. Runs in a worker process.

The bindings read newest first, stop at a record, and never say whether they met it or ran out. So the cursor names
the newest few records: the scan stops at the oldest of them, and the others must come back, in order.
"""

from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator

import classad2
import htcondor2
from msgspec import Struct

from condormeter.model.runs.evidence import LAST_TIME, Source, job_key, split_job_key
from condormeter.model.runs.gaps import HISTORY_KINDS, Gap, GapCause
from condormeter.settings.ad_options import AdOptions
from condormeter.sources.ad_values import read_values
from condormeter.sources.ads import AdReader
from condormeter.sources.pool.collector import ScheddAddress, read_settings
from condormeter.sources.pool.queue import AdBatch, in_batches, job_constraint, range_bounds, ranges_of, slices
from condormeter.sources.pool.worker import LongScans

_CURSOR_RECORDS = 8
_CENSUS_IDS_PER_RECORD = 12
"""So many bare ids take less memory than one record."""
_MOST_SHARES = 64


class RecordName(Struct, frozen=True, array_like=True):
    """An owner can write any GlobalJobId, but not these ids."""

    cluster: int
    proc: int
    time: int
    """When the record was written, if it says so in a plain number. Else 0."""


Cursor = tuple[RecordName, ...]


class Progress(Struct):
    """The last message of a read. Without a cursor, the schedd does not keep this kind of history."""

    cursor: Cursor | None
    gap: Gap | None = None


class _Scan(Struct):
    newest: list[RecordName] = []
    oldest: RecordName | None = None
    records: int = 0
    met_cursor: bool = False


class _Slice(Struct):
    constraint: str
    records: int
    oldest_key: int | None
    stop: str | None
    """Names a job whose records all lie beyond this slice's, so that its scan can stop there."""


class _History:
    def __init__(self, schedd: ScheddAddress, options: AdOptions, source: Source) -> None:
        self.reader, self.source = AdReader(options, schedd.name), source
        self.written = "EpochWriteDate" if source is Source.EPOCH else "EnteredCurrentStatus"
        self.attributes, connection = schedd.projection(self.reader.attributes), schedd.connect()
        self.fetch: Callable[..., list[classad2.ClassAd]] = (
            connection.jobEpochHistory if source is Source.EPOCH else connection.history
        )

    def name(self, ad: classad2.ClassAd) -> RecordName:
        get = read_values(ad, ()).get
        cluster, proc, time = (
            value if type(value := get(key)) is int else 0 for key in ("clusterid", "procid", self.written.lower())
        )
        return RecordName(cluster, proc, time if 0 < time <= LAST_TIME else 0)

    def is_named(self, name: RecordName) -> str:
        return job_constraint(name.cluster, name.proc) + (f" && {self.written} is {name.time}" if name.time else "")

    def contains(self, ads: list[classad2.ClassAd], name: RecordName) -> bool:
        test = classad2.ExprTree(self.is_named(name))
        return any(test.eval(ad) is True for ad in reversed(ads))

    def scan(
        self, cursor: Cursor, slice_records: int, *, stop_early: bool
    ) -> Generator[AdBatch | LongScans, None, _Scan]:
        expected = list(cursor[: cursor.index(cursor[-1])]) if stop_early else []
        since = classad2.ExprTree(self.is_named(cursor[-1])) if expected else None
        ads = self.fetch(None, self.attributes, slice_records, since)
        scan = _Scan([self.name(ad) for ad in ads[:_CURSOR_RECORDS]], self.name(ads[-1]) if ads else None, len(ads))
        if len(ads) < slice_records:
            if expected:
                scan.met_cursor = [self.name(ad) for ad in ads[-len(expected) :]] == expected
                del ads[-len(expected) if scan.met_cursor else 0 :]
                scan.newest.append(cursor[-1])
            elif cursor:
                scan.met_cursor = self.contains(ads, cursor[0])
            yield from in_batches(ads, self.reader, self.source)
            return scan
        # The bindings cannot page, but a constraint can share out the records. Each slice's scan starts at the newest.
        ads.clear()
        yield LongScans()  # A schedd sends nothing until a scan has ended, which takes a minute for a million records.
        scan.records = 0
        for part in self._slices(slice_records, since, modulus=1, remainder=0):
            ads = self._fetch_slice(part, since)
            scan.records += max(len(ads), part.records)  # New records push old ones beyond a limit on the scan.
            scan.met_cursor = scan.met_cursor or bool(cursor and self.contains(ads, cursor[0]))
            if ads and scan.oldest and (oldest := self.name(ads[-1])).time < scan.oldest.time:
                scan.oldest = oldest
            yield from in_batches(ads, self.reader, self.source)
        return scan

    def _key(self, ad: classad2.ClassAd) -> int:
        name = self.name(ad)
        return job_key(name.cluster, max(0, name.proc))

    def _fetch_slice(self, part: _Slice, since: classad2.ExprTree | None) -> list[classad2.ClassAd]:
        if part.stop is not None:
            stop = classad2.ExprTree(f"({part.stop}) is true || ({'false' if since is None else since})")
            ads = self.fetch(part.constraint, self.attributes, -1, stop)
            if ads and len(ads) >= part.records and self._key(ads[-1]) == part.oldest_key:
                return ads
            ads.clear()  # A new record of that job may have stopped the scan.
        return self.fetch(part.constraint, self.attributes, -1, since)

    def _slices(
        self, slice_records: int, since: classad2.ExprTree | None, modulus: int, remainder: int
    ) -> list[_Slice]:
        """Take a census of ids. If even that is too large to hold, take one of each half."""
        share = slices(modulus)[remainder]
        most_records = slice_records * _CENSUS_IDS_PER_RECORD if modulus < _MOST_SHARES else -1
        census = self.fetch(share, ["ClusterId", "ProcId"], most_records, since)
        if len(census) != most_records:
            return _cut(list(map(self._key, census)), slice_records, share)
        census.clear()
        halves = remainder, remainder + modulus
        return [part for half in halves for part in self._slices(slice_records, since, 2 * modulus, half)]


def _cut(keys: list[int], slice_records: int, share: str) -> list[_Slice]:
    """Cut a backlog into ranges of job ids, the highest first. `keys` has its records, the newest first."""
    ordered, parts = sorted(keys), []
    bounds = range_bounds(ordered, slice_records)
    ranges = [bisect_right(bounds, key) for key in keys]
    lengths = {index: length for length, index in enumerate(ranges, 1)}
    for index, ids in enumerate(ranges_of(ordered, slice_records)):
        length = lengths.get(index, 0)
        passed = set(keys[:length])
        stop = next((job_constraint(*split_job_key(key)) for key in keys if key not in passed), None)
        parts.append(_Slice(f"{share} && {ids}", ranges.count(index), keys[length - 1] if length else None, stop))
    return parts[::-1]


def read_history(
    schedd: ScheddAddress, options: AdOptions, source: Source, cursor: Cursor, slice_records: int
) -> Iterator[AdBatch | LongScans | Progress]:
    history = _History(schedd, options, source)
    can_stop_early = bool(cursor) and cursor.index(cursor[-1]) > 0
    try:
        scan = yield from history.scan(cursor, slice_records, stop_early=can_stop_early)
        if can_stop_early and not scan.met_cursor:
            # A record that was written twice can stop the scan too soon. Only a whole scan proves a gap.
            scan = yield from history.scan(cursor, slice_records, stop_early=False)
    except htcondor2.HTCondorException as error:
        if is_switched_off(error):
            yield Progress(None)
            return
        raise
    gap = None
    if not scan.met_cursor and scan.oldest is not None:
        hit_limit = scan.records >= (scan_limit(schedd) or scan.records + 1)
        if cursor or hit_limit:
            cause = GapCause.SCAN_LIMIT if hit_limit else GapCause.ROTATION
            gap = Gap(schedd.name, HISTORY_KINDS[source], cursor[0].time if cursor else None, scan.oldest.time, cause)
    # An empty history may be mid-rotation. Keeping the cursor lets the next read tell.
    yield Progress(tuple(scan.newest[:_CURSOR_RECORDS]) or cursor, gap)


def read_newest(schedd: ScheddAddress, options: AdOptions, records: int) -> Iterator[AdBatch]:
    history = _History(schedd, options, Source.HISTORY)
    yield from in_batches(history.fetch(None, history.attributes, records), history.reader, Source.HISTORY)


def is_switched_off(error: Exception) -> bool:
    return "HISTORY undefined" in str(error) or "history is not defined" in str(error).lower()


def scan_limit(schedd: ScheddAddress) -> int | None:
    (settings,) = read_settings(schedd, ("HISTORY_HELPER_MAX_HISTORY",))
    return int(settings[0]) if settings and settings[0].isdecimal() else None


def read_job_records(
    schedd: ScheddAddress, options: AdOptions, constraint: str, since_time: int = 0
) -> Iterator[AdBatch]:
    """Yield epoch and history records. With `since_time`, only those that were written since then."""
    for source in (Source.EPOCH, Source.HISTORY):
        history = _History(schedd, options, source)
        try:
            # An owner can backdate a job's record, and so could stop the scan before other owners' records.
            is_old = f"({history.written} < {since_time}) is true"
            since = classad2.ExprTree(is_old) if since_time and source is Source.EPOCH else None
            ads = history.fetch(f"({constraint}) && !({is_old})", history.attributes, -1, since)
            yield from in_batches(ads, history.reader, source)
        except htcondor2.HTCondorException as error:
            if not is_switched_off(error):
                raise


def measure_reach(schedd: ScheddAddress, source: Source, most_records: int) -> Iterator[tuple[int, int | None] | None]:
    """Yield how many records the schedd serves, and the time of the oldest; None if it keeps none."""
    history = _History(schedd, AdOptions(), source)
    try:
        ads = history.fetch(None, ["EnteredCurrentStatus", "EpochWriteDate"], most_records)
    except htcondor2.HTCondorException as error:
        if not is_switched_off(error):
            raise
        yield None
    else:
        yield len(ads), history.name(ads[-1]).time if ads else None


def read_scan_limit(schedd: ScheddAddress) -> Iterator[int | None]:
    yield scan_limit(schedd)
