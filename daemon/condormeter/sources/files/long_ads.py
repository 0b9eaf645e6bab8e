"""Ads with one attribute to a line: history, epoch history, per-job history, and the -long output of HTCondor's tools.

Most lines of a record are those of the records before it, and most of the rest are plain numbers. So each distinct line
is read once, and HTCondor's parser gets only those that are not plain.
"""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

import classad2

from condormeter.sources.ad_values import Values, disarmed, evaluate, is_expression, raw_values, shortened_lines
from condormeter.sources.files.ad_files import TOO_LONG, FileAd
from condormeter.sources.files.input_file import MAX_RECORD_CHARACTERS, BrokenFileError, Fault, InputFile

# The parser stops at a bad line without a word. If this attribute arrives, all before it was understood.
_SENTINEL = "CondormeterEndOfAd"
_OTHER_RECORD = re.compile(r"\*\*\* (?!EPOCH )[A-Z]+ ")
_PLAIN = re.compile(
    r'([A-Za-z_]\w*) = (?:(-?(?:0|[1-9]\d{0,17}))|(\d{1,9}\.\d{1,6})|"([^"\\\x00-\x1f]*)")', re.ASCII
).fullmatch
_WORD = re.compile(r"\w+")
_CACHED_CHARACTERS = 2**20
_MAX_SKIPPED_CHARACTERS = 16 * MAX_RECORD_CHARACTERS
_BANNER = re.compile(r"\n(\*.*)")
_BANNER_OR_BLANK = re.compile(r"\n(?![A-Z])(\*.*|[^\S\n]*(?=\n))")
_BAD = ".bad"
"""Stands for the attribute's name in a line that cannot be read. A blank line's is empty."""
_EXPRESSION = object()
"""Stands for a value that depends on other attributes."""


class _Lines(dict[str, tuple[str, Any]]):
    """The name, in lower case, and the value that each line gives."""

    def __init__(self) -> None:
        self.expression_names: set[str] = set()
        self._characters = 0

    def __missing__(self, line: str) -> tuple[str, Any]:
        if plain := _PLAIN(line):
            name, whole, decimal, text = plain.groups()
            entry = name.lower(), int(whole) if whole else float(decimal) if decimal else text
        elif not line.strip() or line[:3] == "-- ":  # condor_q's heading
            entry = "", None
        else:
            entry = self._parse(line)
        self._characters += len(line)
        if self._characters > _CACHED_CHARACTERS:
            self.clear()
            self._characters = 0
        self[line] = entry
        return entry

    def _parse(self, line: str) -> tuple[str, Any]:
        if (ad := _parse_text(line)) is None:
            return _BAD, None
        del ad[_SENTINEL]
        try:
            name, value = next(iter(raw_values(ad).items()), ("", None))  # A comment has neither.
        except (ValueError, RecursionError):
            return _BAD, None
        if is_expression(value) or isinstance(value, list | dict):
            self.expression_names.add(name.lower())
        return name.lower(), _EXPRESSION if is_expression(value) else value


class LongAdReader:
    def __init__(self, wanted: frozenset[str] = frozenset(), kept: Collection[str] | None = None) -> None:
        """The `wanted` attributes are evaluated. A job's ClassAd is cut down to `kept` and what those refer to."""
        self._wanted, self._kept, self._lines = wanted, kept, _Lines()

    def read(self, file: InputFile, *, has_banners: bool) -> Iterator[FileAd | Fault]:
        """Yield the records. Each ends at its banner or, in a file without banners, at a blank line."""
        split = (_BANNER if has_banners else _BANNER_OR_BLANK).split
        # A record's text begins with the end of the line before it, and `number` is that line's.
        rest, number, last_text = "\n", 0, ""
        skipped_characters = 0
        for block in file.blocks():
            *parts, rest = split(rest + block)
            for text, ending in zip(parts[::2], parts[1::2], strict=True):
                lines = shortened_lines(text).split("\n")
                if skipped_characters or len(text) > MAX_RECORD_CHARACTERS:
                    # One owner's huge ad must not cost the others their records.
                    yield Fault(file.name, number + len(lines), f"{TOO_LONG}, and was left out")
                    skipped_characters = 0
                elif not _OTHER_RECORD.match(ending) and (item := self._record(file, number, lines, ending.strip())):
                    yield item
                    last_text = text
                number += len(lines)
            if len(rest) > MAX_RECORD_CHARACTERS:
                skipped_characters += len(rest)
                rest, number = rest[-1], number + rest.count("\n", 0, -1)
            if skipped_characters > _MAX_SKIPPED_CHARACTERS:
                break
        if skipped_characters:
            raise BrokenFileError(number + 1, TOO_LONG)
        if item := self._record(file, number, shortened_lines(rest).split("\n"), None):
            is_cut, last_attribute = rest[-1] != "\n", last_text.rpartition("\n")[2].partition("=")[0]
            stops_early = is_cut and f"\n{last_attribute}" not in rest
            if has_banners or stops_early or (is_cut and isinstance(item, Fault)):
                item = Fault(file.name, number + 1, "the last record is incomplete", is_torn_end=True)
            yield item

    def _record(self, file: InputFile, number: int, lines: list[str], banner: str | None) -> FileAd | Fault | None:
        entries = list(map(self._lines.__getitem__, lines))
        values: Values = dict(entries)
        if len(values) == 1:
            return None
        first = next(place for place, (name, _) in enumerate(entries, number) if name)
        if len(values) < len(entries) and len({str(value) for name, value in entries if name == "globaljobid"}) > 1:
            return Fault(file.name, first, "two jobs run into each other here; a blank line or a banner must part them")
        if _BAD in values:
            bad_line = number + entries.index((_BAD, None))
            return Fault(file.name, bad_line, "not an attribute with a value; the record was left out")
        names = [name for name in self._lines.expression_names & self._wanted if values.get(name) is _EXPRESSION]
        if self._kept is None or values.get("mytype") in ("Machine", "Slot", "Scheduler", "Negotiator", "Collector"):
            ad = _parse_ad(_attribute_lines(lines, entries))
        else:
            kept = [*names, *(name for name in self._kept if name in values)]
            # Unless a name repeats, the values are in the order of the lines.
            line_names = values if len(values) == len(entries) else (name for name, _ in entries)
            ad = _parse_part(self._lines_for(kept, dict(zip(line_names, lines, strict=True))) if kept else "")
        for name in names:
            values[name] = evaluate(ad, _reference(name))
        return FileAd(first, ad, banner, values)

    def _lines_for(self, names: list[str], by_name: dict[str, str]) -> str:
        """Return the lines of those attributes, and of all that they refer to."""
        needed = []
        while names:
            if (line := by_name.pop(name := names.pop(), None)) is not None:
                needed.append(line.rstrip())
                if name in self._lines.expression_names:
                    names += _words(line)
        return "\n".join(needed)


def _attribute_lines(lines: list[str], entries: list[tuple[str, Any]]) -> str:
    return "\n".join(line for line, (name, _) in zip(lines, entries, strict=True) if name)


@lru_cache(maxsize=16)
def _words(line: str) -> frozenset[str]:
    """Return a line's words. Every attribute that it refers to is among them."""
    return frozenset(_WORD.findall(line.lower()))


def _parse_text(text: str) -> classad2.ClassAd | None:
    try:
        ad = classad2.parseNext(f"{text.rstrip()}\n{_SENTINEL} = true\n".lstrip("\n"), classad2.ParserType.Old)
    except (classad2.ClassAdException, ValueError):
        return None
    return ad if ad is not None and _SENTINEL in ad else None


def _parse_ad(readable_lines: str) -> classad2.ClassAd:
    return disarmed(_parse_text(readable_lines))


_parse_part = lru_cache(maxsize=16)(_parse_ad)
_reference = lru_cache(maxsize=None)(classad2.ExprTree)
