"""Open a port, for the pages or for the daemon's health."""

import socket

from condormeter.errors import CondormeterError


def listen(address: str, port: int, setting: str) -> socket.socket:
    try:
        return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        raise CondormeterError(f"{setting}: cannot listen on {address}, port {port}: {error.strerror}") from None
