"""Read a slot's ad."""

import classad2

from condormeter.model.planning.slots import Slot
from condormeter.model.units import MIB
from condormeter.sources.ad_values import amount, read_values

SLOT_ATTRIBUTES = [
    "Name",
    "Machine",
    "State",
    "PartitionableSlot",
    "BackfillSlot",
    "Draining",
    "Offline",
    "Cpus",
    "Memory",
    "GPUs",
]
_SLOT_KEYS = frozenset(name.lower() for name in SLOT_ATTRIBUTES)


def read_slot(ad: classad2.ClassAd) -> Slot | None:
    get = read_values(ad, _SLOT_KEYS).get
    if not get("name"):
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
        is_offline=get("offline") is True,
        is_backfill=get("backfillslot") is True,
    )
