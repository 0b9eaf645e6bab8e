"""To whom a run is booked, and for how much: the tree of groups, the pool where it ran, and sums to the cent."""

from collections.abc import Sequence
from heapq import nlargest
from math import floor, fsum
from typing import NamedTuple

from msgspec import Struct


def at_depth(group: str | None, depth: int | None) -> str | None:
    return ".".join(group.split(".")[:depth]) if group and depth else group


def is_within(group: str | None, parent: str) -> bool:
    return group is not None and f"{group}.".lower().startswith(f"{parent}.".lower())


def lineage(group: str | None) -> list[str]:
    """Return the group, its parent, and so on upwards."""
    parts = group.split(".") if group else []
    return [".".join(parts[:depth]) for depth in range(len(parts), 0, -1)]


class Rates(NamedTuple):
    core_hour: float
    gpu_hour: float
    memory_gib_hour: float


def to_the_cent(amounts: Sequence[float]) -> list[float]:
    """Round amounts so that they add up to their rounded total. Spare cents go to the largest remainders."""
    # Rounding first keeps a float's last digit from deciding half a cent.
    exact = [round(amount * 100, 6) for amount in amounts]
    cents = list(map(floor, exact))
    left_over = floor(round(fsum(exact), 4) + 0.5) - sum(cents)
    for index in nlargest(left_over, range(len(exact)), key=lambda index: exact[index] - cents[index]):
        cents[index] += 1
    return [cent / 100 for cent in cents]


class Flocking(Struct, frozen=True):
    """From a schedd's own configuration. A pool that is polled goes by its tag, and any other by its collector."""

    home: str | None = None
    """Its own pool, if it flocks to one that is polled. If its own is not polled, it is a visitor."""
    targets: dict[str, str] | None = None
    """The pool for each name that RemotePool can rightly have. None if the schedd has not told."""
    unpolled: tuple[str, ...] = ()
    """Those of its pools that are not polled."""

    @property
    def is_visitor(self) -> bool:
        return self.home in self.unpolled

    def pool_of(self, remote_pool: str | None, found_in: str | None) -> str | None:
        """Return a run's pool. `remote_pool` is empty for the schedd's own, and None if it is unknown."""
        if remote_pool is None:
            return found_in
        if not remote_pool:
            return self.home or found_in
        return remote_pool if self.targets is None else self.targets.get(remote_pool, found_in)
