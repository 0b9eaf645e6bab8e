"""Each batch's totals by month and request, from which its savings are worked out."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from condormeter.ledger.database import Ledger
from condormeter.ledger.filters import Filter
from condormeter.ledger.profiles import REQUEST_GROUPS, REQUEST_TIMES, request_of
from condormeter.ledger.rollups.reading import Query
from condormeter.ledger.rollups.subjects import PROFILES
from condormeter.ledger.usage import priced_totals
from condormeter.model.accounts import Rates
from condormeter.model.dags.files import split_default_batch
from condormeter.model.diagnosis.profile import Ending, Profile, Totals
from condormeter.model.diagnosis.requests import Request
from condormeter.model.sizing.savings import Stint
from condormeter.settings.billing import PriceList


class Part(NamedTuple):
    """Runs with one request, ending and price."""

    period_time: int
    owner: str | None
    name: str | None
    request_key: object
    request: Request
    ending: Ending
    totals: Totals
    rates: Rates | None

    @property
    def is_named(self) -> bool:
        return self.name is not None

    @property
    def stint(self) -> Stint:
        return Stint(self.request, Profile(self.request.cores, self.request.gpus, {self.ending: self.totals}))


def request_parts(ledger: Ledger, filter_: Filter, edges: Sequence[int], prices: PriceList) -> Iterable[list[Part]]:
    """Return each batch's parts, in order of time."""
    query = Query(filter_, REQUEST_GROUPS, edges, [*REQUEST_TIMES, *Totals.__struct_fields__], has_open_runs=True)
    found = defaultdict(list)
    for charge in priced_totals(ledger, PROFILES, query, prices):
        owner, batch, job_type, executable, cores, gpus, _, ending = charge.names
        times, totals = charge.amounts[: len(REQUEST_TIMES)], Totals(*charge.amounts[len(REQUEST_TIMES) :])
        request = request_of(cores, gpus, totals.requested_memory_bytes, times)
        batch = split_default_batch(batch)[0] if job_type else batch
        name = " ".join(filter(None, (batch, job_type, executable))) or None
        found[owner, batch, job_type, executable].append(
            Part(charge.period_time, owner, name, charge.names[4:7], request, Ending(ending), totals, charge.rates)
        )
    return found.values()
