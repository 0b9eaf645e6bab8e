"""What InfluxDB has yet to get."""

import re
import time

from msgspec import Struct

from condormeter.ledger.database import Ledger, StateColumn
from condormeter.ledger.opening import UNBROKEN_SINCE
from condormeter.ledger.outbox import DROPPED_ITEMS, count_refused, waiting_in_spool, waiting_records
from condormeter.model.readings import Backlog
from condormeter.text import iso_time

OUTPUT = "influx"
"""The ledger keeps this output's cursors and stamps under this name."""


class Withheld(Struct):
    """Sums that were not sent, because InfluxDB may know more than the ledger and could not be asked."""

    sums: int = 0
    until_time: float = 0
    reason: str = ""
    may_pass: bool = False
    """The token may read, and a query has failed for another reason."""

    @property
    def message(self) -> str:
        fix = (
            "They are sent once InfluxDB answers that query"
            if self.may_pass
            else "Let the token read the bucket. Or, if InfluxDB has no jobs that the ledger lacks, run "
            "`condormeter resend --trust-ledger`"
        )
        reason = re.sub(r"'?SELECT .*", "a query", self.reason).rstrip(".")
        return (
            f"hourly and daily sums that begin before {iso_time(self.until_time)} are incomplete in InfluxDB "
            f"({self.sums:,} not sent). The ledger was new or restored at that time, so it may know less than "
            f"InfluxDB, which could not be read: {reason}. {fix}"
        )


WITHHELD = StateColumn("influx_state", "withheld", Withheld, Withheld())


def trust_the_ledger(ledger: Ledger) -> None:
    """Note that the administrator vouches that InfluxDB has nothing which the ledger lacks."""
    with ledger.transaction():
        UNBROKEN_SINCE.put(ledger, 0)
        WITHHELD.put(ledger, Withheld())


def backlog(ledger: Ledger) -> Backlog:
    (records, record_time), (spooled, spool_time) = waiting_records(ledger, OUTPUT), waiting_in_spool(ledger)
    oldest_time = min(filter(None, (record_time, spool_time)), default=None)
    return Backlog(
        backlog_points=records + spooled,
        backlog_age_seconds=max(0, time.time() - oldest_time) if oldest_time else 0,
        refused_points=count_refused(ledger, is_expired=False)[0],
        dropped_points=DROPPED_ITEMS.get(ledger),
        withheld_sums=WITHHELD.get(ledger).sums,
    )
