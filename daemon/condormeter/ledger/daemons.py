"""HTCondor's own daemons, as the latest poll of each pool found them."""

from condormeter.ledger.database import StateColumn
from condormeter.model.daemons import PoolDaemons, Watched

DAEMONS = StateColumn("pools", "daemons", PoolDaemons, PoolDaemons())
NODES = StateColumn("pools", "nodes", list[Watched], [])
