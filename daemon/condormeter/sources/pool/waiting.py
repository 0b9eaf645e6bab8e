"""Count a schedd's waiting jobs, and test some of them against a pool. Runs in a worker process."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from math import inf
from typing import Any

import classad2
import htcondor2
from msgspec import Struct

from condormeter.model.accounts import lineage
from condormeter.model.facts import Cause, Job, Status, as_json
from condormeter.model.matching import Match
from condormeter.model.runs.causes import classify
from condormeter.model.runs.evidence import STATUS_NAMES, JobStatus, Observation, Source, Universe, job_key
from condormeter.model.units import MIB, to_bytes
from condormeter.model.waiting import IdRange, WaitingJobs, gathered
from condormeter.settings.ad_options import AdOptions
from condormeter.sources.ad_values import (
    UnreadableAdError,
    Values,
    accounting_group,
    amount,
    disarmed,
    read_values,
    text,
)
from condormeter.sources.ads import AdReader
from condormeter.sources.matching import REJECTION_SECONDS, Slots, awaits_a_slot
from condormeter.sources.pool.collector import ScheddAddress
from condormeter.sources.pool.queue import RUNNING, any_of, count_jobs

_SAMPLED_JOBS, _MOST_LISTED_JOBS, _MOST_GROUPS = 2000, 20_000, 20_000
_COUNTED = """Owner AcctGroup AccountingGroup JobStatus JobUniverse GridResource RequestCpus OriginalCpus MaxHosts
    RequestGPUs RequestMemory HoldReasonCode HoldReasonSubCode""".split()  # noqa: SIM905
_DETAILS: tuple[list[str], ...] = (
    ["JobBatchName", "AutoClusterId", "ClusterId", "EnteredCurrentStatus", "DeferralTime", "JobCoolDownExpiration"],
    ["JobBatchName", "AutoClusterId"],
    [],
)
"""What jobs are grouped by besides. The first that gives few enough groups is used."""
_POLICY_CODES = (3, 21, 26)
_MOST_REJECTIONS = 5000
_MATCHING_SECONDS = 20
_BETTER_PRIORITY, _MOST_AHEAD = 0.8, 50


class SampledJob(Struct):
    observation: Observation
    ad: str | None
    """Whole, if the job awaits a slot."""
    rejection: str | None
    max_jobs_running: int | None


def count_waiting(schedd: ScheddAddress, options: AdOptions) -> Iterator[list[WaitingJobs]]:
    """Count waiting jobs. Of a long queue the schedd groups alike ones itself, so half a million cost a few ads."""
    reader, connection = AdReader(options), schedd.connect()
    routed = "RoutedToJobId" if options.counts_routed_copy else "RoutedFromJobId"
    # The schedd tests each job, and then each group again. A group has only the projected attributes, so no ProcId.
    is_extra = f"ProcId < 0 || (JobUniverse == {Universe.PARALLEL} && ProcId > 0)"
    constraint = f"!{RUNNING} && {routed} is undefined && ({is_extra}) isnt true"
    counted, wanted = [*_COUNTED, *reader.expression_attributes], reader.wanted | {name.lower() for name in _DETAILS[0]}

    def ask(names: list[str], also: str = "", **how: Any) -> list[tuple[classad2.ClassAd, Values]]:
        return [(ad, read_values(ad, wanted)) for ad in connection.query(also + constraint, names, **how)]

    def is_varied(details: list[str]) -> bool:
        return len({tuple(str(values.get(name.lower())) for name in details) for _, values in ads}) > 0.9 * len(ads)

    singly, most = schedd.projection([*counted, *_DETAILS[0], "ProcId", "HoldReason"]), _SAMPLED_JOBS
    ads = ask(singly, limit=most)
    if len(ads) == most and is_varied(_DETAILS[0]) and not schedd.sends_whole_ads:
        ads = ask(singly, limit=(most := _MOST_LISTED_JOBS))
    for details in [details for details in _DETAILS if not is_varied(details)] if len(ads) == most else ():
        ads = ask([*counted, *details], opts=htcondor2.QueryOpt.GroupBy, limit=_MOST_GROUPS if details else -1)
        if len(ads) < _MOST_GROUPS:
            break
    # A policy's holds have one code, and only their words tell the causes apart.
    if 0 < sum(values.get("jobcount") or 0 for _, values in ads if _is_held_by_policy(values)) <= _MOST_LISTED_JOBS:
        by_policy = f"JobStatus == 5 && member(HoldReasonCode, {{{str(_POLICY_CODES)[1:-1]}}}) && "
        ads = [pair for pair in ads if not _is_held_by_policy(pair[1])] + ask(singly, by_policy)
    parts = [
        _waiting(reader, ad, values, STATUS_NAMES[JobStatus(status)], 1 if "procid" in values else values["jobcount"])
        for ad, values in ads
        if type(status := values.get("jobstatus")) is int and status in STATUS_NAMES and not reader.is_forwarded(values)
    ]
    if schedd.has_unmaterialized_jobs:
        constraint = "ProcId is undefined && JobStatus isnt 5 && (JobMaterializePaused ?: 0) == 0"
        names = [*counted, "JobBatchName", "TotalSubmitProcs", "JobMaterializeNextProcId"]
        for ad, values in ask(names, opts=htcondor2.QueryOpt.IncludeClusterAd):
            submitted, made = amount(values.get("totalsubmitprocs")), amount(values.get("jobmaterializenextprocid"))
            if submitted is not None and made is not None and submitted > made and not reader.is_forwarded(values):
                parts.append(_waiting(reader, ad, values, None, int(submitted - made)))
    yield gathered(parts)


def _is_held_by_policy(values: Values) -> bool:
    return values.get("jobstatus") == JobStatus.HELD and values.get("holdreasoncode") in _POLICY_CODES


def _cause_of_hold(values: Values) -> Cause | None:
    code, subcode = (
        value if type(value := values.get(f"holdreason{name}")) is int else None for name in ("code", "subcode")
    )
    classify(
        job := Job(status=Status.HELD, reason=text(values.get("holdreason")), reason_code=code, reason_subcode=subcode)
    )
    return job.cause


def _waiting(reader: AdReader, ad: classad2.ClassAd, values: Values, status: Status | None, jobs: int) -> WaitingJobs:
    get, now = values.get, amount(values.get("servertime")) or time.time()
    # A request that depends on the machine asks for at least one core.
    cores, (tags, fields) = reader.cores(ad, values), reader.site_values(ad, values)
    if status is Status.IDLE:
        # Until the negotiator has seen a job, its cluster must stand for its Requirements.
        auto_cluster = amount(get("autoclusterid"))
        is_put_off = [(amount(get(name)) or 0) > now for name in ("deferraltime", "jobcooldownexpiration")]
        likeness = f"{get('jobuniverse')} {auto_cluster} {auto_cluster is None and get('clusterid')} {is_put_off}"
    else:
        likeness = str(amount(get("holdreasoncode")))
    # A group names its first job and its last.
    named = f"{get('clusterid')}.{get('procid')}" if "procid" in values else get("jobids") or ""
    keys = [job_key(int(cluster), int(proc)) for cluster, proc in re.findall(r"(\d+)\.(\d+)", named)]
    since_time = int(min(now, amount(get("enteredcurrentstatus")) or 0)) or None
    return WaitingJobs(
        owner=text(get("owner")),
        group=accounting_group(values),
        status=status,
        jobs=jobs,
        cores=1 if cores is None else cores,
        gpus=amount(get("requestgpus")),
        memory_bytes=to_bytes(amount(get("requestmemory")), MIB),
        batch=text(get("jobbatchname")),
        tags=as_json(tags),
        fields=as_json(fields),
        cause=_cause_of_hold(values) if status is Status.HELD else None,
        likeness=likeness,
        ids=[IdRange(min(keys), max(keys), jobs, since_time)] if keys else [],
    )


def sample_jobs(schedd: ScheddAddress, options: AdOptions, keys: Sequence[int]) -> Iterator[SampledJob]:
    reader, connection = AdReader(options, schedd.name), schedd.connect()
    ads = list(map(disarmed, connection.query(any_of(keys))))
    rejections: dict[object, str | None] = {}
    limit = None
    if any(map(awaits_a_slot, ads)):
        # The negotiator leaves its verdict on only one of the jobs that are alike. The newest comes last here.
        rejected = f"(LastRejMatchTime ?: 0) > time() - {REJECTION_SECONDS} && JobStatus == 1"
        names = ["Owner", "AutoClusterId", "LastRejMatchTime", "LastRejMatchReason"]
        found = (read_values(ad, ()) for ad in connection.query(rejected, names, limit=_MOST_REJECTIONS))
        for values in sorted(found, key=lambda values: amount(values.get("lastrejmatchtime")) or 0):
            if (auto_cluster := amount(values.get("autoclusterid"))) is not None:
                rejections[values.get("owner"), auto_cluster] = text(values.get("lastrejmatchreason"))
        limit = _reached_limit(schedd)
    for ad in ads:
        with suppress(UnreadableAdError):
            if observation := reader.interpret(ad, values := read_values(ad, reader.wanted), Source.QUEUE):
                rejection = rejections.get((observation.owner, amount(values.get("autoclusterid"))))
                yield SampledJob(observation, repr(ad) if awaits_a_slot(ad) else None, rejection, limit)


def _reached_limit(schedd: ScheddAddress) -> int | None:
    named = f"Name == {classad2.quote(schedd.name)}"
    ads = htcondor2.Collector(schedd.pool).query(htcondor2.AdType.Schedd, named, ["MaxJobsRunning"])
    if not ads or (limit := amount(ads[0].get("MaxJobsRunning"))) is None:
        return None
    (count,) = count_jobs(schedd, f"{RUNNING} && !member(JobUniverse, {{7, 9, 12}})")
    return int(limit) if count.jobs >= limit else None


def match_samples(pools: Sequence[str], samples: Sequence[SampledJob], with_clauses: bool) -> Iterator[Match | None]:
    """Test jobs against all the pools, to which they may flock. It stops early if that takes long."""

    def ask(kind: Any, constraint: str, names: Sequence[str] = ()) -> list[classad2.ClassAd]:
        return [ad for pool in pools for ad in htcondor2.Collector(pool).query(kind, constraint, list(names))]

    slots = Slots(ask(htcondor2.AdType.Startd, "DynamicSlot isnt true"))
    names = ["Name", "IsAccountingGroup", "Priority", "EffectiveQuota", "WeightedResourcesUsed", "SurplusPolicy"]
    accounts = {_account_name(ad): ad for ad in ask(htcondor2.AdType.Accounting, "true", names)}
    waiting = {_account_name(ad) for ad in ask(htcondor2.AdType.Submitter, "IdleJobs > 0", ["Name"])}
    priorities = {name: amount(ad.get("Priority")) for name, ad in accounts.items()}
    began = time.monotonic()
    for sample in takewhile(lambda _: time.monotonic() - began < _MATCHING_SECONDS, samples):
        if match := slots.match(classad2.ClassAd(sample.ad), with_clauses=with_clauses):
            match.rejection, match.max_jobs_running = sample.rejection or match.rejection, sample.max_jobs_running
            groups = (accounts[name] for name in lineage(match.submitter) if name in accounts)
            group = next((ad for ad in groups if ad.get("IsAccountingGroup") is True), None)
            if group is not None and group.get("SurplusPolicy") == "no":
                used, quota = (amount(group.get(name)) for name in ("WeightedResourcesUsed", "EffectiveQuota"))
                if quota is not None and (used or 0) + (sample.observation.cores or 1) > quota:
                    match.full_quota = f"{group['Name']} uses {used or 0:,.0f} of its quota of {quota:,.0f} cores"
            own = _BETTER_PRIORITY * (priorities.get(match.submitter or "") or 0)
            match.submitters_ahead = sorted(name for name in waiting if (priorities.get(name) or inf) < own)[
                :_MOST_AHEAD
            ]
        yield match


def _account_name(ad: classad2.ClassAd) -> str:
    return str(ad.get("Name")).partition("@")[0].lower()
