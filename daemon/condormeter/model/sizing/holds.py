"""When the policy holds a run. HTCondor's expressions see only a run's totals, so these are means since its start."""

from collections.abc import Iterator
from math import isnan
from typing import NamedTuple, Protocol

from condormeter.model.facts import Run
from condormeter.model.runs.series import unpacked

HOLD_RULES = ("stalled", "low_efficiency", "idle_gpus")


class HoldThresholds(Protocol):
    low_efficiency: float
    stalled_cores: float
    idle_gpu_efficiency: float
    grace_seconds: float
    sustained_seconds: float
    exempt_gpu_jobs: bool
    min_wasted_core_hours: float

    def has_rule(self, name: str) -> bool: ...


class PolicyHold(NamedTuple):
    rule: str
    executed_seconds: float


def least_hold_seconds(limits: HoldThresholds, update_seconds: float) -> float:
    """For as long as a sample can take, a job that has started again shows its last run's clock and no CPU time."""
    return max(limits.grace_seconds + limits.sustained_seconds, update_seconds)


def first_hold(run: Run, limits: HoldThresholds, update_seconds: float, *, needs_waste: bool) -> PolicyHold | None:
    """Return when the policy would have held a run that has ended."""
    least_seconds, cores, gpus = least_hold_seconds(limits, update_seconds), run.cores or 0, run.gpus or 0
    for seconds, used_cores in _mean_use(run, least_seconds):
        is_worth_it = not needs_waste or (cores - used_cores) * seconds >= 3600 * limits.min_wasted_core_hours
        is_broken = {
            "stalled": is_worth_it and used_cores < limits.stalled_cores and (not gpus or run.gpu_usage == 0),
            "low_efficiency": is_worth_it
            and used_cores < limits.low_efficiency * cores
            and not (gpus and limits.exempt_gpu_jobs),
            "idle_gpus": run.gpu_usage is not None and run.gpu_usage < limits.idle_gpu_efficiency * gpus,
        }
        if rule := next((rule for rule in HOLD_RULES if is_broken[rule] and limits.has_rule(rule)), None):
            return PolicyHold(rule, seconds)
    return None


def _mean_use(run: Run, least_seconds: float) -> Iterator[tuple[float, float]]:
    """Yield the mean of the busy cores so far: when the run is first judged, and at each later point of its series."""
    executed_seconds = run.executing_seconds or run.wall_seconds or 0
    if run.cpu_seconds is None or executed_seconds <= least_seconds:
        return
    points = [
        point[:2] for point in unpacked(run.series) if not isnan(point.cpu_seconds) and point.seconds < executed_seconds
    ]
    earlier = 0.0, 0.0
    for seconds, cpu_seconds in [*points, (executed_seconds, run.cpu_seconds)]:
        if earlier[0] <= least_seconds < seconds:
            share = (least_seconds - earlier[0]) / (seconds - earlier[0])
            yield least_seconds, (earlier[1] + share * (cpu_seconds - earlier[1])) / least_seconds
        if least_seconds < seconds < executed_seconds:
            yield seconds, cpu_seconds / seconds
        earlier = seconds, cpu_seconds
