"""Ads in files, and how those in JSON or XML are read: the output of HTCondor's tools, and event logs."""

import json
import re
from collections.abc import Iterator

import classad2
from msgspec import Struct

from condormeter.sources.ad_values import Values, shortened_json, shortened_xml
from condormeter.sources.files.input_file import LIMIT, MAX_RECORD_CHARACTERS, BrokenFileError, Fault, InputFile

_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")
_NEXT_OBJECT = re.compile(r"\n\s?\{|\}\s*,\s*(?=\{)")
_ESCAPE = re.compile(r"(?:\\u(?!00[0-7])[0-9a-fA-F]{4})+|\\\\")
_XML_TAGS = re.compile(r"</?c>")
TOO_LONG = f"a record is longer than the limit of {LIMIT}"


class FileAd(Struct):
    line: int
    ad: classad2.ClassAd
    banner: str | None = None
    values: Values | None = None
    """If they are known already."""


def _unescape(found: re.Match[str]) -> str:
    """Undo an escape beyond ASCII, which Python and jq -a write and HTCondor's parser garbles."""
    return found[0] if found[0][1] == "\\" else str(json.loads(f'"{found[0]}"')).encode(errors="replace").decode()


def read_json_ads(file: InputFile) -> Iterator[FileAd | Fault]:
    """Read one array, several in a row, or one object to a line."""
    decoder, lines = json.JSONDecoder(), file.lines()
    text, position, line_number, has_more = "", 0, 1, True
    while True:
        if has_more and len(text) - position < MAX_RECORD_CHARACTERS:
            pieces, size = [text[position:]], 0
            while size < MAX_RECORD_CHARACTERS and (has_more := (numbered := next(lines, None)) is not None):
                assert numbered is not None
                pieces.append(numbered[1])
                size += len(numbered[1])
            text, position = "".join(pieces), 0
        start = _BETWEEN_OBJECTS.match(text, position).end()  # type: ignore[union-attr]
        line_number += text.count("\n", position, start)
        if start == len(text):
            if not has_more:
                return
            position = start
            continue
        try:
            _, position = decoder.raw_decode(text, start)
            ad = classad2.parseNext(
                _ESCAPE.sub(_unescape, shortened_json(text[start:position])), classad2.ParserType.JSON
            )
        except (ValueError, RecursionError, classad2.ClassAdException):
            ad = None
        if ad:
            yield FileAd(line_number, ad)
        elif (following := _NEXT_OBJECT.search(text, start)) is not None:
            position = following.start() + 1
            yield Fault(file.name, line_number, "not a job ad in JSON; the record was left out")
        elif has_more:
            raise BrokenFileError(line_number, TOO_LONG)
        else:
            is_torn = not text.rstrip().endswith("]")
            yield Fault(
                file.name, line_number, f"the last record is {'incomplete' if is_torn else 'no job ad'}", is_torn
            )
            return
        line_number += text.count("\n", start, position)


def read_xml_ads(file: InputFile) -> Iterator[FileAd | Fault]:
    lines: list[str] = []
    first = size = depth = 0
    for number, line in file.lines():
        if line.startswith("<c>"):
            if lines:
                yield Fault(file.name, first, "the record is cut short, and was left out")
            lines, first, size, depth = [], number, 0, 0
        elif not lines:
            continue
        lines.append(line)
        if (size := size + len(line)) >= MAX_RECORD_CHARACTERS:
            raise BrokenFileError(first, TOO_LONG)
        depth += sum(1 if tag == "<c>" else -1 for tag in _XML_TAGS.findall(line))
        if depth <= 0:
            try:
                ad = classad2.parseNext(shortened_xml("".join(lines)), classad2.ParserType.XML)
            except (classad2.ClassAdException, ValueError):
                ad = None
            yield FileAd(first, ad) if ad else Fault(file.name, first, "not an ad or an event in XML; it was left out")
            lines = []
    if lines:
        yield Fault(file.name, first, "the last record is incomplete", is_torn_end=True)
