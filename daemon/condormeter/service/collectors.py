"""Poll one collector for its slots, its shares and its daemons."""

import time
from collections.abc import Callable

from msgspec import structs

from condormeter.alerts.scene import Scene
from condormeter.collect.daemons import note_daemons
from condormeter.collect.submitters import Submitters
from condormeter.ledger.gauges import join_former_pools, note_quotas, note_slots
from condormeter.ledger.schedds import GroupSpellings, Origin
from condormeter.model.alerts import DAEMON_ADS
from condormeter.model.readings import Reading
from condormeter.model.units import MIB
from condormeter.service.discovery import Discovery
from condormeter.service.monitor import Services
from condormeter.sources.pool import collector


class CollectorMonitor:
    def __init__(self, services: Services, discovery: Discovery, pool: str) -> None:
        self.services, self.discovery, self.pool = services, discovery, pool
        self.ledger, self.settings, self.workers = services.recorder.ledger, services.settings, services.workers
        self._submitters = Submitters(services.workers)

    def poll(self) -> None:
        steps: dict[str, Callable[[str], list[Reading]]] = {
            "slots": self._read_slots,
            "shares": self._read_shares,
            "daemons": self._read_daemons,
        }
        for name, read in steps.items():
            with self.services.faults.guard(f"polling the {name} of {self.pool}"):
                try:
                    self.services.publish(read(self.discovery.tags[self.pool]), (name, self.pool))
                except Exception:
                    self.services.withdraw((name, self.pool))
                    raise

    def _read_slots(self, tag: str) -> list[Reading]:
        usable_bytes = self.settings.condor.usable_memory_mib * MIB
        ((capacity, machines),) = self.workers.call(collector.read_capacity, self.pool, usable_bytes)
        with self.ledger.transaction():
            join_former_pools(self.ledger, tag, self.discovery.is_former_tag)
            note_slots(self.ledger, tag, time.time(), capacity, machines)
        return [Reading((capacity,), time.time_ns(), tag)]

    def _read_shares(self, tag: str) -> list[Reading]:
        shares, time_ns = list(self.workers.call(collector.read_shares, self.pool)), time.time_ns()
        schedds = [own.schedd for own in list(self.discovery.monitors.values()) if own.health.up or not own.attempts]
        has_groups = any(share.group for share in shares)
        owners_shares = {} if has_groups else self._submitters.owners_shares(shares, schedds)
        with self.ledger.transaction():
            spellings = GroupSpellings(self.ledger)
            shares = [structs.replace(share, group=spellings.of(share.group)) for share in shares]
            note_quotas(self.ledger, tag, time.time(), shares, owners_shares)
        return [Reading((share.share,), time_ns, tag, None, share.owner, share.group) for share in shares]

    def _read_daemons(self, tag: str) -> list[Reading]:
        """Their alerts are judged here, since they must fire even if no schedd answers."""
        (listed,), alerts = self.workers.call(collector.read_daemons, self.pool), self.services.alerts
        with self.ledger.transaction():
            found, time_ns = (
                note_daemons(self.ledger, tag, listed, int(time.time()), self.settings.alerts),
                time.time_ns(),
            )
        with self.ledger.snapshot() as reader:
            scene = Scene(DAEMON_ADS, found.time, [], reader, self.settings)
            breaches = alerts.evaluator.breaches(scene)
        with self.ledger.transaction():
            self.services.publish(alerts.update(Origin(tag, None), scene, breaches, time_ns))
        return [Reading((own.status,), time_ns, tag) for own in found.watched]
