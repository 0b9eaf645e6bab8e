"""`report hosts`: which hosts fail or slow down jobs that do well elsewhere."""

from math import inf
from operator import itemgetter

from condormeter.ledger.rollups.hosts import host_faults, host_totals
from condormeter.model.diagnosis.hosts import HostEvidence, HostFault, HostVerdict
from condormeter.model.units import ratio
from condormeter.reports.columns import columns, headings
from condormeter.reports.question import Asked, Keys, Question, parameter
from condormeter.reports.report import Chart, Order, Report, Row, Section, bars, hours
from condormeter.text import counted, listed

_SHOWN_SOUND_HOSTS, _MOST_FAULTS = 10, 4
_RANKS = {HostVerdict.BLACK_HOLE: 0, HostVerdict.SLOW: 1}
_HOSTS = Section(
    "hosts",
    columns("""NAME host NUMBER runs failed_runs FACTOR relative_run_time WORD verdict RATIO failure_share
        peer_failure_share HOURS failed_core_hours TIME fault_start_time fault_end_time SENTENCE text"""),
    headings("""verdict, runs, failed_runs: Failed, failure_share: Here, peer_failure_share: Elsewhere,
        relative_run_time: Run time, text:"""),
    spare="failure_share peer_failure_share",
)
_METHOD = (
    "Each host is compared with the others that ran the same batches on the same days. Here and Elsewhere are "
    "the shares of those jobs that failed, and Run time is relative to the others."
)


class Hosts(Question):
    """Black holes and slow hosts. Each host is compared with the others that ran the same batches."""

    tab = 50, "Hosts"
    example, sections, choices_of_by = "--since 90d", (_HOSTS,), ("host",)
    by: Keys = parameter(["host"], "KEY", "To group glideins: site, or an attribute of your own.", max_length=1)

    @property
    def is_pool_total(self) -> bool:
        return self.by in ([], ["host"]) and not (self.group or self.chooses_jobs)

    def answer(self, asked: Asked) -> Report:
        ledger, selection, (by,) = asked.ledger, asked.selection, self.by or ["host"]
        dimension, ledger.most_compared_runs = asked.dimension(by, ["host"]), inf
        totals = host_totals(ledger, selection, dimension)
        faults = host_faults(ledger, selection.period, dimension=dimension, names=totals)
        rows: list[Row] = [
            {by: name, "host": name} | _row(total, faults.get(name, [])) for name, total in sorted(totals.items())
        ]
        rows.sort(
            key=lambda row: (
                _RANKS.get(row["verdict"], 2),
                -row["failed_runs"],
                -round(row["relative_run_time"] or 0, 6),
            )
        )
        faulty = sum(row["verdict"] in _RANKS for row in rows)
        section = _HOSTS.by([by]).of(
            rows, brief=(lambda rows: rows[: faulty + _SHOWN_SOUND_HOSTS]) if asked.order == Order() else None
        )
        summary = _summary(rows, faulty, "host" if by == "host" else f"{by} value")
        faulty_names = [f"{row[by]} ({row['verdict']})" for row in rows[:faulty] if rows[1:]]
        notes = [_METHOD] if any(row["verdict"] for row in rows) else []
        return Report(
            "Hosts",
            [section],
            [*summary],
            [*notes],
            lambda: _charts(rows, by),
            lambda: faulty_names and f"Look at {listed(faulty_names, 5)}.",
        )


def _row(total: HostEvidence, faults: list[HostFault]) -> Row:
    slow = next((fault.evidence for fault in faults if fault.verdict is HostVerdict.SLOW), total)
    row: Row = {
        "runs": total.runs,
        "failed_runs": total.failed_runs,
        "relative_run_time": slow.relative_run_time,
        "verdict": HostVerdict.OK if total.is_enough else None,
        "failure_share": ratio(total.compared_failures, total.compared_runs),
        "peer_failure_share": ratio(total.expected_failures, total.compared_runs),
        "failed_core_hours": hours(total.failed_core_seconds),
        "text": faults[:_MOST_FAULTS] or None,
    }
    for latest in faults[:1]:
        row |= {
            "verdict": latest.verdict,
            "fault_start_time": latest.evidence.start_time,
            "fault_end_time": latest.evidence.end_time,
        }
    return row


def _summary(rows: list[Row], faulty: int, noun: str) -> list[str]:
    if not rows:
        return ["No run that started in this period names its host."]
    sound = sum(row["verdict"] == HostVerdict.OK for row in rows)
    counts = {"faulty": faulty, "ok": sound, "with too few runs beside others to tell": len(rows) - faulty - sound}
    return [
        f"Of {counted(len(rows), noun)}: {', '.join(f'{count:,} {what}' for what, count in counts.items() if count)}."
    ]


def _charts(rows: list[Row], by: str) -> list[Chart]:
    return [
        *bars("Failed runs", "runs", map(itemgetter(by, "failed_runs"), rows), 8),
        *bars("Run time", "times that of others", map(itemgetter(by, "relative_run_time"), rows), 8),
    ]
