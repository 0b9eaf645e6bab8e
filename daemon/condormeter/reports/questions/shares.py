"""`report shares`: each group's quota beside its use and its waits."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from heapq import nlargest
from itertools import pairwise
from statistics import fmean

from msgspec import structs

from condormeter.ledger.database import Ledger
from condormeter.ledger.filters import Filter
from condormeter.ledger.gauges import hourly_quotas, polled_waiting_accounts
from condormeter.ledger.queries import recorded_span
from condormeter.ledger.rollups.reading import Query, read_totals
from condormeter.ledger.rollups.subjects import USAGE, WAITING
from condormeter.ledger.running import QUEUE_DIMENSIONS
from condormeter.ledger.scans import runs_and_waits
from condormeter.ledger.schedds import GroupSpellings
from condormeter.ledger.usage import (
    MOST_SINGLE_RUNS,
    WaitLengths,
    core_seconds_by,
    count_ended,
    wait_classes,
    waited_seconds,
)
from condormeter.model.accounts import at_depth, is_within, lineage
from condormeter.model.periods import Level
from condormeter.model.planning.series import Steps
from condormeter.model.units import SECONDS_PER_HOUR, ratio
from condormeter.reports.colours import colours
from condormeter.reports.columns import Unit, columns, headings
from condormeter.reports.coverage import coverage_notes, find_window, without_other_pools
from condormeter.reports.question import Asked, Keys, Question, parameter
from condormeter.reports.report import Chart, Report, Row, Section, TimeChart, hours
from condormeter.reports.selection import Selection
from condormeter.text import Words

_MOST_PERIODS, _LEAST_PERIOD_SECONDS = 2000, 60
_NOTABLE_SHORTFALL = 0.05
_CHARTED = 7
_SHARES = Section(
    "shares",
    columns("""NAME group owner MEAN quota_cores used_cores waiting_cores demand_cores RATIO quota_share NUMBER runs
        SECONDS p50_wait_seconds p95_wait_seconds MEAN short_cores HOURS below_quota_hours"""),
    headings("""quota_cores: Quota, used_cores: Used, quota_share: Of quota, waiting_cores: Waiting, short_cores: Short,
        p50_wait_seconds: Median wait, p95_wait_seconds: 95% within, runs"""),
    spare="runs p95_wait_seconds",
)
_Quota = tuple[str | None, str | None, int, float]


class _Account:
    def __init__(self, steps: Callable[[], Steps]) -> None:
        self.used, self.waited, self.polled, self.quota, self.quota_known = (steps() for _ in range(5))
        self.waits = WaitLengths()
        self.quota_hours: set[int] = set()


class Shares(Question):
    """Each group's quota, use, demand and waits. It names those who waited while below quota."""

    tab = 80, "Shares"
    example, sections, default_days, choices_of_by = "--since 7d", (_SHARES,), 7, ("", "group", "owner")
    by: Keys = parameter(
        [], "KEY", "By default group, if the pool has groups. Or owner, project, site or your own.", max_length=1
    )

    @property
    def is_pool_total(self) -> bool:
        return self.by == ["group"] and not self.chooses_jobs

    def answer(self, asked: Asked) -> Report:
        ledger, (selection, other_pools) = asked.ledger, without_other_pools(asked.ledger, asked.selection)
        window = find_window(ledger, selection)
        first_time = selection.since_time or window.first_time
        stop_time = max(
            first_time + 1, selection.until_time if selection.until_time <= time.time() else window.stop_time
        )
        quotas = list(hourly_quotas(ledger, first_time, stop_time))
        # Days before anything was recorded would lower every mean.
        known_times = [recorded_span(ledger, 0, stop_time)[0], *(hour_time for _, _, hour_time, _ in quotas)]
        first_time = max(first_time, min((known for known in known_times if 0 < known < stop_time), default=0))
        # A quota covers the subgroups, so they are always read.
        period = structs.replace(
            selection, since_time=first_time, until_time=stop_time, subgroups=True, group_depth=None
        )
        has_groups = any(group for group, *_ in quotas) or (
            not quotas and any(core_seconds_by(ledger, period, "group"))
        )
        (by,) = self.by or ["group" if has_groups else "owner"]
        accounts = _gather(ledger, period, asked.dimension(by, ("group", "owner")), quotas)
        rows: list[Row] = [
            {by: name} | _row(account)
            for name, account in accounts.items()
            if by != "group" or _is_shown(name, selection)
        ]
        shows_idle_quotas = not selection.owner and (by == "group" or selection.dimensions <= {"pool", "schedd"})
        rows = [row for row in rows if row["runs"] or row["demand_cores"] or (row["quota_cores"] and shows_idle_quotas)]
        rows.sort(key=lambda row: (0 if by == "group" else -round(row["used_cores"], 6), (row[by] or "~").lower()))
        span = f"Mean cores from {selection.local(first_time)} to {selection.local(stop_time)}."
        notes = [span if first_time else "No run is on record yet.", *window.notes]
        if any(row["quota_cores"] is not None for row in rows):
            notes.append(
                "Short is what waited and would have fitted into the quota. "
                "A job's own requirements can cause that too."
            )
        elif not quotas:
            notes.append("No quota is on record for this period: the daemon polls them with the slots.")
        elif by == "group":
            notes.append("Only some of each group's jobs count here, so the groups' quotas are left out.")
        else:
            notes.append(f"This pool's quotas are those of {'groups' if has_groups else 'owners'}.")
        if by == "group" and any("." in (name or "") for name in accounts):
            notes.append("A group's row includes its subgroups, as its quota does.")
        section = _SHARES.by([by]).of(rows, columns=_SHARES.columns | {by: Unit.NAME})
        return Report(
            "Shares",
            [section],
            [*_largest(rows, by), *_findings(rows, by)],
            notes + other_pools,
            partial(_charts, asked, rows, accounts, by),
        )

    def notes(self, asked: Asked) -> list[Words]:
        return coverage_notes(asked.ledger, structs.replace(asked.selection, subgroups=True))


def _is_shown(name: str | None, selection: Selection) -> bool:
    if selection.group is not None and not (
        (name or "").lower() == selection.group.lower() or (selection.subgroups and is_within(name, selection.group))
    ):
        return False
    return name == at_depth(name, selection.group_depth) or (name or "").lower() == (selection.group or "").lower()


def _gather(ledger: Ledger, period: Filter, by: str, quotas: list[_Quota]) -> dict[str | None, _Account]:
    has_few_runs = count_ended(ledger, period, "runs") <= MOST_SINGLE_RUNS
    periods = (period.until_time - period.since_time) // (_LEAST_PERIOD_SECONDS if has_few_runs else SECONDS_PER_HOUR)
    steps = partial(Steps, period.since_time, period.until_time, max(1, min(_MOST_PERIODS, periods)))
    accounts: defaultdict[str | None, _Account] = defaultdict(lambda: _Account(steps))
    spellings, spelt = GroupSpellings(ledger, learns=False), dict[str, str]()

    def account_of(name: str | None) -> _Account:
        # To HTCondor, the case of a group's name makes no difference.
        return accounts[spelt.setdefault(name.lower(), spellings.of(name) or name) if name and by == "group" else name]

    @cache
    def accounts_of(name: str | None) -> list[_Account]:
        return list(map(account_of, lineage(name) if name and by == "group" else [name]))

    stretches = runs_and_waits(ledger, period, by) if has_few_runs else _mean_stretches(ledger, period, by)
    for name, is_wait, start_time, end_time, cores in stretches:
        for account in accounts_of(name):
            (account.waited if is_wait else account.used).add(start_time, end_time, cores)
    for name, *wait_class in wait_classes(ledger, period, by, has_open_runs=True):
        for account in accounts_of(name):
            account.waits.add(*wait_class)
    if by not in ("group", "owner") or period.scope or not period.dimensions <= {"pool", *QUEUE_DIMENSIONS}:
        return accounts
    for group, owner, *stretch in polled_waiting_accounts(ledger, period):
        for account in accounts_of(group if by == "group" else owner):
            account.polled.add(*stretch)
    for group, owner, hour_time, cores in quotas:
        if (owner is None) == (by == "group") and period.owner in (None, owner):
            account = account_of(group or owner)
            account.quota.add(hour_time, hour_time + SECONDS_PER_HOUR, cores)
            if hour_time not in account.quota_hours:  # Several pools can have one group.
                account.quota_known.add(hour_time, hour_time + SECONDS_PER_HOUR, 1)
                account.quota_hours.add(hour_time)
    return accounts


def _mean_stretches(ledger: Ledger, period: Filter, by: str) -> Iterator[tuple[str | None, bool, int, int, float]]:
    """Yield what `runs_and_waits` does, as means over hours or, in a long period, over days."""
    level = Level.HOUR if period.until_time - period.since_time <= _MOST_PERIODS * Level.HOUR else Level.DAY
    edges = sorted({*period.period, *range(level.ceiling(period.since_time), period.until_time, level)})
    stops, query = dict(pairwise(edges)), Query(period, [by], edges, ["core_seconds"], has_open_runs=True)
    for first_time, name, core_seconds in read_totals(ledger, USAGE, query):
        yield name, False, first_time, stops[first_time], (core_seconds or 0) / (stops[first_time] - first_time)
    for (name,), waits in waited_seconds(ledger, structs.replace(query, measures=WAITING.measures[:2])).items():
        for (first_time, stop_time), (core_seconds,) in zip(stops.items(), waits, strict=True):
            if core_seconds:
                yield name, True, first_time, stop_time, core_seconds / (stop_time - first_time)


def _row(account: _Account) -> Row:
    used, waited, polled = account.used.means, account.waited.means, account.polled.means
    # Polls also saw the jobs that have not started yet, but only their mean over an hour is kept.
    step = max(1, round(SECONDS_PER_HOUR / account.used.width_seconds))
    waiting: list[float] = []
    for first in range(0, len(used), step):
        part, seen = waited[first : first + step], polled[first : first + step]
        unstarted_share = max(0, 1 - sum(part) / (sum(seen) or 1))
        waiting += (cores + unstarted_share * polled_cores for cores, polled_cores in zip(part, seen, strict=True))
    parts = zip(account.quota.means, account.quota_known.means, used, waiting, strict=True)
    known = [(quota / share, in_use, wanted) for quota, share, in_use, wanted in parts if share > 1e-6]
    short = [min(wanted, max(0, quota - in_use)) for quota, in_use, wanted in known]
    quota_cores, waits = fmean(quota for quota, _, _ in known) if known else None, account.waits
    return {
        "quota_cores": quota_cores,
        "used_cores": fmean(used),
        "waiting_cores": fmean(waiting),
        "demand_cores": fmean(used) + fmean(waiting),
        "quota_share": ratio(fmean(in_use for _, in_use, _ in known), quota_cores) if known else None,
        "runs": waits.runs,
        "p50_wait_seconds": waits.percentile(50),
        "p95_wait_seconds": waits.percentile(95),
        "short_cores": fmean(short) if known else None,
        "below_quota_hours": hours(sum(cores >= 0.5 for cores in short) * account.used.width_seconds)
        if known
        else None,
    }


def _largest(rows: list[Row], by: str) -> Iterator[str]:
    for row in nlargest(1, (row for row in rows if row["used_cores"]), key=lambda row: row["used_cores"]):
        name = row[by] or f"Jobs without a {by}"
        yield f"{name} used most: {row['used_cores']:,.1f} cores on average, while {row['waiting_cores']:,.1f} waited."


def _findings(rows: list[Row], by: str) -> list[str]:
    judged = [row for row in rows if row["quota_cores"]]
    findings = [
        f"{row[by] or 'Jobs without a group'} waited while below quota for {row['below_quota_hours']:,.1f} hours, "
        f"and went without {row['short_cores']:,.1f} cores on average."
        for row in sorted(judged, key=lambda row: -row["short_cores"])
        if row["short_cores"] >= _NOTABLE_SHORTFALL * min(row["quota_cores"], row["demand_cores"])
        and round(row["below_quota_hours"], 1)
    ]
    return findings[:10] or (["Nobody waited long while below quota."] if judged else [])


def _charts(asked: Asked, rows: list[Row], accounts: dict[str | None, _Account], by: str) -> list[Chart]:
    names = {row[by] for row in rows}
    tops = [row for row in rows if by != "group" or not names.intersection(lineage(row[by])[1:])]
    if not (largest := nlargest(_CHARTED, tops, key=lambda row: row["used_cores"])):
        return []
    steps = [accounts[row[by]].used for row in largest]
    step = -(-len(steps[0].means) // 200)
    series: dict[str, Sequence[float | None]] = {
        row[by] or "none": [fmean(means[first : first + step]) for first in range(0, len(means), step)]
        for row, means in zip(largest, (step.means for step in steps), strict=True)
    }
    edges = [*steps[0].edges[:-1:step], steps[0].edges[-1]]
    return [
        TimeChart(
            f"Cores in use by the largest {by}s",
            "mean cores",
            edges,
            series,
            colours=colours(asked.ledger, asked.dimension(by)),
        )
    ]
