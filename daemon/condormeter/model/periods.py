"""Periods of UTC."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from enum import IntEnum

from condormeter.model.units import round_down


class Level(IntEnum):
    """The length of a period, in seconds."""

    HALF_HOUR = 1800
    HOUR = 3600
    DAY = 86_400
    MONTH = 31 * 86_400

    def floor(self, time: int) -> int:
        if self is Level.MONTH:
            return int(datetime.fromtimestamp(time, UTC).replace(day=1, hour=0, minute=0, second=0).timestamp())
        return round_down(time, self.value)

    def ceiling(self, time: int) -> int:
        first_time = self.floor(time)
        return time if first_time == time else self.floor(first_time + self.value)

    def periods(self, first_time: int, stop_time: int) -> Iterator[tuple[int, int]]:
        """Yield the start and the stop of each period between two edges of this level."""
        while first_time < stop_time:
            yield first_time, (first_time := self.ceiling(first_time + 1))


Piece = tuple[int, int, int]
"""A level, a start and a stop. The level 0 stands for a stretch that no period of any level fits."""


def cover(first_time: int, stop_time: int, levels: Sequence[Level], stale_days: Sequence[int] = ()) -> Iterator[Piece]:
    """Cut a period into the fewest pieces of these levels, the finest first. No piece with a level has a stale day."""
    for day_time in stale_days[
        bisect_left(stale_days, Level.DAY.floor(first_time)) : bisect_left(stale_days, stop_time)
    ]:
        yield from cover(first_time, day_time, levels)
        yield 0, max(first_time, day_time), (first_time := min(stop_time, day_time + Level.DAY))
    if first_time >= stop_time:
        return
    if not levels:
        yield 0, first_time, stop_time
        return
    level, finer = levels[-1], levels[:-1]
    is_too_short = stop_time - first_time < level * 0.9
    if is_too_short or (inner_first := level.ceiling(first_time)) >= (inner_stop := level.floor(stop_time)):
        yield from cover(first_time, stop_time, finer)
        return
    yield from cover(first_time, inner_first, finer)
    yield level.value, inner_first, inner_stop
    yield from cover(inner_stop, stop_time, finer)
