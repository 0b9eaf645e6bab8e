"""Amounts over time: the negotiator's quotas, means over equal steps, and a straight line through weekly means."""

from itertools import accumulate, pairwise
from math import sqrt
from statistics import fmean, linear_regression
from typing import Annotated

from msgspec import Struct

from condormeter.model.declaration import Fact, Metric

MIN_WEEKS = 8
_HOURS_PER_WEEK = 168
_WEEK_SECONDS = _HOURS_PER_WEEK * 3600
_HORIZON_WEEKS = 520


_FAIR_SHARE = Fact("ratio", "A submitter's share among those in the group with jobs", metric=Metric("fair_share_ratio"))
_PRIORITY = Fact("", "The effective priority; lower is better", metric=Metric("priority"))
_OWN_QUOTA = Fact("cores", "A group's quota, without its subgroups'", metric=Metric("quota_cores"))


class Share(Struct):
    quota_cores: Annotated[float | None, Fact("cores", "A group's quota, with its subgroups'")] = None
    requested_cores: Annotated[float | None, Fact("cores", "What a group's running and idle jobs ask for")] = None
    claimed_cores: Annotated[float | None, Fact("cores", "Slot weight claimed, by the negotiator's count")] = None
    fair_share: Annotated[float | None, _FAIR_SHARE] = None
    priority: Annotated[float | None, _PRIORITY] = None
    own_quota_cores: Annotated[float | None, _OWN_QUOTA] = None


class AccountShare(Struct):
    group: str | None
    owner: str | None
    """None for a group as a whole."""
    share: Share


class Steps:
    """An amount that rises and falls, as its means over equal periods. A long stretch costs no more to add."""

    def __init__(self, first_time: float, stop_time: float, periods: int) -> None:
        self.first_time, self.stop_time, self.width_seconds = first_time, stop_time, (stop_time - first_time) / periods
        self._changes = [0.0] * (periods + 2)

    def add(self, first_time: float, stop_time: float, amount: float) -> None:
        # This runs twice for each run of a report, and min and max would double its time.
        first = (first_time - self.first_time) / self.width_seconds if first_time > self.first_time else 0
        stop = ((stop_time if stop_time < self.stop_time else self.stop_time) - self.first_time) / self.width_seconds
        if first < stop:
            changes, index, last = self._changes, int(first), int(stop)
            changes[index] += amount * (index + 1 - first)
            changes[index + 1] += amount * (first - index)
            changes[last] -= amount * (last + 1 - stop)
            changes[last + 1] -= amount * (stop - last)

    @property
    def means(self) -> list[float]:
        return [round(level, 9) if level > 0 else 0.0 for level in accumulate(self._changes[:-2])]

    @property
    def edges(self) -> list[int]:
        return [round(self.first_time + index * self.width_seconds) for index in range(len(self._changes) - 1)]


class Trend(Struct):
    cores_per_week: float
    margin_cores_per_week: float
    """Half of the 95% confidence interval."""
    mean_cores: float
    middle_time: float

    @property
    def is_growing(self) -> bool:
        return self.cores_per_week - self.margin_cores_per_week > 1e-9

    def crossing_times(self, cores: float) -> list[int | None]:
        """Return the earliest, likeliest and latest time. None is beyond ten years."""
        slopes = [self.cores_per_week + sign * self.margin_cores_per_week for sign in (1, 0, -1)]
        weeks = sorted((cores - self.mean_cores) / slope for slope in slopes)
        return [
            round(self.middle_time + week * _WEEK_SECONDS) if abs(week) < _HORIZON_WEEKS else None for week in weeks
        ]


def fit_trend(hourly_cores: list[float], end_time: int) -> Trend | None:
    """Fit a line through whole weeks, so that weekends neither tilt it nor pass for uncertainty."""
    weeks = len(hourly_cores) // _HOURS_PER_WEEK
    if weeks < MIN_WEEKS:
        return None
    recent = hourly_cores[-weeks * _HOURS_PER_WEEK :]
    means = [fmean(recent[first : first + _HOURS_PER_WEEK]) for first in range(0, len(recent), _HOURS_PER_WEEK)]
    slope, intercept = linear_regression(range(weeks), means)
    residuals = [mean - intercept - slope * week for week, mean in enumerate(means)]
    squares = sum(residual**2 for residual in residuals)
    freedom = weeks - 2
    error = sqrt(squares / freedom * 12 / (weeks**3 - weeks))
    # Campaigns last for weeks, so neighbouring weeks are not independent evidence.
    likeness = max(0.0, sum(one * other for one, other in pairwise(residuals)) / squares) if squares else 0
    student_t = 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3
    margin = student_t * error * sqrt((1 + likeness) / (1 - likeness))
    return Trend(slope, margin, fmean(means), end_time - weeks * _WEEK_SECONDS / 2)
