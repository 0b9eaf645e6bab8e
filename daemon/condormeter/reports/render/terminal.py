"""A report as text. Rows stream through, so that millions take no memory."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TextIO

from rich.cells import cell_len

from condormeter.reports.columns import Unit, headings
from condormeter.reports.report import Report, Row, Section
from condormeter.reports.selection import Selection
from condormeter.text import Words, printable, spell

_MEASURED_ROWS = 2000
_WIDEST_NAME, _NARROWEST_NAME, _USUAL_NAME = 60, 8, 20
_GAP, _INDENT = "  ", "    "


class Terminal:
    def __init__(self, selection: Selection, out: TextIO, width: int | None) -> None:
        """Without a width, nothing is dropped or wrapped."""
        self.selection, self.out, self.width = selection, out, width
        self._dropped: dict[str, None] = {}

    def write(self, report: Report, only: Section | None) -> None:
        self._paragraphs([report.marked_title], gap="")
        self._paragraphs(report.opening)
        self._paragraphs([f"{label}: {', '.join(text.splitlines())}" for label, text in report.particulars.items()])
        if report.submit_lines:
            self.out.write("\nIn the submit file:\n" + "".join(f"{_INDENT}{line}\n" for line in report.submit_lines))
        for section in [only] if only else report.tables:
            self.out.write(f"\n{section.title}\n" if section.title else "\n")
            if only or section.brief is None:
                self.out.writelines(self._table(section, section.rows))
                continue
            brief = section.brief(rows := list(section.rows))
            self.out.writelines(self._table(section, brief))
            if len(rows) > len(brief):
                self._paragraphs([f"(--section {section.name} shows all {len(rows):,})"], gap="")
        self._paragraphs(report.summary)
        dropped = f"No room for {', '.join(self._dropped)}: widen the terminal, or add --format csv."
        self._paragraphs([*report.notes, dropped] if self._dropped else report.notes)

    def _paragraphs(self, paragraphs: Sequence[Words], gap: str = "\n") -> None:
        if texts := list(filter(None, map(spell, paragraphs))):
            self.out.write(gap + "".join(line for text in texts for line in self._wrapped(text)))

    def _wrapped(self, text: str, indent: str = "") -> list[str]:
        text = printable(text)
        if self.width is None:
            return [f"{indent}{text}\n"]
        # Wide characters take two cells each, which textwrap does not know.
        width = self.width if cell_len(text) == len(text) else self.width // 2
        lines = textwrap.wrap(text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
        return [f"{line}\n" for line in lines]

    def _table(self, section: Section, all_rows: Iterable[Row]) -> Iterator[str]:
        rows = iter(all_rows)
        shown = section.shown or headings(",".join(section.columns))
        if not (first_rows := list(islice(rows, _MEASURED_ROWS))):
            yield "(none)\n"
            return
        units = {key: section.unit(key) for key in shown}
        sentences = [key for key, unit in units.items() if unit is Unit.SENTENCE]
        is_whole = len(first_rows) < _MEASURED_ROWS
        keys = section.useful_keys(shown, first_rows) if is_whole else [key for key in shown if key not in sentences]
        names = {key for key in keys if units[key].is_text}

        def cell(key: str, row: Row) -> str:
            return units[key].spell(row.get(key), self.selection.zone)

        widths = {
            key: min(_WIDEST_NAME, max(len(shown[key]), *(cell_len(cell(key, row)) for row in first_rows)))
            for key in keys
        }
        self._fit(widths, {key for key in keys if units[key] is Unit.NAME}, section.spare.split(), shown)

        def line(texts: Iterable[str]) -> str:
            # A number that lacks digits is a wrong one, so only names are ever cut.
            cells = (
                _name(text, widths[key]) if key in names else text.rjust(widths[key])
                for key, text in zip(widths, texts, strict=True)
            )
            return _GAP.join(cells).rstrip() + "\n"

        yield line(shown[key] for key in widths)
        for row in chain(first_rows, rows):
            yield line(cell(key, row) for key in widths)
            for sentence in filter(None, (spell(row.get(key)) for key in sentences)):
                yield from self._wrapped(sentence, _INDENT)

    def _fit(self, widths: dict[str, int], names: set[str], spare: Iterable[str], shown: dict[str, str]) -> None:
        """Fit the width: shorten long names first, then drop spare columns, and only then the rest."""

        def excess() -> int:
            return 0 if self.width is None else sum(widths.values()) + len(_GAP) * (len(widths) - 1) - self.width

        def shorten(least: int) -> None:
            while excess() > 0 and (
                long := [key for key in widths if key in names and widths[key] > max(least, len(shown[key]))]
            ):
                widths[max(long, key=widths.__getitem__)] -= 1

        def drop(keys: Iterable[str]) -> None:
            for key in keys:
                if excess() > 0 and widths.pop(key, None) is not None and shown[key]:
                    self._dropped[shown[key]] = None

        shorten(_USUAL_NAME)
        drop(spare)
        shorten(_NARROWEST_NAME)
        drop(list(widths)[:0:-1])


def _name(text: str, width: int) -> str:
    """Shorten a name in the middle, since names differ at their ends."""
    kept = min(len(text), width)
    shortened = text
    while cell_len(shortened) > width:
        kept -= 1
        shortened = f"{text[: (kept + 1) // 2]}…{text[len(text) - kept // 2 :]}"
    return shortened + " " * (width - cell_len(shortened))
