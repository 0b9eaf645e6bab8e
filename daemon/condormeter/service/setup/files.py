"""The files of an installation, and the rule by which none that the site has changed is overwritten."""

import json
import os
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from condormeter.errors import CondormeterError
from condormeter.outputs.drafts import publish
from condormeter.settings.loading import SYSTEM_CONFIG

CONFIG_DIR, UNIT_DIR = SYSTEM_CONFIG.parent, Path("/etc/systemd/system")
SECRETS = ("influx-token", "condor-token", "notify-urls", "metrics-token")
_RECORD, _ALL_SETTINGS = CONFIG_DIR / ".setup.json", CONFIG_DIR / "all-settings.toml"
_SHIPPED = Path(__file__).parent
_SHIPPED_PROGRAM = "/opt/condormeter/bin/condormeter"


class Answers(Struct):
    """Each has the name of its setting."""

    pools: list[str] = []
    url: str | None = None
    bucket: str | None = None
    org: str | None = None


class Record(Struct):
    """What the last setup was told, and the checksum of each file as it wrote that."""

    answers: Answers | None = None
    checksums: dict[str, str] = {}
    has_started: bool = False

    @classmethod
    def load(cls, root: Path) -> "Record":
        path = under(root, _RECORD)
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls) if path.exists() else cls()
        except msgspec.DecodeError:
            raise CondormeterError(f"{path} is damaged. Remove it: setup then keeps every file that differs") from None

    def save(self, root: Path) -> None:
        write(under(root, _RECORD), msgspec.json.encode(self))


class Change(NamedTuple):
    verb: str
    """write, update or keep"""
    path: Path
    content: bytes | None
    """None if there is nothing to write. For a file that is kept, it goes beside that."""


def under(root: Path, path: Path) -> Path:
    return root / path.relative_to("/")


def shipped_files(answers: Answers, program: Path) -> Iterator[tuple[Path, bytes]]:
    yield SYSTEM_CONFIG, _settings(answers).encode()
    yield _ALL_SETTINGS, (_SHIPPED / "config/condormeter.toml").read_bytes()
    for name in ("99-condormeter.conf", "running.pr"):
        yield CONFIG_DIR / "htcondor" / name, (_SHIPPED / "config" / name).read_bytes()
    for path in sorted((_SHIPPED / "deploy").glob("*/**/*.*")):
        place = path.relative_to(_SHIPPED / "deploy")
        if place.parts[0] == "systemd":
            yield UNIT_DIR / path.name, path.read_text("utf-8").replace(_SHIPPED_PROGRAM, str(program)).encode()
        else:
            yield CONFIG_DIR / place, path.read_bytes()


def _settings(answers: Answers) -> str:
    """Write only the answers. TOML allows a table once, so an empty one would clash with one that the site adds."""
    # JSON's texts and lists are TOML's too.
    lines = {
        name: f"{name} = {json.dumps(value, ensure_ascii=False)}\n"
        for name, value in msgspec.structs.asdict(answers).items()
        if value
    }
    head = f"# {_ALL_SETTINGS.name} has every setting, with its default and meaning.\n{lines.pop('pools', '')}"
    return f"{head}\n[influx]\n{''.join(lines.values())}" if lines else head


def checksum(content: bytes) -> str:
    return sha256(content).hexdigest()


def change_of(root: Path, record: Record, path: Path, content: bytes) -> Change | None:
    present, written = under(root, path), record.checksums.get(str(path))
    if not os.path.lexists(present):
        return Change("write", path, content)
    # A link is the site's own, such as that of a masked unit.
    own = checksum(present.read_bytes()) if present.is_file() and not present.is_symlink() else ""
    if own == checksum(content):
        return None
    if own == written:
        return Change("update", path, content)
    # A release has nothing new to put into the site's settings.
    return Change("keep", path, None if written == checksum(content) or path == SYSTEM_CONFIG else content)


def write(path: Path, content: bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)
    draft.touch(mode)
    draft.write_bytes(content)
    publish(draft, path)
