"""The dates of event logs and of dagman.out, which often lack the year and nearly always the time zone."""

import re
from collections.abc import Iterable
from datetime import date, datetime, tzinfo
from functools import lru_cache

from tzlocal import get_localzone

from condormeter.sources.files.input_file import Assumption, LogOptions

DATE = r"(?:\d{4}[-/]\d\d[-/]\d\d|\d\d?/\d\d?(?:/\d{2,4})?)[ T]+\d\d?:\d\d:\d\d(?:\.\d+)?(?:Z|[-+]\d\d:?\d\d)?"
_PARTS = re.compile(r"(\d+)[-/](\d+)(?:[-/](\d+))?[ T]+(\d+):(\d+):(\d+)(?:\.\d+)?(.*)")
_LEAP_YEAR = 2000
_DISORDER_DAYS = 2


def lacks_year(text: str) -> bool:
    return text.count("/") == 1


class LogClock:
    """Turns a log's dates, given in order, into Unix times."""

    def __init__(self, options: LogOptions) -> None:
        self.options = options
        self.zone: tzinfo = options.timezone or get_localzone()
        self.year = self._first_year = options.year or _LEAP_YEAR
        self._day_of_year: int | None = None
        self._last_text, self.last_time = "", 0
        self.zone_name = ""
        """In which the last date was read. It is empty if that named its own."""
        self._has_guessed_zone = self._has_guessed_year = False

    def guess_first_year(self, dates: Iterable[str], modified_time: float) -> None:
        """Choose the latest year that leaves no event after the file's last change."""
        last = None
        for text in filter(lacks_year, dates):
            try:
                month, day = map(int, re.split("[/ T]", text)[:2])
                self._pass(month, day)
            except ValueError:
                continue
            last = month, day
        latest = datetime.fromtimestamp(modified_time, self.zone)
        last_year = latest.year - (last is not None and last > (latest.month, latest.day))
        self.year = self._first_year = last_year - (self.year - self._first_year)
        self._day_of_year, self._has_guessed_year = None, True

    def time(self, text: str) -> int:
        """Read a date. Raise ValueError for one that does not exist."""
        if text == self._last_text:
            return self.last_time
        if (parts := _PARTS.fullmatch(text)) is None:
            raise ValueError(text)
        first, second, third, hour, minute, seconds, suffix = parts.groups()
        if len(first) == 4:
            year, month, day = int(first), int(second), int(third)
        else:
            month, day = int(first), int(second)
            year = self._pass(month, day) if third is None else int(third) + (2000 if len(third) == 2 else 0)
        if not (1970 < year < 2200 and int(minute) < 60 and int(seconds) < 62):
            raise ValueError(text)
        self.zone_name = "" if suffix else str(self.zone)
        self._has_guessed_zone |= not suffix and self.options.timezone is None
        early, late = _hour_starts(year, month, day, int(hour), suffix or self.zone)
        past_seconds = int(minute) * 60 + int(seconds)
        early, late = early + past_seconds, late + past_seconds
        # When summer time ends an hour comes twice, and the order of the events tells which.
        self._last_text, self.last_time = text, late if early < late and early < self.last_time - 60 else early
        return self.last_time

    def assumptions(self) -> list[Assumption]:
        found = []
        if self._has_guessed_zone:
            found.append(Assumption(f"Log times were read in this machine's zone, {self.zone}; see --log-timezone."))
        if self._has_guessed_year:
            found.append(Assumption(f"A log without years was taken to begin in {self._first_year}; see --log-year."))
        return found

    def _pass(self, month: int, day: int) -> int:
        """Return the year, which turns when the dates fall back."""
        day_of_year = date(_LEAP_YEAR, month, day).timetuple().tm_yday
        if self._day_of_year is not None:
            if day_of_year < self._day_of_year - _DISORDER_DAYS:
                self.year += 1
            elif day_of_year > self._day_of_year + 365 - _DISORDER_DAYS:
                self.year -= 1
        self._day_of_year = day_of_year
        return self.year


@lru_cache(maxsize=64)
def _hour_starts(year: int, month: int, day: int, hour: int, zone_or_offset: tzinfo | str) -> tuple[int, ...]:
    zone = datetime.strptime(zone_or_offset, "%z").tzinfo if isinstance(zone_or_offset, str) else zone_or_offset
    return tuple(int(datetime(year, month, day, hour, tzinfo=zone, fold=fold).timestamp()) for fold in (0, 1))
