"""Find and read the settings. Flags beat CONDORMETER_* variables, which beat the TOML file."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import ValidationError
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsError,
)

from condormeter.errors import CondormeterError
from condormeter.settings.sections import ENV_PREFIX, Settings
from condormeter.settings.types import SettingsSection

SYSTEM_CONFIG = Path("/etc/condormeter/condormeter.toml")
_MAX_CONFIG_BYTES = 2**20
_FROM_KUBERNETES = re.compile(
    r"(?i).*_(SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP|SCTP)\w*)=.*|.*_PORT=(tcp|udp|sctp)://.*"
)
"""It sets these for every service whose name begins with condormeter."""


def find_config_file(config_file: Path | None) -> Path | None:
    named = config_file or os.environ.get(f"{ENV_PREFIX}CONFIG")
    candidates = [platformdirs.user_config_path("condormeter") / "condormeter.toml", SYSTEM_CONFIG]
    return Path(named) if named else next((path for path in candidates if _may_exist(path)), None)


def _may_exist(path: Path) -> bool:
    """Take an unreadable file to exist. To pass it over would apply other prices and another time zone."""
    return os.path.lexists(path) or (os.path.isdir(path.parent) and not os.access(path.parent, os.X_OK))  # noqa: PTH112


def load_settings(config_file: Path | None = None, **flags: Any) -> Settings:
    path = find_config_file(config_file)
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
            assert isinstance(env_settings, EnvSettingsSource)
            env_settings.env_vars = {
                name: value for name, value in env_settings.env_vars.items() if _is_setting(name, value)
            }
            return init_settings, env_settings, InitSettingsSource(settings_cls, from_file)

    try:
        return LayeredSettings(**_given(flags))
    except SettingsError as error:
        raise CondormeterError(f"a {ENV_PREFIX}* variable is not valid JSON: {error}") from None
    except RecursionError:
        raise CondormeterError(f"a {ENV_PREFIX}* variable or a setting is nested too deeply") from None
    except ValidationError as error:
        # Values are left out, since a misspelt key may hold a secret.
        faults = [
            ".".join(map(str, fault["loc"]))
            + (": " if fault["loc"] else "")
            + ("no such setting" if fault["type"] == "extra_forbidden" else fault["msg"])
            for fault in error.errors()
        ]
        raise CondormeterError(
            f"wrong settings{f' (file: {path})' if from_file else ''}: " + "; ".join(faults)
        ) from None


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
        fix = ". Ask for access to it, or give --config with another file, such as /dev/null"
        raise CondormeterError(
            f"cannot read {path}: {error.strerror}{fix if isinstance(error, PermissionError) else ''}"
        ) from None
    except RecursionError:
        raise CondormeterError(f"{path} is nested too deeply to be a configuration file") from None
    except UnicodeDecodeError:
        raise CondormeterError(f"{path} must be saved as UTF-8") from None
    except ValueError as error:
        raise CondormeterError(f"{path} is not valid TOML: {error}") from None


def unknown_variables() -> list[str]:
    """Return the variables that are no setting. They are passed over, since other programs may set some."""
    return [
        name
        for name, value in os.environ.items()
        if name.upper().startswith(ENV_PREFIX) and name.upper() != f"{ENV_PREFIX}CONFIG"
        if not (_is_setting(name, value) or _FROM_KUBERNETES.fullmatch(f"{name}={value}"))
    ]


def _is_setting(variable: str, value: str | None) -> bool:
    name = variable.upper().removeprefix(ENV_PREFIX).lower()
    section_name, _, key = name.partition("_")
    section = getattr(Settings.model_fields.get(section_name), "default", None)
    is_known = name in Settings.model_fields or (
        isinstance(section, SettingsSection) and key in type(section).model_fields
    )
    return is_known and not _FROM_KUBERNETES.fullmatch(f"{variable}={value}")
