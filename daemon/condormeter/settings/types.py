"""What settings of several sections share: types, patterns of names, and secrets in files."""

import os
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_settings import NoDecode

from condormeter.errors import CondormeterError

ADDRESS = re.compile(r"[\w.+'=-]+@[\w.-]+", re.ASCII)


def split_words(value: object) -> object:
    return value.split() if isinstance(value, str) else value


def matches_any(name: str | None, patterns: list[str]) -> bool:
    return any(fnmatchcase((name or "").lower(), pattern.lower()) for pattern in patterns)


def is_listed(owner: str | None, group: str | None, owners: list[str], groups: list[str]) -> bool:
    """Test a job against a list of exemptions. No pattern, not even `*`, takes in a job for a name that it lacks."""
    return bool((owner and matches_any(owner, owners)) or (group and matches_any(group, groups)))


def meets(values: Mapping[str, object], conditions: Mapping[str, list[str]]) -> bool:
    """Test a job's attributes. Letter case counts, as it does where reports group and narrow by them."""
    return all(
        any(fnmatchcase(str(values.get(name) or ""), pattern) for pattern in patterns)
        for name, patterns in conditions.items()
    )


def _check_address(address: str) -> str:
    if not ADDRESS.fullmatch(address):
        raise ValueError("must be a plain mail address, such as name@example.org")
    return address


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


Positive = Annotated[float, Field(gt=0, le=1e9)]
NotNegative = Annotated[float, Field(ge=0, le=1e9)]
Ratio = Annotated[float, Field(ge=0, le=1)]
WordList = Annotated[list[str], NoDecode, BeforeValidator(split_words)]
"""A TOML list, or words separated by spaces, as in a variable."""
Conditions = dict[Annotated[str, BeforeValidator(_lower)], Annotated[list[str], BeforeValidator(_listed)]]
"""For each of a site's attributes, a pattern or a list of them."""
Name = Annotated[str, Field(min_length=1)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
AttributeName = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]
CaseBlind = BeforeValidator(_lower)
Port = Annotated[int, Field(ge=1, le=65535)]
Address = Annotated[str, AfterValidator(_check_address)]
Addresses = Annotated[list[Address], NoDecode, BeforeValidator(split_words)]


class SettingsSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


def credential(name: str) -> Path | None:
    """Return a systemd credential, if the unit passed one of this name that is not empty."""
    directory = os.environ.get("CREDENTIALS_DIRECTORY")
    path = Path(directory or "", name)
    return path if directory and path.is_file() and path.stat().st_size else None


def read_secret(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise CondormeterError(f"cannot read {path}: {error.strerror}") from None
