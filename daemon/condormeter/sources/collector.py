"""Ask a collector for its schedds and slots."""

from collections.abc import Iterator

import classad2
import htcondor2
from msgspec import Struct

from condormeter.errors import CondormeterError
from condormeter.model.records import MIB
from condormeter.model.totals import Capacity, Slot, pool_capacity
from condormeter.sources.ads import amount, read_values

_SLOT_ATTRIBUTES = [
    "Name",
    "Machine",
    "State",
    "PartitionableSlot",
    "BackfillSlot",
    "Draining",
    "Cpus",
    "Memory",
    "GPUs",
]
_SLOT_KEYS = frozenset(name.lower() for name in _SLOT_ATTRIBUTES)


class ScheddAddress(Struct, frozen=True):
    name: str
    pool: str
    address: str
    version: str

    def as_ad(self) -> classad2.ClassAd:
        return classad2.ClassAd(
            {"MyType": "Scheduler", "Name": self.name, "MyAddress": self.address, "CondorVersion": self.version}
        )

    def connect(self) -> htcondor2.Schedd:
        return htcondor2.Schedd(self.as_ad())


def local_pool() -> str | None:
    """The collectors that this host's HTCondor configuration names."""
    return ",".join(str(htcondor2.param.get("COLLECTOR_HOST") or "").replace(",", " ").split()) or None


def chosen_pools(configured: list[str]) -> list[str]:
    if configured:
        return configured
    if pool := local_pool():
        return [pool]
    raise CondormeterError("this host's HTCondor configuration names no collector; give --pool HOST[:PORT]")


def find_schedds(pool: str) -> Iterator[ScheddAddress]:
    projection = ["Name", "MyAddress", "CondorVersion"]
    for ad in htcondor2.Collector(pool).query(htcondor2.AdType.Schedd, projection=projection):
        if all(isinstance(ad.get(name), str) for name in projection):
            yield ScheddAddress(ad["Name"], pool, ad["MyAddress"], ad["CondorVersion"])


def read_slot(ad: classad2.ClassAd) -> Slot | None:
    get = read_values(ad, _SLOT_KEYS).get
    # A backfill slot offers a second time the resources that the machine's primary slots already count.
    if get("backfillslot") is True or not get("name"):
        return None
    return Slot(
        name=str(get("name")),
        machine=str(get("machine")),
        state=str(get("state")),
        is_partitionable=get("partitionableslot") is True,
        is_draining=get("draining") is True,
        cores=amount(get("cpus")) or 0,
        memory_bytes=(amount(get("memory")) or 0) * MIB,
        gpus=amount(get("gpus")) or 0,
    )


def read_capacity(pool: str, usable_memory_bytes: float) -> Iterator[Capacity]:
    ads = htcondor2.Collector(pool).query(htcondor2.AdType.Startd, projection=_SLOT_ATTRIBUTES)
    yield pool_capacity(filter(None, map(read_slot, ads)), usable_memory_bytes)
