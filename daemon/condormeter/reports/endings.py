"""How many runs or jobs ended, in a sentence and a chart above their list."""

from collections.abc import Sequence
from functools import cache
from typing import Literal

from condormeter.ledger.rollups.reading import Query, read_totals
from condormeter.ledger.rollups.subjects import FAILURES, USAGE
from condormeter.model.facts import Cause
from condormeter.reports.question import Asked
from condormeter.reports.report import Chart, Report, Section, TimeChart
from condormeter.reports.usage_charts import chart_edges
from condormeter.text import counted


def with_endings(
    asked: Asked, section: Section, records: Literal["runs", "jobs"], cause: Cause | None = None
) -> Report:
    @cache
    def chart() -> TimeChart:
        unit, edges = chart_edges(asked.ledger, asked.selection)
        ended = dict(read_totals(asked.ledger, USAGE, Query(asked.selection, edges=edges, measures=[records])))
        lost, failures = dict.fromkeys(edges[:-1], 0), Query(asked.selection, ["cause"], edges, ["runs"])
        for edge, own, runs in read_totals(asked.ledger, FAILURES, failures) if records == "runs" else ():
            lost[edge] += runs if cause in (None, own) else 0
        others = [(ended.get(edge) or 0) - runs for edge, runs in lost.items()]
        series: dict[str, Sequence[float | None]] = {"ended": others}
        if records == "runs":
            series = {"other" if cause else "completed": others, cause or "did not complete": [*lost.values()]}
        return TimeChart(f"{records.capitalize()} that ended", f"per {unit}", edges, series)

    def lead() -> str:
        totals = [sum(filter(None, own)) for own in chart().stacked.values()]
        fate = f"had the cause {cause}" if cause else "did not complete"
        part = f", and {totals[-1]:,.0f} of them {fate}" if records == "runs" else ""
        return f"In this period, {counted(sum(totals), records[:-1])} ended{part}." if any(totals) else ""

    def charts() -> list[Chart]:
        return [chart()] if lead() else []

    return Report(records.capitalize(), [section], charts=charts, lead=lead)
