"""`report efficiency`: who leaves most cores idle, and what they should have asked for."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec import Struct

from condormeter.ledger.database import Ledger
from condormeter.ledger.live import open_runs
from condormeter.ledger.usage import stage_open_runs
from condormeter.model.reconcile import Rules
from condormeter.model.records import ratio
from condormeter.model.sizing import cores_to_request, memory_to_request_bytes
from condormeter.reports.report import BarChart, Chart, Report, Row, Section, hours
from condormeter.reports.selection import Selection

_COVERED_SHARE = 0.95
_CHARTED_WASTERS = 15
_TENTHS = 11


class Waste(Struct):
    runs: int = 0
    measured_core_seconds: float = 0
    cpu_seconds: float = 0
    idle_core_seconds: float = 0
    cores: float = 0
    memory_bytes: int = 0
    requested_memory_bytes: int = 0
    seconds_by_needed_cores: dict[int, float] = {}
    core_seconds_by_tenth: dict[int, float] = {}
    seconds_by_cores: dict[float, float] = {}

    @property
    def suggested_cores(self) -> int:
        """Enough for nearly all of the run time, so that one odd run does not decide."""
        seconds = self.seconds_by_needed_cores
        missing_seconds = _COVERED_SHARE * sum(seconds.values())
        return next(
            (cores for cores in sorted(seconds) if (missing_seconds := missing_seconds - seconds[cores]) <= 0), 1
        )

    @property
    def freeable_core_seconds(self) -> float:
        suggested = self.suggested_cores
        return sum(max(0, cores - suggested) * seconds for cores, seconds in self.seconds_by_cores.items())


def measure_waste(
    ledger: Ledger, selection: Selection, columns: list[str], rules: Rules
) -> dict[tuple[str | None, ...], Waste]:
    """Over the runs whose CPU is known, each for its share within the period."""
    stage_open_runs(ledger, open_runs(ledger, rules))
    ledger.sql.create_function("cores_to_request", 1, cores_to_request, deterministic=True)
    names = ", ".join(f'"{column}"' for column in columns)
    share = "coalesce((min(end_time, :until) - max(start_time, :since)) * 1.0 / (end_time - start_time), 1)"
    wastes: defaultdict[tuple[str | None, ...], Waste] = defaultdict(Waste)
    for table, condition in (("runs", "NOT superseded AND outcome != 'running'"), ("open_runs", "true")):
        query = f"""
            SELECT {names}, cores, cores_to_request(cpu_seconds / measured_core_seconds * cores) AS needed,
                min({_TENTHS - 1}, CAST(cpu_seconds / measured_core_seconds * 10 AS INTEGER)) AS tenth, sum(attempts),
                sum({share} * measured_core_seconds), sum({share} * cpu_seconds),
                sum({share} * max(0, measured_core_seconds - cpu_seconds)),
                max(memory_bytes), max(requested_memory_bytes)
            FROM {table} WHERE {condition} AND measured_core_seconds > 0 AND end_time > :since AND start_time < :until
                AND {selection.condition}
            GROUP BY {names}, cores, needed, tenth
        """
        for row in ledger.sql.execute(query, selection.parameters):
            waste = wastes[row[: len(columns)]]
            cores, needed, tenth, runs, core_seconds, cpu_seconds, idle_seconds, memory, requested = row[len(columns) :]
            waste.runs += runs
            waste.measured_core_seconds += core_seconds
            waste.cpu_seconds += cpu_seconds
            waste.idle_core_seconds += idle_seconds
            waste.cores, waste.memory_bytes = max(waste.cores, cores), max(waste.memory_bytes, memory or 0)
            waste.requested_memory_bytes = max(waste.requested_memory_bytes, requested or 0)
            for sums, key, amount in (
                (waste.seconds_by_needed_cores, needed, core_seconds / cores),
                (waste.seconds_by_cores, cores, core_seconds / cores),
                (waste.core_seconds_by_tenth, tenth, core_seconds),
            ):
                sums[key] = sums.get(key, 0) + amount
    return dict(sorted(wastes.items(), key=lambda item: -item[1].idle_core_seconds))


def efficiency_report(ledger: Ledger, selection: Selection, by: str, rules: Rules) -> Report:
    columns = ["owner", "batch"] if by == "batch" else [by]
    wastes = measure_waste(ledger, selection, columns, rules)
    shown = {column: column.capitalize() for column in columns} | {
        "runs": "Runs",
        "idle_core_hours": "Idle core-h",
        "measured_core_hours": "Of core-h",
        "cpu_efficiency": "Effic.",
        "cores": "Cores",
        "suggested_cores": "Cores to ask",
        "requested_memory_bytes": "Memory",
        "memory_bytes": "Peak",
        "suggested_memory_bytes": "Memory to ask",
    }
    rows = list(_rows(wastes, columns))
    notes = [
        "Runs with no CPU figure are left out. Suggested cores cover 95% of run time; memory is the peak plus 20%."
    ]
    return Report(
        "Efficiency", [Section.of("efficiency", "", rows, shown)], notes=notes, charts=lambda: _charts(wastes)
    )


def _rows(wastes: dict[tuple[str | None, ...], Waste], columns: list[str]) -> Iterator[Row]:
    for key, waste in wastes.items():
        yield dict(zip(columns, key, strict=True)) | {
            "runs": waste.runs,
            "idle_core_hours": hours(waste.idle_core_seconds),
            "measured_core_hours": hours(waste.measured_core_seconds),
            "measured_cpu_hours": hours(waste.cpu_seconds),
            "cpu_efficiency": ratio(waste.cpu_seconds, waste.measured_core_seconds),
            "cores": waste.cores,
            "suggested_cores": waste.suggested_cores,
            "requested_memory_bytes": waste.requested_memory_bytes or None,
            "memory_bytes": waste.memory_bytes or None,
            "suggested_memory_bytes": memory_to_request_bytes(waste.memory_bytes) if waste.memory_bytes else None,
        }


def _charts(wastes: dict[tuple[str | None, ...], Waste]) -> list[Chart]:
    tenths: Counter[int] = Counter()
    for waste in wastes.values():
        tenths.update(waste.core_seconds_by_tenth)
    labels = [*(f"{tenth * 10} to {tenth * 10 + 10}%" for tenth in range(_TENTHS - 1)), "100% and more"]
    worst = dict(list(wastes.items())[:_CHARTED_WASTERS])
    idle = [waste.idle_core_seconds / 3600 for waste in worst.values()]
    used = [(waste.measured_core_seconds - waste.idle_core_seconds) / 3600 for waste in worst.values()]
    return [
        BarChart(
            "Top wasters",
            "core-hours",
            [", ".join(name or "none" for name in key) for key in worst],
            {"idle": idle, "used": used},
        ),
        BarChart(
            "Core time by the CPU efficiency of its run",
            "core-hours",
            labels,
            {"held": [tenths[each] / 3600 for each in range(_TENTHS)]},
        ),
    ]
