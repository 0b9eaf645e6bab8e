"""Find out why jobs wait: one job for its owner, or one of each kind for the ledger."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from condormeter.ledger.database import Ledger
from condormeter.ledger.waiting import EXAMINED, WAITING_JOBS
from condormeter.model.facts import Job
from condormeter.model.matching import Match, WaitCause
from condormeter.model.runs.evidence import STATUS_NAMES, Evidence, job_key
from condormeter.model.runs.reconcile import reconcile
from condormeter.model.waiting import Examination, drop_harmless_rivals
from condormeter.settings.ad_options import AdOptions
from condormeter.settings.sections import Settings
from condormeter.sources.files.whole_ads import SavedPool
from condormeter.sources.pool import collector
from condormeter.sources.pool.collector import ScheddAddress
from condormeter.sources.pool.waiting import SampledJob, match_samples, sample_jobs
from condormeter.sources.pool.workers import QueryError, Workers

_MOST_EXAMINED = 200
"""Kinds of one schedd's jobs, at a time."""


def matcher(
    settings: Settings, paths: list[Path], asks_pool: bool, warn: Callable[[str], None]
) -> Callable[[Job], Match | None]:
    """Return a function that tests an idle job against the pool, or against the machines that the files have."""

    @cache
    def saved_pool() -> SavedPool:
        files = [file for path in paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
        return SavedPool([path for path in files if path.is_file()])

    def match(job: Job) -> Match | None:
        if not asks_pool:
            return saved_pool().match(job.schedd, job.job_id)
        with Workers(settings.condor) as workers:
            try:
                schedds = [schedd for pool in settings.pools for schedd in workers.call(collector.find_schedds, pool)]
                for schedd in (schedd for schedd in schedds if schedd.name == job.schedd):
                    found = workers.call(sample_jobs, schedd, settings.ad_options, [job_key(job.cluster, job.proc)])
                    for sample in [sample for sample in found if sample.ad]:
                        return next(
                            iter(list(workers.call(match_samples, tuple(settings.pools), [sample], True))), None
                        )
            except QueryError as error:
                warn(f"The job could not be tested against the pool's machines: {error}. {error.fix}")
        return None

    return match


def examine_waiting_jobs(
    ledger: Ledger,
    workers: Workers,
    schedds: Sequence[ScheddAddress],
    pools: Sequence[str],
    options: AdOptions,
    fresh_seconds: float,
) -> None:
    """Examine the kinds that are new, and those last examined so long ago. A silent schedd keeps what is known."""
    now, known = int(time.time()), dict[str, dict[str, Examination]]()
    samples: list[tuple[str, str, SampledJob]] = []
    for schedd in schedds:
        kinds = {own.name: own for own in WAITING_JOBS.get(ledger, schedd.name) if own.ids}
        earlier = known[schedd.name] = {
            name: own for name, own in EXAMINED.get(ledger, schedd.name).items() if name in kinds
        }
        times = {name: earlier[name].time if name in earlier else 0 for name in kinds}
        due = sorted(
            (times[name], -kinds[name].jobs, name) for name in kinds if abs(now - times[name]) >= fresh_seconds
        )
        names = {kinds[name].example_key: name for *_, name in due[:_MOST_EXAMINED]}
        with suppress(QueryError):
            for sample in list(workers.call(sample_jobs, schedd, options, list(names))) if names else ():
                name = names[job_key(sample.observation.cluster, sample.observation.proc)]
                if STATUS_NAMES[sample.observation.status] == kinds[name].status:
                    samples.append((schedd.name, name, sample))
    # If there is no time for all, those that have waited longest for it go first.
    samples.sort(key=lambda own: (own[2].ad is not None, known[own[0]][own[1]].time if own[1] in known[own[0]] else 0))
    idle = [sample for *_, sample in samples if sample.ad]
    matches = [None] * (len(samples) - len(idle)) + (
        list(workers.call(match_samples, tuple(pools), idle, False)) if idle else []
    )
    for (schedd_name, name, sample), match in zip(samples, matches, strict=False):
        if job := reconcile(Evidence([sample.observation]), ledger.policy)[0]:
            before, examination = known[schedd_name].get(name), Examination(now, job, match)
            if match and match.cause is WaitCause.UNMATCHABLE:
                examination.unmatchable_since_time = (before and before.unmatchable_since_time) or now
            known[schedd_name][name] = examination
    drop_harmless_rivals([own.match for examined in known.values() for own in examined.values() if own.match])
    for schedd_name, examined in known.items():
        if examined != EXAMINED.get(ledger, schedd_name):
            EXAMINED.put(ledger, examined, schedd_name)
