"""Times and foreign text, as people read them."""

import time


def iso_time(unix_time: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(unix_time))


def counted(number: float, noun: str) -> str:
    return f"{number:,.10g} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    """As condor_q shows it: 1+02:03:04, without the days if there are none."""
    days, rest = divmod(round(seconds), 86_400)
    return f"{f'{days}+' if days else ''}{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"


def duration_unit(longest_seconds: float) -> tuple[str, int]:
    """A unit for an axis, and its seconds."""
    return ("hours", 3600) if longest_seconds > 10_800 else ("minutes", 60) if longest_seconds > 180 else ("seconds", 1)


def printable(text: str) -> str:
    """A job owner's text must not move a terminal's cursor."""
    return text if text.isprintable() else "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
