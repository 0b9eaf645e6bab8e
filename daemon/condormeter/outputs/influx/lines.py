"""Write to InfluxDB in line protocol, and find the lines that it refuses.

`influxdb_client.Point` is three times slower, and lets some of a job owner's text break a line.
"""

import gzip
import re
import time
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import msgspec
from isal import igzip

from condormeter.model import measurements
from condormeter.model.declaration import Field
from condormeter.model.measurements import Measurement, stored_tag
from condormeter.sources.influx.connection import Connection, InfluxUnavailableError, RejectedError, database_parameters

BATCH_LINES = 5000
_TAG_ESCAPES = {ord(character): f"\\{character}" for character in ", ="}
_STRING_ESCAPES = dict.fromkeys((*range(0x20), 0x7F), " ") | {ord('"'): '\\"', ord("\\"): "\\\\"}
_needs_escape = re.compile(r'[\x00-\x1f\x7f"\\]').search
_SERIES = re.compile(r"(?:[^ \\]|\\.)+")
_MAX_BISECT_REQUESTS = 1000


_DROPPED = re.compile(r"dropped=(\d+)")


Refusal = tuple[str, str]
"""A line and the server's reason."""


def compress(lines: list[str]) -> bytes:
    return igzip.compress("\n".join(lines).encode(errors="replace"), 1, mtime=0)  # Several times faster than zlib.


def identify(line: str) -> tuple[str, int]:
    """Return the series and stamp that make a line one point."""
    series = _SERIES.match(line)
    assert series is not None
    return series[0], int(line.rpartition(" ")[2])


Point = tuple[tuple[str | None, ...], Sequence[object], int, str | None, str | None]
"""Its tags and values in the measurement's order, its stamp in nanoseconds, and a site's tags and fields as JSON."""


class LineWriter:
    """Formats points of one measurement. It works by column, which takes half as long as line by line."""

    def __init__(self, measurement: Measurement, site_names: Iterable[str] = ()) -> None:
        """A field gives way to a site's tag or field of the same name, which the site may have had first."""
        self.measurement, self._site_names = measurement, frozenset(site_names)
        self.names = [field.name for field in measurement.fields]
        self.series = lru_cache(maxsize=20_000)(self._series)

    def line(self, tags: tuple[str | None, ...], values: Sequence[object], stamp_ns: int) -> str:
        return self.lines([(tags, values, stamp_ns, None, None)])[0]

    def lines(self, points: Sequence[Point]) -> list[str]:
        """Format points. A value of None is left out: unknown is not zero."""
        if not points:
            return []
        tags, rows, stamps_ns, site_tags, site_fields = zip(*points, strict=True)
        site_texts, site_names = zip(*map(_site_part, site_tags, site_fields), strict=True)
        taken_names, columns = frozenset().union(*set(site_names)), []
        for field, column in zip(self.measurement.fields, zip(*rows, strict=True), strict=True):
            values = column
            if field.name in taken_names:
                values = tuple(
                    None if field.name in names else value for value, names in zip(column, site_names, strict=True)
                )
            if field.name not in self._site_names and (values[0] is not None or values.count(None) < len(values)):
                columns.append(_column(field, values))
        fields = map("".join, zip(*columns, site_texts, strict=True))
        return [
            f"{series} {text[1:]} {stamp_ns}"
            for series, text, stamp_ns in zip(map(self.series, tags, site_tags), fields, stamps_ns, strict=True)
        ]

    def _series(self, tags: tuple[str | None, ...], site_tags: str | None) -> str:
        named = dict(zip(self.measurement.tags, tags, strict=True)) | msgspec.json.decode(site_tags or "{}")
        pairs = (f"{name}={stored_tag(named[name]).translate(_TAG_ESCAPES)}" for name in sorted(named))
        return ",".join([self.measurement.name, *pairs])


def _column(field: Field, values: Sequence[Any]) -> list[str]:
    """Return each value as `,name=value`, and None as an empty text."""
    start = f",{field.name}="
    if field.type is str:
        if _needs_escape("".join(filter(None, values))):
            values = [value and value.translate(_STRING_ESCAPES) for value in values]
        return ["" if value is None else f'{start}"{value}"' for value in values]
    if field.fact and field.fact.unit == "ratio":
        # The last eight digits of a ratio say nothing, and cost time at both ends.
        return ["" if value is None else f"{start}{value:.9g}" for value in values]
    if field.type is bool:
        return ["" if value is None else f"{start}{value}" for value in values]
    if field.type is int and not {int, type(None)}.issuperset(map(type, values)):
        values = [None if value is None else int(value) for value in values]
    # JSON spells numbers as line protocol does, and its encoder is several times faster than Python's own.
    end = "i" if field.type is int else ""
    text = start + msgspec.json.encode(values)[1:-1].decode().replace(",", f"{end}\n{start}") + end
    return text.replace(f"{start}null{end}", "").split("\n")


@lru_cache(maxsize=2000)
def _site_part(site_tags: str | None, site_fields: str | None) -> tuple[str, tuple[str, ...]]:
    """Return the site's fields as text, and the names of its tags and fields."""
    fields = msgspec.json.decode(site_fields or "{}")
    text = "".join(
        f',{name}="{value.translate(_STRING_ESCAPES)}"' if isinstance(value, str) else f",{name}={value}"
        for name, value in fields.items()
    )
    return text, (*msgspec.json.decode(site_tags or "{}"), *fields)


class Influx(Connection):
    def write(self, bucket: str, gzipped: bytes) -> list[Refusal]:
        """Write lines. On return, each is either stored or among the refusals."""
        try:
            self._post(bucket, gzipped)
        except RejectedError as rejection:
            if rejection.status != 413 and "partial write" not in rejection.reason:
                self.probe(bucket)
            return self._bisect(bucket, gzip.decompress(gzipped).decode().split("\n"), rejection)
        return []

    def probe(self, bucket: str) -> int:
        """Write a surely good line, to tell a server's fault from ours. InfluxDB 3 answers 400 for both.

        Returns the stamp of that line.
        """
        stamp_ns = time.time_ns()
        try:
            self._post(bucket, compress([LineWriter(measurements.PROBE).line((), [True], stamp_ns)]))
        except RejectedError as rejection:
            fix = ". InfluxDB 2 needs influx.org" if self.version == 2 and not self.settings.org else ""
            raise InfluxUnavailableError(
                f"InfluxDB refuses every write ({rejection.status}): {rejection.reason}{fix}"
            ) from None
        return stamp_ns

    def has_probe(self, bucket: str, stamp_ns: int) -> bool:
        """Look for a probe several times, as cloud services and clusters take a moment to show a write."""
        for pause_seconds in (0, 0.5, 2):
            time.sleep(pause_seconds)
            if self.query(bucket, f'SELECT "ok" FROM "{measurements.PROBE.name}" WHERE time = {stamp_ns}'):
                return True
        return False

    def _bisect(self, bucket: str, lines: list[str], rejection: RejectedError) -> list[Refusal]:
        """Halve a batch to find the refused lines, which no version names reliably. A repeat does no harm."""
        refusals: list[Refusal] = []
        failed, requests = [(lines, rejection)], 0
        while failed:
            lines, rejection = failed.pop()
            dropped = _DROPPED.search(rejection.reason)
            is_all_bad = len(lines) == 1 or (dropped and int(dropped[1]) == len(lines))
            if is_all_bad or (requests >= _MAX_BISECT_REQUESTS and rejection.status != 413):
                refusals += [(line, rejection.reason) for line in lines]
                continue
            for half in (lines[len(lines) // 2 :], lines[: len(lines) // 2]):
                requests += rejection.status != 413
                try:
                    self._post(bucket, compress(half))
                except RejectedError as half_rejection:
                    failed.append((half, half_rejection))
        return refusals

    def _post(self, bucket: str, gzipped: bytes) -> None:
        self._detect_version()
        if self.version == 1:
            path, parameters = "/write", database_parameters(bucket)
        else:
            path, parameters = "/api/v2/write", [("bucket", bucket), ("org", self.settings.org or "")]
        self._request(path, "POST", [*parameters, ("precision", "ns")], gzipped)
