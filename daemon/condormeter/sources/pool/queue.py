"""Queries of a schedd's queue. Each runs in a worker process and yields its results in pieces."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import ceil

import classad2
import htcondor2
import msgspec

from condormeter.model.facts import Status
from condormeter.model.running.totals import WaitingJobs
from condormeter.model.runs.evidence import (
    STATUS_NAMES,
    JobStatus,
    Observation,
    Source,
    Universe,
    split_job_key,
)
from condormeter.model.units import MIB
from condormeter.settings.ad_options import AdOptions
from condormeter.sources.ad_values import Values, accounting_group, amount, read_values, text
from condormeter.sources.ads import AdReader, UnreadableAdError
from condormeter.sources.pool.collector import ScheddAddress
from condormeter.sources.pool.pulses import fingerprint_of

BATCH_ADS = 2500
STOP_SECONDS = 3600

_RUNNING = "(JobStatus == 2 || JobStatus == 6 || JobStatus == 7)"
# A held, removed or completed job keeps its slot until its shadow has gone. The hour guards against a stale date.
_STOPPING = (
    f"(JobStatus > 2 && JobStatus < 6 && ShadowBday isnt undefined && EnteredCurrentStatus > time() - {STOP_SECONDS})"
)
# A transfer shadow, which stages input for several jobs, has a negative ProcId.
ON_A_SLOT = f"(({_RUNNING} || {_STOPPING}) && ProcId >= 0)"
FIRST_RUN = "((JobStatus == 2 && JobUniverse == 5 && JobStartDate is JobCurrentStartDate && ProcId >= 0) is true)"
_IMPLIED_BY_FIRST_RUN = {"jobstatus": 2, "jobuniverse": 5}


_encode = msgspec.msgpack.Encoder().encode
_decode_observations = msgspec.msgpack.Decoder(list[Observation]).decode


class AdBatch(msgspec.Struct):
    encoded: bytes
    """MessagePack crosses to the daemon several times faster than pickled structs do."""
    fingerprints: list[int]
    faults: list[str]
    schedd_time: int | None

    def observations(self) -> list[Observation]:
        return _decode_observations(self.encoded)


class JobCount(msgspec.Struct):
    jobs: int
    time: int
    """By the schedd's clock."""


def in_batches(
    ads: list[classad2.ClassAd], reader: AdReader, source: Source, implied: Values | None = None
) -> Iterator[AdBatch]:
    """Empties `ads` from its end, to give memory back early."""
    while ads:
        observations, fingerprints, faults, schedd_time = [], [], [], None
        for ad in ads[-BATCH_ADS:]:
            try:
                values = read_values(ad, reader.wanted, is_projected=True)
                if implied:
                    values |= implied
                observation = reader.interpret(ad, values, source)
            except (UnreadableAdError, msgspec.DecodeError, RecursionError) as error:
                faults.append(str(error))
                continue
            if observation is not None:
                observations.append(observation)
                schedd_time = values.get("servertime")
                fingerprints.append(fingerprint_of(values) if source is Source.QUEUE else 0)
        del ads[-BATCH_ADS:]
        yield AdBatch(_encode(observations), fingerprints, faults, schedd_time if type(schedd_time) is int else None)


def slice_of(index: int, count: int) -> str:
    """One of `count` constraints that share out all jobs evenly, whether they come in large clusters or singly."""
    return "true" if count == 1 else f"((ClusterId + ProcId) % {count} == {index})"


def ranges_of(keys: Sequence[int], most: int) -> list[str]:
    """Constraints that share out all jobs by ranges of ids, with at most so many of these sorted keys in each."""
    if len(keys) <= most:
        return ["true"]
    step = ceil(len(keys) / ceil(len(keys) / most))
    bounds = [
        "(ClusterId > {0} || (ClusterId == {0} && ProcId >= {1}))".format(*split_job_key(key))
        for key in keys[step::step]
    ]
    return [f"({lower} && !{upper})" for lower, upper in pairwise(["true", *bounds, "false"])]


def any_of(keys: Sequence[int]) -> str:
    """A look-up in a nested ad costs the schedd the same for ten jobs as for ten thousand."""
    if not keys:
        return "false"
    members = ";".join("j{}_{}=true".format(*split_job_key(key)) for key in keys)
    # The first test is cheaper, and spares the look-up for most of a long queue.
    least_cluster, _ = split_job_key(min(keys))
    return f'(ClusterId >= {least_cluster} && [{members}][strcat("j", ClusterId, "_", ProcId)] is true)'


def may_have_news(since_time: int) -> str:
    """Jobs on a slot that have started since then, that do not simply run, or whose CPU figures carry no time."""
    has_started = f"EnteredCurrentStatus >= {since_time} || JobCurrentStartDate >= {since_time}"
    # Such a figure is dated by the poll that finds it, so it must not wait for a full pass.
    has_no_clock = "StatsLifetimeStarter is undefined || WantDocker is true"
    return f"((JobStatus != 2 || {has_no_clock} || {has_started}) && {ON_A_SLOT})"


def stopped_since(schedd_time: int) -> str:
    """Jobs off their slot with something to record. Jobs that merely wait are never fetched."""
    # Codes 15 and 16 are holds at submission, which a large queue has by the thousand.
    was_held = "NumHolds > 0 && (DAGManJobId isnt undefined || !member(HoldReasonCode ?: LastHoldReasonCode, {15, 16}))"
    worth_recording = f"JobCurrentStartDate isnt undefined || JobStatus == 4 || ({was_held}) is true"
    clock_stepped_back = f"time() < {schedd_time}"
    is_news = f"(EnteredCurrentStatus >= {schedd_time} || {clock_stepped_back}) && ({worth_recording})"
    return f"(JobStatus != 2 && (!{ON_A_SLOT} && {is_news}))"


def job_constraint(cluster: int, proc: int | None) -> str:
    return f"ClusterId == {cluster}" + ("" if proc is None else f" && ProcId == {proc}")


def owner_constraint(owner: str | None) -> str:
    return "true" if owner is None else f"Owner is {classad2.quote(owner)}"


def count_jobs(schedd: ScheddAddress, constraint: str) -> Iterator[JobCount]:
    (summary,) = schedd.connect().query(constraint, opts=htcondor2.QueryOpt.SummaryOnly)
    yield JobCount(int(summary["Jobs"]), int(summary.get("ServerTime", 0)))


def read_jobs(schedd: ScheddAddress, options: AdOptions, constraint: str) -> Iterator[AdBatch]:
    reader = AdReader(options)
    yield from in_batches(schedd.connect().query(constraint, reader.attributes), reader, Source.QUEUE)


def read_first_runs(schedd: ScheddAddress, options: AdOptions, constraint: str) -> Iterator[AdBatch]:
    reader = AdReader(options)
    ads = schedd.connect().query(f"{constraint} && {FIRST_RUN}", reader.first_run_attributes)
    # Jobs of one cluster change together, so they are best stored together. An id begins with its cluster.
    ads.sort(key=lambda ad: str(ad.get("globaljobid")), reverse=True)
    yield from in_batches(ads, reader, Source.QUEUE, _IMPLIED_BY_FIRST_RUN)


def count_waiting(schedd: ScheddAddress, options: AdOptions) -> Iterator[WaitingJobs]:
    """The schedd groups alike jobs itself, so half a million of them cost the daemon a few ads."""
    reader, connection = AdReader(options), schedd.connect()
    routed = "RoutedToJobId" if options.counts_routed_copy else "RoutedFromJobId"
    # The schedd tests each job, and then each group again. A group has only the projected attributes, so no ProcId.
    is_extra = f"ProcId < 0 || (JobUniverse == {Universe.PARALLEL} && ProcId > 0)"
    counts_once = f"{routed} is undefined && ({is_extra}) isnt true"
    projection = ["Owner", "AcctGroup", "AccountingGroup", "JobStatus", "JobUniverse", "GridResource"]
    projection += ["RequestCpus", "OriginalCpus", "MaxHosts", "RequestGPUs", "RequestMemory", *reader.cores_attributes]

    def alike(ad: classad2.ClassAd, values: Values, status: Status | None, jobs: float) -> WaitingJobs:
        # A request that depends on the machine asks for at least one core.
        cores = reader.cores(ad, values)
        owner, group = text(values.get("owner")), accounting_group(values)
        gpus, memory_mib = (jobs * (amount(values.get(name)) or 0) for name in ("requestgpus", "requestmemory"))
        return WaitingJobs(
            owner, group, status, int(jobs), jobs * (1 if cores is None else cores), gpus, memory_mib * MIB
        )

    for ad in connection.query(f"!{_RUNNING} && {counts_once}", projection, opts=htcondor2.QueryOpt.GroupBy):
        values = read_values(ad, reader.wanted)
        if (
            type(status := values.get("jobstatus")) is int
            and status in STATUS_NAMES
            and not reader.is_forwarded(values)
        ):
            yield alike(ad, values, STATUS_NAMES[JobStatus(status)], amount(values.get("jobcount")) or 0)
    if schedd.has_unmaterialized_jobs:
        factories = "ProcId is undefined && JobStatus isnt 5 && (JobMaterializePaused ?: 0) == 0"
        projection += ["TotalSubmitProcs", "JobMaterializeNextProcId"]
        for ad in connection.query(factories, projection, opts=htcondor2.QueryOpt.IncludeClusterAd):
            values = read_values(ad, reader.wanted)
            submitted, made = amount(values.get("totalsubmitprocs")), amount(values.get("jobmaterializenextprocid"))
            if submitted is not None and made is not None and submitted > made and not reader.is_forwarded(values):
                yield alike(ad, values, None, submitted - made)
