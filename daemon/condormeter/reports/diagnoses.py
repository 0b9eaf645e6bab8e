"""Give the diagnosis what it needs from the ledger: for batches, for some runs, or for one job."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct, structs

from condormeter.ledger.database import Ledger
from condormeter.ledger.filters import Filter
from condormeter.ledger.gauges import pool_scarcity
from condormeter.ledger.jobs import KnownJob
from condormeter.ledger.profiles import (
    Names,
    batch_histories,
    job_profile,
    kind_of,
    memory_peaks,
    profiles,
    slowed_runs,
)
from condormeter.ledger.rollups.hosts import host_faults, victims_of
from condormeter.ledger.rollups.reading import Query, read_totals
from condormeter.ledger.rollups.subjects import PRICED, USAGE
from condormeter.ledger.usage import WaitLengths, wait_classes
from condormeter.model.diagnosis.diagnose import diagnose
from condormeter.model.diagnosis.finding import Case, Context, Finding, UsualWait
from condormeter.model.diagnosis.findings.cores import IdleCores
from condormeter.model.diagnosis.findings.gpus import IdleGpus
from condormeter.model.diagnosis.findings.memory import has_uneven_peaks
from condormeter.model.diagnosis.hosts import HostVerdict, with_bad_hosts
from condormeter.model.diagnosis.profile import MEMORY_STEPS_BYTES, BatchName, Kind, Profile, Scarcity
from condormeter.model.facts import Cause, Outcome, Run, Status
from condormeter.model.periods import Level
from condormeter.model.planning.slots import SIZE_LABELS, size_class
from condormeter.model.units import SECONDS_PER_DAY
from condormeter.reports.question import Asked
from condormeter.text import size

_WEEK_SECONDS = 7 * SECONDS_PER_DAY
_LEAST_USUAL_RUNS = 5


class Diagnosis(Struct):
    kind: Kind
    findings: list[Finding]

    @property
    def case(self) -> Case:
        return self.findings[0].case

    @property
    def is_about_request(self) -> bool:
        return any(finding.submit_lines or isinstance(finding, IdleCores | IdleGpus) for finding in self.findings)


def context_of(ledger: Ledger, filter_: Filter) -> Context:
    """Weigh resources by the pool's slots or, without those, by what all jobs were allocated in the period."""
    if scarcity := pool_scarcity(ledger):
        return Context(scarcity)
    amounts = read_totals(ledger, USAGE, Query(edges=filter_.period, measures=PRICED, has_open_runs=True))
    return Context(Scarcity.of(*(amount or 0 for amount in amounts[0][1:])) if amounts else Scarcity())


def diagnoses(
    ledger: Ledger,
    filter_: Filter,
    context: Context,
    groups: Sequence[str] = (),
    batches: Sequence[BatchName] | None = None,
) -> defaultdict[Names, list[Diagnosis]]:
    """Diagnose each kind of job, within each group."""
    found: defaultdict[Names, list[Diagnosis]] = defaultdict(list)
    by_key = profiles(ledger, filter_, groups, batches)
    pairs = [(kind, profile) for (_, kind), profile in by_key.items()]
    for (names, _), diagnosis in zip(by_key, diagnose_kinds(ledger, pairs, context, filter_), strict=True):
        found[names].append(diagnosis)
    return found


def with_slow_hosts(ledger: Ledger, filter_: Filter, context: Context) -> dict[Kind, Context]:
    """Return a context for each kind that had runs on a slow host."""
    faults = ledger.remembered(
        ("slow", *filter_.period), lambda: host_faults(ledger, filter_.period, [HostVerdict.SLOW])
    )
    slowed = ledger.remembered(("slowed", filter_), lambda: slowed_runs(ledger, filter_, faults))
    return {kind: structs.replace(context, host_faults=faults, runs=runs) for kind, runs in slowed.items()}


def diagnose_kinds(
    ledger: Ledger, pairs: Sequence[tuple[Kind, Profile]], context: Context, filter_: Filter
) -> list[Diagnosis]:
    """Diagnose the profiles of a period. Where a request is in question, what else is known of the batch counts too."""
    if not pairs:
        return []
    contexts = with_slow_hosts(ledger, filter_, context)
    # A profile of only some of a batch's hosts or sites may have none of those runs.
    counts = Counter(kind for kind, _ in pairs)
    found = [
        Diagnosis(kind, diagnose(profile, contexts.get(kind, context) if counts[kind] == 1 else context))
        for kind, profile in pairs
    ]
    in_question = [own for own in found if own.is_about_request or has_uneven_peaks(own.case.profile)]
    histories = batch_histories(ledger, [own.kind for own in in_question], filter_.since_time) if in_question else {}
    for own in in_question:
        history, profile = histories[own.kind], own.case.profile
        if has_uneven_peaks(profile):
            history = structs.replace(history, memory_peaks=memory_peaks(ledger, own.kind, filter_))
        own.findings = diagnose(profile, structs.replace(own.case.context, history=history))
    return found


def diagnose_runs(ledger: Ledger, profile: Profile, context: Context) -> list[Finding]:
    """Diagnose a job, a cluster or a job type, whose runs are in the context."""
    findings, sized = diagnose(profile, context), [run for run in context.runs if run.cores == profile.cores]
    if not sized or not (
        (own := Diagnosis(kind_of(ledger, sized[-1]), findings)).is_about_request or has_uneven_peaks(profile)
    ):
        return findings
    first_time, last_time = min(run.start_time for run in sized), max(run.end_time for run in sized)
    history = batch_histories(ledger, [own.kind], first_time)[own.kind]
    if context.job is None:
        completed = (run for run in sized if run.outcome == Outcome.COMPLETED and run.memory_bytes)
        peaks = [(run.memory_bytes or 0, run.wall_seconds or 0) for run in completed]
        history = structs.replace(history, memory_peaks=peaks if has_uneven_peaks(profile) else ())
    if own.kind.batch or own.kind.job_type:
        week = Filter(
            since_time=Level.DAY.floor(first_time - _WEEK_SECONDS),
            until_time=Level.DAY.ceiling(last_time + _WEEK_SECONDS),
        )
        whole = profiles(ledger, week, batches=[own.kind[:2]]).get(((), own.kind))
        total, seen = whole and Case(whole, context).total, own.case.total
        if total and (context.job or total.memory_bytes > seen.memory_bytes or total.needed_cores > seen.needed_cores):
            history = structs.replace(history, whole=total)
    return diagnose(profile, structs.replace(context, history=history))


def context_of_runs(ledger: Ledger, all_runs: Iterable[Run]) -> tuple[Context, set[int]]:
    """Return a context with the faults of these runs' hosts, and the victims of those that were black holes."""
    runs = [run for run in all_runs if run.host]
    period = min((run.start_time for run in runs), default=0), max((run.end_time + 1 for run in runs), default=0)
    faults = host_faults(ledger, period, names={run.host or "" for run in runs}) if runs else {}
    return Context(pool_scarcity(ledger) or Scarcity(), host_faults=faults), victims_of(faults)


def freeable_core_seconds(ledger: Ledger, filter_: Filter) -> float:
    """Add up what every batch would have saved with the cores that it is advised to ask for."""
    context = context_of(ledger, filter_)
    pairs = [(kind, profile) for (_, kind), profile in profiles(ledger, filter_).items() if profile.cores > 1]
    findings = (finding for own in diagnose_kinds(ledger, pairs, context, filter_) for finding in own.findings)
    return sum(finding.saving.seconds for finding in findings if isinstance(finding, IdleCores))


def describe_kind(kind: Kind, others: Sequence[Kind], known: Sequence[str] = ("owner",)) -> str:
    """Name a kind so that it differs from the others. `known` are the dimensions that its row names already."""
    words = [] if "batch" in known else [f"batch {kind.batch}" if kind.batch else "jobs without a batch name"]
    if "owner" not in known:
        words.append(f"of {kind.owner or 'an unknown owner'}")
    alike = [other for other in others if other[:2] == kind[:2]]
    if kind.executable:
        words.append(f"{'' if words else 'jobs '}that run “{kind.executable}”")
    if kind.job_type:
        words.append(f"(type {kind.job_type})" if words else f"type {kind.job_type}")
    if ("batch" in known and not kind.job_type) or any(
        other.job_type == kind.job_type and other != kind for other in alike
    ):
        words.append(f"{'' if words else 'jobs '}with {Profile(kind.cores, kind.gpus).size}")
    if any(other[:-1] == kind[:-1] and other != kind for other in alike):
        step = min(kind.memory_step, len(MEMORY_STEPS_BYTES) - 1)
        words.append(f"and {'up to' if step == kind.memory_step else 'over'} {size(MEMORY_STEPS_BYTES[step])}")
    text = " ".join(words)
    return text[0].upper() + text[1:]


def diagnose_job(asked: Asked, context: Context, victims: set[int], known: KnownJob) -> list[Finding]:
    job, runs = known.job, with_bad_hosts(known.runs, known.evidence_id, victims)
    if runs and runs[-1].cause == Cause.BAD_HOST and job.cause == known.runs[-1].cause:
        job = structs.replace(job, cause=Cause.BAD_HOST)
    context = structs.replace(context, job=job, runs=runs)
    if job.status == Status.IDLE:
        match = known.among.match if known.among else None
        match = match or (asked.match(job) if asked.match and not (known.among and known.among.time) else None)
        usual = usual_waits(asked.ledger, known.asked_time).get(size_class(job.cores, job.gpus))
        context = structs.replace(
            context, idle_seconds=max(0, known.asked_time - job.end_time), match=match, usual_wait=usual
        )
    return diagnose_runs(asked.ledger, job_profile(asked.ledger, runs), context)


def usual_waits(ledger: Ledger, time: int) -> dict[int, UsualWait]:
    """Return, for each class of size, how long the runs that started in the week before that time had waited."""
    week = Filter(since_time=max(0, Level.DAY.floor(time - _WEEK_SECONDS)), until_time=Level.DAY.ceiling(time + 1))

    def add_up() -> dict[int, UsualWait]:
        by_size = defaultdict[int, WaitLengths](WaitLengths)
        for size_place, *wait_class in wait_classes(ledger, week, "size"):
            by_size[size_place].add(*wait_class)
        return {
            place: UsualWait(SIZE_LABELS[place], waits.runs, waits.percentile(50) or 0, waits.percentile(90) or 0)
            for place, waits in by_size.items()
            if waits.runs >= _LEAST_USUAL_RUNS
        }

    return ledger.remembered(("usual waits", week), add_up)
