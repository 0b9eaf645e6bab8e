"""A run's CPU and memory over time, as a few points. Between two of them, the run behaved about the same."""

import sys
from collections.abc import Iterable
from itertools import pairwise
from math import isnan, nan
from struct import Struct
from typing import NamedTuple

from condormeter.model.facts import Run
from condormeter.model.units import MIB

MOST_SERIES_POINTS = 16
_PACKING = Struct("<3f")
_SAME_SHARE = 0.1
_CLOCK_ERROR_SECONDS = 2
_LEAST_STRETCH_SHARE = 0.02
"""A shorter stretch does not tell how many cores a run needs."""
_BUSY_CORES, _QUIET_SHARE = 0.5, 0.2
"""A quiet stretch uses less than this share of what the busiest does."""


class Point(NamedTuple):
    """What a run had used after executing for so long. An event log has no CPU time before the run's end."""

    seconds: float
    cpu_seconds: float = nan
    memory_mib: float = nan
    """The peak so far."""


class UsageStretch(NamedTuple):
    first_seconds: float
    last_seconds: float
    used_cores: float | None
    memory_bytes: int | None


_ORIGIN = Point(0, 0, 0)


def point_at(seconds: float, cpu_seconds: float | None, memory_bytes: int | None) -> Point:
    return Point(seconds, nan if cpu_seconds is None else cpu_seconds, memory_bytes / MIB if memory_bytes else nan)


def unpacked(series: bytes | None) -> list[Point]:
    return list(map(Point._make, _PACKING.iter_unpack(series or b"")))


def packed(points: Iterable[Point]) -> bytes | None:
    """Pack points in order of time. If they are too many, those go that the line through their neighbours explains."""
    kept = sorted({point.seconds: point for point in points if point.seconds > 0}.values())
    kept = kept[:: -(len(kept) // (8 * MOST_SERIES_POINTS) + 1)][::-1]  # What follows takes the square of their number.
    while len(kept) > MOST_SERIES_POINTS:
        del kept[min(range(1, len(kept) - 1), key=lambda place: _bend(kept, place))]
    return b"".join(_PACKING.pack(*point) for point in kept) or None


def with_turn(series: bytes | None, before: Point, now: Point) -> bytes | None:
    """Add the sample before this one, if it is the first or if the run has changed its ways since."""
    if not series:
        return _PACKING.pack(*before)
    last = Point._make(_PACKING.unpack_from(series, -_PACKING.size))
    if before.seconds <= last.seconds or now.seconds <= before.seconds:
        return series
    usual_cores, seconds = _used_cores(last, before), now.seconds - before.seconds
    surprise_seconds = abs(now.cpu_seconds - before.cpu_seconds - usual_cores * seconds) - _CLOCK_ERROR_SECONDS
    has_grown = now.memory_mib > (1 + _SAME_SHARE) * last.memory_mib
    is_turn = has_grown or surprise_seconds > _SAME_SHARE * max(_BUSY_CORES, usual_cores) * seconds
    return packed([*unpacked(series), before]) if is_turn else series


def stretches_of(run: Run) -> list[UsageStretch]:
    points = unpacked(run.series)
    return [
        UsageStretch(
            first.seconds,
            last.seconds,
            None if isnan(cores := _used_cores(first, last)) or len(points) < 2 else max(0, cores),
            # A log rounds memory up, and no peak on the way is above the run's.
            None if isnan(last.memory_mib) else min(round(last.memory_mib * MIB), run.memory_bytes or sys.maxsize),
        )
        for first, last in pairwise([_ORIGIN, *points])
    ]


def end_series(run: Run) -> None:
    """Add an ended run's own totals as its last point."""
    if run.series and run.executing_seconds and run.executing_core_seconds == run.executing_seconds * (run.cores or 0):
        # The run's end and its samples are by different clocks, so a very short last stretch would be noise.
        least_seconds = run.executing_seconds * (1 - _LEAST_STRETCH_SHARE) - _CLOCK_ERROR_SECONDS
        earlier = (point for point in unpacked(run.series) if point.seconds < least_seconds)
        run.series = packed([*earlier, point_at(run.executing_seconds, run.cpu_seconds, run.memory_bytes)])


def measure_phases(run: Run) -> None:
    """Set what the diagnosis needs of a run's series: its busiest stretch, and the time of its quiet ones."""
    if not run.series:
        return
    stretches = stretches_of(run)
    known = [(last - first, cores) for first, last, cores, _ in stretches if cores is not None]
    least_seconds = _LEAST_STRETCH_SHARE * stretches[-1].last_seconds
    surely_used = (
        (cores * seconds - _CLOCK_ERROR_SECONDS) / (seconds + _CLOCK_ERROR_SECONDS)
        for seconds, cores in known
        if seconds >= least_seconds
    )
    if (peak := max(surely_used, default=0)) >= _BUSY_CORES:
        run.peak_used_cores = peak
        run.quiet_seconds = sum(seconds for seconds, cores in known if is_quiet(cores, peak))


def is_quiet(used_cores: float, peak_used_cores: float) -> bool:
    return used_cores < _QUIET_SHARE * peak_used_cores


def _used_cores(first: Point, last: Point) -> float:
    return (last.cpu_seconds - first.cpu_seconds) / (last.seconds - first.seconds or nan)


def _bend(points: list[Point], place: int) -> float:
    """Return the area that leaving a point out would change, in shares of the run's CPU time and memory."""
    (before, point, after), last = points[place - 1 : place + 2], points[-1]
    areas = (
        abs(
            (point[axis] - before[axis]) * (after.seconds - before.seconds)
            - (after[axis] - before[axis]) * (point.seconds - before.seconds)
        )
        / (last[axis] if last[axis] > 0 else 1)
        for axis in (1, 2)
    )
    return sum(area for area in areas if not isnan(area))
