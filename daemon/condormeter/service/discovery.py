"""Find a pool's schedds, and give up those that are gone for good."""

import time
from collections import Counter
from collections.abc import Callable, Collection

import structlog
from msgspec import Struct, structs

from condormeter.ledger.database import Ledger, StateColumn
from condormeter.ledger.schedds import HAS_HAD_SIZES, QUEUE_TIME, pools_by_schedd, schedds_with_running_jobs
from condormeter.service.monitor import ScheddMonitor, Services
from condormeter.sources.pool import collector
from condormeter.sources.pool.workers import QueryError

log = structlog.get_logger()


class Listed(Struct):
    schedd: collector.ScheddAddress
    listed_time: int


_POOL_TAG = StateColumn("collectors", "pool", str, "")
_LISTINGS = StateColumn("collectors", "listings", dict[str, Listed], {})


class Discovery:
    """Addresses are kept in the ledger, so that polls go on while the collector is down, over a restart too."""

    def __init__(
        self,
        services: Services,
        pools: list[str],
        on_found: Callable[[ScheddMonitor], None],
        on_gone: Callable[[ScheddMonitor], None],
    ) -> None:
        self.services, self.pools, self.on_found, self.on_gone = services, pools, on_found, on_gone
        self.settings, self.ledger = services.settings, services.recorder.ledger
        self.options = self.settings.ad_options
        self.monitors: dict[str, ScheddMonitor] = {}
        self.listed_names: set[str] = set()
        self._found: dict[str, list[str]] = {}
        self.has_answered: dict[str, bool] = {}
        """By pool, at the latest attempt."""
        self.tags = {pool: self.settings.pool_name or _POOL_TAG.get(self.ledger, pool) or pool for pool in pools}
        """Under which each collector's pool is booked."""

    def discover(self, pool: str, *, polls_unlisted: bool) -> None:
        """Follow a pool's schedds. With `polls_unlisted`, one that has left is given up only after a failed poll."""
        try:
            found, error = list(self.services.workers.call(collector.find_schedds, pool)), None
        except QueryError as failure:
            found, error = [], failure
        self.services.faults.report(f"collector {pool}", str(error) if error else None, fix=error and error.fix)
        with self.ledger.transaction():
            now = int(time.time())
            listings = _LISTINGS.get(self.ledger, pool)
            listings.update({schedd.name: Listed(schedd, now) for schedd in found})
            self._found[pool] = names = [schedd.name for schedd in found]
            if found and not self.settings.pool_name:
                self._follow_tag(pool, names)
            self.listed_names.update(names)
            known, listed = self.options.known_schedds | listings.keys(), frozenset().union(*self._found.values())
            for schedd in (schedd for schedd in found if schedd.has_sizes):
                HAS_HAD_SIZES.put(self.ledger, 1, schedd.name)
            without_sizes = known.difference(HAS_HAD_SIZES.by_name(self.ledger))
            self.options = structs.replace(
                self.options, known_schedds=known, listed_schedds=listed, schedds_without_sizes=without_sizes
            )
            for name, listing in list(listings.items()):
                is_old = error is None and self._is_long_ago(listing.listed_time)
                if not self._follow(listing, is_old=is_old, polls_unlisted=polls_unlisted):
                    del listings[name]
            _LISTINGS.put(self.ledger, listings, pool)
            self.has_answered[pool] = error is None
            self._give_up_unpolled()

    def is_former_tag(self, tag: str) -> bool:
        """Tell whether slots under this tag are those of a polled pool, since no other pool's schedd has it."""
        others = {pool for name, pool in pools_by_schedd(self.ledger).items() if name not in self.listed_names}
        listed = {pool for name, pool in pools_by_schedd(self.ledger).items() if name in self.listed_names}
        is_known = all(self.has_answered.get(pool) for pool in self.pools)
        return is_known and tag not in self.tags.values() and (tag in listed or tag not in others)

    def _follow_tag(self, pool: str, names: list[str]) -> None:
        if not _POOL_TAG.get(self.ledger, pool):
            tag = pool_tag(self.ledger, pool, names, [tag for other, tag in self.tags.items() if other != pool])
            self.tags = self.tags | {pool: tag}
            _POOL_TAG.put(self.ledger, tag, pool)

    def _is_long_ago(self, unix_time: int | None) -> bool:
        return time.time() - (unix_time or 0) > self.settings.condor.forget_schedd_seconds

    def _follow(self, listing: Listed, *, is_old: bool, polls_unlisted: bool) -> bool:
        """Return whether the schedd is still worth remembering."""
        schedd = listing.schedd
        if not self.settings.condor.covers(schedd.name):
            return not is_old
        if (monitor := self.monitors.get(schedd.name)) is None:
            if is_old and not polls_unlisted:
                return False
            monitor = self.monitors[schedd.name] = ScheddMonitor(
                self.services, schedd, self.tags[schedd.pool], len(self.monitors)
            )
            self.on_found(monitor)
        if monitor.schedd.pool != schedd.pool and listing.listed_time < time.time() - self.settings.interval_seconds:
            return not is_old  # It has flocked to this pool once, and its own pool knows better.
        monitor.relocate(schedd, is_listed=not is_old)
        if not is_old or not monitor.attempts or monitor.health.up or not monitor.give_up():
            return True
        log.warning("schedd.forgotten", schedd=schedd.name)
        self.on_gone(self.monitors.pop(schedd.name))
        return False

    def _give_up_unpolled(self) -> None:
        """Give up schedds that are excluded or unknown to every collector, as no poll would end their runs."""
        is_complete = all(self.has_answered.get(pool) for pool in self.pools)
        for name in {*schedds_with_running_jobs(self.ledger), *self.services.alerts.schedds()} - self.monitors.keys():
            if not self.settings.condor.covers(name) or (
                is_complete and self._is_long_ago(QUEUE_TIME.get(self.ledger, name))
            ):
                self.services.give_up(name)
                log.warning("schedd.forgotten", schedd=name)


def pool_tag(ledger: Ledger, collector: str, listed_schedds: Collection[str], taken_tags: Collection[str]) -> str:
    """Return a collector's pool. One that lists a known pool's schedds is that pool's, whatever its name."""
    on_record = pools_by_schedd(ledger)
    counts = Counter(tag for name in listed_schedds if (tag := on_record.get(name)) and tag not in taken_tags)
    if collector in counts:
        return collector
    return next((tag for tag, count in counts.most_common(1) if 2 * count >= len(listed_schedds)), collector)
