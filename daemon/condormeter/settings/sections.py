"""Every setting, with its type and default. config/condormeter.toml explains them."""

import os
import re
from functools import cached_property
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlencode, urlsplit
from zoneinfo import ZoneInfo

import platformdirs
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    IPvAnyNetwork,
    SecretStr,
    field_validator,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    NoDecode,
    SettingsConfigDict,
)

from condormeter.errors import CondormeterError
from condormeter.model.runs.measures import EnergyModel
from condormeter.model.runs.reconcile import Policy
from condormeter.model.runs.sample import DEFAULT_UPDATE_SECONDS
from condormeter.settings.ad_options import DEFAULT_TEXT_FIELDS, AdOptions
from condormeter.settings.alerts import AlertSettings, EscalationSettings, MailSettings, ThresholdList
from condormeter.settings.billing import ApelSettings, BillingSettings, Price, PriceList, check_prices
from condormeter.settings.policy import PolicySettings
from condormeter.settings.types import (
    AttributeName,
    CaseBlind,
    Name,
    NotNegative,
    Port,
    Positive,
    SettingsSection,
    UserPath,
    WordList,
    credential,
    matches_any,
    read_secret,
    split_words,
)

ENV_PREFIX = "CONDORMETER_"
SYSTEM_STATE_DIR = Path("/var/lib/condormeter")
ATTRIBUTE_NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")
FIXED_NAMES = """pool schedd owner group host batch job_type job_id outcome status basis superseded time day month
    start_time end_time wall_seconds cpu_seconds cores gpus energy_wh""".split()  # noqa: SIM905
"""Records are told apart by these, or rebuilt from InfluxDB with them. So a site cannot give them another meaning."""


class CondorSettings(SettingsSection):
    include_schedds: WordList = ["*"]
    exclude_schedds: WordList = []
    token_file: UserPath | None = None
    workers: Annotated[int, Field(ge=1, le=64)] = 2
    timeout_seconds: Positive = 60
    history_slice_records: Annotated[int, Field(ge=100)] = 105_000
    per_job_history_dirs: Annotated[list[UserPath], NoDecode, BeforeValidator(split_words)] = []
    poll_slots: bool = True
    usable_memory_mib: NotNegative = 512
    cpu_update_seconds: Positive = DEFAULT_UPDATE_SECONDS
    forget_schedd_seconds: Positive = 86_400
    routed_jobs: Annotated[Literal["copy", "original"], CaseBlind] = "copy"

    def covers(self, schedd: str) -> bool:
        return matches_any(schedd, self.include_schedds) and not matches_any(schedd, self.exclude_schedds)


class AttributeSettings(SettingsSection):
    """A name of the site's takes the place of any field or key of ours that is called so."""

    cores: str | None = None
    tags: dict[str, str] = {}
    number_fields: dict[str, str] = {}
    text_fields: dict[str, str] = {}

    @property
    def own_names(self) -> list[str]:
        return [*self.tags, *self.number_fields, *self.text_fields]

    @property
    def all_text_fields(self) -> dict[str, str]:
        """With the defaults that the site has not replaced. An empty expression turns one off."""
        defaults = {name: source for name, source in DEFAULT_TEXT_FIELDS.items() if name not in self.own_names}
        return {name: source for name, source in (self.text_fields | defaults).items() if source}

    @property
    def types(self) -> dict[str, type]:
        return (
            dict.fromkeys(self.tags, str)
            | dict.fromkeys(self.number_fields, float)
            | dict.fromkeys(self.all_text_fields, str)
        )

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = self.own_names
        for name in names:
            if not ATTRIBUTE_NAME.fullmatch(name):
                raise ValueError(f"{name!r} must be made of lower-case letters, digits and underscores")
            if name in FIXED_NAMES or names.count(name) > 1:
                raise ValueError(f"the name {name!r} is taken")
        return self


class DagSettings(SettingsSection):
    job_type_pattern: re.Pattern[str] | None = None
    job_type_attribute: AttributeName | None = None
    max_job_types: Annotated[int, Field(ge=1)] = 200


class EnergySettings(SettingsSection):
    benchmark_per_core_attribute: AttributeName = "HS06PerSlot"
    benchmark_per_watt_attribute: AttributeName = "HS06perWatt"
    watts_per_core_attribute: AttributeName | None = None
    default_watts_per_core: Positive | None = None
    pue: Annotated[float, Field(ge=1, le=10)] = 1.0
    co2_grams_per_kwh: NotNegative | None = None


class InfluxSettings(SettingsSection):
    url: str | None = None
    bucket: Annotated[str, Field(min_length=1)] = "condormeter"
    samples_bucket: str | None = None
    org: str | None = None
    token: SecretStr | None = None
    token_file: UserPath | None = None
    version: Annotated[int, Field(ge=1, le=3)] | None = None
    ca_file: UserPath | None = None
    timeout_seconds: Positive = 30
    buffer_mib: Positive = 1024
    rollup_seconds: Positive = 900

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if not url:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must look like http://host:8086 or https://host")
        if parts.username or parts.password or parts.query:
            raise ValueError("must hold no credentials; put them into influx.token_file")
        return url.rstrip("/")

    def read_token(self) -> str | None:
        """Read anew on every call. A token_file can be replaced at any time; a systemd credential cannot."""
        path = self.token_file or credential("influx-token")
        if self.token is not None and self.token_file is None:
            return self.token.get_secret_value().strip() or None
        token = read_secret(path) if path else ""
        if not token.isprintable():
            raise CondormeterError(f"{path} must hold the token alone, on one line")
        return token or None


class LedgerSettings(SettingsSection):
    retention_days: Positive | None = None
    prune_without_influx: bool = False


class HealthSettings(SettingsSection):
    port: Port | None = None
    address: str = "127.0.0.1"
    token_file: UserPath | None = None
    max_accounts: Annotated[int, Field(ge=0, le=100_000)] = 2000

    def read_token(self) -> str | None:
        path = self.token_file or credential("metrics-token")
        return (read_secret(path) if path else "") or None


class DigestSettings(SettingsSection):
    min_core_hours: NotNegative = 10


class WebSettings(SettingsSection):
    url: Annotated[str, Field(pattern=r"^https?://[^\s?#]+$")] | None = None
    address: Annotated[str, AfterValidator(lambda text: text if text == "localhost" else str(ip_address(text)))] = (
        "127.0.0.1"
    )
    port: Port = 9811
    hosts: WordList = []
    user_header: Annotated[str, Field(pattern=r"^[\w-]+$")] | None = None
    proxies: Annotated[list[IPvAnyNetwork], NoDecode, BeforeValidator(split_words), Field(validate_default=True)] = [
        "127.0.0.1"  # type: ignore[list-item]
    ]
    proxy_users: WordList = ["nginx", "www-data", "apache"]
    socket: UserPath | None = None
    admins: WordList = []
    group_leaders: dict[Name, WordList] = {}
    project_leaders: dict[Name, WordList] = {}
    open_to_all: bool = False
    query_seconds: Positive = 20
    replays: Annotated[int, Field(ge=1, le=16)] = 1
    banner: str | None = None

    def link(self, page: str, **parameters: str | None) -> str | None:
        query = urlencode({name: value for name, value in parameters.items() if value is not None})
        return self.url and f"{self.url.rstrip('/')}/{page}{'?' if query else ''}{query}"


def _default_state_dir() -> Path:
    if from_systemd := os.environ.get("STATE_DIRECTORY"):
        return Path(from_systemd.split(":")[0])
    if os.access(SYSTEM_STATE_DIR, os.R_OK | os.X_OK):
        return SYSTEM_STATE_DIR
    return platformdirs.user_state_path("condormeter")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        extra="forbid",
        frozen=True,
        env_prefix=ENV_PREFIX,
        env_nested_delimiter="_",
        env_nested_max_split=1,
        env_ignore_empty=True,
    )

    state_dir: UserPath = Field(default_factory=_default_state_dir)
    pools: WordList = []
    pool_name: str | None = None
    interval_seconds: Annotated[float, Field(ge=0.01, le=86_400)] = 60
    sample_every_polls: Annotated[int, Field(ge=0)] = 5
    timezone: ZoneInfo = ZoneInfo("UTC")
    log_level: Annotated[Literal["debug", "info", "warning", "error"], CaseBlind] = "info"
    condor: CondorSettings = CondorSettings()
    attributes: AttributeSettings = AttributeSettings()
    dag: DagSettings = DagSettings()
    energy: EnergySettings = EnergySettings()
    influx: InfluxSettings = InfluxSettings()
    ledger: LedgerSettings = LedgerSettings()
    health: HealthSettings = HealthSettings()
    alerts: AlertSettings = AlertSettings()
    escalation: EscalationSettings = EscalationSettings()
    mail: MailSettings = MailSettings()
    policy: PolicySettings = PolicySettings()
    digest: DigestSettings = DigestSettings()
    web: WebSettings = WebSettings()
    billing: BillingSettings = BillingSettings()
    prices: Annotated[list[Price], AfterValidator(check_prices)] = []
    apel: ApelSettings = ApelSettings()

    @field_validator("pools")
    @classmethod
    def _check_pools(cls, pools: list[str]) -> list[str]:
        if any("://" in pool for pool in pools):
            raise ValueError("a collector is HOST or HOST:PORT, and not a URL")
        return pools

    @model_validator(mode="after")
    def _check_mail(self) -> Self:
        mail = self.mail
        if self.alerts.mail_owners and not (mail.host and (mail.owner_address or mail.owner_addresses)):
            raise ValueError("alerts.mail_owners needs mail.host, and mail.owner_address or mail.owner_addresses")
        return self

    @model_validator(mode="after")
    def _check_conditions(self) -> Self:
        texts = [name for name, kind in self.attributes.types.items() if kind is str]
        for name in (
            name for entries in (self.prices, self.alerts.overrides) for entry in entries for name in entry.where
        ):
            if name not in texts:
                raise ValueError(f"where: {name!r} is no text field or tag; choose from {', '.join(texts)}")
        return self

    @property
    def price_list(self) -> PriceList:
        return PriceList(self.prices, self.timezone)

    @cached_property
    def thresholds(self) -> ThresholdList:
        return ThresholdList(self.alerts)

    @cached_property
    def reconciling(self) -> Policy:
        energy = EnergyModel(self.energy.default_watts_per_core, self.energy.pue, self.energy.co2_grams_per_kwh)
        update_seconds = self.condor.cpu_update_seconds
        return Policy(energy, self.dag.job_type_pattern, update_seconds, self.thresholds.of, self.alerts)

    @property
    def ad_options(self) -> AdOptions:
        energy, site = self.energy, self.attributes
        return AdOptions(
            (energy.benchmark_per_core_attribute, energy.benchmark_per_watt_attribute, energy.watts_per_core_attribute),
            site.cores,
            site.tags,
            site.number_fields,
            site.all_text_fields,
            self.dag.job_type_attribute,
            counts_routed_copy=self.condor.routed_jobs == "copy",
        )
