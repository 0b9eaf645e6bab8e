"""Queries of a schedd's queue. Each runs in a worker process and yields its results in pieces."""

from array import array
from collections.abc import Iterable, Iterator
from typing import Any
from zlib import crc32

import classad2
import htcondor2
import msgspec

from condormeter.model.evidence import (
    COMPLETED,
    HELD,
    IDLE,
    PARALLEL,
    REMOVED,
    Observation,
    Source,
    job_key,
    split_job_key,
)
from condormeter.model.totals import WaitingJobs
from condormeter.sources.ads import (
    AdReader,
    UnreadableAdError,
    Values,
    accounting_group,
    amount,
    as_json,
    read_values,
    text,
)
from condormeter.sources.collector import ScheddAddress
from condormeter.sources.options import AdOptions

BATCH_ADS = 2500
STOP_SECONDS = 3600

_RUNNING = "(JobStatus == 2 || JobStatus > 5)"
# A held, removed or completed job keeps its slot until its shadow has gone. The hour guards against a stale date.
ON_A_SLOT = (
    f"({_RUNNING} || (JobStatus > 2 && ShadowBday isnt undefined && EnteredCurrentStatus > time() - {STOP_SECONDS}))"
)

FIRST_RUN = "((JobStatus == 2 && JobUniverse == 5 && JobStartDate is JobCurrentStartDate) is true)"
_IMPLIED_BY_FIRST_RUN = {"jobstatus": 2, "jobuniverse": 5}


class _Pulse(msgspec.Struct, gc=False):
    """The attributes that show whether a running job has news. HTCondor flushes the rest along with them."""

    JobStatus: Any = None
    JobCurrentStartDate: Any = None
    RemoteUserCpu: Any = None
    StatsLifetimeStarter: Any = None
    TransferringInput: Any = None
    TransferringOutput: Any = None
    ClusterId: int = 0
    ProcId: int = 0
    ServerTime: int = 0


_CHANGING = _Pulse.__struct_fields__[:6]
_CHANGING_KEYS = [name.lower() for name in _CHANGING]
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


class Pulses(msgspec.Struct):
    keys: "array[int]"
    fingerprints: "array[int]"
    schedd_time: int | None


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
                observations.append(reader.interpret(ad, values, source))
            except (UnreadableAdError, msgspec.DecodeError, RecursionError) as error:
                faults.append(str(error))
            else:
                schedd_time = values.get("servertime")
                fingerprints.append(
                    crc32(_encode(list(map(values.get, _CHANGING_KEYS)))) if source is Source.QUEUE else 0
                )
        del ads[-BATCH_ADS:]
        yield AdBatch(_encode(observations), fingerprints, faults, schedd_time if type(schedd_time) is int else None)


def slice_of(index: int, count: int) -> str:
    """One of `count` constraints that share out all jobs evenly, whether they come in large clusters or singly."""
    return "true" if count == 1 else f"((ClusterId + ProcId) % {count} == {index})"


def slice_index(key: int, count: int) -> int:
    return ((key >> 32) + (key & 0xFFFFFFFF)) % count


def any_of(keys: Iterable[int]) -> str:
    """A look-up in a nested ad costs the schedd the same for ten jobs as for ten thousand."""
    members = ";".join("j{}_{}=true".format(*split_job_key(key)) for key in keys)
    return f'([{members}][strcat("j", ClusterId, "_", ProcId)] is true)' if members else "false"


def stopped_since(schedd_time: int) -> str:
    """Jobs off their slot with something to record. Jobs that merely wait are never fetched."""
    worth_recording = (
        "JobCurrentStartDate isnt undefined || JobStatus == 4 || (DAGManJobId isnt undefined && NumHolds > 0)"
    )
    clock_stepped_back = f"time() < {schedd_time}"
    is_news = f"(EnteredCurrentStatus >= {schedd_time} || {clock_stepped_back}) && ({worth_recording})"
    return f"(JobStatus != 2 && (!{ON_A_SLOT} && {is_news}))"


def count_jobs(schedd: ScheddAddress, constraint: str) -> Iterator[int]:
    yield int(schedd.connect().query(constraint, opts=htcondor2.QueryOpt.SummaryOnly)[0]["Jobs"])


def read_jobs(schedd: ScheddAddress, options: AdOptions, constraint: str) -> Iterator[AdBatch]:
    reader = AdReader(options)
    yield from in_batches(schedd.connect().query(constraint, reader.attributes), reader, Source.QUEUE)


def read_first_runs(schedd: ScheddAddress, options: AdOptions, constraint: str) -> Iterator[AdBatch]:
    reader = AdReader(options)
    ads = schedd.connect().query(f"{constraint} && {FIRST_RUN}", reader.first_run_attributes)
    yield from in_batches(ads, reader, Source.QUEUE, _IMPLIED_BY_FIRST_RUN)


def read_pulses(schedd: ScheddAddress, constraint: str) -> Iterator[Pulses]:
    decode = msgspec.json.Decoder(_Pulse).decode
    ads = schedd.connect().query(constraint, [*_CHANGING, "ClusterId", "ProcId"])
    pulses = Pulses(array("q"), array("q"), None)
    for ad in ads:
        pulse = decode(as_json(ad))
        pulses.keys.append(job_key(pulse.ClusterId, pulse.ProcId))
        pulses.fingerprints.append(crc32(_encode(msgspec.structs.astuple(pulse)[:6])))
    if ads:
        pulses.schedd_time = pulse.ServerTime
    yield pulses


def count_waiting(schedd: ScheddAddress, options: AdOptions) -> Iterator[WaitingJobs]:
    """The schedd groups alike jobs itself, so half a million of them cost the daemon a few ads."""
    reader = AdReader(options)
    routed = "RoutedToJobId" if options.counts_routed_copy else "RoutedFromJobId"
    constraint = (
        f"JobStatus != 2 && (JobStatus < 6 && {routed} is undefined && (JobUniverse != {PARALLEL} || ProcId == 0))"
    )
    projection = ["Owner", "AcctGroup", "AccountingGroup", "JobStatus", "JobUniverse", "GridResource"]
    projection += ["RequestCpus", "OriginalCpus", "MaxHosts", *reader.cores_attributes]
    for ad in schedd.connect().query(constraint, projection, opts=htcondor2.QueryOpt.GroupBy):
        values = read_values(ad, reader.wanted)
        if values.get("jobstatus") in (IDLE, HELD, COMPLETED, REMOVED) and not reader.is_forwarded(values):
            jobs = int(amount(values.get("jobcount")) or 0)
            # A request that depends on the machine asks for at least one core.
            cores = reader.cores(ad, values)
            owner, group = text(values.get("owner")), accounting_group(values)
            yield WaitingJobs(owner, group, int(values["jobstatus"]), jobs, jobs * (1 if cores is None else cores))
