"""What usage costs, and the lines of a statement."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import fsum, inf
from typing import NamedTuple

from msgspec import structs

from condormeter.ledger.database import Ledger
from condormeter.ledger.filters import Filter
from condormeter.ledger.profiles import Names
from condormeter.ledger.queries import count_runs_without_memory, recorded_span
from condormeter.ledger.rollups.hosts import with_victims
from condormeter.ledger.rollups.reading import Query
from condormeter.ledger.rollups.subjects import FAILURES, PRICED, USAGE, RollupSubject
from condormeter.ledger.usage import Charge, UsageKey, core_seconds_by, priced_totals
from condormeter.model.accounts import lineage, to_the_cent
from condormeter.model.facts import Cause, Usage
from condormeter.model.units import END_OF_TIME, GIB, SECONDS_PER_HOUR
from condormeter.reports.columns import Unit, columns, headings
from condormeter.reports.coverage import period_notes
from condormeter.reports.question import Asked
from condormeter.reports.report import Row, Section, hours, incomplete
from condormeter.settings.sections import Settings
from condormeter.settings.types import matches_any
from condormeter.text import Words, counted

_RESOURCES = ("core-hours", "GPU-hours", "GiB-hours of memory")
CHARGES = Section(
    "charges",
    columns("TIME start_time end_time NAME group resource NUMBER quantity price FLAG is_charged MONEY cost"),
    headings("period, group, item, quantity_text: Quantity, price_text: Price, cost: Amount"),
    "Charges",
    for_tables=columns("NAME period item SPELT quantity_text price_text"),
    place=-1,
    is_optional=True,
)


class _Line(NamedTuple):
    since_time: int
    payer: tuple[str, ...]
    is_free: bool
    resource: int
    rate: float


class Bill:
    """For a query of usage."""

    def __init__(self, asked: Asked, query: Query) -> None:
        self.ledger, self.selection, self.prices = asked.ledger, asked.selection, asked.settings.price_list
        self.unpriced_core_seconds, self._lines = 0.0, defaultdict[_Line, float](float)
        self.black_hole_core_seconds = 0.0
        costs: defaultdict[UsageKey, float] = defaultdict(float)
        for charge in priced_totals(self.ledger, USAGE, structs.replace(query, measures=PRICED), self.prices):
            if charge.rates is None:
                self.unpriced_core_seconds += charge.amounts[0]
            else:
                costs[charge.period_time, *charge.names] += self._add(charge, 1, is_free=False)
        billing, by_cause = (
            asked.settings.billing,
            structs.replace(query, groups=[*query.groups, "billed_cause"], measures=PRICED),
        )
        free = [Cause.OUTGREW_SIZE]
        if not billing.charge_lost_runs:
            self.ledger.most_compared_runs = inf
            free, by_cause = [*free, *billing.site_causes, Cause.BAD_HOST], with_victims(self.ledger, by_cause)
        for charge in priced_totals(self.ledger, FAILURES, by_cause, self.prices):
            if charge.rates is not None and charge.names[-1] in free:
                self.black_hole_core_seconds += charge.amounts[0] if charge.names[-1] == Cause.BAD_HOST else 0
                costs[charge.period_time, *charge.names[:-1]] += self._add(charge, -1, is_free=False)
                self._add(charge, 1, is_free=True)
        self.exact_costs = costs
        self.costs = dict(zip(costs, to_the_cent(list(costs.values())), strict=True))
        self.total = round(fsum(self.costs.values()), 2) if costs else None

    def _add(self, charge: Charge, sign: int, *, is_free: bool) -> float:
        """Add to the statement's lines, and return the cost."""
        since_time = self.prices.change_times[bisect_right(self.prices.change_times, charge.first_time) - 1]
        priced = list(zip(charge.rates or (), in_price_units(*charge.amounts), strict=True))
        for resource, (rate, quantity) in enumerate(priced):
            self._lines[_Line(since_time, tuple(name or "" for name in charge.payer), is_free, resource, rate)] += (
                sign * quantity
            )
        return sign * sum(rate * quantity for rate, quantity in priced)

    def section(self, *, is_shown: bool) -> Section:
        selection, changes, names = self.selection, self.prices.change_times, self.prices.names
        first_time, stop_time = recorded_span(self.ledger, *selection.period)
        first_time = selection.since_time or first_time
        stop_time = selection.until_time if selection.until_time < END_OF_TIME else stop_time
        lines = sorted((line, quantity) for line, quantity in self._lines.items() if line.rate and quantity > 1e-6)
        costs = to_the_cent([0 if line.is_free else quantity * line.rate for line, quantity in lines])
        rows: list[Row] = []
        for (line, quantity), cost in zip(lines, costs, strict=True):
            start_time = max(line.since_time, first_time)
            end_time = min([stop_time, *(time for time in changes if time > line.since_time)])
            resource = _RESOURCES[line.resource]
            rows.append(
                {name: value or None for name, value in zip(names, line.payer, strict=True)}
                | {"start_time": start_time, "end_time": end_time, "resource": resource, "quantity": quantity}
                | {
                    "price": line.rate,
                    "is_charged": not line.is_free,
                    "cost": cost,
                    "period": selection.days(start_time, end_time),
                }
                | {"item": f"{resource}, lost through no fault of yours" if line.is_free else resource}
                | {"quantity_text": f"{quantity:,.3f}", "price_text": f"{0 if line.is_free else line.rate:.10g}"}
            )
        shown = {"period": "Period"} | {name: name.capitalize() for name in names} | CHARGES.shown if is_shown else {}
        total: Row = {"period": "Total", "cost": self.total}
        return CHARGES.of(rows, columns=CHARGES.columns | dict.fromkeys(names, Unit.NAME), shown=shown, foot=total)

    def notes(self, usage: Usage) -> Iterator[Words]:
        if self.unpriced_core_seconds > 1:
            yield incomplete(f"{hours(self.unpriced_core_seconds):,.2f} core-hours have no price, and no cost.")
        if self.black_hole_core_seconds:
            yield f"{hours(self.black_hole_core_seconds):,.2f} core-hours of runs that failed on black holes are free."
        if self.prices.has_memory_price and (runs := count_runs_without_memory(self.ledger, self.selection)):
            yield incomplete(f"the memory of {counted(runs, 'run')} is unknown, and is not charged.")
        if usage.provisional_core_seconds:
            going = f"{hours(usage.provisional_core_seconds):,.2f} core-hours"
            yield incomplete(f"runs that are still going account for {going}, which may yet change.")
        yield from period_notes(self.ledger, self.selection)
        if self.prices.groups and not self.selection.is_narrowed:
            for pattern in unknown_groups(self.ledger, self.prices.groups):
                yield f"There is a price for the group {pattern}, which no finished run has."


def unknown_groups(ledger: Ledger, patterns: Iterable[str]) -> list[str]:
    known = {name for group in core_seconds_by(ledger, Filter(), "group") for name in lineage(group)}
    return [pattern for pattern in patterns if not any(matches_any(name, [pattern]) for name in known)]


def worth(
    asked: Asked, subject: RollupSubject, query: Query, amounts: Callable[..., Sequence[float]] = lambda *own: own
) -> dict[Names, float]:
    """Price each group's totals, to the cent. `amounts` makes core, GPU and byte seconds of the query's measures."""
    costs: defaultdict[Names, float] = defaultdict(float)
    for charge in (
        priced_totals(asked.ledger, subject, query, asked.settings.price_list) if asked.settings.prices else ()
    ):
        if charge.rates is not None:
            quantities = in_price_units(*amounts(*charge.amounts))
            costs[charge.names] += sum(rate * quantity for rate, quantity in zip(charge.rates, quantities, strict=True))
    names = sorted(costs, key=repr)
    return dict(zip(names, to_the_cent([costs[key] for key in names]), strict=True))


def money(amount: float, settings: Settings) -> str:
    return f"{amount:,.2f} {settings.billing.currency}".rstrip()


def in_price_units(core_seconds: float, gpu_seconds: float, memory_byte_seconds: float) -> list[float]:
    return [seconds / SECONDS_PER_HOUR for seconds in (core_seconds, gpu_seconds, memory_byte_seconds / GIB)]
