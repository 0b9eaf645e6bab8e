"""What the rules see. What several of them need is worked out once, and only if one asks."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from condormeter.ledger.database import Ledger
from condormeter.ledger.filters import Filter
from condormeter.ledger.gauges import pool_scarcity
from condormeter.ledger.profiles import kind_of, profiles, profiles_of_runs
from condormeter.ledger.rollups.hosts import recent_black_holes
from condormeter.ledger.running import RunningAt, stage_as_open_runs
from condormeter.model.diagnosis.finding import Context
from condormeter.model.diagnosis.hosts import HostFault
from condormeter.model.diagnosis.profile import BatchName, Kind, Profile, Scarcity
from condormeter.model.facts import Run
from condormeter.model.periods import Level
from condormeter.model.running.jobs import RunningJob
from condormeter.model.units import SECONDS_PER_DAY
from condormeter.reports.diagnoses import Diagnosis, diagnose_kinds
from condormeter.settings.sections import Settings

_HISTORY_SECONDS = 7 * SECONDS_PER_DAY
_PROFILE_SECONDS = 900
"""The profile of a batch's running jobs serves for this long. HTCondor's own samples are no fresher."""
_PROFILED_JOBS_PER_SECOND = 10
"""A large batch's profile takes seconds to make, so it and the batch's diagnoses are renewed less often."""
_request_of = attrgetter("job_type", "executable", "cores", "gpus", "requested_memory_bytes")


class _Profiled(NamedTuple):
    """A batch's running jobs, at some time."""

    time: int
    broken_rules: int
    profiles: dict[Kind, Profile]
    diagnoses: dict[object, Diagnosis]
    """By a job's request."""


RunningProfiles = dict[BatchName, _Profiled]


@dataclass
class Scene:
    schedd: str
    """Or `WHOLE_LEDGER`, or `DAEMON_ADS`."""
    time: int
    """By the schedd's clock."""
    running: Collection[RunningJob]
    ledger: Ledger
    settings: Settings
    running_profiles: RunningProfiles = field(default_factory=dict)
    """An earlier poll can hand them on."""
    reported_keys: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    """By rule: the running jobs that it has reported."""

    def __post_init__(self) -> None:
        self.ledger.policy = self.policy = self.settings.reconciling
        self.ledger.most_compared_runs = 0  # The last hour is compared anyway, and the days before can wait.
        self.thresholds = self.settings.thresholds.of
        self.window_time = self.time - round(self.settings.alerts.window_seconds)
        for batch in [
            batch for batch, (time, *_) in self.running_profiles.items() if abs(self.time - time) >= _PROFILE_SECONDS
        ]:
            del self.running_profiles[batch]

    @cached_property
    def running_by_batch(self) -> defaultdict[BatchName, list[RunningJob]]:
        found: defaultdict[BatchName, list[RunningJob]] = defaultdict(list)
        for job in self.running:
            found[job.owner, job.batch].append(job)
        return found

    @cached_property
    def with_broken_rules(self) -> list[RunningJob]:
        return [job for job in self.running if job.broken_rules]

    @cached_property
    def context(self) -> Context:
        # The site's grace period has passed, so the jobs are no longer setting up.
        return Context(pool_scarcity(self.ledger) or Scarcity(), is_settled=True)

    @cached_property
    def black_holes(self) -> dict[str, HostFault]:
        return recent_black_holes(self.ledger, self.time, map(self.sighting, self.running), self.settings.alerts)

    def sighting(self, job: RunningJob) -> RunningAt:
        return RunningAt(None, self.schedd, self.time, job)

    def diagnoses(self, examples: Sequence[Run]) -> list[Diagnosis]:
        """Return, for each run, the diagnosis of all like it: those that are going, and those of the past week."""
        week = Filter(
            since_time=Level.DAY.floor(self.time - _HISTORY_SECONDS), until_time=Level.DAY.ceiling(self.time + 1)
        )
        if not (batches := list({(run.owner, run.batch) for run in examples})):
            return []
        ended = profiles(self.ledger, week, batches=batches, has_open_runs=False)
        found: list[tuple[Kind, Profile]] = []
        for kind in (kind_of(self.ledger, run) for run in examples):
            parts = filter(None, (ended.get(((), kind)), self._running_profile(kind)))
            found.append((kind, Profile.joined(kind.cores or 0, kind.gpus, parts, [])))
        jobs = (job for batch in batches for job in _showing_requests(self.running_by_batch[batch]))
        stage_as_open_runs(self.ledger, (self.sighting(job).as_run(self.policy) for job in jobs))
        return diagnose_kinds(self.ledger, found, self.context, week)

    def diagnoses_of_running(self, jobs: Sequence[RunningJob]) -> list[Diagnosis]:
        """Return the same for jobs that run. For a large batch, it may be that of an earlier poll."""
        found = [
            known.diagnoses.get(_request_of(job)) if (known := self._recent((job.owner, job.batch))) else None
            for job in jobs
        ]
        due = [job for job, diagnosis in zip(jobs, found, strict=True) if diagnosis is None]
        new = self.diagnoses([self.sighting(job).as_run(self.policy) for job in due])
        for job, diagnosis in zip(due, new, strict=True):
            self.running_profiles[job.owner, job.batch].diagnoses[_request_of(job)] = diagnosis
        return [diagnosis or new.pop(0) for diagnosis in found]

    def _recent(self, batch: BatchName) -> _Profiled | None:
        """Return what is known of a batch, if it is too soon for one so large to be profiled again."""
        known, jobs = self.running_profiles.get(batch), self.running_by_batch[batch]
        return known if known and abs(self.time - known.time) < len(jobs) // _PROFILED_JOBS_PER_SECOND else None

    def _running_profile(self, kind: Kind) -> Profile | None:
        batch = kind[:2]
        if (recent := self._recent(batch)) and kind in recent.profiles:
            return recent.profiles[kind]
        jobs, known = self.running_by_batch[batch], self.running_profiles.get(batch)
        broken = sum(len(job.broken_rules or ()) for job in jobs)
        if known is None or abs(known.broken_rules - broken) > broken / 10:
            runs = (self.sighting(job).as_run(self.policy) for job in jobs)
            known = _Profiled(self.time, broken, profiles_of_runs(self.ledger, runs), {})
            self.running_profiles[batch] = known
        return known.profiles.get(kind)


def _showing_requests(jobs: list[RunningJob]) -> Iterator[RunningJob]:
    """Yield each request's first start, last start and last cluster. Those tell whether a batch has been mended."""
    by_request = defaultdict(list)
    for job in jobs:
        by_request[_request_of(job)].append(job)
    for alike in by_request.values():
        yield min(alike, key=attrgetter("start_time"))
        yield max(alike, key=attrgetter("start_time"))
        yield max(alike, key=attrgetter("cluster"))
