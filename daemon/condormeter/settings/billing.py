"""The settings for prices and for the grid's accounting."""

from collections import Counter
from datetime import date, datetime, time
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field
from pydantic_settings import NoDecode

from condormeter.model.accounts import Rates, lineage
from condormeter.model.facts import Cause
from condormeter.settings.types import (
    CaseBlind,
    Conditions,
    Positive,
    SettingsSection,
    WordList,
    matches_any,
    meets,
    split_words,
)

_RATE_NAMES = Rates._fields
Rate = Annotated[float, Field(ge=0, le=1e9, allow_inf_nan=False)]


def _plain_date(value: object) -> object:
    # Pydantic would take 20260101 for a number of seconds.
    return value if isinstance(value, date) else date.fromisoformat(str(value).strip().replace("/", "-"))


class Price(SettingsSection):
    since: Annotated[date, BeforeValidator(_plain_date)]
    groups: WordList = []
    where: Conditions = {}
    core_hour: Rate | None = None
    gpu_hour: Rate | None = None
    memory_gib_hour: Rate | None = None


class BillingSettings(SettingsSection):
    currency: Annotated[str, Field(max_length=10)] = ""
    issuer: str | None = None
    references: dict[str, str] = {}
    terms: str | None = None
    charge_lost_runs: bool = True
    site_causes: Annotated[list[Annotated[Cause, CaseBlind]], NoDecode, BeforeValidator(split_words)] = [
        Cause.PREEMPTED,
        Cause.NODE_FAULT,
        Cause.LOST_CONTACT,
        Cause.CLAIM_REFUSED,
    ]


class ApelSettings(SettingsSection):
    benchmark_type: Annotated[Literal["hepspec", "hepscore23"], CaseBlind] = "hepspec"
    default_benchmark: Positive | None = None
    submit_host: str | None = None
    infrastructure: Annotated[Literal["grid", "local"], CaseBlind] = "grid"
    vos: dict[str, str] = {}
    user_field: str | None = None
    fqan_field: str | None = None


def check_prices(prices: list[Price]) -> list[Price]:
    keys = Counter(
        (price.since, group.lower(), repr(sorted(price.where.items())))
        for price in prices
        for group in price.groups or [""]
    )
    if twice := next((key for key, count in keys.items() if count > 1), None):
        raise ValueError(f"two entries begin on {twice[0]}" + (f" for {twice[1]}" if twice[1] else ""))
    return sorted(prices, key=lambda price: price.since)


class PriceList:
    def __init__(self, prices: list[Price], zone: ZoneInfo) -> None:
        self._entries = [(int(datetime.combine(price.since, time(), zone).timestamp()), price) for price in prices]
        self.change_times = sorted({since_time for since_time, _ in self._entries})
        self.groups = sorted({group for price in prices for group in price.groups})
        self.names = [*(["group"] if self.groups else []), *sorted({name for price in prices for name in price.where})]
        """All that some price depends on."""
        self.dimensions = [name if name == "group" else f"texts.{name}" for name in self.names]
        self.has_memory_price = any(price.memory_gib_hour for price in prices)

    def rates(self, payer: tuple[str | None, ...], at_time: int) -> Rates | None:
        """Find the prices for a value of each of `names`.

        Price by price, more conditions win over fewer, a group over its parent, and a later entry over an earlier.
        """
        values = dict(zip(self.names, payer, strict=True))
        begun = [
            price
            for since_time, price in reversed(self._entries)
            if since_time <= at_time and meets(values, price.where)
        ]
        found = [price for name in lineage(values.get("group")) for price in begun if matches_any(name, price.groups)]
        found += (price for price in begun if not price.groups)
        if not found:
            return None
        found.sort(key=lambda price: -len(price.where))
        given = ([value for price in found if (value := getattr(price, name)) is not None] for name in _RATE_NAMES)
        return Rates(*(rates[0] if rates else 0 for rates in given))
