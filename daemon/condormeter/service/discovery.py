"""Find a pool's schedds, and give up those that are gone for good."""

import time
from collections.abc import Callable

import structlog
from msgspec import Struct, structs

from condormeter.ledger.schedds import last_queue_time, schedds_with_running_jobs
from condormeter.service.monitor import ScheddMonitor, Services
from condormeter.sources.pool import collector
from condormeter.sources.pool.workers import QueryError

log = structlog.get_logger()


class Listing(Struct):
    schedd: collector.ScheddAddress
    listed_time: int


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
        self.has_answered: dict[str, bool] = {}
        """By pool, at the latest attempt."""

    def discover(self, pool: str, *, polls_unlisted: bool) -> None:
        """With `polls_unlisted`, a schedd that has left the collector is given up only once a poll has failed too."""
        try:
            found, error = list(self.services.workers.call(collector.find_schedds, pool)), None
        except QueryError as failure:
            found, error = [], failure
        self.services.faults.report(f"collector {pool}", str(error) if error else None, cure=error and error.cure)
        with self.ledger.transaction():
            now = int(time.time())
            listings = self.ledger.get(f"listings:{pool}", dict[str, Listing], {})
            listings.update({schedd.name: Listing(schedd, now) for schedd in found})
            self.listed_names.update(schedd.name for schedd in found)
            self.options = structs.replace(self.options, known_schedds=self.options.known_schedds | listings.keys())
            for name, listing in list(listings.items()):
                is_old = error is None and self._is_long_ago(listing.listed_time)
                if not self._follow(listing, is_old=is_old, polls_unlisted=polls_unlisted):
                    del listings[name]
            self.ledger.put(f"listings:{pool}", listings)
            self.has_answered[pool] = error is None
            self._give_up_unpolled()

    def _is_long_ago(self, unix_time: int | None) -> bool:
        return time.time() - (unix_time or 0) > self.settings.condor.forget_schedd_seconds

    def _follow(self, listing: Listing, *, is_old: bool, polls_unlisted: bool) -> bool:
        """Returns whether the schedd is still worth remembering."""
        schedd = listing.schedd
        if not self.settings.condor.covers(schedd.name):
            return not is_old
        if (monitor := self.monitors.get(schedd.name)) is None:
            if is_old and not polls_unlisted:
                return False
            monitor = self.monitors[schedd.name] = ScheddMonitor(self.services, schedd, len(self.monitors))
            self.on_found(monitor)
        if (
            monitor.poller.schedd.pool != schedd.pool
            and listing.listed_time < time.time() - self.settings.interval_seconds
        ):
            return not is_old  # It has flocked to this pool once, and its own pool knows better.
        monitor.relocate(schedd, is_listed=not is_old)
        if not is_old or not monitor.attempts or monitor.health.up or not monitor.give_up():
            return True
        log.warning("schedd.forgotten", schedd=schedd.name)
        self.on_gone(self.monitors.pop(schedd.name))
        return False

    def _give_up_unpolled(self) -> None:
        """No poll would ever end the runs or the alerts of a schedd that is excluded, or that no collector knows."""
        is_complete = all(self.has_answered.get(pool) for pool in self.pools)
        for name in {*schedds_with_running_jobs(self.ledger), *self.services.alerts.schedds()} - self.monitors.keys():
            if not self.settings.condor.covers(name) or (
                is_complete and self._is_long_ago(last_queue_time(self.ledger, name))
            ):
                self.services.give_up(name)
                log.warning("schedd.forgotten", schedd=name)
