"""Ask a collector for its schedds, slots and shares, and a schedd for its pools."""

import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from math import ceil

import classad2
import htcondor2
from msgspec import Struct

from condormeter.errors import CondormeterError
from condormeter.model.accounts import Flocking
from condormeter.model.daemons import DaemonKind, DaemonStatus
from condormeter.model.planning.series import AccountShare, Share
from condormeter.model.planning.slots import Capacity, Machines, machines_of, pool_capacity
from condormeter.model.runs.sized import SIZES_MARK
from condormeter.sources.ad_values import amount, text
from condormeter.sources.daemons import DAEMON_ATTRIBUTES, NODE_ATTRIBUTES, read_daemon
from condormeter.sources.slots import SLOT_ATTRIBUTES, read_slot

_ROOT_GROUP = "<none>"
_SHARE_ATTRIBUTES = ["Name", "AccountingGroup", "IsAccountingGroup", "LastUpdate", "Priority", "WeightedResourcesUsed"]
_SHARE_ATTRIBUTES += ["EffectiveQuota", "SubtreeQuota", "Requested", "SubmitterShare"]
_COLLECTOR = re.compile(r"<?(?:\[([^\]]+)\]|([^:?>]+))(?::(\d+))?")
NODE_SETTINGS = ("BASE_CGROUP", "CGROUP_MEMORY_LIMIT_POLICY", "PREEMPT")
_DEFAULT_PORT = "9618"


class ScheddAddress(Struct, frozen=True):
    name: str
    pool: str
    address: str
    version: str
    has_unmaterialized_jobs: bool = False
    """Spares the other schedds a walk of their queue."""
    collector_host: str | None = None
    """The schedd's own name for its collector."""
    has_sizes: bool = False
    """It advertises the policy that sizes jobs."""
    sends_whole_ads: bool = False
    """To send only some attributes, HTCondor first follows all their references. An owner can make that endless."""

    def projection(self, names: list[str]) -> list[str]:
        return [] if self.sends_whole_ads else names

    def slice_size(self, projected_ads: int) -> int:
        """Return how many ads take the memory of so many projected ones."""
        return max(1, projected_ads // 8) if self.sends_whole_ads else projected_ads

    def as_ad(self) -> classad2.ClassAd:
        return classad2.ClassAd(
            {"MyType": "Scheduler", "Name": self.name, "MyAddress": self.address, "CondorVersion": self.version}
        )

    def connect(self) -> htcondor2.Schedd:
        return htcondor2.Schedd(self.as_ad())


def read_settings(schedd: ScheddAddress, names: Sequence[str]) -> Iterator[list[str] | None]:
    """Yield values of the schedd's configuration, with an empty text for unset. None if it does not tell."""
    yield _remote_settings(schedd.as_ad(), names)


def sample_nodes(pool: str, most: int) -> Iterator[tuple[int, list[tuple[str, bool, list[str] | None]]]]:
    """Yield the number of nodes. For some: the name, whether a job there is in a cgroup, and `NODE_SETTINGS`."""
    names = ["MyType", "Name", "Machine", "MyAddress", "CondorVersion", "CgroupEnforced"]
    ads = htcondor2.Collector(pool).query(htcondor2.AdType.Startd, projection=names)
    nodes = sorted({str(ad.get("Machine")): ad for ad in ads}.items())
    in_cgroups = {ad.get("Machine") for ad in ads if ad.get("CgroupEnforced") is True}
    chosen = nodes[:: ceil(len(nodes) / most) or 1]
    yield len(nodes), [(name, name in in_cgroups, _remote_settings(ad, NODE_SETTINGS)) for name, ad in chosen]


def _remote_settings(ad: classad2.ClassAd, names: Sequence[str]) -> list[str] | None:
    try:
        settings = htcondor2.RemoteParam(ad)
        return [str(settings.get(name) or "") for name in names]
    except htcondor2.HTCondorException:
        return None


def local_pool() -> str | None:
    """Return the collectors that this host's HTCondor configuration names."""
    return ",".join(str(htcondor2.param.get("COLLECTOR_HOST") or "").replace(",", " ").split()) or None


def client_authentication_methods() -> list[str]:
    names = ("SEC_CLIENT_AUTHENTICATION_METHODS", "SEC_DEFAULT_AUTHENTICATION_METHODS")
    listed = next(filter(None, map(htcondor2.param.get, names)), "FS, IDTOKENS, KERBEROS, SCITOKENS, SSL")
    return str(listed).upper().replace(",", " ").split()


def chosen_pools(configured: list[str]) -> list[str]:
    if configured:
        return configured
    if pool := local_pool():
        return [pool]
    raise CondormeterError("this host's HTCondor configuration names no collector; give --pool HOST[:PORT]")


def find_schedds(pool: str) -> Iterator[ScheddAddress]:
    projection = ["Name", "MyAddress", "CondorVersion"]
    for ad in htcondor2.Collector(pool).query(
        htcondor2.AdType.Schedd, projection=[*projection, "JobsUnmaterialized", "CollectorHost", SIZES_MARK]
    ):
        if all(isinstance(ad.get(name), str) for name in projection):
            has_unmaterialized = bool(amount(ad.get("JobsUnmaterialized")))
            yield ScheddAddress(
                ad["Name"],
                pool,
                ad["MyAddress"],
                ad["CondorVersion"],
                has_unmaterialized,
                text(ad.get("CollectorHost")),
                ad.get(SIZES_MARK) is True,
            )


def read_capacity(pool: str, usable_memory_bytes: float) -> Iterator[tuple[Capacity, list[Machines]]]:
    ads = htcondor2.Collector(pool).query(htcondor2.AdType.Startd, projection=SLOT_ATTRIBUTES)
    slots = list(filter(None, map(read_slot, ads)))
    yield pool_capacity(slots, usable_memory_bytes), machines_of(slots)


def read_daemons(pool: str) -> Iterator[list[DaemonStatus]]:
    kinds, connection = htcondor2.AdType, htcondor2.Collector(pool)
    queries = (
        (DaemonKind.COLLECTOR, kinds.Collector, "true", DAEMON_ATTRIBUTES),
        (DaemonKind.NEGOTIATOR, kinds.Negotiator, "true", DAEMON_ATTRIBUTES),
        (DaemonKind.SCHEDD, kinds.Schedd, "true", DAEMON_ATTRIBUTES),
        (DaemonKind.STARTD, kinds.Startd, "DynamicSlot isnt true && (SlotID ?: 1) == 1", NODE_ATTRIBUTES),
    )
    found = (read_daemon(ad, kind) for kind, *query in queries for ad in connection.query(*query))
    yield list(filter(None, found))


def read_shares(pool: str) -> Iterator[AccountShare]:
    """Yield quotas and priorities. Of a pool's several negotiators, the one that wrote last counts."""
    ads = htcondor2.Collector(pool).query(htcondor2.AdType.Accounting, projection=_SHARE_ATTRIBUTES)
    found = {}
    for ad in sorted(ads, key=lambda ad: amount(ad.get("LastUpdate")) or 0):
        name, parent = str(ad.get("Name")), str(ad.get("AccountingGroup") or _ROOT_GROUP)
        share = Share(claimed_cores=amount(ad.get("WeightedResourcesUsed")), priority=amount(ad.get("Priority")))
        if ad.get("IsAccountingGroup") is True:
            # The root's subtree is the whole pool. What is left for jobs without a group is its own quota.
            group, owner = name, None
            share.quota_cores = amount(ad.get("EffectiveQuota" if name == _ROOT_GROUP else "SubtreeQuota"))
            share.own_quota_cores = amount(ad.get("EffectiveQuota"))
            share.requested_cores = amount(ad.get("Requested"))
        else:
            group, owner = parent, re.sub(rf"(?i)^{re.escape(parent)}\.", "", name.rpartition("@")[0] or name)
            share.fair_share = amount(ad.get("SubmitterShare"))
        found[group, owner] = AccountShare(None if group == _ROOT_GROUP else group, owner, share)
    yield from found.values()


def find_flocking(schedd: ScheddAddress, tags_by_pool: Mapping[str, str]) -> Iterator[Flocking]:
    """Yield a schedd's pools. Collectors are compared by address, and no owner's text is looked up."""
    addresses_of = cache(_addresses)

    def tag_of(collectors: str) -> str | None:
        return next((tag for pool, tag in tags_by_pool.items() if addresses_of(pool) & addresses_of(collectors)), None)

    (settings,) = read_settings(schedd, ("FLOCK_COLLECTOR_HOSTS",))
    if settings is None:
        return
    tags = {name: tag_of(name) for name in settings[0].lower().replace(",", " ").split()}
    targets, unpolled = {name: tag or name for name, tag in tags.items()}, [name for name in tags if not tags[name]]
    home = tag_of(own := schedd.collector_host or "")
    # A schedd's name for its own collector may not resolve here. So it is a visitor only if it flocks to us, too.
    if home is None and own and tags_by_pool[schedd.pool] in tags.values():
        unpolled.append(home := own)
    yield Flocking(home if any(tags.values()) else None, targets, tuple(unpolled))


def _addresses(collectors: str) -> frozenset[tuple[str, str]]:
    found = set()
    for collector in filter(None, map(_COLLECTOR.match, collectors.lower().replace(",", " ").split())):
        host, port = collector[1] or collector[2], collector[3] or _DEFAULT_PORT
        found.add((host, port))
        with suppress(OSError, UnicodeError):
            found.update((str(address[0]), port) for *_, address in socket.getaddrinfo(host, None))
    return frozenset(found)
