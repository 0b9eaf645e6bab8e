"""Every table of the dashboards, with its real query's result, through Grafana's own formatting library."""

import json
import shutil
import subprocess
import time
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from condormeter.model import measurements
from condormeter.outputs.influx.dashboards import expand
from condormeter.outputs.influx.lines import LineWriter
from dev.made_up import DAY, HOUR, finished, save
from dev.pool import CACHE
from tests.helpers import need, succeed
from tests.pool.grafana import BOARDS, PANELS, PROMETHEUS_BOARDS, PROMETHEUS_PANELS, in_promql
from tests.pool.test_prometheus import scraped  # noqa: F401

pytestmark = pytest.mark.slow
UIDS = {board["uid"] for boards in (BOARDS, PROMETHEUS_BOARDS) for board in boards.values()}


@pytest.fixture(scope="module")
def show():
    need("npm")
    directory = shutil.copytree(Path(__file__).with_name("tables"), CACHE / "tables", dirs_exist_ok=True)
    subprocess.run(["npm", "install", "--no-audit", "--no-fund", "--ignore-scripts"], cwd=directory, check=True)
    return lambda tables: json.loads(
        subprocess.check_output(["node", "show.js"], input=json.dumps(tables), cwd=directory, text=True)
    )


def frame(rows, ref="A"):
    def field(name):
        values = [row.get(name) for row in rows]
        kind = "time" if name == "Time" else "string" if any(isinstance(own, str) for own in values) else "number"
        return {"name": name, "type": kind, "values": values}

    return {"refId": ref, "fields": list(map(field, rows[0]))}


def check_texts_and_links(rows, shown):
    for row, cells in zip(rows, shown, strict=True):
        assert {name: cells[name]["text"] for name, own in row.items() if isinstance(own, str)} == {
            name: own for name, own in row.items() if isinstance(own, str)
        }
        wanted = {"owner": {"var-owner": "owner"}, "job_id": {"var-job": "job_id", "var-schedd": "schedd"}}
        for column in wanted.keys() & row.keys():
            (link,) = map(urlsplit, cells[column]["links"])
            assert link.path.removeprefix("/d/") in UIDS
            assert parse_qs(link.query) == {"from": ["now-1h"]} | {
                key: [row[own]] for key, own in wanted[column].items()
            }


def test_the_tables_over_influxdb(show, played_25, influx, tmp_path):
    now, database = int(time.time()), played_25.database
    played_25.daemon.once()
    # Names and ids that look like numbers, and figures that the played pool lacks.
    own = {
        "Owner": "007",
        "JobBatchName": "1.10",
        "LastRemoteHost": "slot1@1e5",
        "RequestGPUs": 1,
        "GPUsAverageUsage": 0.5,
    }
    ad = finished(5400, 1350, 1234567, now - 2 * HOUR, proc=10, schedd="2.50", QDate=now - 3 * HOUR, **own)
    target = "--influx-url", influx.url, "--influx-bucket", database
    succeed("import", save(tmp_path / "history", ad), "--state-dir", tmp_path, *target)
    for known, tags, fields in (
        (measurements.ALERT, ("p", "s", "007", None), {"firing": 1, "subject": "host", "worst_job_ids": "12.10"}),
        (measurements.HEALTH, ("p", "down"), {"error": "404"}),
    ):
        values = [fields.get(field.name, field.type() or None if field.type is str else 0) for field in known.fields]
        influx.write(database, LineWriter(known).line(tags, values, now * 10**9))
    tables = {key: panel for key, panel in PANELS.items() if panel["type"] == "table"}
    results = {
        key: [
            {"Time": row.pop("time") / 1e6} | row
            for row in influx.query(
                database, expand(panel["targets"][0]["query"], now - 2 * DAY, now + HOUR, HOUR, {"job": "1234567.10"})
            )
        ]
        for key, panel in tables.items()
    }
    assert [key for key, rows in results.items() if not rows] == []
    shown = dict(
        zip(
            tables,
            show([{"panel": tables[key], "frames": [frame(rows)]} for key, rows in results.items()]),
            strict=True,
        )
    )
    for key, rows in results.items():
        check_texts_and_links(rows, shown[key])
    (run,) = shown["owner", "The job's runs"]
    texts = [run[name]["text"] for name in ("job_id", "host", "wall_seconds", "cpu_efficiency")]
    assert texts == ["1234567.10", "1e5", "1.50 hours", "25%"]


def test_the_tables_over_prometheus(show, scraped):  # noqa: F811
    for (_, title), panel in PROMETHEUS_PANELS.items():
        if panel["type"] != "table":
            continue
        targets, frames, rows = panel["targets"], [], {}
        for target in targets:
            found = scraped.prometheus.query(in_promql(target["expr"], HOUR))
            name = f"Value #{target['refId']}" if targets[1:] else "Value"
            values = [row.pop("value") for row in found]
            frames.append(
                frame(
                    [{"Time": 0} | row | {name: value} for row, value in zip(found, values, strict=True)],
                    target["refId"],
                )
            )
            rows |= {tuple(row.values()): row for row in found}
        (shown,) = show([{"panel": panel, "frames": frames}])
        labels = list(next(iter(rows.values())))
        assert list(shown[0]) == [*labels, *(target["legendFormat"] for target in targets)], title
        check_texts_and_links([rows[tuple(cells[label]["text"] for label in labels)] for cells in shown], shown)
        assert len(shown) == len(rows), title
