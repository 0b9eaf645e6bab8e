"""The pictures of a DAG's profile."""

from collections.abc import Sequence
from heapq import nlargest
from itertools import accumulate

from condormeter.model.dags.critical_path import CriticalPath
from condormeter.model.dags.nodes import Node
from condormeter.reports.report import BarChart, Chart, Histograms, TimeChart
from condormeter.text import duration_unit

_BLOCKS = "·▁▂▃▄▅▆▇█"
_SPARK_BINS = 12
_TIME_BINS = 240
_COLOURED_TYPES = 7
_MAX_HISTOGRAMS = 48
_MAX_STEPS = 30


def run_seconds(nodes: list[Node]) -> list[float]:
    """Return the time of all runs of each node that has ended, ascending."""
    ended = (node for node in nodes if node.has_ended)
    known = ([run.wall_seconds for run in node.runs if run.wall_seconds is not None] for node in ended)
    return sorted(sum(seconds) for seconds in known if seconds)


def sparkline(ascending: Sequence[float]) -> str | None:
    if not ascending or not ascending[-1]:
        return None
    counts = [0] * _SPARK_BINS
    for value in ascending:
        counts[min(_SPARK_BINS - 1, int(value / ascending[-1] * _SPARK_BINS))] += 1
    return "".join(_BLOCKS[-(-count * (len(_BLOCKS) - 1) // max(counts))] for count in counts)


def dag_charts(by_type: dict[str, list[Node]], path: CriticalPath | None) -> list[Chart]:
    """Draw a profile. `by_type` has the types that took most time first."""
    charts: list[Chart] = [*_running_jobs(by_type)]
    if path and path.steps:
        longest = set(map(id, nlargest(_MAX_STEPS, path.steps, key=lambda step: step.end_time - step.start_time)))
        steps = [step for step in path.steps if id(step) in longest]
        unit, unit_seconds = duration_unit(max(step.end_time - step.start_time for step in steps))
        parts: dict[str, Sequence[float]] = {
            label: [getattr(step, f"{part}_seconds") / unit_seconds for step in steps]
            for part, label in (("running", "running"), ("waiting", "waiting"), ("lost", "badput"))
        }
        title = "Critical path" + (f": its {len(steps)} longest steps" if len(steps) < len(path.steps) else "")
        charts.append(BarChart(title, unit, [step.node.name for step in steps], parts))
    seconds = {
        name: values for name, nodes in list(by_type.items())[:_MAX_HISTOGRAMS] if (values := run_seconds(nodes))
    }
    return [*charts, Histograms("Run time by job type", "nodes", dict(seconds))] if seconds else charts


def _running_jobs(by_type: dict[str, list[Node]]) -> list[Chart]:
    runs = [(name, run) for name, nodes in by_type.items() for node in nodes for run in node.runs]
    if not runs:
        return []
    first_time, last_time = min(run.start_time for _, run in runs), max(run.end_time for _, run in runs)
    width_seconds = (last_time - first_time) // _TIME_BINS + 1
    edges = range(first_time, last_time + width_seconds + 1, width_seconds)
    coloured = list(by_type)[: _COLOURED_TYPES + (len(by_type) == _COLOURED_TYPES + 1)]
    # A step within a bin counts partly in that bin, and wholly in all after it.
    steps = {name: [0.0] * len(edges) for name in [*coloured, "all others"][: len(by_type)]}
    for name, run in runs:
        changes = steps[name if name in coloured else "all others"]
        for time, change in ((run.start_time, 1), (run.end_time, -1)):
            index, late_seconds = divmod(time - first_time, width_seconds)
            changes[index] += change * (1 - late_seconds / width_seconds)
            changes[index + 1] += change * late_seconds / width_seconds
    means: dict[str, Sequence[float | None]] = {name: list(accumulate(changes))[:-1] for name, changes in steps.items()}
    return [TimeChart("Running jobs over time", "jobs", edges, means)]
