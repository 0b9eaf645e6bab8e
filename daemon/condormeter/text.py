"""Times and foreign text, as people read them."""

import time
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple, Protocol, TypeAlias


def iso_time(unix_time: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(unix_time))


def counted(number: float, noun: str) -> str:
    return f"{number:,.10g} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def duration(seconds: float) -> str:
    """Spell a duration as condor_q does: 1+02:03:04, without the days if there are none."""
    days, rest = divmod(round(seconds), 86_400)
    return f"{f'{days}+' if days else ''}{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"


def size(size_bytes: float) -> str:
    return scaled(size_bytes, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"), 1024)


def energy(wh: float) -> str:
    return scaled(wh, ("Wh", "kWh", "MWh", "GWh"), 1000)


def scaled(amount: float, units: Sequence[str], step: int) -> str:
    """Spell an amount in the largest unit that leaves a whole part, with two or three digits that matter."""
    power = next((power for power in range(len(units) - 1) if abs(amount) < 999.5 * step**power), len(units) - 1)
    amount /= step**power
    digits = 0 if abs(amount) >= 99.95 else 1 if abs(amount) >= 0.995 else 2
    return f"{amount:,.{digits}f}".removesuffix("." + "0" * digits) + f" {units[power]}"


def duration_unit(longest_seconds: float) -> tuple[str, int]:
    """Return a unit for an axis, and its seconds."""
    return ("hours", 3600) if longest_seconds > 10_800 else ("minutes", 60) if longest_seconds > 180 else ("seconds", 1)


def printable(text: str) -> str:
    """Escape control characters, since a job owner's text must not move a terminal's cursor."""
    return (
        text
        if text.isprintable()
        else "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
    )


class Medium(Enum):
    COMMAND_LINE = "command_line"
    PAGE = "page"


class Hint(NamedTuple):
    """What to do next, which depends on where it is read."""

    command_line: str = ""
    page: str = ""


class Worded(Protocol):
    def words(self) -> "Words": ...


Words: TypeAlias = "str | Hint | Worded | Sequence[Words] | None"
"""Sentences, or values that can give some. A renderer spells them out for its medium."""


def spell(words: Words, medium: Medium = Medium.COMMAND_LINE) -> str:
    if words is None or isinstance(words, str):
        return words or ""
    if isinstance(words, Hint):
        return words.command_line if medium is Medium.COMMAND_LINE else words.page
    if isinstance(words, Sequence):
        return " ".join(filter(None, (spell(part, medium) for part in words)))
    return spell(words.words(), medium)


def quantity(amount: float) -> str:
    """Spell hours and the like, with more decimals the fewer they are."""
    return f"{amount:,.{0 if abs(amount) >= 100 or not amount else 1 if abs(amount) >= 1 else 3}f}"
