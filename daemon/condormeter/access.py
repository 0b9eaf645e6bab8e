"""Who is asking, and what they may see."""

import os
import pwd
import re
import stat
import sys
from ipaddress import IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.requests import Request

from condormeter.errors import CondormeterError
from condormeter.ledger.directory import FILE_NAME
from condormeter.ledger.filters import Choices
from condormeter.settings.sections import WebSettings

PROJECT = "texts.project"
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
Endpoint = tuple[str, int]
_UID_COLUMN, _INODE_COLUMN = 4, 6
"""Counted from the column after the two addresses."""


class RefusalError(CondormeterError):
    def __init__(self, status: int, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.status, self.parameter = status, parameter


class Viewer(NamedTuple):
    name: str | None
    is_admin: bool

    def scope(self, settings: WebSettings) -> Choices:
        """Return the jobs that they may see, if not all: their own, and those of what they lead."""
        leaders = (("group", settings.group_leaders), (PROJECT, settings.project_leaders))
        led = ((dimension, name) for dimension, own in leaders for name, logins in own.items() if self.name in logins)
        return () if self.is_admin else (("owner", self.name or ""), *led)


def check_exposure(settings: WebSettings) -> None:
    is_loopback = settings.address == "localhost" or ip_address(settings.address).is_loopback
    if not (is_loopback or settings.user_header or settings.open_to_all):
        raise CondormeterError(
            f"on {settings.address}, nothing would tell who is asking. Put a proxy in front and set "
            "web.user_header, or set web.open_to_all = true"
        )
    if settings.admins and settings.open_to_all and not settings.user_header:
        raise CondormeterError("with web.open_to_all, everybody would see what is meant for web.admins. Remove one")
    if settings.socket and not settings.user_header:
        raise CondormeterError("web.socket is for a proxy, and needs web.user_header")


def identify(request: Request, settings: WebSettings, state_dir: Path) -> Viewer:
    # A foreign page can make a browser send requests here, but not with one of these names.
    host = re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]").lower()
    if host not in (*_LOOPBACK_NAMES, urlsplit(settings.url or "").hostname, *map(str.lower, settings.hosts)):
        raise RefusalError(400, "This server is not known by that name. See web.url and web.hosts.")
    if settings.open_to_all and not settings.user_header:
        return Viewer(None, is_admin=True)
    client, server = request.client, request.scope["server"]
    if settings.socket and server == (str(settings.socket), None):
        return _named_by_proxy(request, settings)
    if client is None:
        raise RefusalError(403, "The connection has been closed.")
    address, uid = ip_address(client.host), connecting_uid(client, server)
    name, is_own = None if uid is None else account_name(uid), uid in (0, os.geteuid())
    if settings.user_header and (is_own or name in settings.proxy_users or (uid is None and not address.is_loopback)):
        if not any(address in proxy for proxy in settings.proxies):
            raise RefusalError(403, "Only the site's proxy may ask this server. See web.proxies.")
        return _named_by_proxy(request, settings)
    if is_own:
        return Viewer(None, is_admin=True)
    if name is None:
        raise RefusalError(403, "No account of this machine is known to have made this connection.")
    return Viewer(name, name in settings.admins or is_in_ledgers_group(name, state_dir))


def _named_by_proxy(request: Request, settings: WebSettings) -> Viewer:
    names = request.headers.getlist(settings.user_header or "")
    if len(names) != 1 or not names[0]:
        raise RefusalError(403, "The site's proxy has not said who you are.")
    # Starlette reads a header as Latin-1, and a proxy passes a login on as UTF-8.
    name = names[0].encode("latin-1").decode(errors="replace")
    return Viewer(name, name in settings.admins)


def connecting_uid(client: Endpoint, server: Endpoint) -> int | None:
    """Return the uid of the other end, or None if it is on another machine or has been closed."""
    for table, is_ipv6 in ((Path("/proc/self/net/tcp"), False), (Path("/proc/self/net/tcp6"), True)):
        sockets = table.read_text() if table.exists() else ""
        _, found, rest = sockets.partition(f" {_spelt(client, is_ipv6=is_ipv6)} {_spelt(server, is_ipv6=is_ipv6)} ")
        # The kernel lists a closed socket as root's, with no inode.
        if found and (columns := rest.partition("\n")[0].split())[_INODE_COLUMN] != "0":
            return int(columns[_UID_COLUMN])
    return None


def _spelt(endpoint: Endpoint, *, is_ipv6: bool) -> str:
    """Spell an endpoint as the kernel does: in words of four bytes, each in this machine's byte order."""
    address = ip_address(endpoint[0])
    packed = (IPv6Address(f"::ffff:{address}") if is_ipv6 and address.version == 4 else address).packed
    words = (int.from_bytes(packed[first : first + 4], sys.byteorder) for first in range(0, len(packed), 4))
    return "".join(f"{word:08X}" for word in words) + f":{endpoint[1]:04X}"


def account_name(uid: int) -> str | None:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return None


def is_in_ledgers_group(name: str, state_dir: Path) -> bool:
    """Tell whether a user can read the ledger itself."""
    if not (path := state_dir / FILE_NAME).exists():
        return False
    file, groups = path.stat(), os.getgrouplist(name, pwd.getpwnam(name).pw_gid)
    is_open = file.st_mode & stat.S_IRGRP and state_dir.stat().st_mode & stat.S_IXGRP
    return bool(is_open) and file.st_gid in groups
