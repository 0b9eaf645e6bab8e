"""`report whatif`: the recorded workload, replayed on the same machines or on others."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, partial
from heapq import nlargest
from math import ceil, inf

from msgspec import Struct, structs

from condormeter.errors import CondormeterError, ParameterError
from condormeter.ledger.database import Ledger
from condormeter.ledger.gauges import recorded_machines
from condormeter.ledger.scans import recorded_runs
from condormeter.ledger.usage import count_ended
from condormeter.model.diagnosis.finding import suggestions
from condormeter.model.planning.replay import Replay
from condormeter.model.planning.series import Steps
from condormeter.model.planning.slots import MOST_MACHINES, Machines
from condormeter.model.planning.workload import Size, Workload
from condormeter.model.units import MIB
from condormeter.reports.columns import columns, headings
from condormeter.reports.coverage import without_other_pools
from condormeter.reports.diagnoses import context_of, diagnoses
from condormeter.reports.question import Asked, Keys, Question, Text, parameter, split_by
from condormeter.reports.replays import SCENARIOS, as_recorded, summarize, trust
from condormeter.reports.report import BarChart, Chart, Report, Row, Section, TimeChart, percentile
from condormeter.reports.selection import Selection, parse_duration
from condormeter.settings.sections import Settings
from condormeter.text import Hint, Words, counted, duration, duration_unit

_CHART_PERIODS, _NAMED_KINDS = 200, 10
_NOUNS = {"cores": "Cores run", "memory": "Memory runs", "gpus": "GPUs run"}
_WAITS = Section(
    "waits",
    columns("NAME size scenario NUMBER runs SECONDS mean_wait_seconds p50_wait_seconds p95_wait_seconds"),
    headings(
        """size, scenario, runs, mean_wait_seconds: Mean wait, p50_wait_seconds: Median, p95_wait_seconds: 95% within"""
    ),
    "Waits by job size",
    spare="runs",
    is_optional=True,
)
_UNFIT = Section(
    "unfit",
    columns("WORD job_id NAME owner batch NUMBER runs cores BYTES memory_bytes NUMBER gpus"),
    headings("job_id: Example, owner, batch, runs, cores, memory_bytes: Memory, gpus: GPUs"),
    "Jobs that fit on no machine",
    is_optional=True,
    brief=lambda rows: rows[:_NAMED_KINDS],
)


class Scenario(Struct, frozen=True):
    machines: tuple[Machines, ...] = ()
    added: tuple[Machines, ...] = ()
    right_size: bool = False
    load: float = 1
    target_wait_seconds: float | None = None

    @property
    def name(self) -> str:
        pool = " ".join([*map(str, self.machines), *(f"+{machines}" for machines in self.added)])
        return ", ".join(
            filter(
                None, (pool, "right-sized" if self.right_size else "", f"load {self.load:g}" if self.load != 1 else "")
            )
        )


class WhatIf(Question):
    """Replay the recorded jobs on other machines."""

    example, sections = "--since 30d --add 10x64:256 --target-wait 1h", (SCENARIOS, _WAITS, _UNFIT)
    default_days, is_for_admins, is_replay = 7, True, True
    machines: list[str] = parameter([], "SPEC", "In place of the recorded ones: COUNTxCORES[:MEMORY_GIB[:GPUS]].")
    add: list[str] = parameter([], "SPEC", "Further machines. Both can be repeated.")
    right_size: bool = parameter(False, "", "As if every batch had followed the advice.")
    load: float = parameter(1, "FACTOR", "With so many times the jobs.")
    target_wait: Text = parameter(
        None, "DURATION", "Find how many of the added machines make 95% of runs start within it."
    )

    by: Keys = parameter([], "KEY", "A replay for each project, site or other value, by itself.", max_length=1)

    def selection(self, settings: Settings) -> Selection:
        self._scenario()  # A slip in it is named before any file is read.
        return super().selection(settings)

    def answer(self, asked: Asked) -> Report:
        scenario, (selection, other_pools) = self._scenario(), without_other_pools(asked.ledger, asked.selection)
        # The search for a number of machines takes about a dozen replays.
        most_runs = asked.most_replayed_runs // (5 if self.target_wait else 1)
        if (runs := count_ended(asked.ledger, selection, "runs")) * max(1, self.load) > most_runs:
            raise CondormeterError(
                f"the period has {runs:,} runs, and at most {most_runs:,} are replayed, load included; "
                "choose a shorter one"
            )

        def replay(part: Asked) -> Report:
            return _replayed(part.ledger, part.selection, scenario)

        asked = structs.replace(asked, selection=selection)
        report = split_by(asked, self.by, replay)
        report.notes += other_pools
        return report

    def _scenario(self) -> Scenario:
        own, more = (
            tuple(Machines.parse(spec, name) for spec in " ".join(specs).replace(",", " ").split())
            for specs, name in ((self.machines, "machines"), (self.add, "add"))
        )
        if self.target_wait and len(more) != 1:
            raise ParameterError("target_wait", "it needs exactly one kind of added machine, to count")
        if not 0.1 <= self.load <= 10:
            raise ParameterError("load", "give a factor from 0.1 to 10, as in 1.3", f"{self.load:g}")
        if sum(kind.count for kind in own + more) > MOST_MACHINES:
            raise ParameterError("add" if more else "machines", f"at most {MOST_MACHINES:,} machines can be replayed")
        return Scenario(
            own,
            more,
            self.right_size,
            self.load,
            parse_duration(self.target_wait, "target_wait") if self.target_wait else None,
        )


def _replayed(ledger: Ledger, selection: Selection, scenario: Scenario) -> Report:
    polled_time, recorded = recorded_machines(ledger)
    if not recorded and not scenario.machines:
        hint = Hint("Give --machines, or --from the output of condor_status -long", "Fill in “Replace all by”.")
        raise CondormeterError(["no machines are on record.", hint])
    load = Workload.of(recorded_runs(ledger, selection), selection.since_time)
    if not len(load):
        return Report("What if", [SCENARIOS, _WAITS, _UNFIT], ["No run in this period took a slot."])
    sizes = load.sizes
    results = [summarize("recorded", as_recorded(load, sizes), recorded)]
    findings: list[Words] = []
    notes: list[Words] = []
    if recorded:
        replay = Replay(load, sizes, recorded)
        results.append(summarize("replayed as it was", replay.placed(), recorded, replay))
        notes.append(f"The recorded machines are those of {selection.local(polled_time)}: {_brief(recorded)}.")
    is_trusted, verdict = trust(*(row for row, _ in results)) if recorded else (None, _UNCHECKED)
    if not recorded and scenario != (plain := Scenario(scenario.machines)):
        # The record's waits are those of unknown machines, so a change is compared with a replay.
        replay = Replay(load, sizes, scenario.machines)
        results.append(summarize(plain.name, replay.placed(), replay.machines, replay))
    if scenario != Scenario():
        sizes = _right_sized(ledger, selection, load, sizes) if scenario.right_size else sizes
        load, base = load if scenario.load == 1 else load.grown(scenario.load), list(scenario.machines or recorded)
        if scenario.target_wait_seconds is not None:
            scenario, answer = _least_machines(load, sizes, base, scenario)
            findings.append(answer)
            waits_seconds = [row["p95_wait_seconds"] for row, _ in results]
            if recorded and None not in waits_seconds and waits_seconds[1] < 0.8 * waits_seconds[0]:
                findings.append("The replay gives shorter waits than the record, so the real pool may need more.")
        replay = Replay(load, sizes, [*base, *scenario.added])
        results.append(summarize(scenario.name, replay.placed(), replay.machines, replay))
        results[-1][0]["added_machines"] = sum(machines.count for machines in scenario.added)
    rows, unfit = [row | {"is_trusted": is_trusted} for row, _ in results], _unfit(replay, sizes)
    waits = sorted((row for _, by_size in results for row in by_size), key=lambda row: row["order"])
    if selection.is_narrowed:
        notes.append("Only the chosen jobs are replayed, as if they had the machines to themselves.")
    sections = [SCENARIOS.of(rows), _WAITS.of(waits), _UNFIT.of(unfit)]
    return Report(
        "What if", sections, [*findings, *_findings(rows[-1])], notes, partial(_charts, replay, rows), opening=[verdict]
    )


_UNCHECKED = "No machines are on record, so the replay could not be checked against the recorded waits."


def _brief(machines: Sequence[Machines]) -> str:
    largest = nlargest(5, machines, key=lambda machines: machines.count * machines.cores)
    return ", ".join(map(str, largest)) + (" and others" if len(machines) > len(largest) else "")


def _right_sized(ledger: Ledger, selection: Selection, load: Workload, sizes: list[Size]) -> list[Size]:
    advice = {
        found.kind: suggestions(found.findings)
        for found in diagnoses(ledger, selection, context_of(ledger, selection))[()]
    }
    changed = []
    for (kind, _), (cores, memory_mib, gpus) in zip(load.kind_places, sizes, strict=True):
        row = advice.get(kind, {})
        suggested_mib = (row.get("suggested_memory_bytes") or 0) // MIB
        changed.append(
            (row.get("suggested_cores") or cores, suggested_mib or memory_mib, row.get("suggested_gpus") or gpus)
        )
    return changed


def _least_machines(
    load: Workload, sizes: list[Size], base: list[Machines], scenario: Scenario
) -> tuple[Scenario, str]:
    """Find the fewest machines by bisection, taking it that one more never lengthens the waits."""
    (kind,), target_seconds = scenario.added, scenario.target_wait_seconds or 0

    @cache
    def failing(count: int) -> set[bool]:
        """Tell which miss the target: runs with GPUs, and the others. A few GPU jobs must not hide among many."""
        replay, waits = Replay(load, sizes, [*base, structs.replace(kind, count=count)]), defaultdict(list)
        for (_, _, gpus), _, _, wait, recorded, _ in replay.placed():
            if recorded >= 0:
                waits[bool(gpus)].append(wait)
        if not any(machines.gpus for machines in replay.machines if machines.count):
            waits[True] = [inf for _, _, gpus in sizes if gpus]
        return {has_gpus for has_gpus, own in waits.items() if (percentile(sorted(own), 95) or 0) > target_seconds}

    most = min(MOST_MACHINES, len(load))
    is_needed = any(kind.fits(*size) and not any(machines.fits(*size) for machines in base) for size in sizes)
    too_few, enough = int(is_needed) - 1, int(is_needed)
    hopeless, goal = failing(enough) and failing(most), f"95% of runs start within {duration(target_seconds)}"
    refusal = f"No number of such machines makes {goal}: "
    if False in hopeless or (hopeless and all(gpus for _, _, gpus in sizes)):
        return scenario, f"{refusal}the runs that wait do not fit on them."
    if failing(enough) - hopeless:
        too_few, enough = enough, max(enough + 1, kind.count)
        while enough < most and failing(enough) - hopeless:
            too_few, enough = enough, min(most, 2 * enough)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (middle, enough) if failing(middle) - hopeless else (too_few, middle)
    found, needed = structs.replace(kind, count=enough), counted(enough, "added machine")
    if hopeless:
        answer = f"{refusal}the jobs with GPUs need machines with GPUs that fit them. The other jobs need {needed}."
    else:
        answer = f"It takes {needed}, {found}, to make {goal}." if enough else f"With no added machine, {goal}."
    return structs.replace(scenario, added=(found,)), answer


def _unfit(replay: Replay, sizes: list[Size]) -> list[Row]:
    load, kinds = replay.load, list(replay.load.kind_places)
    counts = Counter(filter(replay.unfit_kinds.__contains__, load.kinds) if replay.unfit_kinds else ())
    return [
        {"job_id": load.example_job_ids[place], "owner": kinds[place][0].owner, "batch": kinds[place][0].batch}
        | {"runs": runs, "cores": sizes[place][0], "memory_bytes": sizes[place][1] * MIB, "gpus": sizes[place][2]}
        for place, runs in counts.most_common()
    ]


def _findings(row: Row) -> list[str]:
    findings = []
    if row["bottleneck"]:
        noun = _NOUNS[row["bottleneck"]]
        findings.append(f"{noun} out first in the last scenario: that is {row['bottleneck_share']:.0%} of its waiting.")
    if row["unfit_runs"]:
        findings.append(f"Its waits leave out {counted(row['unfit_runs'], 'run')} that fit on no machine.")
    return findings


def _charts(replay: Replay, rows: list[Row]) -> list[Chart]:
    unit, unit_seconds = duration_unit(max(row["p95_wait_seconds"] or 0 for row in rows))
    waits = [(row["p95_wait_seconds"] or 0) / unit_seconds for row in rows]
    charts: list[Chart] = [BarChart("95% of runs start within", unit, [row["scenario"] for row in rows], {unit: waits})]
    first_time = min((start - wait for _, start, _, wait, _, _ in replay.placed()), default=0)
    last_time = max((start + seconds for _, start, seconds, *_ in replay.placed()), default=0)
    if last_time > first_time:
        used, waiting = (
            Steps(first_time, last_time, min(_CHART_PERIODS, ceil(last_time - first_time))) for _ in range(2)
        )
        for (cores, _, _), start_time, seconds, wait, _, _ in replay.placed():
            used.add(start_time, start_time + seconds, cores)
            waiting.add(start_time - wait, start_time, cores)
        capacity = [rows[-1]["cores"]] * len(used.means)
        stacked: dict[str, Sequence[float | None]] = {"allocated": used.means, "waiting": waiting.means}
        charts.append(
            TimeChart("The last scenario over time", "mean cores", used.edges, stacked, {"capacity": capacity})
        )
    return charts
