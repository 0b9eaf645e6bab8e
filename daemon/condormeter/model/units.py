"""Units, and arithmetic in which None means unknown."""

KIB = 2**10
MIB = 2**20
GIB = 2**30
NS_PER_SECOND = 10**9
SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = 86_400
END_OF_TIME = 2**33 + 1
"""Later than any time on record."""


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def product(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first * second


def total(first: float | None, second: float | None) -> float | None:
    """Return the sum of what is known."""
    return first if second is None else second if first is None else first + second


def to_bytes(amount: float | None, unit_bytes: int) -> int | None:
    return None if amount is None else round(amount * unit_bytes)


def round_down(time: int, step_seconds: int) -> int:
    return time // step_seconds * step_seconds


def nearest_rank(count: int, percent: int) -> int:
    """Return the index of a percentile among so many ascending values: the least that covers so many percent."""
    return max(0, -(-count * percent // 100) - 1)
