"""The account under which systemd runs the daemon, so that root's `check` meets what the service would."""

import os
import pwd
import subprocess
from pathlib import Path

from condormeter.errors import CondormeterError
from condormeter.settings.loading import SYSTEM_CONFIG
from condormeter.settings.sections import SYSTEM_STATE_DIR
from condormeter.sources.pool.collector import client_authentication_methods

SERVICE_USER = "condormeter"
_HIDDEN = {
    "/home": "ProtectHome",
    "/root": "ProtectHome",
    "/run/user": "ProtectHome",
    "/tmp": "PrivateTmp",
    "/var/tmp": "PrivateTmp",
}


class ServiceAccount:
    def __init__(self, name: str) -> None:
        try:
            self._entry = pwd.getpwnam(name)
        except KeyError:
            raise CondormeterError(f"--user: there is no user {name}") from None
        self.name = name

    def adopt_environment(self) -> None:
        """Set the environment as the unit does. Call this before the settings are loaded."""
        os.environ.setdefault("CREDENTIALS_DIRECTORY", str(SYSTEM_CONFIG.parent))
        os.environ.setdefault("STATE_DIRECTORY", str(SYSTEM_STATE_DIR))

    def worker_variables(self) -> dict[str, str]:
        # FS authentication needs the /tmp that the schedd sees, and the unit has its own.
        methods = ",".join(method for method in client_authentication_methods() if method != "FS")
        return {"HOME": self._entry.pw_dir, "_CONDOR_SEC_CLIENT_AUTHENTICATION_METHODS": methods or "IDTOKENS"}

    def obstacle(self, path: Path, *, writes: bool = False) -> str | None:
        """Return why the service could not use a file or directory that exists."""
        if reason := hidden_by_unit(path):
            return f"{reason}. Move it"
        groups = os.getgrouplist(self.name, self._entry.pw_gid)
        test = ["test", "-w" if writes else "-r", str(path)]
        if subprocess.run(test, user=self.name, group=self._entry.pw_gid, extra_groups=groups, check=False).returncode:
            action = "write to" if writes else "read"
            return f"the user {self.name} cannot {action} {path}. Give it to that user with chown"
        return None


def hidden_by_unit(path: Path) -> str | None:
    hidden = next((name for name in _HIDDEN if path.resolve().is_relative_to(name)), None)
    return hidden and f"the unit hides {hidden} ({_HIDDEN[hidden]}), and so {path.resolve()}"


def choose_account(user: str | None) -> ServiceAccount | None:
    """Return the account to check as. None stands for the present user, without the unit's restrictions."""
    if user is None and os.geteuid() == 0 and any(entry.pw_name == SERVICE_USER for entry in pwd.getpwall()):
        user = SERVICE_USER
    if user is None or user == "root":
        return None
    if os.geteuid() != 0:
        raise CondormeterError("--user needs root")
    return ServiceAccount(user)
