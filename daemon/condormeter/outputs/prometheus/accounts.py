"""Keep the labels that name people within bounds."""

import time
from collections import Counter

from condormeter.model.units import SECONDS_PER_DAY

OTHER = "other"
_MOST_GROUPS = 20
"""Of one owner on one schedd. Owners choose their groups, so one could otherwise use up everybody's series."""
Account = tuple[str | None, str | None, str | None]
"""A schedd, an owner and a group."""


class Accounts:
    """An account keeps its series until it has had no job for a day."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._seen_times: dict[Account, float] = {}
        self._groups = Counter[tuple[str | None, str | None]]()

    def labels(self, schedd: str | None, owner: str | None, group: str | None) -> Account:
        """Note that an account has jobs, and return the one under which they count."""
        account = schedd, owner, group
        if account not in self._seen_times and self._groups[schedd, owner] >= _MOST_GROUPS:
            account = schedd, owner, OTHER
        if account not in self._seen_times:
            if len(self._seen_times) >= self._most:
                return schedd, OTHER, OTHER
            self._groups[schedd, owner] += 1
        self._seen_times[account] = time.time()
        return account

    def forget_idle(self) -> set[Account]:
        since_time = time.time() - SECONDS_PER_DAY
        idle = {account for account, seen_time in self._seen_times.items() if seen_time < since_time}
        for account in idle:
            del self._seen_times[account]
        self._groups -= Counter(account[:2] for account in idle)
        return idle
