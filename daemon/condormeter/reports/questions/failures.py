"""`report failures`: what ended runs early, what that cost, and who is responsible."""

from collections import defaultdict

from condormeter.ledger.filters import DIMENSIONS
from condormeter.ledger.rollups.hosts import with_victims
from condormeter.ledger.rollups.reading import Query
from condormeter.ledger.rollups.subjects import FAILURES, PRICED
from condormeter.ledger.usage import Failures, failures
from condormeter.model.diagnosis.finding import Case, Context
from condormeter.model.diagnosis.findings.slow_host import SlowHost
from condormeter.model.diagnosis.profile import Profile
from condormeter.model.facts import Cause
from condormeter.model.runs.causes import Party, typical_message
from condormeter.reports.billing import money, worth
from condormeter.reports.columns import columns, headings
from condormeter.reports.diagnoses import with_slow_hosts
from condormeter.reports.question import Asked, Keys, Question, parameter, with_owner_of_batch
from condormeter.reports.report import Chart, Report, Row, Section, bars, hours, incomplete
from condormeter.text import Hint, Words, counted, duration

_FAILURES = Section(
    "failures",
    columns("""WORD cause NUMBER runs holds_without_run HOURS lost_core_hours lost_gpu_hours WORD whose_move
        SENTENCE message ID reason_code WORD example_job_id NAME example_schedd MONEY lost_cost WORD finding
        NUMBER bad_host_runs"""),
    headings("""cause: Typical cause, finding, runs, bad_host_runs: On black hole, holds_without_run: Held unrun,
        lost_core_hours: Badput core-h,
        lost_gpu_hours: Badput GPU-h, lost_cost: Worth, whose_move: Responsible, example_job_id: Example, message:"""),
    spare="finding example_job_id lost_gpu_hours whose_move holds_without_run",
)
_BAD_HOST = (
    "A black hole is a host that fails jobs which do well elsewhere. What failed there is the site's doing.",
    "Release those jobs, or submit them again.",
    Hint("`condormeter report hosts` names it.", "The page of hosts names it."),
)


class FailedRuns(Question):
    """Runs that did not complete, and holds, by cause. Each has its cost, a typical message, and who can fix it."""

    tab = 40, "Failures"
    example, sections, asks_pool_for, when_empty = "--by cause,owner --since 7d", (_FAILURES,), "history", ""
    choices_of_by = ("cause", "owner", "batch", "host")
    by: Keys = parameter(["cause"], "KEYS", f"Any of cause, {', '.join(DIMENSIONS)}, project, site or your own.")

    def answer(self, asked: Asked) -> Report:
        names = with_owner_of_batch(self.by or ["cause"])
        groups = [asked.dimension(name, ("cause", *DIMENSIONS)) for name in names]
        is_split = "cause" in groups
        priced = Query(asked.selection, [*groups, "billed_cause"], measures=PRICED)
        costs = defaultdict[object, float](float)
        for (*key, billed_cause), cost in worth(asked, FAILURES, with_victims(asked.ledger, priced)).items():
            costs[tuple(key), is_split and billed_cause == Cause.BAD_HOST] += cost
        rows: list[Row] = []
        order = asked.order
        shown = None if order.key or order.limit is None else order.offset + order.limit
        for found in failures(asked.ledger, asked.selection, groups, shown):
            own_cost = costs.get((found.names, is_split and found.costliest.is_on_black_hole))
            rows.append(
                _row(found)
                | dict(zip(names, found.names, strict=True))
                | {"lost_cost": own_cost and round(own_cost, 2)}
            )
        _blame_slow_hosts(asked, [row for row in rows if row["cause"] == Cause.TIME_LIMIT])
        notes: list[Words] = []
        if unsized_seconds := sum(row["unsized_seconds"] for row in rows):
            notes.append(
                incomplete(f"the core-hours lack {duration(unsized_seconds)} of runs whose cores are unknown.")
            )
        if any(row["bad_host_runs"] for row in rows):
            notes.append(_BAD_HOST)
        summary = _summary(rows)
        if cost := sum(costs.values()):
            summary.append(f"At the site's prices, that time was worth {money(cost, asked.settings)}.")
        section = _FAILURES.by(names).of(rows)
        section.shown["cause"] = "Cause" if "cause" in names else section.shown["cause"]
        return Report("Failures", [section], summary, notes, lambda: _charts(rows, names))


def _row(found: Failures) -> Row:
    victims = [own.records for own in found.alike if own.is_on_black_hole]
    row: Row = dict.fromkeys(_FAILURES.columns) | {
        "finding": Cause.BAD_HOST if victims and found.costliest.is_on_black_hole else None,
        "runs": found.runs,
        "bad_host_runs": sum(victims),
        "holds_without_run": found.holds_without_run,
        "lost_core_hours": hours(found.core_seconds) if found.core_seconds or not found.unsized_seconds else None,
        "unsized_seconds": found.unsized_seconds,
        "lost_gpu_hours": hours(found.gpu_seconds),
    }
    if (typical := found.typical) is not None:
        row |= {"cause": typical.cause, "whose_move": found.responsible_party, "message": typical_message(typical)}
        row |= {"reason_code": typical.reason_code, "example_job_id": typical.job_id, "example_schedd": typical.schedd}
        row["black_hole"] = typical.host if found.costliest.is_on_black_hole else None
    return row


def _blame_slow_hosts(asked: Asked, rows: list[Row]) -> None:
    """Runs that reach a time limit mostly on slow hosts are the site's doing."""
    contexts = with_slow_hosts(asked.ledger, asked.selection, Context()).values() if rows else ()
    slowed = (run for context in contexts for run, _ in Case(Profile(0, 0), context).slowed)
    stopped = [(run.schedd, run.job_id) for run in slowed if run.cause == Cause.TIME_LIMIT]
    for row in rows:
        if (row["example_schedd"], row["example_job_id"]) in stopped and 2 * len(stopped) > row["runs"]:
            row |= {"finding": SlowHost.name, "whose_move": Party.SITE}


def _summary(rows: list[Row]) -> list[Words]:
    runs, holds, core_hours = (
        sum(row[key] or 0 for row in rows) for key in ("runs", "holds_without_run", "lost_core_hours")
    )
    cost = f", at a cost of {core_hours:,.1f} core-hours" if core_hours >= 0.05 else ""
    sentences = [f"{counted(runs, 'run')} did not complete{cost}."] if runs else []
    if holds:
        sentences.append(f"{counted(holds, 'job')} ran into a hold that ended no run.")
    return [sentences] if sentences else [] if rows else ["No run failed or was stopped in this period."]


def _charts(rows: list[Row], groups: list[str]) -> list[Chart]:
    def label(row: Row) -> str:
        return ", ".join(row[name] or "none" for name in groups) + (f" ({row['finding']})" if row["finding"] else "")

    return [
        *bars("Badput", "core-hours", ((label(row), row["lost_core_hours"]) for row in rows)),
        *bars("Runs", "runs", ((label(row), row["runs"]) for row in rows)),
    ]
