"""What a replay comes to, and whether it is near enough to the record."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from math import inf
from statistics import fmean

from condormeter.model.planning.replay import RESOURCES, Replay
from condormeter.model.planning.slots import SIZE_LABELS, Machines, size_class
from condormeter.model.planning.workload import NO_SLOT, Size, Workload
from condormeter.model.units import ratio
from condormeter.reports.columns import columns, headings
from condormeter.reports.report import Caveat, CaveatKind, Row, Section, percentile
from condormeter.text import Words, duration

_TRUSTED_FACTOR, _TRUSTED_SECONDS = 2, 300
SCENARIOS = Section(
    "scenarios",
    columns("""NAME scenario SECONDS mean_wait_seconds p95_wait_seconds RATIO utilization SECONDS p50_wait_seconds
        RATIO memory_utilization gpu_utilization NAME bottleneck NUMBER runs unfit_runs machines cores gpus
        added_machines FLAG is_trusted"""),
    headings("""scenario, cores, mean_wait_seconds: Mean wait, p95_wait_seconds: 95% within, utilization: Cores used,
        memory_utilization: Memory, gpu_utilization: GPUs, bottleneck: Runs out, unfit_runs: Fit nowhere"""),
    spare="gpu_utilization memory_utilization cores",
    is_optional=True,
)
Placed = tuple[Size, float, float, float, float, int]


def as_recorded(load: Workload, sizes: Sequence[Size]) -> Iterator[Placed]:
    for kind, start_time, seconds, wait in zip(
        load.kinds, load.recorded_starts, load.seconds, load.recorded_waits, strict=True
    ):
        if kind != NO_SLOT:
            yield sizes[kind], start_time, seconds, wait, wait, 0


def summarize(
    name: str, placed: Iterable[Placed], machines: Sequence[Machines], replay: Replay | None = None
) -> tuple[Row, list[Row]]:
    """Return the scenario's row, and those of its waits by size. Only runs whose recorded wait is known have a wait."""
    waits: defaultdict[Size, array[float]] = defaultdict(lambda: array("d"))
    seconds_by_size: defaultdict[Size, float] = defaultdict(float)
    first_time, last_time, lacking = inf, -inf, [0.0] * len(RESOURCES)
    for size, start_time, seconds, wait, recorded_wait, lacked in placed:
        seconds_by_size[size] += seconds
        first_time, last_time = min(first_time, start_time), max(last_time, start_time + seconds)
        if recorded_wait >= 0:
            waits[size].append(wait)
            lacking[lacked] += wait
    offered = [
        sum(machine.count * (getattr(machine, name) or 0) for machine in machines)
        for name in ("cores", "memory_mib", "gpus")
    ]
    if any(machine.memory_mib is None and machine.count for machine in machines):
        offered[1] = 0
    shares = [
        ratio(
            sum(size[place] * seconds for size, seconds in seconds_by_size.items()),
            total * max(0, last_time - first_time),
        )
        for place, total in enumerate(offered)
    ]
    by_class: defaultdict[int, list[float]] = defaultdict(list)
    for (cores, _, gpus), own in waits.items():
        by_class[size_class(cores, gpus)] += own
    row: Row = {"scenario": name} | _waits([wait for own in by_class.values() for wait in own])
    row |= dict(zip(("utilization", "memory_utilization", "gpu_utilization"), shares, strict=True))
    row |= {
        "machines": sum(machine.count for machine in machines) or None,
        "cores": offered[0] or None,
        "gpus": offered[2],
    }
    if replay is not None:
        row["unfit_runs"] = sum(map(replay.unfit_kinds.__contains__, replay.load.kinds)) if replay.unfit_kinds else 0
        row["bottleneck"] = RESOURCES[lacking.index(max(lacking))] if any(lacking) else None
        row["bottleneck_share"] = ratio(max(lacking), sum(lacking))
    return row, [
        {"size": label, "order": order, "scenario": name} | _waits(by_class[most])
        for order, (most, label) in enumerate(SIZE_LABELS.items())
        if by_class[most]
    ]


def _waits(seconds: list[float]) -> Row:
    seconds.sort()
    percentiles = {f"p{percent}_wait_seconds": percentile(seconds, percent) for percent in (50, 95)}
    return {"runs": len(seconds), "mean_wait_seconds": fmean(seconds) if seconds else None} | percentiles


def trust(recorded: Row, replayed: Row) -> tuple[bool | None, Words]:
    pairs = [(recorded[key], replayed[key]) for key in ("mean_wait_seconds", "p95_wait_seconds")]
    if any(None in pair for pair in pairs):
        return (
            None,
            "No waits are on record for jobs that fit the recorded machines, so the replay could not be checked.",
        )
    both = "a mean wait of {1} where the record has {0}, and {3} for 95% where it has {2}".format(
        *map(duration, chain(*pairs))
    )
    if replayed["unfit_runs"] > 0.05 * recorded["runs"]:
        return False, Caveat(
            CaveatKind.UNLIKE_THE_RECORD, f"{replayed['unfit_runs']:,} runs fit on none of the recorded machines."
        )
    if all(max(pair) <= max(_TRUSTED_FACTOR * min(pair), min(pair) + _TRUSTED_SECONDS) for pair in pairs):
        return True, f"Replayed as it was, the pool gives {both}. That is near enough to compare scenarios."
    return False, Caveat(
        CaveatKind.UNLIKE_THE_RECORD,
        f"as the pool was, it gives {both}. The machines may have changed, or quotas, "
        "limits or the jobs' own requirements made them wait.",
    )
