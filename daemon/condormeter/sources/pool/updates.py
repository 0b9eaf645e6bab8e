"""An update is the few attributes of a running job that change. It costs a schedd far less than the job's whole ad."""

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

_BATCH_UPDATES = 5000
_SHOW_NEWS = "JobStatus JobCurrentStartDate RemoteUserCpu StatsLifetimeStarter TransferringInput TransferringOutput"
"""When any of these changes, HTCondor flushes the job's other usage along with it."""
_NEWS_KEYS = _SHOW_NEWS.lower().split()
_USAGE = {
    fact.field: fact.attribute.name + ("_RAW" if fact.attribute.is_rounded else "")
    for fact in AD_FACTS.values()
    if fact.scope is not Scope.JOB
}
_ATTRIBUTES = [
    *_SHOW_NEWS.split(),
    *("RemoteSysCpu", "JobCurrentStartExecutingDate", "ShadowBday", "CumulativeSuspensionTime", "ClusterId", "ProcId"),
    *_USAGE.values(),
]
_FIELDS = [(name, Any, None) for name in (*_ATTRIBUTES, "ServerTime")]
_decode_ad: Callable[[str], Any] = msgspec.json.Decoder(msgspec.defstruct("Update", _FIELDS, gc=False)).decode
_decode_update: Callable[[bytes], Any] = msgspec.msgpack.Decoder(
    msgspec.defstruct("Update", _FIELDS, gc=False, array_like=True)
).decode
_encode = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(list[tuple[int, int, bytes]]).decode


class Updates(Struct):
    packed: bytes
    schedd_time: int

    def unpacked(self) -> list[tuple[int, int, bytes]]:
        """Return each job's key, its fingerprint, and its update. Only updates with news are ever decoded."""
        return _unpack(self.packed)


def fingerprint_of(values: Values) -> int:
    """Return a whole ad's fingerprint. It equals that of the same job's update."""
    return crc32(_encode(list(map(values.get, _NEWS_KEYS))))


def read_updates(schedd: ScheddAddress, constraint: str) -> Iterator[Updates]:
    """Yield the updates of these jobs, in batches. It runs in a worker process."""
    answer = list(map(_decode_ad, map(ad_as_json, schedd.connect().query(constraint, schedd.projection(_ATTRIBUTES)))))
    # A schedd answers in no order. In order of id, a batch changes few of the ledger's pages.
    answer.sort(key=attrgetter("ClusterId", "ProcId"))
    for first in range(0, len(answer), _BATCH_UPDATES):
        updates = answer[first : first + _BATCH_UPDATES]
        entries = [
            (job_key(update.ClusterId, update.ProcId), crc32(_encode(row[: len(_NEWS_KEYS)])), _encode(row))
            for update, row in zip(updates, map(structs.astuple, updates), strict=True)
        ]
        yield Updates(_encode(entries), updates[-1].ServerTime)


def apply_update(ad: Observation, encoded: bytes) -> bool:
    """Bring a run's earlier ad up to date. False if more than its usage may have changed: then the ad is spoilt."""
    update = _decode_update(encoded)
    user_seconds, system_seconds = amount(update.RemoteUserCpu), amount(update.RemoteSysCpu)
    starter_seconds = amount(update.StatsLifetimeStarter)
    if not (
        update.JobStatus == ad.status == JobStatus.RUNNING
        and (update.JobCurrentStartDate, update.JobCurrentStartExecutingDate) == (ad.start_time, ad.execute_time)
        and (update.ShadowBday, update.CumulativeSuspensionTime) == (ad.shadow_start_time, ad.total_suspended_seconds)
        and not (update.TransferringInput or update.TransferringOutput or ad.transferring)
    ):
        return False
    if user_seconds is None or system_seconds is None or ad.user_cpu_seconds is None or ad.system_cpu_seconds is None:
        return False
    if user_seconds < ad.user_cpu_seconds or not 0 < (starter_seconds or 0) <= MAX_RUN_SECONDS:
        return False
    for field, name in _USAGE.items():
        if (value := getattr(update, name)) != getattr(ad, field):
            if amount(value) is None:
                return False
            setattr(ad, field, value)
    # HTCondor's totals of all runs grow by as much as this run's.
    if ad.total_user_cpu_seconds is not None:
        ad.total_user_cpu_seconds += user_seconds - ad.user_cpu_seconds
    if ad.total_system_cpu_seconds is not None:
        ad.total_system_cpu_seconds += max(0.0, system_seconds - ad.system_cpu_seconds)
    ad.user_cpu_seconds, ad.system_cpu_seconds = user_seconds, system_seconds
    ad.starter_seconds, ad.seen_time = starter_seconds, update.ServerTime
    return True
