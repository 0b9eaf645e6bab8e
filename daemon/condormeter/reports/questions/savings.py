"""`report savings`: what advice and policy have saved, by owner and month."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from math import fsum
from operator import itemgetter
from typing import NamedTuple

from msgspec import structs

from condormeter.ledger.queries import recorded_span
from condormeter.ledger.savings import Part, request_parts
from condormeter.model.accounts import to_the_cent
from condormeter.model.diagnosis.finding import Context, Finding
from condormeter.model.diagnosis.profile import Ending, Profile
from condormeter.model.diagnosis.requests import Request
from condormeter.model.sizing.savings import CREDIT_SECONDS, Amounts, Change, Stint, changes, saved_by_policy
from condormeter.reports.billing import in_price_units, money
from condormeter.reports.columns import columns, headings
from condormeter.reports.diagnoses import context_of
from condormeter.reports.large_pools import within_reach
from condormeter.reports.question import Asked, Keys, Question, split_by, split_parameter
from condormeter.reports.report import BarChart, Caveat, Chart, Report, Row, Section, bars
from condormeter.text import Words, counted, quantity, size

_HOURS = {
    "saved_core_hours": "core-hours",
    "saved_gpu_hours": "GPU-hours",
    "saved_memory_gib_hours": "GiB-hours of memory",
}
_SAVED = f"HOURS {' '.join(_HOURS)} MONEY saved_cost NUMBER rerun_jobs"
_SAVED_HEADINGS = """saved_core_hours: Core-h, saved_gpu_hours: GPU-h, saved_memory_gib_hours: GiB-h, saved_cost: Money,
    rerun_jobs: Ran again"""
_MONTHS = Section(
    "savings",
    columns(f"NAME owner WORD month {_SAVED} advised_batches changed_batches sized_batches"),
    headings(
        f"owner, month, advised_batches: Advised, changed_batches: Changed, sized_batches: Sized, {_SAVED_HEADINGS}"
    ),
    spare="rerun_jobs advised_batches sized_batches changed_batches",
    is_optional=True,
)
_BATCHES = Section(
    "batches",
    columns(f"NAME owner WORD month NAME batch WORD action FLAG has_changed {_SAVED} SENTENCE text"),
    headings(f"owner, month, batch, {_SAVED_HEADINGS}, text:"),
    "By batch",
    is_optional=True,
    brief=lambda rows: ([row for row in rows if row["has_changed"]] or rows)[:10],
)
_METHOD = (
    "A saving is the old request less the new one, over the time that later runs of the same batch really took, less "
    "the runs that were lost to the smaller request. Advice is what the diagnosis says of the old request, whether or "
    "not its owner saw it. It is credited for a year."
)


class Savings(Question):
    """What was advised or sized, whether the requests changed, and what later runs have saved by it."""

    tab, default_days = (16, "Savings"), 90
    example, sections, when_empty = "--since 2026-10", (_MONTHS, _BATCHES), ""
    by: Keys = split_parameter()

    def answer(self, asked: Asked) -> Report:
        return split_by(asked, self.by, partial(_savings, *within_reach(asked, "batches")))


def _savings(owners: list[str | None], notes: list[Caveat], asked: Asked) -> Report:
    selection, context = asked.selection, context_of(asked.ledger, asked.selection)
    wider = structs.replace(selection, since_time=max(0, selection.since_time - CREDIT_SECONDS))
    edges = wider.edges("month", *recorded_span(asked.ledger, *wider.period))
    edges = sorted({*edges, max(selection.since_time, edges[0])}) if edges else wider.period
    rows = [
        row
        for owner in owners
        for parts in request_parts(asked.ledger, structs.replace(wider, owner=owner), edges, asked.settings.price_list)
        for row in _batch_rows(asked, parts, context)
    ]
    rows.sort(key=lambda row: (row["month"], row["owner"] or "", row["batch"] or "", row["action"]))
    if asked.settings.prices:
        for row, cost in zip(rows, to_the_cent([row["saved_cost"] for row in rows]), strict=True):
            row["saved_cost"] = cost
    months = [_month_row(list(own)) for _, own in groupby(rows, key=itemgetter("month", "owner"))]
    for listed in (months, rows):
        listed.sort(key=lambda row: (row["month"], row["saved_cost"] or 0, *map(row.get, _HOURS)), reverse=True)
    sections = [_MONTHS.of(months), _BATCHES.of(rows)]
    return Report("Savings", sections, _summary(asked, rows), [_METHOD, *notes], partial(_charts, months))


class _Outcome(NamedTuple):
    action: str
    has_changed: bool
    words: Words
    saved: list[tuple[Part, Amounts]]
    reruns: float = 0


def _batch_rows(asked: Asked, parts: list[Part], context: Context) -> Iterator[Row]:
    """The parts are in order of time."""
    stints: dict[object, Stint] = {}
    for time, grouped in groupby(parts, key=lambda part: part.period_time):
        by_request = defaultdict(list)
        for part in grouped:
            by_request[part.request_key].append(part)
            own = part.stint
            stints[part.request_key] = stints[part.request_key].joined(own) if part.request_key in stints else own
        if time < asked.selection.since_time:
            continue
        runs = {key: sum(part.totals.runs for part in own) for key, own in by_request.items()}
        changed = dict(changes(stints, runs, time, context)) if parts[0].is_named else {}
        replaced = [change.old for change in changed.values()]
        for key, own_parts in by_request.items():
            is_replaced = any(stints[key] is old for old in replaced)
            for outcome in _outcomes(stints[key], own_parts, changed.get(key), None if is_replaced else context):
                yield _row(asked, own_parts[0], outcome)


def _outcomes(stint: Stint, parts: list[Part], change: Change | None, context: Context | None) -> Iterator[_Outcome]:
    if change:
        words = f"Advised: {_lines(change.advice)}. It went from {_asked(change.old.request)} to {_asked(change.new)}."
        saved = [(part, change.saved(part.ending, part.totals)) for part in parts if part.ending != Ending.OUTGREW_SIZE]
        reruns = sum(part.totals.runs * change.lost_share(part.ending, part.totals) for part in parts)
        yield _Outcome("advice", True, words, saved, reruns)
    elif context and (advice := stint.advice(context)):
        yield _Outcome("advice", False, f"Advised: {_lines(advice)}. These runs asked for {_asked(stint.request)}.", [])
    if any(part.totals.sized_runs or part.ending == Ending.OUTGREW_SIZE for part in parts):
        words = f"The policy started its jobs with less than the {size(stint.request.memory_bytes)} that they ask for."
        saved = [(part, saved_by_policy(stint.request, part.ending, part.totals)) for part in parts]
        yield _Outcome(
            "policy", True, words, saved, sum(part.totals.runs for part in parts if part.ending == Ending.OUTGREW_SIZE)
        )


def _lines(advice: list[Finding]) -> str:
    return ", ".join(next(iter(finding.submit_lines), "no GPU") for finding in advice)


def _asked(request: Request) -> str:
    cores = Profile(request.cores, request.gpus).size
    return f"{cores} with {size(request.memory_bytes)}" if request.memory_bytes else cores


def _row(asked: Asked, first: Part, outcome: _Outcome) -> Row:
    hours = [(part.rates or (0, 0, 0), in_price_units(*amounts)) for part, amounts in outcome.saved]
    cost = fsum(rate * amount for rates, amounts in hours for rate, amount in zip(rates, amounts, strict=True))
    return (
        {"owner": first.owner, "month": asked.selection.local(first.period_time, "%Y-%m"), "batch": first.name}
        | {"action": outcome.action, "has_changed": outcome.has_changed, "text": outcome.words}
        | {key: fsum(amounts[place] for _, amounts in hours) for place, key in enumerate(_HOURS)}
        | {"saved_cost": cost if asked.settings.prices else None}
        | {"rerun_jobs": round(outcome.reruns)}
    )


def _month_row(rows: list[Row]) -> Row:
    def batches(action: str, *, has_changed: bool = True) -> int:
        return len({row["batch"] for row in rows if row["action"] == action and row["has_changed"] >= has_changed})

    cost = None if rows[0]["saved_cost"] is None else round(fsum(row["saved_cost"] for row in rows), 2)
    return (
        {"owner": rows[0]["owner"], "month": rows[0]["month"], "saved_cost": cost}
        | {key: sum(row[key] for row in rows) for key in (*_HOURS, "rerun_jobs")}
        | {"advised_batches": batches("advice", has_changed=False), "changed_batches": batches("advice")}
        | {"sized_batches": batches("policy")}
    )


def _summary(asked: Asked, rows: list[Row]) -> list[Words]:
    totals = {noun: fsum(row[key] for row in rows) for key, noun in _HOURS.items()}
    saved = [f"{quantity(amount)} {noun}" for noun, amount in totals.items() if amount > 0]
    spent = [f"{quantity(-amount)} {noun}" for noun, amount in totals.items() if amount < 0]
    advised, changed = (
        {(row["owner"], row["batch"]) for row in rows if row["action"] == "advice" and row["has_changed"] >= least}
        for least in (False, True)
    )
    worth = money(fsum(row["saved_cost"] for row in rows), asked.settings) if asked.settings.prices else None
    words: Words = [
        f"Saved: {' and '.join(saved)}." if saved else "Nothing was saved in this period.",
        f"Reruns and raised requests cost {' and '.join(spent)}." if spent else None,
        f"Together that is worth {worth}." if worth and (saved or spent) else None,
    ]
    followed = f"Of {counted(len(advised), 'batch')} with advice, {len(changed):,} changed the request."
    return [words, followed] if advised else [words]


def _charts(months: list[Row]) -> list[Chart]:
    names, charts = sorted({row["month"] for row in months}), list[Chart]()
    for key, noun in _HOURS.items():
        amounts = [max(0, fsum(row[key] for row in months if row["month"] == name)) for name in names]
        charts += [BarChart(f"Saved {noun}", noun, names, {noun: amounts})] if any(amounts) else []
    return charts or bars("Batches with advice", "batches", ((row["owner"], row["advised_batches"]) for row in months))
