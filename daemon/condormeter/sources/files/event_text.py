"""The events of a log in HTCondor's usual text form.

JobEventLog guesses the year and the zone, names no line, and passes over the resource table of an eviction. So events
are cut out and dated here, and their tables are read here. JobEventLog parses the rest, from a scratch file.
"""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import htcondor2

from condormeter.sources.ad_values import shortened_lines
from condormeter.sources.files.input_file import MAX_RECORD_CHARACTERS, BrokenFileError, Fault, InputFile
from condormeter.sources.files.job_logs import EVENT_CODES, EventCode, LoggedEvent
from condormeter.sources.files.log_dates import DATE, LogClock, lacks_year

HEADER = re.compile(rf"(\d{{3}}) \((-?\d{{1,10}})\.(-?\d{{1,10}})\.-?\d+\) +({DATE}) ")
_CHUNK_EVENTS = 1000
_MAX_ROW_CHARACTERS = 200
"""The numbers come first. After them, a row can list devices at any length."""
_TABLE_HEAD = re.compile(r"Partitionable Resources *(:.*)")
_TABLE_ROW = re.compile(r"\n[ \t]+(\w+)[^:\n]*(:.*)")
_TABLE_NAMES = {"Usage": "{}usage", "Request": "request{}", "Allocated": "{}"}
_MEMORY_USAGE = re.compile(r"\n\s*(\d{1,9})\s+-\s+MemoryUsage")
_READ_HERE = (EventCode.SUBMIT, EventCode.IMAGE_SIZE)
_WORD = re.compile(r"[^\s:]+")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")


def read_text_events(file: InputFile, clock: LogClock) -> Iterator[LoggedEvent | Fault]:
    first = next(filter(None, map(HEADER.match, file.head().splitlines())))
    if lacks_year(first[4]) and clock.options.year is None:
        with suppress(BrokenFileError):
            dates = (header[4] for _, line in file.lines() if (header := HEADER.match(line)))
            clock.guess_first_year(dates, file.path.stat().st_mtime)
    pieces = _cut(file, clock)
    with tempfile.TemporaryDirectory(prefix="condormeter-") as scratch:
        while chunk := list(islice(pieces, _CHUNK_EVENTS)):
            # Releases before 25 pass over the notes that 25 writes, so a submit event is read from its text.
            # So is an update of the memory, which is half of many a log.
            parsed = (event for event in chunk if isinstance(event, LoggedEvent) and event.code not in _READ_HERE)
            # Without its id and date, an event is often word for word an earlier one.
            texts = list({event.notes: None for event in parsed})
            bodies = dict(zip(texts, _parse(texts, Path(scratch, "events")), strict=True))
            tables = {text: _read_table(text) for text in texts}
            for event in chunk:
                if isinstance(event, Fault):
                    yield event
                elif event.code is EventCode.SUBMIT:
                    event.values = {"SubmitHost": event.notes.partition("\n")[0].partition("host: ")[2].strip()}
                    yield event
                elif event.code is EventCode.IMAGE_SIZE:
                    event.table = (
                        {"memoryusage": float(usage[1])} if (usage := _MEMORY_USAGE.search(event.notes)) else {}
                    )
                    yield event
                elif (values := bodies[event.notes]) is None:
                    yield Fault(file.name, event.line, "HTCondor's parser refuses this event; it was left out")
                else:
                    event.values, event.table = values, tables[event.notes]
                    yield event


def _read_table(text: str) -> dict[str, float]:
    table: dict[str, float] = {}
    if head := _TABLE_HEAD.search(text):
        for resource, cells in _TABLE_ROW.findall(text, head.end()):
            table |= _read_row(
                head[1][:_MAX_ROW_CHARACTERS], resource[:_MAX_ROW_CHARACTERS], cells[:_MAX_ROW_CHARACTERS]
            )
    return table


@lru_cache(maxsize=1000)
def _read_row(head: str, resource: str, cells: str) -> dict[str, float]:
    """Read a row of usage. Cells may be empty, and each number ends below the end of its heading."""
    headings, row = [(found.end(), found[0]) for found in _WORD.finditer(head)], {}
    numbers = [found for found in _WORD.finditer(cells.partition('"')[0]) if _NUMBER.fullmatch(found[0])][:3]
    for place, number in enumerate(numbers):
        # A full row needs no alignment, which an editor or a mail may have spoilt.
        is_full = len(numbers) == 3 and len(headings) >= 3
        _, heading = headings[place] if is_full else min(headings, key=lambda column: abs(column[0] - number.end()))
        if heading in _TABLE_NAMES:
            row[_TABLE_NAMES[heading].format(resource.lower())] = float(number[0])
    return row


def _cut(file: InputFile, clock: LogClock) -> Iterator[LoggedEvent | Fault]:
    header, body = None, [""]
    first = size = 0
    is_lost = False
    try:
        for number, line in file.lines():
            if line[0].isdigit() and (found := HEADER.match(line)):
                if header is not None:
                    yield Fault(file.name, first, "the event is cut short, and was left out")
                header, first, size, is_lost = found, number, 0, False
                title = line[found.end() :].rstrip()
                # The parser wants a space after "on host:", even if no host follows, and none after other titles.
                body = [f"{found[1]} (1.0.0) 2000-01-01 00:00:00 {title}{' ' if title.endswith(':') else ''}"]
            elif not (line := line.rstrip()):
                continue
            elif header is None:
                if not is_lost and line[0] != "#":
                    is_lost, first = True, number
                    yield Fault(
                        file.name,
                        number,
                        "not the start of an event",
                        is_torn_end=len(line) < 40 and line[:3].isdigit(),
                    )
            elif line != "...":
                body.append(line)
                if (size := size + len(line)) >= MAX_RECORD_CHARACTERS:
                    raise BrokenFileError(first, "an event is longer than the limit of 4 MiB")
            else:
                code, job_id = int(header[1]), (int(header[2]), int(header[3]))
                try:
                    time = clock.time(header[4])
                except ValueError:
                    yield Fault(
                        file.name, first, f"there is no date {header[4]}; dates are month first. See --log-year"
                    )
                else:
                    if code in EVENT_CODES:
                        yield LoggedEvent(first, EVENT_CODES[code], job_id, time, notes="\n".join(body))
                header = None
    except BrokenFileError as error:
        yield Fault(file.name, error.line, error.cause)
    else:
        if header is not None:
            yield Fault(file.name, first, "the last event is incomplete", is_torn_end=True)


def _parse(events: list[str], path: Path) -> Iterator[Mapping[str, Any] | None]:
    """Yield parsed events. After a bad one the parser starts afresh, as it may have read into the next."""
    while events:
        path.write_text("".join(f"{shortened_lines(event)}\n...\n" for event in events), encoding="utf-8")
        count = 0
        with suppress(htcondor2.HTCondorException, ValueError), htcondor2.JobEventLog(str(path)) as log:
            for values in islice(log.events(0), len(events)):
                yield values
                count += 1
        if count < len(events):
            yield None
        events = events[count + 1 :]
