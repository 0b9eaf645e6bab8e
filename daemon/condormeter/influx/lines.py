"""Line protocol. `influxdb_client.Point` is three times slower, and lets some of a job owner's text break a line."""

import re
import zlib
from collections.abc import Sequence
from functools import lru_cache

import msgspec

from condormeter.influx.schema import Kind, Measurement

_MAX_TAG_CHARACTERS = 200
_PLACEHOLDERS: dict[Kind, str] = {"float": "%s", "integer": "%di", "string": '"%s"', "boolean": "%s"}
# InfluxDB's versions disagree about a backslash in a tag. Percent signs are escaped too, so that no two values merge.
_TAG_ESCAPES = {code: f"%{code:02X}" for code in (*range(0x20), 0x7F, *b"\\%")} | {
    ord(character): f"\\{character}" for character in ", ="
}
_STRING_ESCAPES = dict.fromkeys((*range(0x20), 0x7F), " ") | {ord('"'): '\\"', ord("\\"): "\\\\"}
_needs_escape = re.compile(r'[\x00-\x1f\x7f"\\]').search
_SERIES = re.compile(r"(?:[^ \\]|\\.)+")


def tag_value(value: str | None) -> str:
    """A tag is never left out, since InfluxDB 3 fixes a table's tags."""
    if not value:
        return "none"
    if len(value) > _MAX_TAG_CHARACTERS:
        value = f"{value[:_MAX_TAG_CHARACTERS]}~{zlib.crc32(value.encode(errors='replace')):08x}"
    return value.translate(_TAG_ESCAPES)


def identify(line: str) -> tuple[str, int]:
    """The series and stamp that make a line one point."""
    series = _SERIES.match(line)
    assert series is not None
    return series[0], int(line.rpartition(" ")[2])


class LineWriter:
    """Formats points of one measurement from values in the order of its declaration."""

    def __init__(self, measurement: Measurement) -> None:
        self.measurement = measurement
        self.names = [field.name for field in measurement.fields]
        self._strings = [index for index, field in enumerate(measurement.fields) if field.kind == "string"]
        self.series = lru_cache(maxsize=20_000)(self._series)
        self._template = lru_cache(maxsize=2000)(self._make_template)

    def line(self, series: str, values: Sequence[object], stamp_ns: int, site_fields: str | None = None) -> str:
        """A value of None is left out: unknown is not zero."""
        for index in self._strings:
            if (text := values[index]) and _needs_escape(text):  # type: ignore[call-overload]
                values = [*values[:index], str(text).translate(_STRING_ESCAPES), *values[index + 1 :]]
        fields = self._template(tuple(map(type, values))) % tuple(values)
        return f"{series} {fields}{_site_fields(site_fields) if site_fields else ''} {stamp_ns}"

    def _series(self, *tags: str | None, site_tags: str | None = None) -> str:
        named = dict(zip(self.measurement.tags, tags, strict=True)) | msgspec.json.decode(site_tags or "{}")
        return ",".join([self.measurement.name, *(f"{name}={tag_value(named[name])}" for name in sorted(named))])

    def _make_template(self, types: tuple[type, ...]) -> str:
        template = ""
        for field, value_type in zip(self.measurement.fields, types, strict=True):
            if value_type is type(None):
                template += "%.0s"
            else:
                # The last eight digits of a ratio say nothing, and cost time at both ends.
                placeholder = "%.9g" if field.unit == "ratio" else _PLACEHOLDERS[field.kind]
                template += f"{',' if '=' in template else ''}{field.name}={placeholder}"
        return template


@lru_cache(maxsize=2000)
def _site_fields(as_json: str) -> str:
    return "".join(
        f',{name}="{value.translate(_STRING_ESCAPES)}"' if isinstance(value, str) else f",{name}={value}"
        for name, value in msgspec.json.decode(as_json).items()
    )
