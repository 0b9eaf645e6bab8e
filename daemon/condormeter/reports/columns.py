"""What a column holds, and how its values are spelt. The unit tells, and never the column's name."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from enum import Enum, auto
from typing import Any
from zoneinfo import ZoneInfo

from condormeter.model.declaration import facts_of, fields_of
from condormeter.model.facts import Run
from condormeter.text import duration, energy, printable, size


class Unit(Enum):
    NAME = auto()
    """A narrow table may shorten it."""
    WORD = auto()
    BARS = auto()
    SENTENCE = auto()
    """It has `Words`, and stands below its row."""
    SPELT = auto()
    """A number that the report has spelt itself."""
    FLAG = auto()
    ID = auto()
    NUMBER = auto()
    MEAN = auto()
    TIME = auto()
    """Unix time."""
    SECONDS = auto()
    HOURS = auto()
    BYTES = auto()
    RATIO = auto()
    FACTOR = auto()
    MONEY = auto()
    WATT_HOURS = auto()

    @property
    def is_text(self) -> bool:
        return self in (Unit.NAME, Unit.WORD, Unit.BARS, Unit.SENTENCE)

    def spell(self, value: Any, zone: ZoneInfo) -> str:
        if not isinstance(value, int | float):
            return "-" if value is None else printable(str(value))
        if self is Unit.TIME:
            return datetime.fromtimestamp(value, zone).strftime("%Y-%m-%d %H:%M:%S")
        return _SPELLINGS.get(self, _number)(value)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value == round(value) else f"{value:,.1f}"


def _hours(value: float) -> str:
    return (
        "<0.001"
        if 0 < value < 0.0005
        else f"{value:,.{0 if not value or abs(value) >= 999.95 else 1 if abs(value) >= 0.9995 else 3}f}"
    )


_SPELLINGS: dict[Unit, Callable[[float], str]] = {
    Unit.ID: "{:.0f}".format,
    Unit.MEAN: "{:,.1f}".format,
    Unit.SECONDS: duration,
    Unit.HOURS: _hours,
    Unit.BYTES: size,
    Unit.RATIO: "{:.1%}".format,
    Unit.FACTOR: "{:.2f}x".format,
    Unit.MONEY: "{:,.2f}".format,
    Unit.WATT_HOURS: energy,
}
_UNITS_OF_FACTS = {
    "Unix time": Unit.TIME,
    "s": Unit.SECONDS,
    "bytes": Unit.BYTES,
    "ratio": Unit.RATIO,
    "Wh": Unit.WATT_HOURS,
    "": Unit.ID,
}
_WORDS = ("job_id", "outcome", "status", "cause")
Columns = dict[str, Unit]
"""By JSON key, in the order of CSV."""


def columns(declaration: str) -> Columns:
    """Declare columns, as in "NAME owner batch SECONDS wall_seconds". Each key has the unit that was named last."""
    found, unit = {}, Unit.NAME
    for word in declaration.split():
        if word.isupper():
            unit = Unit[word]
        else:
            found[word] = unit
    return found


def headings(declaration: str) -> dict[str, str]:
    """Choose the keys of a table, as in "owner, wall_seconds: Run time". Without a heading, a key is its own."""
    parts = (part.strip().partition(":") for part in declaration.split(",") if part)
    return {key: own.strip() if has_own else key.replace("_", " ").capitalize() for key, has_own, own in parts}


SUGGESTED_COLUMNS = columns(
    """NUMBER suggested_cores BYTES suggested_memory_bytes NUMBER suggested_gpus BYTES suggested_disk_bytes
    suggested_retry_memory_bytes"""
)


def declared_columns(kind: type, keys: Iterable[str]) -> Columns:
    """Give keys the units of the facts that they name. A field without a declaration of its own takes a run's."""
    fields, run_facts, found = fields_of(kind), facts_of(Run), {}
    for key in keys:
        fact = fields[key].fact or run_facts.get(key) if key in fields else None
        if key not in fields or fields[key].type is str:
            found[key] = Unit.WORD if key in _WORDS else Unit.SENTENCE if key == "reason" else Unit.NAME
        else:
            found[key] = (
                Unit.FLAG if fields[key].type is bool else _UNITS_OF_FACTS.get(fact.unit if fact else "?", Unit.NUMBER)
            )
    return found


def site_columns(types: Mapping[str, type]) -> Columns:
    return {name: Unit.NAME if kind is str else Unit.NUMBER for name, kind in types.items()}
