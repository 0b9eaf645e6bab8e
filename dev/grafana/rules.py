"""The alert rules, for Grafana over InfluxDB and for Prometheus. Most only repeat what the daemon has judged."""

from typing import NamedTuple

from dev.grafana import queries as q
from dev.grafana.layout import MAIN
from dev.grafana.provisioning import FOLDER

_LABELS = {"severity": "warning"}
_OWNER, _SCHEDD = "{{ $labels.owner }}", "{{ $labels.schedd }}"


class Rule(NamedTuple):
    name: str
    title: str
    summary: str
    influxql: str
    promql: str
    """It gives the series that fire."""
    test: tuple = ("gt", 0)
    wait: str = "5m"
    minutes: int = 10
    no_data: str = "OK"

    def for_grafana(self):
        def expression(ref, **model):
            return {"refId": ref, "datasourceUid": "__expr__", "model": {"refId": ref, **model}}

        model = {"refId": "A", "rawQuery": True, "resultFormat": "time_series", "intervalMs": 60_000}
        span, evaluator = {"from": self.minutes * 60, "to": 0}, {"type": self.test[0], "params": [self.test[1]]}
        return {
            "uid": f"condormeter-{self.name}",
            "title": self.title,
            "condition": "C",
            "for": self.wait,
            "noDataState": self.no_data,
            "execErrState": "Error",
            "labels": dict(_LABELS),
            "annotations": {"summary": self.summary},
            "data": [
                {
                    "refId": "A",
                    "datasourceUid": MAIN,
                    "relativeTimeRange": span,
                    "model": model | {"query": str(self.influxql)},
                },
                expression("B", type="reduce", expression="A", reducer="last", settings={"mode": "dropNN"}),
                expression("C", type="threshold", expression="B", conditions=[{"evaluator": evaluator}]),
            ],
        }

    def for_prometheus(self):
        return {
            "alert": "Condormeter" + self.name.title().replace("-", ""),
            "expr": self.promql,
            "for": self.wait,
            "labels": dict(_LABELS),
            "annotations": {"summary": self.summary},
        }


def _repeated(name, title, summary, rules, by=("owner",), wait="5m"):
    """The daemon has applied the grace, the exemptions and the silences already."""
    condition = f'"rules" =~ /{rules}/ AND "silenced" = 0 AND $timeFilter'
    # In InfluxDB, an alert's schedd is the one whose poll has found it.
    tags = [tag for tag in by if tag != "schedd"]
    influxql = f'SELECT max("firing") FROM "condor_alert" WHERE {condition}{q.group_by("pool", *tags)}'
    promql = f'sum by ({", ".join(("instance", *by))}) (condormeter_alerts{{rule=~"{rules}", silenced="false"}}) > 0'
    return Rule(name, title, f"{summary}; run condormeter alerts list", influxql, promql, wait=wait)


def _health(selected, *by, fill=""):
    return f'SELECT {selected} FROM "condormeter_health" WHERE $timeFilter{q.group_by(*by, "pool", "schedd")}{fill}'


RULES = (
    _repeated("low-efficiency", "Low efficiency", f"Jobs of {_OWNER} leave their cores idle", "low_efficiency"),
    _repeated("stalled", "Stalled jobs", f"Jobs of {_OWNER} use no CPU", "stalled"),
    _repeated("overuse", "Overuse", f"Jobs of {_OWNER} use more cores than they have", "overuse"),
    _repeated("idle-gpus", "Idle GPUs", f"Jobs of {_OWNER} leave their GPUs idle", "idle_gpus"),
    _repeated("excess-memory", "Excess memory", f"Jobs of {_OWNER} use little of their memory", "excess_memory"),
    _repeated(
        "losses",
        "Jobs that fail, are held or restart",
        f"A batch of {_OWNER} loses many runs",
        "failing|holds|restarts",
    ),
    _repeated("unmatchable", "Jobs that can never match", f"Jobs of {_OWNER} fit no machine", "unmatchable"),
    _repeated("bad-host", "Bad host", "A host is a black hole, or slow", "black_hole|slow_host", (), "0s"),
    _repeated(
        "overloaded-schedd", "Overloaded schedd", "A schedd is overloaded", "overloaded_schedd", ("schedd",), "0s"
    ),
    _repeated("stopped-negotiator", "Stopped negotiator", "The negotiator has stopped", "stopped_negotiator", (), "0s"),
    Rule(
        "not-polled",
        "Schedd not polled",
        f"{_SCHEDD} does not answer; run condormeter check",
        _health('max("up")'),
        "max_over_time(condormeter_schedd_up[10m]) < 1",
        ("lt", 1),
    ),
    Rule(
        "gap",
        "History gap",
        f"{_SCHEDD} forgot jobs before they were read; run condormeter check",
        _health('last("open_gaps")'),
        "condormeter_schedd_open_gaps > 0",
    ),
    Rule(
        "silent",
        "Silent daemon",
        "condormeter has stopped polling or reporting; see systemctl status condormeter",
        _health('count("up")', "time(10m)", fill=" fill(0)"),
        'up{job="condormeter"} == 0 or absent(up{job="condormeter"}) '
        "or sum by (instance) (increase(condormeter_schedd_polls_total[30m])) == 0",
        ("lt", 1),
        "15m",
        360,
        "Alerting",
    ),
)


def for_grafana():
    group = {"orgId": 1, "name": FOLDER, "folder": FOLDER, "interval": "1m"}
    return {"apiVersion": 1, "groups": [group | {"rules": [rule.for_grafana() for rule in RULES]}]}


def for_prometheus():
    cpu, measured = (
        f"sum by (pool, owner) (rate(condormeter_run_{name}_seconds_total[1h]))" for name in ("cpu", "measured_core")
    )
    efficiency = {"record": "owner:condormeter_cpu_efficiency:ratio_rate1h", "expr": f"{cpu} / ({measured} > 0)"}
    return {"groups": [{"name": FOLDER, "rules": [efficiency, *(rule.for_prometheus() for rule in RULES)]}]}
