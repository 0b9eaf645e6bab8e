"""What a report consists of, whatever form it is shown in."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from heapq import nlargest, nsmallest
from itertools import islice
from typing import Any

from msgspec import Struct, structs

from condormeter.errors import ParameterError
from condormeter.ledger.filters import DIMENSIONS
from condormeter.model.units import nearest_rank
from condormeter.reports.columns import Columns, Unit, headings
from condormeter.text import Hint, Words, spell

Row = dict[str, Any]
OTHERS = "all others"
"""A chart's series for the names that it has no room for."""
_ZERO_MATTERS = headings("""wall_seconds, cpu_efficiency, recent_cpu_efficiency, gpu_efficiency, mean_wait_seconds,
    p50_wait_seconds, p90_wait_seconds, p95_wait_seconds, p99_wait_seconds""")
"""A column in which all is zero gives way, unless it is one of these."""


class CaveatKind(Enum):
    """Why a report may mislead. The value opens the note."""

    INCOMPLETE = "Incomplete:"
    LEFT_OUT = "Left out:"
    OUT_OF_DATE = "Out of date:"
    FALSE_CLAIM = "Doubt about"
    UNLIKE_THE_RECORD = "Do not trust this replay:"


class Caveat(Struct, frozen=True):
    """A note that pages set apart as a warning."""

    kind: CaveatKind
    text: str
    hint: Hint | None = None

    def words(self) -> Words:
        return [self.kind.value, self.text, self.hint]


def incomplete(text: str) -> Caveat:
    return Caveat(CaveatKind.INCOMPLETE, text)


class Section(Struct, frozen=True, eq=False):
    """A report declares it without rows, and fills it with `of`."""

    name: str
    """For --section. CSV and JSON show one section, by default the first."""
    columns: Columns
    shown: dict[str, str] = {}
    """The keys that a table has room for, with their headings."""
    title: str = ""
    spare: str = ""
    """The shown keys that a narrow terminal drops, the least useful first."""
    for_tables: Columns = {}
    """Keys that CSV and JSON lack."""
    place: int = 0
    """Tables are shown in this order."""
    is_optional: bool = False
    """Without rows, it has no table."""
    rows: Iterable[Row] = ()
    brief: Callable[[list[Row]], list[Row]] | None = None
    """Chooses the rows for a terminal, where all would be too many."""
    is_for_tables: Callable[[Row], bool] | None = None
    """Chooses the rows of a table. CSV and JSON have all."""
    is_ordered: bool = False
    """The report has applied --sort and --top itself."""
    foot: Row = {}
    """A last row, for HTML."""

    def of(self, rows: Iterable[Row], **changes: Any) -> "Section":
        return structs.replace(self, rows=rows, **changes)

    def by(self, names: Sequence[str]) -> "Section":
        """Put a column for each of these names first."""
        for name in self.columns.keys() & set(names) - {*DIMENSIONS, "cause"}:
            raise ParameterError("by", "this report has a key of that name, so give the attribute another", name)
        own = {name: self.columns.get(name, Unit.NAME) for name in names}
        return structs.replace(
            self, columns=own | self.columns, shown=headings(",".join(names)) | self.shown if self.shown else {}
        )

    def unit(self, key: str) -> Unit:
        return self.columns.get(key) or self.for_tables[key]

    def useful_keys(self, shown: Iterable[str], rows: list[Row]) -> list[str]:
        """Return the columns in which something is known, and not all is zero. The first names the row, and stays."""

        def says_something(key: str) -> bool:
            values = [value for row in rows if (value := row.get(key)) is not None]
            return any(values) or (bool(values) and key in _ZERO_MATTERS)

        return [
            key
            for place, key in enumerate(shown)
            if self.unit(key) is not Unit.SENTENCE and (not place or says_something(key))
        ]


class Order(Struct, frozen=True):
    """--sort, --top and --offset."""

    key: str | None = None
    direction: str = ""
    limit: int | None = None
    offset: int = 0

    def is_descending(self, section: Section) -> bool:
        """Tell the direction. Unless it is given, names go from A to Z and all else from the largest down."""
        if self.key is not None and self.key not in section.columns:
            raise ParameterError("sort", f"choose from {', '.join(section.columns)}", self.key)
        return self.key is not None and (
            self.direction == "desc" or not (self.direction or section.unit(self.key).is_text)
        )

    def apply(self, section: Section, rows: Iterable[Row]) -> Iterable[Row]:
        """Sort and cut. Unknown values come last. With a limit, only so many rows are kept in memory."""
        key, is_descending = self.key or "", self.is_descending(section)

        def rank(row: Row) -> tuple[Any, ...]:
            if (value := row.get(key)) is None:
                return (not is_descending,)
            if key == "job_id":
                return is_descending, *map(int, value.split("."))
            is_number = isinstance(value, int | float)
            return is_descending, not is_number, value if is_number else spell(value)

        stop = None if self.limit is None else self.offset + self.limit
        if key and stop is not None:
            rows = (nlargest if is_descending else nsmallest)(stop, rows, key=rank)
        elif key:
            rows = sorted(rows, key=rank, reverse=is_descending)
        return islice(rows, self.offset, stop)


class TimeChart(Struct):
    title: str
    unit: str
    edges: Sequence[int]
    stacked: dict[str, Sequence[float | None]]
    """One value for each period between two edges."""
    lines: dict[str, Sequence[float | None]] = {}
    colours: dict[str, int] | None = None
    """For series that are names. Otherwise the colours go by place."""


class BarChart(Struct):
    title: str
    unit: str
    labels: Sequence[str]
    stacked: dict[str, Sequence[float]]
    colours: dict[str, int] | None = None


class Histograms(Struct):
    title: str
    counted: str
    seconds: dict[str, Sequence[float]]


class TimeLine(Struct):
    title: str
    lanes: list[tuple[str, list[tuple[int, int, str]]]]
    """A label, and the start, end and kind of each stretch."""


Chart = TimeChart | BarChart | Histograms | TimeLine


class Report(Struct):
    title: str
    sections: list[Section]
    summary: list[Words] = []
    notes: list[Words] = []
    charts: Callable[[], list[Chart]] = list
    """Called only for HTML."""
    lead: Callable[[], Words] = list
    """A first sentence, for HTML too."""
    opening: list[Words] = []
    """What comes before the tables."""
    submit_lines: list[str] = []
    """To copy into a submit file."""
    is_bill: bool = False
    is_statement: bool = False
    """A bill for one payer and a period."""
    tables_come_first: bool = False
    """In HTML, before the charts."""
    particulars: dict[str, str] = {}
    """The head of a document."""
    covers: dict[str, str] = {}
    """For a CSV file of sums: whose they are, of when, and in what money."""

    @property
    def shortfalls(self) -> list[Caveat]:
        return [note for note in self.notes if isinstance(note, Caveat) and note.kind is CaveatKind.INCOMPLETE]

    @property
    def marked_title(self) -> str:
        return f"{self.title} (INCOMPLETE)" if self.is_statement and self.shortfalls else self.title

    @property
    def tables(self) -> list[Section]:
        shown = (section for section in self.sections if section.shown and (section.rows or not section.is_optional))
        shown = (own.of(list(filter(own.is_for_tables, own.rows))) if own.is_for_tables else own for own in shown)
        return sorted(shown, key=lambda section: section.place)

    def section(self, name: str | None) -> Section:
        sections = {section.name: section for section in self.sections}
        if name is not None and name not in sections:
            raise ParameterError("section", f"this report has {', '.join(sections)}", name)
        return sections[name] if name else self.sections[0]


def percentile(ascending: Sequence[float], percent: int) -> float | None:
    return ascending[nearest_rank(len(ascending), percent)] if ascending else None


def hours(seconds: float | None) -> float | None:
    return None if seconds is None else seconds / 3600


def bars(title: str, unit: str, amounts: Iterable[tuple[str, float | None]], most: int = 15) -> list[Chart]:
    """Return a chart of the largest sums by name, or none if all are zero."""
    sums = Counter[Any]()
    for name, amount in amounts:
        sums.update({name: amount or 0})
    largest = dict((+sums).most_common(most))
    return [BarChart(title, unit, list(largest), {unit: list(largest.values())})] if largest else []
