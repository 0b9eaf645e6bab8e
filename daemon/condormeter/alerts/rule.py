"""A rule is a finding, a threshold and a duration. Here is what the rules of each kind do with those."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

from msgspec import structs

from condormeter.alerts.commands import edit_commands, hold_commands, hold_idle_commands
from condormeter.alerts.scene import Scene
from condormeter.ledger.usage import count_completed_runs, jobs_held_without_run, lost_runs
from condormeter.model.alerts import WHOLE_LEDGER, WORST_JOBS, Breach, Subject
from condormeter.model.diagnosis.finding import Finding
from condormeter.model.diagnosis.findings.badput import Badput, explain_loss
from condormeter.model.diagnosis.findings.stalled import Stalled
from condormeter.model.diagnosis.profile import ENDINGS_BY_CAUSE, Profile, Scarcity
from condormeter.model.facts import Cause, Job, Record, Run
from condormeter.model.running.jobs import RunningJob, RunState
from condormeter.model.runs.sample import Sample
from condormeter.model.units import SECONDS_PER_HOUR
from condormeter.reports.diagnoses import Diagnosis
from condormeter.settings.alerts import Thresholds
from condormeter.text import Words, counted, duration, spell

_STALE_UPDATES = 2


class Rule(ABC):
    name: str
    scope: str | None = WHOLE_LEDGER
    """The scene that it is applied to. None stands for that of each schedd's poll."""
    when_over: str

    @abstractmethod
    def breaches(self, scene: Scene) -> Iterable[Breach]: ...

    def ending(self, scene: Scene, breach: Breach) -> tuple[bool, str]:
        """Tell whether all is well, and why the breach is no longer found."""
        return True, self.when_over


def batch_breach(
    worst: RunningJob | Run | Job,
    jobs: int,
    job_ids: Sequence[str],
    summary: str,
    advice: Words,
    wasted_core_seconds: float,
) -> Breach:
    subject = Subject.of_batch(worst.owner, worst.batch)
    breach = Breach(subject, worst.group, jobs, list(job_ids[:WORST_JOBS]), summary, spell(advice), wasted_core_seconds)
    return structs.replace(breach, tags=worst.tags, fields=worst.fields)


def job_name(record: Run | Job) -> str:
    return f"{record.job_id} on {record.schedd}" if record.schedd else record.job_id


def diagnosis_of(scene: Scene, example: Run | Job) -> Diagnosis:
    return scene.diagnoses([Run(**{name: getattr(example, name) for name in Record.__struct_fields__})])[0]


def advice_on_loss(example: Run | Job, diagnosis: Diagnosis) -> Words:
    return [f"Job {example.job_id}, for one:", explain_loss(example, diagnosis.case)]


@dataclass
class RunningRule(Rule):
    """About running jobs. `job.broken_rules` tells since when each has been past the threshold."""

    name: str
    findings: tuple[type[Finding], ...]
    """Those of the batch's diagnosis that make the advice."""
    is_past_threshold: Callable[[RunningJob, Thresholds, bool], bool]
    """Its last argument tells whether the job was past it before."""
    wasted_core_seconds: Callable[[RunningJob, Sample, Thresholds, Scarcity], float | None]
    """Since that sample. None if that has not lasted long enough."""
    summary: Callable[[float, Scarcity], str]
    """Of the core-hours wasted."""
    other_advice: Callable[[Profile], str]
    """For when the diagnosis has none of the findings."""
    judges_whole_run: bool = False
    """Otherwise it judges the time between the two latest samples."""
    is_confirmed: Callable[[RunningJob, Profile, Thresholds, Scarcity], bool] | None = None
    """By what else is known of the worst job's batch."""
    scope = None

    def breaches(self, scene: Scene) -> Iterator[Breach]:
        groups = [sorted(offenders, key=itemgetter(0), reverse=True) for offenders in self._offenders(scene)]
        worst_jobs = [offenders[0][1] for offenders in groups]
        for offenders, diagnosis in zip(groups, scene.diagnoses_of_running(worst_jobs), strict=True):
            profile, findings = diagnosis.case.profile, diagnosis.findings
            worst, wasted, scarcity = offenders[0][1], sum(seconds for seconds, _ in offenders), scene.context.scarcity
            limits = scene.thresholds(worst)
            if self.is_confirmed and not self.is_confirmed(worst, profile, limits, scarcity):
                continue
            scene.reported_keys[self.name].update(job.key for _, job in offenders)
            has_one_kind = len({(job.cores, job.gpus, job.job_type) for _, job in offenders}) == 1
            advice = [found for found in findings if isinstance(found.unmended, self.findings)]
            breach = batch_breach(
                worst,
                len(offenders),
                [job.job_id for _, job in offenders[:WORST_JOBS]],
                f"Running jobs affected: {len(offenders)}. {self.summary(wasted / SECONDS_PER_HOUR, scarcity)}",
                [
                    None if has_one_kind else f"Jobs like {worst.job_id}, with {profile.size}:",
                    advice or self.other_advice(profile),
                ],
                wasted,
            )
            breach.min_wasted_core_seconds = limits.min_wasted_core_hours * SECONDS_PER_HOUR
            jobs = [(scene.schedd, job.job_id) for _, job in offenders]
            breach.commands = hold_commands(self.name, jobs) + edit_commands(jobs, advice)
            yield breach

    def ending(self, scene: Scene, breach: Breach) -> tuple[bool, str]:
        running = scene.running_by_batch[breach.subject.owner, breach.subject.name]
        if any(not _can_be_judged(job, scene) for job in running if job.job_id in breach.worst_job_ids):
            return (
                False,
                "These jobs cannot be judged now: they are suspended or transferring, or their samples are old.",
            )
        return True, "These jobs have ended or recovered." if running else "These jobs no longer run."

    def _offenders(self, scene: Scene) -> Iterable[list[tuple[float, RunningJob]]]:
        """Return the jobs that break the rule, batch by batch, each with the core-seconds that it has wasted."""
        found: defaultdict[object, list[tuple[float, RunningJob]]] = defaultdict(list)
        # A job that hangs breaks the other rules too, and one alert is enough.
        stalled_keys = scene.reported_keys[Stalled.name]
        for job in scene.with_broken_rules:
            if (since := (job.broken_rules or {}).get(self.name)) is None or job.key in stalled_keys:
                continue
            limits = scene.thresholds(job)
            # An earlier poll may have found the rule broken by other thresholds than today's.
            is_broken = (
                limits.has_rule(self.name) and _can_be_judged(job, scene) and self.is_past_threshold(job, limits, True)
            )
            if (
                is_broken
                and (wasted := self.wasted_core_seconds(job, since, limits, scene.context.scarcity)) is not None
            ):
                found[job.owner, job.group, job.batch].append((wasted, job))
        return found.values()


def _can_be_judged(job: RunningJob, scene: Scene) -> bool:
    fresh_time = scene.time - _STALE_UPDATES * scene.policy.cpu_update_seconds
    return (
        job.sample is not None and job.sample.time >= fresh_time and job.state == RunState.RUNNING and bool(job.cores)
    )


@dataclass
class BadputRule(Rule):
    """Within `window_seconds`, at least `min_failed_jobs` and `failure_share` of a batch's jobs have ended badly."""

    name: str
    findings: tuple[type[Badput], ...]
    fate: str
    counts_holds_without_run: bool = False

    def __post_init__(self) -> None:
        self.when_over = f"Lately, few or none of its jobs {self.fate}. Those that did may still need you."

    def breaches(self, scene: Scene) -> Iterator[Breach]:
        for (owner, _, batch), records in self._lost(scene).items():
            limits, job_ids = scene.thresholds(records[-1]), list(dict.fromkeys(map(job_name, reversed(records))))
            if not limits.has_rule(self.name) or len(job_ids) < limits.min_failed_jobs:
                continue
            # The first to end are those that fail, so the jobs that still run must count as well.
            others = count_completed_runs(scene.ledger, scene.window_time, owner, batch) + len(
                scene.running_by_batch[owner, batch]
            )
            if len(job_ids) >= limits.failure_share * (len(job_ids) + others):
                summary = (
                    f"In the last {duration(scene.time - scene.window_time)}, "
                    f"{counted(len(job_ids), 'job')} {self.fate}"
                )
                summary += f", beside {others:,} that succeeded or still run." if others else ", and none succeeded."
                counts = Counter((record.cause, record.reason_pattern) for record in records)
                typical = max(reversed(records), key=lambda record: counts[record.cause, record.reason_pattern])
                wasted = sum(record.core_seconds or 0 for record in records if isinstance(record, Run))
                diagnosis, jobs = diagnosis_of(scene, typical), [(own.schedd, own.job_id) for own in records[::-1]]
                advice = advice_on_loss(typical, diagnosis)
                breach = batch_breach(records[-1], len(job_ids), job_ids, summary, advice, wasted)
                causes = (found for found in diagnosis.findings if isinstance(found, self.findings))
                breach.commands = hold_idle_commands(self.name, jobs) + edit_commands(jobs, causes)
                yield breach

    def _lost(self, scene: Scene) -> dict[tuple[str | None, ...], list[Run | Job]]:
        names = {finding.name for finding in self.findings}
        runs = lost_runs(
            scene.ledger, scene.window_time, (cause for cause, ending in ENDINGS_BY_CAUSE.items() if ending in names)
        )
        # This scene's own running jobs may show a black hole sooner than the ledger does.
        records: list[Run | Job] = [run for run in runs if run.host not in scene.black_holes]
        if self.counts_holds_without_run:
            held = jobs_held_without_run(scene.ledger, scene.window_time)
            records += [job for job in held if job.cause not in (Cause.USER_HOLD, Cause.SUBMITTED_ON_HOLD)]
        by_batch: defaultdict[tuple[str | None, ...], list[Run | Job]] = defaultdict(list)
        for record in records:
            by_batch[record.owner, record.group, record.batch].append(record)
        return by_batch
