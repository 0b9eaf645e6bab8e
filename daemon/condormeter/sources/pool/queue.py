"""Queries of a schedd's queue. Each runs in a worker process and yields its results in pieces."""

import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import ceil

import classad2
import htcondor2
import msgspec

from condormeter.model.running.queue import STOP_SECONDS, JobCount
from condormeter.model.runs.evidence import Observation, Source, split_job_key
from condormeter.model.units import SECONDS_PER_DAY
from condormeter.settings.ad_options import AdOptions
from condormeter.sources.ad_values import UnreadableAdError, Values, read_values, text
from condormeter.sources.ads import AdReader
from condormeter.sources.pool.collector import ScheddAddress
from condormeter.sources.pool.updates import fingerprint_of

BATCH_ADS = 2500

RUNNING = "(JobStatus == 2 || JobStatus == 6 || JobStatus == 7)"
# A held, removed or completed job keeps its slot until its shadow has gone.
_STOPPING = (
    f"(JobStatus > 2 && JobStatus < 6 && ShadowBday isnt undefined && EnteredCurrentStatus > time() - {STOP_SECONDS})"
)
# A transfer shadow, which stages input for several jobs, has a negative ProcId.
# Idle jobs are ruled out first, as a long queue is mostly those.
ON_A_SLOT = f"(JobStatus != 1 && ({RUNNING} || {_STOPPING}) && ProcId >= 0)"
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


def in_batches(
    ads: list[classad2.ClassAd], reader: AdReader, source: Source, implied: Values | None = None
) -> Iterator[AdBatch]:
    """Yield observations in batches. It empties `ads` from its end, to give memory back early."""
    # The daemon's clock may differ from the schedd's, but no history record is from a later day.
    written_time = int(time.time()) + SECONDS_PER_DAY if source is Source.HISTORY else None
    while ads:
        observations, fingerprints, faults, schedd_time = [], [], [], None
        for ad in ads[-BATCH_ADS:]:
            try:
                values = read_values(ad, reader.wanted, is_projected=True)
                if implied:
                    values |= implied
                observation = reader.interpret(ad, values, source, written_time)
            except (UnreadableAdError, msgspec.DecodeError, RecursionError) as error:
                faults.append(str(error))
                continue
            if observation is not None:
                observations.append(observation)
                schedd_time = values.get("servertime")
                fingerprints.append(fingerprint_of(values) if source is Source.QUEUE else 0)
        del ads[-BATCH_ADS:]
        yield AdBatch(_encode(observations), fingerprints, faults, schedd_time if type(schedd_time) is int else None)


def slices(count: int) -> list[str]:
    """Return constraints that share out all jobs evenly, whether they come in large clusters or singly."""
    return ["true"] if count == 1 else [f"((ClusterId + ProcId) % {count} == {index})" for index in range(count)]


def range_bounds(keys: Sequence[int], most: int) -> Sequence[int]:
    """Return the keys at which to cut these sorted ones into equal ranges of at most so many."""
    step = ceil(len(keys) / ceil(len(keys) / most)) if keys else 1
    return keys[step::step]


def ranges_of(keys: Sequence[int], most: int) -> list[str]:
    """Return a constraint for each such range. Together they cover all jobs."""
    bounds = [
        "(ClusterId > {0} || (ClusterId == {0} && ProcId >= {1}))".format(*split_job_key(key))
        for key in range_bounds(keys, most)
    ]
    return [f"({lower} && !{upper})" for lower, upper in pairwise(["true", *bounds, "false"])]


def any_of(keys: Sequence[int]) -> str:
    """Return a constraint for these jobs. A look-up in a nested ad costs the same for ten as for ten thousand."""
    if not keys:
        return "false"
    members = ";".join("j{}_{}=true".format(*split_job_key(key)) for key in keys)
    # These bounds are cheaper to test, and spare the look-up for most of a long queue.
    clusters, procs = zip(*map(split_job_key, keys), strict=True)
    bounds = f"ClusterId >= {min(clusters)} && ProcId <= {max(procs)}"
    return f'({bounds} && [{members}][strcat("j", ClusterId, "_", ProcId)] is true)'


def may_have_news(since_time: int) -> str:
    """Choose jobs on a slot that have started since then, do not simply run, or have samples without a time."""
    has_started = f"EnteredCurrentStatus >= {since_time} || JobCurrentStartDate >= {since_time}"
    # Such a sample is dated by the poll that finds it, so it must not wait for a full pass.
    has_no_clock = "StatsLifetimeStarter is undefined || WantDocker is true"
    return f"((JobStatus != 2 || {has_no_clock} || {has_started}) && {ON_A_SLOT})"


def stopped_since(schedd_time: int) -> str:
    """Choose jobs off their slot with something to record. Jobs that merely wait are never fetched."""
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


def find_highest_cluster(schedd: ScheddAddress, known_cluster: int) -> Iterator[int]:
    """Ask for ever higher clusters. A schedd answers in no order, so each answer leaves few that are higher."""
    connection, opts = schedd.connect(), htcondor2.QueryOpt.IncludeClusterAd
    while ads := connection.query(f"ClusterId > {known_cluster}", ["ClusterId"], limit=BATCH_ADS, opts=opts):
        known_cluster = max(ad["ClusterId"] for ad in ads)
    yield known_cluster


def read_jobs(schedd: ScheddAddress, options: AdOptions, constraint: str) -> Iterator[AdBatch]:
    reader = AdReader(options, schedd.name)
    yield from in_batches(
        schedd.connect().query(constraint, schedd.projection(reader.attributes)), reader, Source.QUEUE
    )


def read_first_runs(schedd: ScheddAddress, options: AdOptions, constraint: str) -> Iterator[AdBatch]:
    reader = AdReader(options, schedd.name)
    ads = schedd.connect().query(f"{constraint} && {FIRST_RUN}", schedd.projection(reader.first_run_attributes))
    # Jobs of one cluster change together, so they are best stored together.
    ads.sort(key=lambda ad: ad["clusterid"], reverse=True)
    yield from in_batches(ads, reader, Source.QUEUE, _IMPLIED_BY_FIRST_RUN)


def find_submitters(schedd: ScheddAddress) -> Iterator[tuple[str, str]]:
    """Yield each submitter's name in the queue, with each owner who uses it."""
    names = ["Owner", "AccountingGroup"]
    for ad in schedd.connect().query("true", names, opts=htcondor2.QueryOpt.GroupBy, limit=-1):
        values = read_values(ad, ())
        if owner := text(values.get("owner")):
            yield text(values.get("accountinggroup")) or owner, owner
