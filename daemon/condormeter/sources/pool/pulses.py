"""A pulse is the few attributes of a running job that change. It costs a schedd far less than the job's whole ad."""

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Struct, structs

from condormeter.model.declaration import Scope
from condormeter.model.facts import MAX_RUN_SECONDS
from condormeter.model.runs.evidence import AD_FACTS, JobStatus, Observation, job_key
from condormeter.sources.ad_values import Values, ad_as_json, amount
from condormeter.sources.pool.collector import ScheddAddress

_BATCH_PULSES = 5000
_SHOW_NEWS = "JobStatus JobCurrentStartDate RemoteUserCpu StatsLifetimeStarter TransferringInput TransferringOutput"
"""When any of these changes, HTCondor flushes the job's other figures along with it."""
_NEWS_KEYS = _SHOW_NEWS.lower().split()
_FIGURES = {
    fact.field: fact.attribute.name + "_RAW" * fact.attribute.is_rounded
    for fact in AD_FACTS.values()
    if fact.scope is not Scope.JOB
}
_ATTRIBUTES = [
    *_SHOW_NEWS.split(),
    *("RemoteSysCpu", "JobCurrentStartExecutingDate", "ShadowBday", "CumulativeSuspensionTime", "ClusterId", "ProcId"),
    *_FIGURES.values(),
]
_FIELDS = [(name, Any, None) for name in (*_ATTRIBUTES, "ServerTime")]
_decode_ad: Callable[[str], Any] = msgspec.json.Decoder(msgspec.defstruct("Pulse", _FIELDS, gc=False)).decode
_decode_pulse: Callable[[bytes], Any] = msgspec.msgpack.Decoder(
    msgspec.defstruct("Pulse", _FIELDS, gc=False, array_like=True)
).decode
_encode = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(list[tuple[int, int, bytes]]).decode


class Pulses(Struct):
    packed: bytes
    schedd_time: int

    def unpacked(self) -> list[tuple[int, int, bytes]]:
        """Each job's key, its fingerprint, and its pulse. Only pulses with news are ever decoded."""
        return _unpack(self.packed)


def fingerprint_of(values: Values) -> int:
    """Of a whole ad. It equals that of the same job's pulse."""
    return crc32(_encode(list(map(values.get, _NEWS_KEYS))))


def read_pulses(schedd: ScheddAddress, constraint: str) -> Iterator[Pulses]:
    """Runs in a worker process."""
    answer = list(map(_decode_ad, map(ad_as_json, schedd.connect().query(constraint, _ATTRIBUTES))))
    # A schedd answers in no order. In order of id, a batch changes few of the ledger's pages.
    answer.sort(key=attrgetter("ClusterId", "ProcId"))
    for first in range(0, len(answer), _BATCH_PULSES):
        pulses = answer[first : first + _BATCH_PULSES]
        entries = [
            (job_key(pulse.ClusterId, pulse.ProcId), crc32(_encode(row[: len(_NEWS_KEYS)])), _encode(row))
            for pulse, row in zip(pulses, map(structs.astuple, pulses), strict=True)
        ]
        yield Pulses(_encode(entries), pulses[-1].ServerTime)


def take_figures(ad: Observation, encoded: bytes) -> bool:
    """Bring a run's earlier ad up to date. False if more than its figures may have changed: then the ad is spoilt."""
    pulse = _decode_pulse(encoded)
    user_seconds, system_seconds = amount(pulse.RemoteUserCpu), amount(pulse.RemoteSysCpu)
    starter_seconds = amount(pulse.StatsLifetimeStarter)
    if not (
        pulse.JobStatus == ad.status == JobStatus.RUNNING
        and (pulse.JobCurrentStartDate, pulse.JobCurrentStartExecutingDate) == (ad.start_time, ad.execute_time)
        and (pulse.ShadowBday, pulse.CumulativeSuspensionTime) == (ad.shadow_start_time, ad.total_suspended_seconds)
        and not (pulse.TransferringInput or pulse.TransferringOutput or ad.transferring)
        and ad.fields is None  # A site's fields can depend on any attribute.
    ):
        return False
    if user_seconds is None or system_seconds is None or ad.user_cpu_seconds is None or ad.system_cpu_seconds is None:
        return False
    if user_seconds < ad.user_cpu_seconds or not 0 < (starter_seconds or 0) <= MAX_RUN_SECONDS:
        return False
    for field, name in _FIGURES.items():
        if (value := getattr(pulse, name)) != getattr(ad, field):
            if amount(value) is None:
                return False
            setattr(ad, field, value)
    # HTCondor's totals of all runs grow by as much as this run's figures.
    if ad.total_user_cpu_seconds is not None:
        ad.total_user_cpu_seconds += user_seconds - ad.user_cpu_seconds
    if ad.total_system_cpu_seconds is not None:
        ad.total_system_cpu_seconds += max(0.0, system_seconds - ad.system_cpu_seconds)
    ad.user_cpu_seconds, ad.system_cpu_seconds = user_seconds, system_seconds
    ad.starter_seconds, ad.seen_time = starter_seconds, pulse.ServerTime
    return True
