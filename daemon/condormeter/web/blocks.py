"""A report as a part of a page: its sentences, its charts, and tables that can be sorted, paged and downloaded."""

from functools import partial
from itertools import islice

from msgspec import Struct

from condormeter.ledger.names import Found
from condormeter.reports.question import Question
from condormeter.reports.render.html import HtmlTable, View, table_of, view_of
from condormeter.reports.report import CaveatKind, Order, Report, Row, Section
from condormeter.reports.selection import Selection
from condormeter.text import Medium
from condormeter.web.addresses import PageQuery, download, link, url
from condormeter.web.session import QUESTIONS, Session

PAGE_ROWS, _BRIEF_ROWS = 50, 10


class Block(Struct):
    heading: str
    view: View
    empty_text: str
    report: Report


class Page(Struct):
    name: str
    title: str
    query: PageQuery
    blocks: list[Block] = []
    links: list[tuple[str, str]] = []
    lead: list[str] = []
    """The answer to its reader's first question."""
    charts: View | None = None
    meters: list[Row] = []
    queue: Row = {}
    warnings: list[str] = []
    notes: list[str] = []
    found: list[tuple[Found, str]] | None = None
    age: str = ""
    """Of its data."""
    faulty_field: str | None = None
    is_missing: bool = False


def asked_for(name: str, query: PageQuery) -> PageQuery:
    """A page about the present keeps a period in its address only to hand it on."""
    return query if QUESTIONS[name].has_period else query | {"since": None, "until": None}


def block_of(session: Session, name: str, query: PageQuery, heading: str = "", *, has_charts: bool = False) -> Block:
    """With a heading, it has only the first rows of the report's first table."""
    question, is_whole = QUESTIONS[name](**asked_for(name, query)), not heading
    size = PAGE_ROWS if is_whole else _BRIEF_ROWS
    report, selection = session.report(question, is_for_a_page=True, top=size + 1)
    chosen = report.section(question.section)
    tables = [
        _table(name, query, section, selection, size, question if section.name == chosen.name else None)
        for section in report.tables
        if is_whole or section.name == chosen.name
    ]
    if not (question.has_period or is_whole):  # Another block has said it, for the page's period.
        report.notes = [note for note in report.notes if getattr(note, "kind", None) is not CaveatKind.LEFT_OUT]
    has_charts = has_charts or (is_whole and not question.offset)
    view = view_of(report, selection, [table for table in tables if table.rows], Medium.PAGE, has_charts=has_charts)
    empty = "" if view.tables or view.sentences else question.when_empty
    view.notes = [line for line in view.notes if is_whole and line != empty]
    return Block(heading, view, "There are not so many rows." if empty and question.offset else empty, report)


def _table(
    name: str, query: PageQuery, section: Section, selection: Selection, size: int, chosen: Question | None
) -> HtmlTable:
    rows = list(islice(section.rows, size + 1))
    table = table_of(section, rows[:size], selection, Medium.PAGE, partial(link, name, query))
    own = query | {"section": section.name, "sort": chosen.sort if chosen else None, "offset": None}
    order = chosen.order if chosen else Order()
    for column in table.columns:
        if column.key in section.columns and (rows[1:] or order.offset):
            is_descending = not column.is_text
            if column.key == order.key:
                is_descending = not order.is_descending(section)
                column.order = "ascending" if is_descending else "descending"
            column.url = url(name, own, sort=f"{column.key}:{'desc' if is_descending else 'asc'}")
    if order.offset:
        table.links.append(("Previous", url(name, own, offset=max(0, order.offset - size))))
    if len(rows) > size:
        is_whole = size == PAGE_ROWS
        table.links.append(
            ("Next", url(name, own, offset=order.offset + size)) if is_whole else ("See all", url(name, own))
        )
    if size == PAGE_ROWS and table.links:
        table.note = f"Rows {order.offset + 1:,} to {order.offset + len(table.rows):,}."
    table.links.append(("CSV", download(name, asked_for(name, own), format="csv")))
    return table
