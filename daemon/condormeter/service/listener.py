"""/healthz and /metrics, to watch the daemon while InfluxDB is down."""

import json
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from condormeter.errors import CondormeterError
from condormeter.influx.schema import FIELDS
from condormeter.ledger.outbox import Backlog, backlog
from condormeter.service.daemon import Daemon
from condormeter.service.poller import ScheddHealth


class _Metrics(Collector):
    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon

    def collect(self) -> Iterator[Metric]:
        pollers = list(self.daemon.pollers.values())
        for name in ScheddHealth.__struct_fields__:
            if FIELDS[name].kind != "string":
                gauge = GaugeMetricFamily(f"condormeter_schedd_{name}", FIELDS[name].meaning, labels=["schedd"])
                for poller in pollers:
                    if poller.attempts and (value := getattr(poller.health, name)) is not None:
                        gauge.add_metric([poller.name], value)
                yield gauge
        polls = CounterMetricFamily("condormeter_schedd_polls", "Polls tried since the start", labels=["schedd"])
        for poller in pollers:
            polls.add_metric([poller.name], poller.attempts)
        yield polls
        waiting = backlog(self.daemon.ledger)
        for name in Backlog.__struct_fields__:
            yield GaugeMetricFamily(f"condormeter_{name}", FIELDS[name].meaning, getattr(waiting, name))


@contextmanager
def listening(daemon: Daemon, address: str, port: int) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(_Metrics(daemon))
    ProcessCollector(registry=registry)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            route = self.path.partition("?")[0]
            if route == "/metrics":
                self._answer(HTTPStatus.OK, CONTENT_TYPE_LATEST, generate_latest(registry))
            elif route == "/healthz":
                faults = dict(daemon.faults.current)
                is_failing = daemon.faults.has_own or not daemon.makes_progress
                body = {"status": "failing" if is_failing else "degraded" if faults else "ok", "faults": faults}
                status = HTTPStatus.SERVICE_UNAVAILABLE if is_failing else HTTPStatus.OK
                self._answer(status, "application/json", json.dumps(body).encode())
            else:
                self._answer(HTTPStatus.NOT_FOUND, "text/plain", b"Try /healthz or /metrics\n")

        def _answer(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET

    try:
        server = Server((address, port), Handler)
    except OSError as error:
        raise CondormeterError(f"health.port: cannot listen on {address}:{port}: {error.strerror}") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.2,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
