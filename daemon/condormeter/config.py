"""Settings. Flags beat CONDORMETER_* variables, which beat the TOML file."""

import os
import re
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from condormeter.errors import CondormeterError
from condormeter.influx.schema import reserved_names
from condormeter.model.energy import EnergyModel
from condormeter.model.reconcile import Rules
from condormeter.model.sample import DEFAULT_UPDATE_SECONDS
from condormeter.sources.options import AdOptions

ENV_PREFIX = "CONDORMETER_"
SYSTEM_CONFIG = Path("/etc/condormeter/condormeter.toml")
SYSTEM_STATE_DIR = Path("/var/lib/condormeter")
_MAX_CONFIG_BYTES = 2**20


def _split(value: object) -> object:
    return value.split() if isinstance(value, str) else value


def matches_any(name: str | None, patterns: list[str]) -> bool:
    return any(fnmatchcase((name or "").lower(), pattern.lower()) for pattern in patterns)


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


Positive = Annotated[float, Field(gt=0, le=1e9)]
NotNegative = Annotated[float, Field(ge=0, le=1e9)]
Words = Annotated[list[str], NoDecode, BeforeValidator(_split)]
"""A TOML list, or words separated by spaces, as in a variable."""
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
AttributeName = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]
CaseBlind = BeforeValidator(_lower)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class CondorSettings(Section):
    include_schedds: Words = ["*"]
    exclude_schedds: Words = []
    token_file: UserPath | None = None
    workers: Annotated[int, Field(ge=1, le=64)] = 2
    timeout_seconds: Positive = 60
    history_slice_records: Annotated[int, Field(ge=100)] = 120_000
    per_job_history_dirs: Annotated[list[UserPath], NoDecode, BeforeValidator(_split)] = []
    poll_slots: bool = True
    usable_memory_mib: NotNegative = 512
    cpu_update_seconds: Positive = DEFAULT_UPDATE_SECONDS
    forget_schedd_seconds: Positive = 86_400
    routed_jobs: Annotated[Literal["copy", "original"], CaseBlind] = "copy"

    def covers(self, schedd: str) -> bool:
        return matches_any(schedd, self.include_schedds) and not matches_any(schedd, self.exclude_schedds)


class AttributeSettings(Section):
    cores: str | None = None
    tags: dict[str, str] = {}
    number_fields: dict[str, str] = {}
    text_fields: dict[str, str] = {}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = [*self.tags, *self.number_fields, *self.text_fields]
        for name in names:
            if not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name):
                raise ValueError(f"{name!r} must be made of lower-case letters, digits and underscores")
            if name in reserved_names() or names.count(name) > 1:
                raise ValueError(f"the name {name!r} is taken")
        return self


class DagSettings(Section):
    job_type_pattern: re.Pattern[str] | None = None
    job_type_attribute: AttributeName | None = None
    max_job_types: Annotated[int, Field(ge=1)] = 200


class EnergySettings(Section):
    benchmark_per_core_attribute: AttributeName = "HS06PerSlot"
    benchmark_per_watt_attribute: AttributeName = "HS06perWatt"
    watts_per_core_attribute: AttributeName | None = None
    default_watts_per_core: Positive | None = None
    pue: Annotated[float, Field(ge=1, le=10)] = 1.0
    co2_grams_per_kwh: NotNegative | None = None


class InfluxSettings(Section):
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
        """Read anew on every call, so that a replaced token needs no restart."""
        path = self.token_file or credential("influx-token")
        if self.token is not None and self.token_file is None:
            return self.token.get_secret_value().strip() or None
        token = read_secret(path) if path else ""
        if not token.isprintable():
            raise CondormeterError(f"{path} must hold the token alone, on one line")
        return token or None


class LedgerSettings(Section):
    retention_days: Positive | None = None
    prune_without_influx: bool = False


class HealthSettings(Section):
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    address: str = "127.0.0.1"


RuleName = Annotated[Literal["low_efficiency", "stalled", "overuse"], CaseBlind]


class Thresholds(Section):
    rules: Annotated[list[RuleName], NoDecode, BeforeValidator(_split)] = ["low_efficiency", "stalled", "overuse"]
    low_efficiency: Annotated[float, Field(ge=0, le=1)] = 0.3
    stalled_cores: NotNegative = 0.01
    overuse_efficiency: Annotated[float, Field(ge=1, le=100)] = 1.5
    grace_seconds: NotNegative = 3600
    sustained_seconds: NotNegative = 1800
    overuse_grace_seconds: NotNegative = 900
    min_wasted_core_hours: NotNegative = 0.5
    exempt_gpu_jobs: bool = True


class Override(Thresholds):
    owners: Words = ["*"]
    groups: Words = ["*"]


class AlertSettings(Thresholds):
    exempt_owners: Words = []
    exempt_groups: Words = []
    overrides: list[Override] = []
    resolve_seconds: NotNegative = 900
    cooldown_seconds: NotNegative = 21_600
    notify_urls: Annotated[list[SecretStr], NoDecode, BeforeValidator(_split)] = []
    notify_urls_file: UserPath | None = None

    def read_notify_urls(self) -> list[str]:
        path = self.notify_urls_file or credential("notify-urls")
        lines = [line.strip() for line in read_secret(path).splitlines()] if path else []
        return [url.get_secret_value() for url in self.notify_urls] + [
            line for line in lines if line and not line.startswith("#")
        ]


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
    pools: Words = []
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

    @property
    def rules(self) -> Rules:
        energy = EnergyModel(self.energy.default_watts_per_core, self.energy.pue, self.energy.co2_grams_per_kwh)
        return Rules(energy, self.dag.job_type_pattern)

    @property
    def ad_options(self) -> AdOptions:
        energy, site = self.energy, self.attributes
        return AdOptions(
            (energy.benchmark_per_core_attribute, energy.benchmark_per_watt_attribute, energy.watts_per_core_attribute),
            site.cores,
            site.tags,
            site.number_fields,
            site.text_fields,
            self.dag.job_type_attribute,
            counts_routed_copy=self.condor.routed_jobs == "copy",
        )


def credential(name: str) -> Path | None:
    """A systemd credential, if the unit passed one of this name that is not empty."""
    directory = os.environ.get("CREDENTIALS_DIRECTORY")
    path = Path(directory or "", name)
    return path if directory and path.is_file() and path.stat().st_size else None


def read_secret(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise CondormeterError(f"cannot read {path}: {error.strerror}") from None


def load_settings(config_file: Path | None = None, **flags: Any) -> Settings:
    named = config_file or os.environ.get(f"{ENV_PREFIX}CONFIG")
    candidates = [platformdirs.user_config_path("condormeter") / "condormeter.toml", SYSTEM_CONFIG]
    path = Path(named) if named else next((each for each in candidates if os.access(each, os.R_OK)), None)
    from_file = _read_toml(path) if path else {}

    class LayeredSettings(Settings):
        @classmethod
        def settings_customise_sources(
            cls,
            settings_cls: type[BaseSettings],
            init_settings: PydanticBaseSettingsSource,
            env_settings: PydanticBaseSettingsSource,
            dotenv_settings: PydanticBaseSettingsSource,
            file_secret_settings: PydanticBaseSettingsSource,
        ) -> tuple[PydanticBaseSettingsSource, ...]:
            return init_settings, env_settings, InitSettingsSource(settings_cls, from_file)

    _refuse_unknown_variables()
    try:
        return LayeredSettings(**_given(flags))
    except SettingsError as error:
        raise CondormeterError(f"a {ENV_PREFIX}* variable is not valid JSON: {error}") from None
    except ValidationError as error:
        # Values are left out, since a misspelt key may hold a secret.
        faults = [
            ".".join(map(str, each["loc"]))
            + ": "
            + ("no such setting" if each["type"] == "extra_forbidden" else each["msg"])
            for each in error.errors()
        ]
        raise CondormeterError(f"wrong settings{f' (file: {path})' if path else ''}: " + "; ".join(faults)) from None


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _given(value) if isinstance(value, dict) else value
        for name, value in flags.items()
        if value is not None and value != []
    }


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CONFIG_BYTES + 1)
        if len(text) > _MAX_CONFIG_BYTES:
            raise CondormeterError(f"{path} is larger than 1 MiB, so it is no configuration file")
        return tomllib.loads(text)
    except OSError as error:
        raise CondormeterError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CondormeterError(f"{path} must be saved as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise CondormeterError(f"{path} is not valid TOML: {error}") from None


def _refuse_unknown_variables() -> None:
    for variable in os.environ:
        name = variable.upper().removeprefix(ENV_PREFIX).lower()
        section = Settings.model_fields.get(name.partition("_")[0])
        is_known = name in (*Settings.model_fields, "config") or (section and isinstance(section.default, Section))
        if variable.upper().startswith(ENV_PREFIX) and not is_known:
            raise CondormeterError(f"{variable}: no such setting")
