"""The size for a job's first try, where one that outgrows it runs again with its own request.

It is the size with the least expected cost. Every job ties up the size. One that outgrows it also ties up its
request, and has cost its owner and the pool a whole run.
"""

from collections.abc import Sequence
from math import ceil, inf, isqrt, log
from statistics import fmean, median
from typing import NamedTuple

from condormeter.model.units import MIB

LEAST_RUNS, MOST_RUNS = 5, 2000
STEP_BYTES = 128 * MIB
"""HTCondor rounds a request for memory up to this by default, so a finer size would free nothing."""
_RERUN_WEIGHT = 2
"""A rerun counts twice the slot that it takes: once for the pool, and once for its owner's delay."""
_PRIOR_TAIL, _PRIOR_RUNS = 0.05, 2
"""Until its runs show otherwise, a batch's next record is taken to exceed the last by a twentieth."""
OUT_OF_ROOM_SHARE = 0.02
"""If so many runs are stopped at their owner's request, that is too small already."""
_HEADROOM = 1.2
GROWTH = 1.5
"""A run that was stopped at its limit needed more, and nobody knows how much."""
_MARGINS = [1.02**power for power in range(1, 10)] + [_HEADROOM]
_WORTH_IT = 0.9
"""A size must be at most this share of the request."""
_MOST_RERUNS = 0.15
"""However much it would free, no size is taken that more of the past run time has outgrown."""
_RECENT_RUNS = 20


class Peak(NamedTuple):
    size_bytes: float
    """It is infinite for a run that was stopped at its owner's own request."""
    seconds: float


class Size(NamedTuple):
    size_bytes: int
    rerun_share: float
    """Expected, of the time."""


def bytes_to_request(peak_bytes: float, exceeded_limit_bytes: float = 0) -> int:
    """Return the size for a job that has no second try. No first try is given more."""
    return _rounded(max(peak_bytes * _HEADROOM, exceeded_limit_bytes * GROWTH))


def saved_byte_seconds(seconds: float, request_bytes: int, size_bytes: int, *, has_outgrown: bool) -> float:
    """Return what a size frees of one run. A lost try counts as a whole run, since nobody knows when the peak came."""
    return seconds * ((0 if has_outgrown else request_bytes) - size_bytes)


def best_size(peaks: Sequence[Peak], request_bytes: int, cores_bytes: float) -> Size | None:
    """Return the size for the next jobs, or None if none is worth it. The peaks are in order of time.

    `cores_bytes` is what a job's cores and GPUs are worth, in bytes.
    """
    peaks = peaks[-MOST_RUNS:]
    if sum(peak.size_bytes == inf for peak in peaks) >= OUT_OF_ROOM_SHARE * len(peaks):
        return None
    size = _cheapest(peaks, request_bytes, cores_bytes)
    recent = [peak.size_bytes for peak in peaks[-_RECENT_RUNS:]]
    # The latest runs of a batch that grows would be outvoted by its past.
    if size and sum(peak > size.size_bytes for peak in recent) > max(1, 4 * size.rerun_share * len(recent)):
        size = _cheapest(peaks[-_RECENT_RUNS:], request_bytes, cores_bytes)
    if size and (growth := _growth(recent)) > 1:
        most_bytes = bytes_to_request(max(peak.size_bytes for peak in peaks if peak.size_bytes < inf))
        # A size is rounded up, so it may have room already for twice the rise.
        fitting_bytes = max((peak for peak in recent if peak <= size.size_bytes), default=inf)
        if fitting_bytes * growth**2 > size.size_bytes:
            size = size._replace(size_bytes=min(most_bytes, _rounded(size.size_bytes * growth)))
    return size if size and size.size_bytes <= _WORTH_IT * request_bytes else None


def _growth(recent: Sequence[float]) -> float:
    """Return the rise from the earlier half to the later, if all of the later lie above the earlier's median."""
    earlier, later = recent[: len(recent) // 2], recent[len(recent) // 2 :]
    is_rising = len(recent) == _RECENT_RUNS and min(later) > median(earlier) and max(recent) < inf
    return median(later) / median(earlier) if is_rising else 1


def _cheapest(peaks: Sequence[Peak], request_bytes: int, cores_bytes: float) -> Size | None:
    known = sorted(peak.size_bytes for peak in peaks if peak.size_bytes < inf)
    if len(known) < LEAST_RUNS:
        return None
    # A short run counts as an average one, as it is its owner's delay that makes a rerun dear.
    mean_seconds = fmean(peak.seconds for peak in peaks) or 1
    weighed = sorted((peak.size_bytes, max(peak.seconds, mean_seconds)) for peak in peaks)
    total_seconds, tail = sum(seconds for _, seconds in weighed), _tail(known)
    unseen = 1 / (len(peaks) + 1)  # The chance that the next run beats all of these.
    sizes, above_seconds, weighed = [], total_seconds, weighed[::-1]
    for size_bytes in sorted({*map(_rounded, known), *(_rounded(known[-1] * margin) for margin in _MARGINS)}):
        while weighed and weighed[-1][0] <= size_bytes:
            above_seconds -= weighed.pop()[1]
        beyond = min(1, known[-1] / size_bytes) ** (1 / tail)
        if (seen := max(0, above_seconds) / total_seconds) <= _MOST_RERUNS:
            sizes.append(Size(size_bytes, (1 - unseen) * seen + unseen * beyond))

    def cost(size: Size) -> float:
        return size.size_bytes + size.rerun_share * _RERUN_WEIGHT * (request_bytes + cores_bytes)

    best = min(sizes, key=cost, default=None)
    return best if best and cost(best) < request_bytes else None


def _tail(ascending: Sequence[float]) -> float:
    """Estimate the logarithm by which a record exceeds the one before, as Hill does for a Pareto tail."""
    count = min(len(ascending) - 1, max(2, isqrt(len(ascending))))
    excess = sum(log(peak / ascending[-count - 1]) for peak in ascending[-count:])
    return (excess + _PRIOR_RUNS * _PRIOR_TAIL) / (count + _PRIOR_RUNS)


def _rounded(size_bytes: float) -> int:
    return max(1, ceil(size_bytes / STEP_BYTES)) * STEP_BYTES
