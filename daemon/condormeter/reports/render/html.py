"""A report in HTML: its parts for the web pages, and one page that needs no network."""

from collections.abc import Callable
from functools import cache
from itertools import chain, islice
from typing import NamedTuple

from jinja2 import ChoiceLoader, Environment, PackageLoader
from msgspec import Struct

from condormeter import __version__
from condormeter.reports.columns import Unit
from condormeter.reports.render.charts import Drawing, drawings_of
from condormeter.reports.report import Caveat, Report, Row, Section
from condormeter.reports.selection import Selection
from condormeter.text import Medium, Words, printable, spell

MAX_ROWS = 2000
_LONGEST_UNBROKEN = 14


class Heading(Struct):
    key: str
    heading: str
    is_text: bool
    url: str | None = None
    order: str | None = None


class Cell(NamedTuple):
    text: str
    class_: str
    number: float | None
    url: str | None


_BLANK = Cell("", "", None, None)


class HtmlTable(Struct):
    name: str
    title: str
    columns: list[Heading]
    rows: list[tuple[list[Cell], str]]
    """Each with its sentence."""
    sorts_itself: bool = False
    note: str = ""
    links: list[tuple[str, str]] = []
    foot: list[Cell] = []


class View(Struct):
    title: str
    warnings: list[str]
    sentences: list[str]
    submit_lines: list[str]
    charts: list[tuple[str, list[Drawing]]]
    tables: list[HtmlTable]
    notes: list[str]
    tables_come_first: bool
    particulars: dict[str, str]


def table_of(
    section: Section,
    rows: list[Row],
    selection: Selection,
    medium: Medium,
    link: Callable[[str, Row], str | None] = lambda *_: None,
) -> HtmlTable:
    headings = [
        Heading(key, section.shown[key] or key.replace("_", " ").capitalize(), section.unit(key).is_text)
        for key in section.useful_keys(section.shown, rows)
        if key != "time_line"  # Its bars of characters stand in for the chart in a terminal.
    ]
    sentence_keys = [key for key in section.shown if section.unit(key) is Unit.SENTENCE]

    def cell(key: str, row: Row) -> Cell:
        value, unit = row.get(key), section.unit(key)
        class_ = "text bars" if unit is Unit.BARS else "text" if unit.is_text else ""
        text, number = unit.spell(value, selection.zone), value if isinstance(value, int | float) else None
        # On paper a long name may break anywhere. A broken job id would read as another.
        class_ += " long" * (unit.is_text and len(text) > _LONGEST_UNBROKEN)
        return Cell(text, class_, number, None if value is None else link(key, row))

    cells = [
        (
            [cell(heading.key, row) for heading in headings],
            printable(spell([row.get(key) for key in sentence_keys], medium)),
        )
        for row in rows
    ]
    foot = [cell(own.key, section.foot)._replace(url=None) if own.key in section.foot else _BLANK for own in headings]
    return HtmlTable(section.name, section.title.partition(":")[0], headings, cells, foot=foot if section.foot else [])


def view_of(
    report: Report, selection: Selection, tables: list[HtmlTable], medium: Medium, *, has_charts: bool = True
) -> View:
    def spelt(parts: list[Words], *, are_caveats: bool) -> list[str]:
        return [text for part in parts if isinstance(part, Caveat) == are_caveats and (text := spell(part, medium))]

    return View(
        printable(report.marked_title),
        spelt(report.opening + report.notes, are_caveats=True),
        spelt([report.lead() if has_charts else None, *report.opening, *report.summary], are_caveats=False),
        report.submit_lines,
        [(chart.title, drawings_of(chart, selection)) for chart in report.charts()] if has_charts else [],
        tables,
        spelt(report.notes, are_caveats=False),
        report.tables_come_first,
        report.particulars,
    )


@cache
def templates(*other_folders: tuple[str, str]) -> Environment:
    loader = ChoiceLoader([PackageLoader(*folder) for folder in (*other_folders, (__package__, "."))])
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters["printable"] = printable
    return environment


def render(report: Report, selection: Selection, medium: Medium = Medium.COMMAND_LINE) -> str:
    """Return one page that needs no network. The report keeps its rows, for another renderer."""
    tables = []
    for section in report.tables:
        rest = iter(section.rows)
        rows = list(islice(rest, MAX_ROWS + 1))
        if not isinstance(section.rows, list):
            report.sections[report.sections.index(section)] = section.of(chain(rows, rest))
        if rows:
            tables.append(table := table_of(section, rows[:MAX_ROWS], selection, medium))
            table.sorts_itself = True
            table.note = f"Only the first {MAX_ROWS:,} rows are shown. CSV has all." if len(rows) > MAX_ROWS else ""
    return (
        templates()
        .get_template("page.html")
        .render(view=view_of(report, selection, tables, medium), version=__version__)
    )
