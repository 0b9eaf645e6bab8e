"""The latest readings of each schedd and collector, ready for a scrape."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import add
from typing import Any

from condormeter.ledger.alerts import active_silences, load_alerts
from condormeter.ledger.database import Ledger
from condormeter.model.alerts import DAEMON_ADS, WHOLE_LEDGER, SubjectKind
from condormeter.model.daemons import DaemonStatus
from condormeter.model.declaration import Metric, metrics_of
from condormeter.model.measurements import OF_READINGS
from condormeter.model.planning.series import Share
from condormeter.model.readings import Holds, Reading
from condormeter.model.running.totals import QueueTotals
from condormeter.outputs.prometheus.accounts import Accounts
from condormeter.outputs.prometheus.counters import COUNTERS, Key, RunCounters
from condormeter.outputs.prometheus.exposition import Exposition
from condormeter.settings.sections import Settings

_ACCOUNT = ("pool", "schedd", "owner", "group")
_PEOPLE = ("owner", "group")
_FRESH_POLLS, _FORGETTING_SECONDS = 3, 600
ALERTS = Metric("alerts", "Alerts that fire, each once for every rule that it breaks")
ALERT_LABELS = ("schedd", "owner", "group", "rule", "silenced")
VERSIONS = Metric("daemon_info", "Always 1. Its label has the version of HTCondor")
_Rows = dict[Key, Sequence[Any]]


class _Version:
    """Stands for the table of the daemons' versions."""


class PoolMetrics:
    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self._ledger, self._most = ledger, settings.health.max_accounts
        self._fresh_seconds = _FRESH_POLLS * settings.interval_seconds + 2 * settings.condor.timeout_seconds
        self._accounts, self._lock, self._next_forgetting = Accounts(self._most), threading.Lock(), 0.0
        self._counters = RunCounters(ledger, self._accounts, settings.interval_seconds)
        self._latest: dict[tuple[str, str], tuple[float, dict[type, _Rows]]] = {}
        """By the kind of source and its name: when it was read, and what it said."""

    def put(self, source: tuple[str, str], readings: Iterable[Reading]) -> None:
        """Replace what a source has said."""
        tables: defaultdict[type, _Rows] = defaultdict(dict)
        with self._lock:
            for reading in sorted(readings, key=_weight, reverse=True):
                kind, key = type(own := reading.values[0]), tuple(map(reading.tag, OF_READINGS[type(own)].tags))
                if kind in (QueueTotals, Holds):
                    key = key[0], *self._accounts.labels(*key[1:4]), *key[4:]
                    self._counters.open(key[:4])
                if kind is not Share or len(tables[kind]) < self._most:
                    _add(tables[kind], key, [getattr(own, name) for name in metrics_of(kind)])
                if isinstance(own, DaemonStatus):
                    tables[_Version][*key, own.version] = [1]
            self._latest[source] = time.monotonic(), tables

    def drop(self, source: tuple[str, str]) -> None:
        """Let a source's series go stale."""
        with self._lock:
            self._latest.pop(source, None)

    def count_runs(self, schedds: Sequence[str]) -> None:
        with self._ledger.snapshot() as reader, self._lock:
            self._counters.count(reader, set(schedds))
            if time.monotonic() >= self._next_forgetting:
                self._counters.forget(self._accounts.forget_idle())
                self._next_forgetting = time.monotonic() + _FORGETTING_SECONDS

    def expose(self, text: Exposition, reader: Ledger, *, names_people: bool) -> None:
        def expose(metrics: Sequence[Metric], labels: Sequence[str], rows: Mapping[Key, Sequence[Any]]) -> None:
            text.add(metrics, *((labels, rows) if names_people else _without_people(labels, rows)))

        with self._lock:
            since = time.monotonic() - self._fresh_seconds
            fresh = {source: tables for source, (read, tables) in self._latest.items() if read >= since}
            counts = self._counters.rows({name for kind, name in fresh if kind == "schedd"})
            alerts = self._alerts(reader)
        for kind, measurement in OF_READINGS.items():
            rows = {key: values for tables in fresh.values() for key, values in tables.get(kind, {}).items()}
            if rows and (names_people or kind is not Share):
                expose(list(metrics_of(kind).values()), measurement.tags, rows)
        versions = {key: values for tables in fresh.values() for key, values in tables.get(_Version, {}).items()}
        expose([VERSIONS], (*OF_READINGS[DaemonStatus].tags, "version"), versions)
        expose(COUNTERS, _ACCOUNT, counts)
        expose([ALERTS], ALERT_LABELS, {key: [count] for key, count in alerts.items()})

    def _alerts(self, reader: Ledger) -> Counter[Key]:
        found, silences = Counter[Key](), active_silences(reader, time.time())
        for alert in (alert for alert in load_alerts(reader) if alert.is_firing):
            subject, unsilenced = alert.subject, alert.unsilenced_rules(silences)
            for rule, (place, worst) in {own.rule: (place, own) for place, own in alert.all_breaches[::-1]}.items():
                schedd = None if place in (WHOLE_LEDGER, DAEMON_ADS) else place
                account: Key = (subject.name if subject.kind == SubjectKind.SCHEDD else None), None, None
                if subject.kind == SubjectKind.BATCH:
                    account = self._accounts.labels(schedd, subject.owner, worst.group)
                found[*account, rule, str(rule not in unsilenced).lower()] += 1
        return found


def _weight(reading: Reading) -> float:
    """Where not all get series of their own, the largest do."""
    own = reading.values[0]
    return getattr(own, "running_cores", 0) or getattr(own, "claimed_cores", 0) or 0


def _add(rows: _Rows, key: Key, values: Sequence[Any]) -> None:
    rows[key] = list(map(add, rows[key], values)) if key in rows else values


def _without_people(labels: Sequence[str], rows: Mapping[Key, Sequence[Any]]) -> tuple[list[str], _Rows]:
    places = [place for place, label in enumerate(labels) if label not in _PEOPLE]
    totals: _Rows = {}
    for key, values in rows.items():
        _add(totals, tuple(key[place] for place in places), values)
    return [labels[place] for place in places], totals
