"""Make the account, the directories, the settings and the units, and start the services."""

import os
import pwd
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from condormeter.errors import CondormeterError
from condormeter.ledger.directory import make_state_dir
from condormeter.service.account import SERVICE_USER, ServiceAccount, hidden_by_unit
from condormeter.service.setup.files import (
    CONFIG_DIR,
    SECRETS,
    UNIT_DIR,
    Answers,
    Record,
    change_of,
    checksum,
    shipped_files,
    under,
    write,
)
from condormeter.settings.sections import SYSTEM_STATE_DIR
from condormeter.text import counted

_SERVICES = ("condormeter.service", "condormeter-web.service")
_FOR_OTHERS = {
    "htcondor": "copy 99-condormeter.conf to /etc/condor/config.d on each access point, and run condor_reconfig",
    "grafana": (
        "copy its folders to /etc/grafana/provisioning, and give Grafana INFLUX_URL, _TOKEN, "
        "_BUCKET and _SAMPLES_BUCKET"
    ),
    "prometheus": "add prometheus.yml to Prometheus's own, with rules.yml beside it",
    "nginx": "for logins, adapt it and copy it to /etc/nginx/conf.d",
}


class Installation:
    def __init__(self, root: Path, say: Callable[[str], None], *, is_dry_run: bool) -> None:
        self.root, self.say, self.is_dry_run = root, say, is_dry_run
        self.record, self.is_system = Record.load(root), root == Path("/")
        if self.record.answers is None and under(root, UNIT_DIR / _SERVICES[0]).exists():
            self.record.has_started = True  # It was installed by hand.
        self.program = Path(sys.executable).with_name("condormeter")
        if not self.program.exists():  # pip has put it apart from the system's own Python.
            self.program = Path(shutil.which("condormeter") or sys.argv[0]).absolute()

    @property
    def has_systemd(self) -> bool:
        return self.is_system and Path("/run/systemd/system").is_dir()

    def _do(self, what: str, action: Callable[[], object]) -> None:
        self.say(f"would {what}" if self.is_dry_run else what)
        if not self.is_dry_run:
            action()

    def _run(self, *command: str) -> None:
        def run() -> None:
            if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
                raise CondormeterError(f"{command[0]} failed: {' '.join(done.stderr.split())}")

        self._do(f"run {' '.join(command)}", run)

    def make_account(self) -> None:
        if not self.is_system:
            return
        if os.geteuid() != 0 and not self.is_dry_run:
            raise CondormeterError("setup needs root. To see what it would do, add --dry-run")
        for path in (self.program, Path(sys.executable)) if self.has_systemd else ():
            if reason := hidden_by_unit(path):
                raise CondormeterError(f"{reason}. Install with the system's Python, into /opt/condormeter")
        if all(entry.pw_name != SERVICE_USER for entry in pwd.getpwall()):
            own = "--system", "--user-group", "--home-dir", str(SYSTEM_STATE_DIR), "--shell", "/usr/sbin/nologin"
            self._run(shutil.which("useradd") or "/usr/sbin/useradd", *own, SERVICE_USER)
        if self.has_systemd and not self.is_dry_run and (reason := ServiceAccount(SERVICE_USER).obstacle(self.program)):
            raise CondormeterError(reason)
        if not SYSTEM_STATE_DIR.exists():
            self._do(f"make {SYSTEM_STATE_DIR}", _make_state_dir)

    def write_files(self, answers: Answers, secrets: Mapping[str, str]) -> None:
        os.umask(0o022)  # The service and its readers are other users.
        counts = Counter[tuple[str, Path]]()
        for path, content in shipped_files(answers, self.program):
            if change := change_of(self.root, self.record, path, content):
                is_kept, folder = change.verb == "keep", Path(*path.parts[:4])
                target = under(self.root, path.with_name(f"{path.name}.new") if is_kept else path)
                if is_kept:
                    beside = ". This release's goes beside it, as .new"
                    self.say(f"keep {path}, which has been changed{beside if change.content else ''}")
                else:
                    counts[change.verb, folder] += 1
                if change.content and not self.is_dry_run:
                    write(target, change.content)
            self.record.checksums[str(path)] = checksum(content)
        for (verb, folder), count in counts.items():
            self._do(
                f"{verb} {folder}" if count == 1 and folder.suffix else f"{verb} {counted(count, 'file')} in {folder}",
                lambda: None,
            )
        for name in SECRETS:
            path, text = under(self.root, CONFIG_DIR / name), secrets.get(name, "")
            if not path.exists() or (text and not path.stat().st_size):
                self._do(
                    f"write {CONFIG_DIR / name}{'' if text else ', empty'}", partial(write, path, text.encode(), 0o600)
                )
            elif text:
                self.say(f"keep {CONFIG_DIR / name}, which is not empty")
        self.record.answers = answers
        if not self.is_dry_run:
            self.record.save(self.root)

    def start(self) -> None:
        """After an upgrade, only what the site has left on is started again."""
        self._run("systemctl", "daemon-reload")
        if not self.record.has_started:
            self._run("systemctl", "enable", *_SERVICES)
            self._run("systemctl", "restart", *_SERVICES)
        else:
            self._run("systemctl", "try-restart", *_SERVICES)
        self.record.has_started = True
        if not self.is_dry_run:
            self.record.save(self.root)

    def tell_of_the_other_files(self) -> None:
        self.say("")
        for folder, step in _FOR_OTHERS.items():
            self.say(f"{CONFIG_DIR / folder}: {step}.")


def _make_state_dir() -> None:
    make_state_dir(SYSTEM_STATE_DIR)
    shutil.chown(SYSTEM_STATE_DIR, SERVICE_USER, SERVICE_USER)
