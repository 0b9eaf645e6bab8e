"""Read a daemon's ad."""

from typing import Any

import classad2

from condormeter.model.daemons import DaemonKind, DaemonStatus
from condormeter.model.declaration import fields_of
from condormeter.model.diagnosis.requests import parse_version
from condormeter.sources.ad_values import amount, read_values, text

_FIGURES = {field.fact.ad.name: field for field in fields_of(DaemonStatus).values() if field.fact and field.fact.ad}
NODE_ATTRIBUTES = [
    "Name",
    "CondorVersion",
    "DaemonStartTime",
    "RecentDaemonCoreDutyCycle",
    "GLIDEIN_Site",
    "IS_GLIDEIN",
]
DAEMON_ATTRIBUTES = ["Name", "CondorVersion", "StatsLastUpdateTime", "StatsLifetime", *_FIGURES]
KINDS_BY_TYPE = {"Scheduler": DaemonKind.SCHEDD, "Negotiator": DaemonKind.NEGOTIATOR, "Collector": DaemonKind.COLLECTOR}
_KEYS = frozenset(name.lower() for name in (*NODE_ATTRIBUTES, *DAEMON_ATTRIBUTES))


def read_daemon(ad: classad2.ClassAd, kind: DaemonKind) -> DaemonStatus | None:
    get = read_values(ad, _KEYS).get
    if not (name := text(get("name"))):
        return None
    amounts = ((field, amount(get(attribute.lower()))) for attribute, field in _FIGURES.items())
    figures: dict[str, Any] = {field.name: field.type(value) for field, value in amounts if value is not None}
    version = ".".join(map(str, parse_version(text(get("condorversion"))) or ())) or None
    status = DaemonStatus(kind, name, version, **figures)
    if kind is DaemonKind.STARTD:
        status.name, status.is_glidein = name.split("@", 1)[-1], bool(get("glidein_site") or get("is_glidein"))
    # A collector has no DaemonStartTime. It renews its statistics for each query.
    if kind is DaemonKind.COLLECTOR and (time := amount(get("statslastupdatetime"))):
        status.heard_time, status.start_time = int(time), int(time - (amount(get("statslifetime")) or 0))
    return status
