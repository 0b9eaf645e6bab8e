"""A report as CSV or JSON. Rows stream through, so that millions take no memory."""

import csv
import json
from collections.abc import Iterator
from typing import Any, TextIO

from condormeter.reports.columns import Unit
from condormeter.reports.report import Report, Section
from condormeter.text import iso_time, printable, spell

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def exported_section(report: Report, section: Section, format: str) -> Section:
    """Make each row say what CSV and JSON have no notes for: whether a bill is complete, and what a CSV file covers."""
    mark = {"completeness": spell(report.shortfalls) or "Complete"} if report.is_bill else {}
    has_money, covers = Unit.MONEY in section.columns.values(), report.covers if format == "csv" else {}
    mark |= {
        key: text for key, text in covers.items() if key not in section.columns and (has_money or key != "currency")
    }
    if not mark:
        return section
    # One without rows must not pass for a bill of nothing.
    rows = [row | mark for row in section.rows] or ([mark] if report.is_statement and report.shortfalls else [])
    return section.of(rows, columns=section.columns | dict.fromkeys(mark, Unit.SENTENCE))


def write_json(section: Section, out: TextIO) -> None:
    separator = "[\n"
    for values in _exported(section):
        out.write(separator + json.dumps(dict(zip(section.columns, values, strict=True))))
        separator = ",\n"
    out.write("[]\n" if separator == "[\n" else "\n]\n")


def write_csv(section: Section, out: TextIO) -> None:
    def inert(text: str) -> str:
        # A spreadsheet would run a job owner's text as a formula.
        return f"'{printable(text)}" if text.lstrip(" ").startswith(_FORMULA_STARTS) else printable(text)

    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(section.columns)
    writer.writerows(
        [inert(value) if type(value) is str else value for value in values] for values in _exported(section)
    )


def _exported(section: Section) -> Iterator[list[Any]]:
    times, sentences = (
        [place for place, own in enumerate(section.columns.values()) if own is unit]
        for unit in (Unit.TIME, Unit.SENTENCE)
    )
    for row in section.rows:
        values: list[Any] = list(map(row.get, section.columns))
        for index in times:
            if type(values[index]) is int:
                values[index] = iso_time(values[index])
        for index in sentences:
            values[index] = values[index] and spell(values[index])
        yield values


WRITERS = {"json": write_json, "csv": write_csv}
