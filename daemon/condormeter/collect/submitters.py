"""Whose jobs stand behind the names by which the negotiator shares out a pool."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from condormeter.model.planning.series import AccountShare
from condormeter.model.units import SECONDS_PER_HOUR
from condormeter.sources.pool.collector import ScheddAddress
from condormeter.sources.pool.queue import find_submitters
from condormeter.sources.pool.workers import QueryError, Workers

_STRANGER_SECONDS = 600


class Submitters:
    """A job's submitter is its AccountingGroup, or else its owner. Only the schedds know both names."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._occasion: object = None
        self._owners: dict[str, set[str]] = {}

    def owners_shares(self, shares: Iterable[AccountShare], schedds: Sequence[ScheddAddress]) -> dict[str, float]:
        """Return each owner's fair share of a pool without groups. Owners who use one name split its share."""
        by_name = {share.owner: share.share for share in shares if share.owner}
        has_stranger = any(share.claimed_cores and not self._owners.get(name) for name, share in by_name.items())
        pause_seconds = _STRANGER_SECONDS if has_stranger else SECONDS_PER_HOUR
        occasion = int(time.time()) // pause_seconds, [schedd.name for schedd in schedds]
        if by_name and (occasion != self._occasion or by_name.keys() - self._owners.keys()):
            found = defaultdict(set)
            for schedd in schedds:
                with suppress(QueryError):  # Its poll reports that.
                    for submitter, owner in self._workers.call(find_submitters, schedd):
                        found[submitter].add(owner)
            # The negotiator's ads outlast a submitter's jobs.
            self._owners = {name: found[name] or self._owners.get(name, set()) for name in by_name}
            self._occasion = occasion
        total = defaultdict[str, float](float)
        for name, share in by_name.items():
            for owner in self._owners[name] if share.fair_share is not None else ():
                total[owner] += (share.fair_share or 0) / len(self._owners[name])
        return total
