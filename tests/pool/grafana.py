"""Grafana cannot be installed here. So its queries have their macros expanded, and run on what the daemon wrote."""

import json
import re
import time

import yaml

from condormeter.model import measurements
from condormeter.outputs.influx.dashboards import expand
from dev.made_up import DAY, HOUR
from tests.helpers import ROOT

BOARDS, PROMETHEUS_BOARDS = (
    {path.stem: json.loads(path.read_text()) for path in (ROOT / "deploy" / place).glob("*.json")}
    for place in ("grafana/dashboards/condormeter", "prometheus/dashboards")
)
RULES = yaml.safe_load((ROOT / "deploy/grafana/alerting/condormeter.yaml").read_text())["groups"][0]["rules"]
PANELS = {(name, panel["title"]): panel for name, board in BOARDS.items() for panel in board["panels"]}


def panel_values(influx, database, board, title, first_time=None, last_time=None, interval_seconds=3600, **variables):
    """What a panel would show, by column."""
    last_time, columns = last_time or time.time(), {}
    for target in PANELS[board, title]["targets"]:
        query = expand(
            target["query"], first_time or last_time // DAY * DAY - DAY, last_time, interval_seconds, variables
        )
        for row in influx.query(database, query):
            if any(value is not None for key, value in row.items() if key not in ("time", *measurements.TAGS)):
                for key, value in row.items():
                    columns.setdefault(key, []).append(value)
    return columns


PROMETHEUS_PANELS = {
    (name, panel["title"]): panel for name, board in PROMETHEUS_BOARDS.items() for panel in board["panels"]
}


def in_promql(expression, seconds, **variables):
    """Fill in Grafana's variables. A drop-down that is not given stands at All."""
    expression = re.sub(r"\$__(interval|range)", f"{round(seconds)}s", expression)
    return re.sub(r"\$(\w+)", lambda found: variables.get(found[1], ".*"), expression)


def firing_rules(influx, database, now):
    """Their titles, each with its owner, schedd or pool."""
    names = set()
    for rule in RULES:
        query, _, threshold = rule["data"]
        rows = influx.query(
            database, expand(query["model"]["query"], now - query["relativeTimeRange"]["from"], now, HOUR)
        )
        test = threshold["model"]["conditions"][0]["evaluator"]
        latest = {row.get("owner") or row.get("schedd") or row["pool"]: list(row.values())[-1] for row in rows}
        names |= {
            (rule["title"], name)
            for name, value in latest.items()
            if (value > test["params"][0] if test["type"] == "gt" else value < test["params"][0])
        }
    return names
