"""The settings for alerts and mail."""

import re
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SecretStr, model_validator
from pydantic_settings import NoDecode

from condormeter.model.alerts import Escalation
from condormeter.model.facts import site_values
from condormeter.settings.types import (
    ADDRESS,
    Address,
    Addresses,
    CaseBlind,
    Conditions,
    NotNegative,
    Port,
    Positive,
    Ratio,
    SettingsSection,
    UserPath,
    WordList,
    credential,
    is_listed,
    matches_any,
    meets,
    read_secret,
    split_words,
)


class Thresholds(SettingsSection):
    rules: Annotated[list[Annotated[str, CaseBlind]] | None, NoDecode, BeforeValidator(split_words)] = None
    """None stands for all of them. The alerts package knows the names, and checks them."""
    low_efficiency: Ratio = 0.3
    stalled_cores: NotNegative = 0.01
    overuse_efficiency: Annotated[float, Field(ge=1, le=100)] = 1.5
    grace_seconds: NotNegative = 3600
    sustained_seconds: NotNegative = 1800
    overuse_grace_seconds: NotNegative = 900
    min_wasted_core_hours: NotNegative = 0.5
    exempt_gpu_jobs: bool = True
    idle_gpu_efficiency: Ratio = 0.1
    low_memory_use: Ratio = 0.2
    excess_memory_gib: NotNegative = 16
    failure_share: Ratio = 0.5
    min_failed_jobs: Annotated[int, Field(ge=1)] = 10
    restarts_per_day: Annotated[int, Field(ge=2)] = 10

    def has_rule(self, name: str) -> bool:
        return self.rules is None or name in self.rules


class Override(Thresholds):
    owners: WordList = ["*"]
    groups: WordList = ["*"]
    where: Conditions = {}


class AlertSettings(Thresholds):
    exempt_owners: WordList = []
    exempt_groups: WordList = []
    exempt_hosts: WordList = []
    overrides: list[Override] = []
    window_seconds: Positive = 3600
    black_hole_failures: Annotated[int, Field(ge=3)] = 10
    quick_failure_seconds: Positive = 300
    slow_host_factor: Annotated[float, Field(ge=1.5, le=6)] = 1.5
    overloaded_duty_cycle: Ratio = 0.95
    negotiation_pause_seconds: Positive = 900
    daemon_fault_seconds: NotNegative = 360
    mail_owners: bool = False
    copy_contacts: bool = True
    copy_admins: bool = True
    resolve_seconds: NotNegative = 900
    cooldown_seconds: NotNegative = 21_600
    notify_urls: Annotated[list[SecretStr], NoDecode, BeforeValidator(split_words)] = []
    notify_urls_file: UserPath | None = None

    @property
    def all_limits(self) -> list[Thresholds]:
        return [self, *self.overrides]

    @property
    def sets_least_waste(self) -> bool:
        """Only then does it bind a hold. The default is for a whole batch, and a run at the default times meets it."""
        return any("min_wasted_core_hours" in own.model_fields_set for own in self.all_limits)

    def is_exempt(self, owner: str | None, group: str | None) -> bool:
        return is_listed(owner, group, self.exempt_owners, self.exempt_groups)

    def read_notify_urls(self) -> list[str]:
        path = self.notify_urls_file or credential("notify-urls")
        lines = [line.strip() for line in read_secret(path).splitlines()] if path else []
        return [url.get_secret_value() for url in self.notify_urls] + [
            line for line in lines if line and not line.startswith("#")
        ]


class EscalationSettings(SettingsSection):
    remind_hours: NotNegative = 24
    contact_hours: NotNegative = 48
    admins_hours: NotNegative = 72

    @property
    def steps_hours(self) -> dict[Escalation, float]:
        hours = self.remind_hours, self.contact_hours, self.admins_hours
        return {step: own for step, own in zip(list(Escalation)[1:], hours, strict=True) if own}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (hours := list(self.steps_hours.values())) != sorted(hours):
            raise ValueError("remind_hours, contact_hours and admins_hours must ascend; 0 leaves a step out")
        return self


class ThresholdList:
    """Gives each job the thresholds of the overrides that it meets. An exempt job gets no rules."""

    def __init__(self, settings: AlertSettings) -> None:
        self.settings, self._has_conditions = settings, any(override.where for override in settings.overrides)
        self._find_once = lru_cache(maxsize=10_000)(self._find)

    def of(self, job: Any) -> Thresholds:
        """Return the thresholds for anything that has an owner, a group, tags and fields."""
        if self._has_conditions:
            return self._find_once(job.owner, job.group, job.tags, job.fields)
        return self._find_once(job.owner, job.group, None, None)

    def _find(self, owner: str | None, group: str | None, tags: str | None, fields: str | None) -> Thresholds:
        limits: Thresholds = self.settings
        for override in self.settings.overrides if owner is not None else ():
            is_met = matches_any(owner, override.owners) and matches_any(group, override.groups)
            if is_met and meets(site_values(tags, fields), override.where):
                changed = override.model_fields_set & Thresholds.model_fields.keys()
                limits = limits.model_copy(update={name: getattr(override, name) for name in changed})
        return limits.model_copy(update={"rules": []}) if self.settings.is_exempt(owner, group) else limits


class MailSettings(SettingsSection):
    host: str | None = None
    port: Port = 25
    security: Annotated[Literal["none", "starttls", "tls"], CaseBlind] = "none"
    user: str | None = None
    password_file: UserPath | None = None
    ca_file: UserPath | None = None
    sender: Address | None = None
    reply_to: Address | None = None
    template_file: UserPath | None = None
    admins: Addresses = []
    owner_address: str | None = None
    owner_addresses: dict[str, Address | Literal[""]] = {}
    group_contacts: dict[str, Addresses] = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        pattern = self.owner_address
        if pattern is not None and ("{owner}" not in pattern or not ADDRESS.fullmatch(pattern.replace("{owner}", "a"))):
            raise ValueError("owner_address must look like {owner}@example.org")
        if bool(self.host) != bool(self.sender):
            raise ValueError("host and sender go together")
        if bool(self.user) != bool(self.password_file) or (self.user and self.security == "none"):
            raise ValueError('user goes with password_file, and with security = "starttls" or "tls"')
        return self

    def address_of(self, owner: str | None) -> str | None:
        """Return an owner's address. The schedd sets Owner, and even so only a plain name goes into the pattern."""
        if owner in self.owner_addresses:
            return self.owner_addresses[owner] or None
        is_plain = re.fullmatch(r"\w[\w.-]{0,63}", owner or "", re.ASCII)
        return self.owner_address.replace("{owner}", is_plain[0]) if self.owner_address and is_plain else None

    def contacts_of(self, group: str) -> list[str]:
        """Look up a group's addresses. An owner chooses the group, so its name never becomes part of one."""
        return [
            contact
            for name, contacts in self.group_contacts.items()
            if matches_any(group, [name])
            for contact in contacts
        ]
