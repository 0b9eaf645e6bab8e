"""/healthz and /metrics. Neither asks HTCondor or InfluxDB."""

import hmac
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from ipaddress import ip_address

import uvicorn
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from condormeter.access import RefusalError, identify
from condormeter.alerts.rules import RULES
from condormeter.errors import CondormeterError
from condormeter.ledger.alerts import active_silences, count_messages, load_alerts
from condormeter.ledger.database import Ledger
from condormeter.listening import listen
from condormeter.model.declaration import Metric, metrics_of
from condormeter.model.readings import Backlog, ScheddHealth
from condormeter.outputs.influx.backlog import backlog
from condormeter.outputs.prometheus.exposition import Exposition
from condormeter.service.daemon import Daemon
from condormeter.settings.sections import Settings

POLLS = Metric("schedd_polls_total", "Polls tried since the start")
MESSAGES = Metric("waiting_messages", "Notifications that await their service")
BY_RULE = [Metric("alerts_firing", "Alerts that fire"), Metric("alerts_silenced", "Alerts that fire in silence")]
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-real-ip")


def _expose_own_state(text: Exposition, daemon: Daemon, reader: Ledger) -> None:
    monitors, health = list(daemon.monitors.values()), metrics_of(ScheddHealth)
    tried = (monitor for monitor in monitors if monitor.attempts)
    text.add(
        list(health.values()), ["schedd"], {(own.name,): [getattr(own.health, key) for key in health] for own in tried}
    )
    text.add([POLLS], ["schedd"], {(monitor.name,): [monitor.attempts] for monitor in monitors})
    waiting = [getattr(own, name) for own in [backlog(reader)] for name in metrics_of(Backlog)]
    text.add([*metrics_of(Backlog).values(), MESSAGES], [], {(): [*waiting, count_messages(reader)]})
    firing, silences = [alert for alert in load_alerts(reader) if alert.is_firing], active_silences(reader, time.time())
    counts = Counter(rule for alert in firing for rule in alert.rules)
    silenced = counts - Counter(rule for alert in firing for rule in alert.unsilenced_rules(silences))
    text.add(BY_RULE, ["rule"], {(rule,): [counts[rule], silenced[rule]] for rule in sorted(RULES)})


def _may_see_people(request: Request, settings: Settings) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and (token := settings.health.read_token()):
        if not hmac.compare_digest(given.strip().encode("latin-1"), token.encode()):
            raise RefusalError(HTTPStatus.UNAUTHORIZED, "That is not the token of health.token_file.")
        return True
    # A site may have opened this port, or put a proxy before it, when it named nobody. So only this host's own
    # accounts are believed, and no header.
    web = settings.web
    is_forwarded = any(name in request.headers for name in (*_PROXY_HEADERS, web.user_header or ""))
    if is_forwarded or request.client is None or not ip_address(request.client.host).is_loopback:
        return False
    by_account = web.model_copy(update={"user_header": None, "open_to_all": web.open_to_all and not web.user_header})
    try:
        return identify(request, by_account, settings.state_dir).is_admin
    except RefusalError:
        return False


@contextmanager
def listening(daemon: Daemon, address: str, port: int) -> Iterator[None]:
    daemon.settings.health.read_token()  # A file that cannot be read should stop the start.
    ProcessCollector(registry=(registry := CollectorRegistry()))

    def metrics(request: Request) -> Response:
        try:
            names_people, text = _may_see_people(request, daemon.settings), Exposition()
        except CondormeterError as error:
            return Response(f"{error}\n", getattr(error, "status", HTTPStatus.INTERNAL_SERVER_ERROR))
        with daemon.ledger.snapshot() as reader:
            _expose_own_state(text, daemon, reader)
            if daemon.services.metrics:
                daemon.services.metrics.expose(text, reader, names_people=names_people)
        return Response(
            text.encode() + generate_latest(registry), media_type="text/plain; version=0.0.4; charset=utf-8"
        )

    def health(_: Request) -> Response:
        faults = daemon.faults.current | daemon.faults.warnings
        if daemon.faults.has_own or not daemon.makes_progress:
            return JSONResponse({"status": "failing", "faults": faults}, HTTPStatus.SERVICE_UNAVAILABLE)
        return JSONResponse({"status": "degraded" if faults else "ok", "faults": faults})

    app = Starlette(routes=[Route("/metrics", metrics), Route("/healthz", health)])
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none", lifespan="off"))
    threading.Thread(target=server.run, args=([listen(address, port, "health.port")],), daemon=True).start()
    try:
        yield
    finally:
        server.should_exit = True
