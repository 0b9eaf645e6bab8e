"""Which records a report covers, and how it divides time."""

import re
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta, tzinfo
from unicodedata import normalize
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from dateutil import parser
from dateutil.relativedelta import relativedelta

from condormeter.errors import CondormeterError, ParameterError
from condormeter.ledger.filters import Choices, Filter, dimension_name
from condormeter.model.units import END_OF_TIME

_AGO = re.compile(r"(\d{1,6}(?:\.\d+)?) ?([smhdwy])")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400, "y": 365 * 86_400}
_DAY_AND_MONTH = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.]\d{2,4}\b")
_STEPS = {"day": relativedelta(days=1), "week": relativedelta(weeks=1), "month": relativedelta(months=1)}


class Selection(Filter, frozen=True, kw_only=True):
    zone: ZoneInfo = ZoneInfo("UTC")
    reader: Choices = ()
    """The jobs that its reader may see, if not all. The pool's totals have others too, and must name none."""

    @property
    def chosen(self) -> str:
        """Its names, in words."""
        words = []
        for dimension, value in self.names:
            name = "" if dimension in ("owner", "group") else f"{dimension_name(dimension)} "
            has_more = dimension == "group" and self.has_subgroups
            words.append(f"{name}{value or 'none'}{' and its subgroups' if has_more else ''}")
        return (" in ".join(words) + (" (only the jobs that its reader may see)" if self.scope else "")).strip()

    @property
    def is_one_month(self) -> bool:
        last_time = min(self.until_time, self.since_time + 32 * _UNIT_SECONDS["d"])
        return self.edges("month", max(0, self.since_time - 1), last_time + 1)[1:-1] == self.period

    def file_name(self, kinds: Iterable[str]) -> str:
        """Return a name that tells a download from the others. It has only characters that are safe anywhere."""
        first = [self.local(self.since_time, "%Y-%m-%d")] if self.since_time else []
        last = ["to", self.local(self.until_time - 1, "%Y-%m-%d")] if self.until_time < END_OF_TIME else []
        period = [self.local(self.since_time, "%Y-%m")] if self.is_one_month else first + last
        parts = [*kinds, *(value[:40] for _, value in self.names), *period]
        plain = normalize("NFKD", "_".join(parts)).encode("ascii", "ignore").decode()
        return re.sub(r"[^\w.-]+", "-", plain)

    def local(self, unix_time: float, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
        return datetime.fromtimestamp(unix_time, self.zone).strftime(pattern)

    def days(self, first_time: int, stop_time: int) -> str:
        """Spell a period as its first and its last day."""
        return " to ".join(dict.fromkeys(self.local(time, "%Y-%m-%d") for time in (first_time, stop_time - 1)))

    def edges(self, unit: str, first_time: int, last_time: int) -> list[int]:
        """Return the calendar's minutes, hours, days, weeks or months between two times, cut off at both."""
        moment = datetime.fromtimestamp(first_time, self.zone).replace(minute=0, second=0)
        if step_seconds := {"minute": 60, "hour": 3600}.get(unit):
            inner = range(int(moment.timestamp()), last_time, step_seconds)
            return [first_time, *(edge for edge in inner if edge > first_time), last_time]
        moment = moment.replace(hour=0, day=1 if unit == "month" else moment.day)
        moment -= timedelta(days=moment.weekday() if unit == "week" else 0)
        edges = [first_time]
        while (edge := int((moment := moment + _STEPS[unit]).timestamp())) < last_time:
            edges.append(edge)
        return [*edges, last_time]


def fitting_unit(seconds: float) -> str:
    return "hour" if seconds <= 3 * 86_400 else "day" if seconds <= 100 * 86_400 else "month"


def parse_duration(text: str, parameter: str) -> float:
    if not (found := _AGO.fullmatch(text.strip().lower())):
        raise ParameterError(parameter, f"{text!r} is not a duration; write 90s, 90m, 12h, 3d or 2w")
    return float(found[1]) * _UNIT_SECONDS[found[2]]


def parse_time(text: str, now: datetime) -> int:
    """Read a time in the zone of `now`. A date means its first second, and a month its first day."""
    text = text.strip().lower()
    midnight = now.replace(hour=0, minute=0, second=0, microsecond=0)
    if named := {"now": now, "today": midnight, "yesterday": midnight - timedelta(days=1)}.get(text):
        return int(named.timestamp())
    if ago := _AGO.fullmatch(text):
        return max(0, int(now.timestamp() - float(ago[1]) * _UNIT_SECONDS[ago[2]]))
    if re.fullmatch(r"\d{9,10}", text):
        return int(text)
    if (both := _DAY_AND_MONTH.match(text)) and max(int(both[1]), int(both[2])) <= 12 and int(both[1]) != int(both[2]):
        raise CondormeterError(f"{text!r} is ambiguous, as either number may be the month; write it as YYYY-MM-DD")
    try:
        if not re.search(r"\d{4}", text) and not both:
            raise ValueError(text)
        moment = parser.parse(text.upper(), default=midnight.replace(month=1, day=1), tzinfos=_known_offset(now))
        return min(END_OF_TIME, max(0, int(moment.timestamp())))
    except (ValueError, OverflowError):
        raise CondormeterError(
            f"{text!r} is not a time; write 2026-11-03, 2026-11-03T14:00, 2026-11, yesterday, 12h or 30d"
        ) from None


def _known_offset(now: datetime) -> Callable[[str | None, int | None], tzinfo | int | None]:
    def resolve(name: str | None, offset_seconds: int | None) -> tzinfo | int | None:
        if name and offset_seconds is None:
            raise ValueError(name)  # Abbreviations such as CST name several zones.
        return now.tzinfo if offset_seconds is None else offset_seconds

    return resolve


def find_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        if spelt := next(
            (zone for zone in available_timezones() if zone.lower() == name.strip().lower()),
            None,
        ):
            return ZoneInfo(spelt)
        raise CondormeterError(f"there is no time zone {name!r}; write it as in Europe/Berlin or UTC") from None


def parse_period(since: str | None, until: str | None, zone: ZoneInfo) -> tuple[int, int]:
    times, now = [0, END_OF_TIME], datetime.now(zone)
    for place, (name, text) in enumerate((("since", since), ("until", until))):
        try:
            times[place] = parse_time(text, now) if text else times[place]
        except CondormeterError as error:
            raise ParameterError(name, error.words) from None
    if times[0] >= times[1]:
        raise ParameterError(
            "until" if until else "since", "the period must end after it begins, and its end is not included"
        )
    return times[0], times[1]
