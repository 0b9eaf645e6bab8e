"""Judge running jobs by their latest samples."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from heapq import nlargest

from msgspec import Struct

from condormeter.config import AlertSettings, Thresholds, matches_any
from condormeter.model.live import Concern, LiveRun, used_cores
from condormeter.model.records import SECONDS_PER_HOUR
from condormeter.model.totals import Account, QueueTotals

WORST_JOBS = 5
_HYSTERESIS = 1.25
"""A job that breaks a rule must get this much better than the threshold to be clear of it."""
_STALE_UPDATES = 2

AlertKey = tuple[str | None, str | None]
"""An owner and a batch."""


class Finding(Struct):
    """The jobs of one batch, on one schedd, that break a rule."""

    group: str | None
    min_wasted_core_seconds: float
    rules: list[str] = []
    jobs: int = 0
    wasted_core_seconds: float = 0
    worst: list[tuple[float, str]] = []
    """Wasted core-seconds and job id."""
    cores: float = 0
    peak_used_cores: float = 0
    requested_memory_bytes: int = 0
    peak_memory_bytes: int = 0


class Judge:
    def __init__(self, settings: AlertSettings, update_seconds: float) -> None:
        self.settings, self.update_seconds = settings, update_seconds
        self._thresholds = lru_cache(maxsize=10_000)(self._find_thresholds)

    def review(self, live: LiveRun) -> None:
        """Bring the run's concern up to date with its two latest samples."""
        used, since = live.recent_used_cores, live.previous_sample
        if live.state == "transferring":
            live.concern = None
        if live.state != "running" or used is None or since is None or not live.cores:
            return
        before = live.concern
        rule = self._broken_rule(live, used, live.cores, before.rule if before else None)
        if rule is None:
            live.concern = None
        elif before is None or (before.rule == "overuse") != (rule == "overuse"):
            live.concern = Concern(rule, since)
        else:
            live.concern = Concern(rule, before.since)

    def findings(
        self, runs: Iterable[LiveRun], schedd_time: int, accounts: Mapping[Account, QueueTotals]
    ) -> dict[AlertKey, Finding]:
        """Also counts the offending jobs into their accounts' totals."""
        found: dict[AlertKey, Finding] = {}
        for live in runs:
            concern, sample = live.concern, live.sample
            if concern is None or sample is None or live.state != "running" or not live.cores:
                continue
            if schedd_time - sample.time > _STALE_UPDATES * self.update_seconds:
                continue
            limits = self._thresholds(live.owner, live.group)
            if concern.rule not in limits.rules:
                continue
            active_seconds = sample.active_seconds or 0
            seconds = active_seconds - (concern.since.active_seconds or 0)
            grace_seconds, sustained_seconds = limits.grace_seconds, limits.sustained_seconds
            if concern.rule == "overuse":
                # Setting up never makes a job look too busy, and its neighbours suffer at once.
                grace_seconds = sustained_seconds = min(limits.overuse_grace_seconds, grace_seconds)
            if active_seconds < grace_seconds or seconds < sustained_seconds:
                continue
            used = used_cores(concern.since, sample) or 0
            wasted_core_seconds = abs(live.cores - used) * seconds
            totals, counter = accounts[live.owner, live.group], f"{concern.rule}_jobs"
            setattr(totals, counter, getattr(totals, counter) + 1)
            if (finding := found.get((live.owner, live.batch))) is None:
                finding = Finding(live.group, limits.min_wasted_core_hours * SECONDS_PER_HOUR)
                found[live.owner, live.batch] = finding
            if concern.rule not in finding.rules:
                finding.rules.append(concern.rule)
            finding.jobs += 1
            finding.wasted_core_seconds += wasted_core_seconds
            finding.worst.append((wasted_core_seconds, live.job_id))
            finding.cores, finding.peak_used_cores = max(finding.cores, live.cores), max(finding.peak_used_cores, used)
            finding.requested_memory_bytes = max(finding.requested_memory_bytes, live.requested_memory_bytes or 0)
            finding.peak_memory_bytes = max(finding.peak_memory_bytes, live.memory_bytes or 0)
        for finding in found.values():
            finding.worst = nlargest(WORST_JOBS, finding.worst)
        return found

    def _broken_rule(self, live: LiveRun, used: float, cores: float, broken_before: str | None) -> str | None:
        limits = self._thresholds(live.owner, live.group)
        overuse = limits.overuse_efficiency / (_HYSTERESIS if broken_before == "overuse" else 1)
        if "overuse" in limits.rules and used / cores > max(1, overuse):
            return "overuse"
        if "stalled" in limits.rules and used < limits.stalled_cores:
            return "stalled"
        low = limits.low_efficiency * (_HYSTERESIS if broken_before in ("low_efficiency", "stalled") else 1)
        if "low_efficiency" in limits.rules and used / cores < low and not (live.gpus and limits.exempt_gpu_jobs):
            return "low_efficiency"
        return None

    def _find_thresholds(self, owner: str | None, group: str | None) -> Thresholds:
        settings = self.settings
        if matches_any(owner, settings.exempt_owners) or (group and matches_any(group, settings.exempt_groups)):
            return Thresholds(rules=[])
        limits: Thresholds = settings
        for override in settings.overrides:
            if matches_any(owner, override.owners) and matches_any(group, override.groups):
                changed = override.model_fields_set & Thresholds.model_fields.keys()
                limits = limits.model_copy(update={name: getattr(override, name) for name in changed})
        return limits
