"""Every panel and alert rule, on what the daemon wrote."""

import time
from functools import partial

import pytest
from pytest import approx

from condormeter.model import measurements
from condormeter.model.facts import SIZING_FACTS
from condormeter.model.measurements import FIELD_TYPES
from condormeter.outputs.influx.dashboards import expand
from condormeter.outputs.influx.lines import LineWriter
from dev.made_up import DAY, HOUR, T0, epoch, finished, save
from dev.pool import AP1, AP2
from tests.helpers import ROOT, pick, report, succeed
from tests.pool.grafana import BOARDS, PANELS, firing_rules, panel_values


@pytest.fixture(scope="module")
def ask(played_25, influx):
    return lambda *arguments, database=played_25.database, **options: panel_values(
        influx, database, *arguments, **options
    )


@pytest.fixture(scope="module")
def busy(played_25):
    """The queue points of the first schedd's poll at which bob's job ran, and a window that holds that poll alone."""
    points = [row for row in played_25.points("condor_queue") if row["schedd"] == AP1]
    stamp = max(row["time"] for row in points if row["owner"] == "bob" and row["recent_measured_cores"])
    return [row for row in points if row["time"] == stamp], {
        "first_time": stamp / 1e9 - 0.5,
        "last_time": stamp / 1e9 + 0.5,
        "schedd": AP1,
    }


def total(rows, key):
    return sum(row[key] or 0 for row in rows)


def test_queue_panels(ask, busy):
    points, window = busy
    efficiency = total(points, "recent_used_cores") / total(points, "recent_measured_cores")
    for board, title, keys in (
        ("overview", "Running cores", "running_cores"),
        ("overview", "Running jobs", "running_jobs"),
        ("overview", "Idle jobs", "idle_jobs"),
        ("overview", "Running cores by group", "running_cores"),
        ("overview", "Jobs by status", "running_jobs idle_jobs held_jobs suspended_jobs"),
        ("overview", "Owners now", "running_jobs running_cores idle_jobs held_jobs"),
        ("efficiency", "Jobs that break a rule", "low_efficiency_jobs stalled_jobs overuse_jobs"),
        ("waste", "Memory allocated and used", "running_memory_bytes used_memory_bytes waiting_memory_bytes"),
        ("owner", "Cores", "running_cores idle_cores held_cores"),
    ):
        # The window opens earlier, to show that many polls do not add up.
        shown = ask(board, title, interval_seconds=DAY, **window | {"first_time": window["first_time"] - 20})
        assert {key: sum(shown[key]) for key in keys.split()} == {key: total(points, key) for key in keys.split()}
    assert ask("capacity", "Waiting cores", **window)["waiting_cores"] == [total(points, "idle_cores")]
    used, measured = (
        total(points, recent) + total(points, once)
        for recent, once in (
            ("recent_used_cores", "once_read_used_cores"),
            ("recent_measured_cores", "once_read_cores"),
        )
    )
    assert ask("overview", "CPU efficiency now", **window)["efficiency"] == [approx(used / measured)]
    assert ask("overview", "CPU efficiency by schedd", **window)["efficiency"] == [approx(efficiency)]
    (bob,) = (row for row in points if row["owner"] == "bob")
    assert ask("efficiency", "CPU efficiency by group", owner="bob", **window)["efficiency"] == [
        approx(bob["recent_used_cores"] / 4)
    ]
    assert ask("overview", "CPU efficiency now") == {}, "an empty pool has no efficiency, and not 0%"


def test_run_and_sample_panels(ask, played_25):
    runs, job = played_25.daemon.report("runs"), played_25.jobs["evicted"]
    assert sorted(ask("owner", "Latest runs")["wall_seconds"]) == sorted(pick(runs, "wall_seconds"))
    assert ask("owner", "The job's runs", job=job.id, schedd=AP1)["outcome"] == ["evicted", "completed"]
    samples = [
        row["cpu_efficiency"]
        for row in played_25.points("condor_running", "evicted")
        if row["cpu_efficiency"] is not None
    ]
    assert ask("owner", "The job while it ran", job=job.id, schedd=AP1)["cpu_efficiency"] == samples
    worst = ask("efficiency", "Worst jobs now")
    measured = [row for row in played_25.points("condor_running") if row["idle_core_seconds"] is not None]
    assert sorted(worst["idle_core_seconds"]) == sorted(pick(measured, "idle_core_seconds"))[-25:]
    shown = set(zip(worst["idle_core_seconds"], worst["batch"], strict=True))
    assert shown <= set(pick(measured, "idle_core_seconds", "batch"))
    assert "wasteful" in worst["batch"]
    nodes = [run for run in runs if run["dag_node"] and run["cores"]]
    assert sorted(ask("dags", "Slowest nodes")["wall_seconds"]) == sorted(pick(nodes, "wall_seconds"))


@pytest.fixture(scope="module")
def rolled_up(played_25):
    played_25.daemon.once()
    return played_25.daemon


def test_roll_up_panels_equal_the_reports(ask, rolled_up):
    usage, types = rolled_up.report("usage"), rolled_up.report("dag")
    efficiency = total(usage, "measured_cpu_hours") / total(usage, "measured_core_hours")
    for board, title, key, expected in (
        ("accounting", "Core-hours", "core_hours", total(usage, "core_hours")),
        ("accounting", "Jobs", "jobs", total(usage, "jobs")),
        ("accounting", "CPU efficiency", "efficiency", efficiency),
        ("accounting", "Estimated energy", "energy_wh", total(usage, "energy_wh")),
        (
            "accounting",
            "Core-hours that the energy covers",
            "coverage",
            total(usage, "hs06_hours") / 12.5 / total(usage, "core_hours"),
        ),
        ("accounting", "Core-hours by group", "core_hours", total(usage, "core_hours")),
        ("accounting", "Estimated energy by group", "energy_wh", total(usage, "energy_wh")),
        ("accounting", "Core time by owner", "runs", total(usage, "runs")),
        ("accounting", "Usage by owner", "hs06_hours", total(usage, "hs06_hours")),
        ("accounting", "Badput core-hours", "evicted_core_hours", total(usage, "evicted_core_hours")),
        ("owner", "CPU efficiency of ended runs", "efficiency", efficiency),
        (
            "efficiency",
            "Idle core-hours by owner",
            "idle_core_hours",
            total(usage, "measured_core_hours") - total(usage, "measured_cpu_hours"),
        ),
        ("waste", "Time in file transfer", "input_hours", total(usage, "input_hours")),
        ("dags", "Core-hours by job type", "core_hours", total(types, "core_hours")),
        ("dags", "Job types", "core_seconds", total(types, "core_hours") * HOUR),
    ):
        assert sum(ask(board, title, interval_seconds=1000 * DAY)[key]) == approx(expected), title
    shown = ask("dags", "CPU efficiency by job type")
    assert dict(zip(shown["job_type"], shown["efficiency"], strict=True)) == approx(
        dict(pick(types, "job_type", "cpu_efficiency"))
    )


def test_capacity_panels(ask, rolled_up, played_25):
    slots, days = played_25.points("condor_slots"), {"interval_seconds": 1000 * DAY}
    demand = ask("capacity", "Demand against capacity", **days)
    assert demand["total_cores"] == [approx(48, abs=1)]
    assert demand["allocated"] == [approx(total(rolled_up.report("usage"), "core_hours") / 24_000)]
    assert ask("capacity", "Cores")["total_cores"] == [slots[-1]["total_cores"]] == [48]
    assert ask("capacity", "Claimed")["claimed"] == [approx(slots[-1]["claimed_cores"] / 48)]
    assert ask("capacity", "Stranded cores")["stranded_cores"] == [0]
    for title, key in (("Cores by state", "claimed_cores"), ("Memory", "claimed_memory_bytes"), ("GPUs", "total_gpus")):
        assert ask("capacity", title, **days)[key] == [approx(total(slots, key) / len(slots))]


def test_health_panels(ask, played_25):
    health = played_25.points("condormeter_health")
    assert (ask("health", "Schedds")["schedd"], ask("health", "Schedds")["up"]) == ([AP1, AP2], [1, 1])
    assert len(ask("health", "Failed polls").get("error", [])) == sum(not row["up"] for row in health)
    for title, key in (
        ("Poll duration", "poll_seconds"),
        ("Ads read", "ads_read"),
        ("Delivery", "backlog_points"),
        ("Age of the backlog", "backlog_age_seconds"),
    ):
        assert max(ask("health", title)[key]) == max(pick(health, key))


def test_every_panel_and_variable_is_tested(played_25, influx):
    source = "".join(path.read_text() for path in (ROOT / "tests/pool").glob("test_*.py"))
    assert [title for _, title in PANELS if f'"{title}"' not in source] == []
    expected = {"pool": {"test"}, "schedd": {AP1, AP2}, "group": {"none", "physics"}, "owner": {"alice", "bob"}}
    for board in BOARDS.values():
        queries = {
            variable["name"]: variable["query"]
            for variable in board["templating"]["list"]
            if variable["type"] == "query"
        }
        values = {
            name: influx.query(played_25.database, expand(query, time.time() - DAY, time.time(), HOUR))
            for name, query in queries.items()
        }
        assert {name: set(pick(rows, "value")) for name, rows in values.items()} == expected


def test_alert_rules(played_25, influx, database, ask):
    firing = partial(firing_rules, influx)
    last_poll = played_25.points("condormeter_health")[-1]["time"] / 1e9
    assert {title for title, _ in firing(played_25.database, last_poll + 0.01)} <= {"Silent daemon"}
    assert firing(played_25.database, last_poll + HOUR) == {("Silent daemon", AP1), ("Silent daemon", AP2)}

    def write(measurement, tags, at=T0, **fields):
        values = [fields.get(field.name, field.type()) for field in measurement.fields]
        influx.write(database, LineWriter(measurement).line(tags, values, at * 10**9))

    write(measurements.ALERT, ("p", "s", "alice", None), firing=1, rules="low_efficiency", batch="b")
    write(measurements.HEALTH, ("p", "down"), up=0)
    write(measurements.HEALTH, ("p", "forgetful"), up=1, open_gaps=1)
    write(measurements.ALERT, ("p", "s", "bob", None), firing=1, rules="stalled", batch="b")
    write(measurements.ALERT, ("p", "s", "carol", None), firing=1, rules="excess_memory", batch="b")
    for owner, rules in (("dave", "failing restarts"), ("erin", "holds")):
        write(measurements.ALERT, ("p", None, owner, None), T0 + 1, firing=1, rules=rules, batch="c")
    write(measurements.ALERT, ("p", None, "frank", None), T0 + 1, firing=1, rules="holds", silenced=1, batch="c")
    write(measurements.WAITING_HOURLY, ("p", "s"), waiting_cores=7)
    assert firing(database, T0 + 60) == {
        ("Low efficiency", "alice"),
        ("Stalled jobs", "bob"),
        ("Excess memory", "carol"),
        ("Jobs that fail, are held or restart", "dave"),
        ("Jobs that fail, are held or restart", "erin"),
        ("Schedd not polled", "down"),
        ("History gap", "forgetful"),
    }
    assert ask("efficiency", "Alerts now", T0, T0 + 60, database=database)["batch"] == [*"cccbbb"]
    assert ask("capacity", "Demand against capacity", T0, T0 + 60, database=database)["waiting_cores"] == [7]


@pytest.mark.parametrize(("rollup", "zone", "offset"), [("daily", "UTC", 0), ("hourly", "Europe/Berlin", -HOUR)])
def test_a_month_equals_the_report_also_after_a_late_import(ask, influx, database, tmp_path, rollup, zone, offset):
    again = {
        "JobStartDate": T0 - 2 * DAY,
        "RemoteWallClockTime": 6.0 * DAY,
        "NumShadowStarts": 3,
        "QDate": T0 - 3 * DAY,
    }
    backfill = [
        finished(DAY, HOUR, 1, T0 + 30 * DAY + HOUR, **again),
        finished(60 * DAY, DAY, 2, T0 - 9 * DAY, RequestCpus=4),
    ]
    late = [
        epoch(2 * DAY, 0, 1, T0 + 9 * DAY, **again | {"RemoteWallClockTime": 3.0 * DAY, "NumShadowStarts": 2}),
        finished(HOUR, 9, 3),
    ]
    seen = []
    for ads in (backfill, late):
        succeed(
            "import",
            save(tmp_path / "x", *ads),
            "--state-dir",
            tmp_path,
            "--influx-url",
            influx.url,
            "--influx-bucket",
            database,
        )
        (row,) = report(
            "usage", "--state-dir", tmp_path, "--since", "2026-01", "--until", "2026-02", "--timezone", zone
        )
        month = {"first_time": T0 + offset, "last_time": T0 + 31 * DAY + offset, "database": database, "rollup": rollup}
        seen += ask("accounting", "Core-hours", **month)["core_hours"]
        assert seen[-1] == approx(row["core_hours"])
    assert seen[0] == approx(31 * 24 * 4 + 3 * 24 + 23)
    assert seen[1] == approx(seen[0] + 1)


def test_the_schema_declares_exactly_what_is_written(played_25, influx, rolled_up):
    # The scenario has no doubt, GPU, signal, carbon figure, alert, refused write or change of hour.
    unwritten = {"gpu_usage", "gpu_memory_bytes", "requested_gpus", "exit_signal", "co2_grams", "superseded", "error"}
    unwritten |= {"doubt", "gpu_efficiency", "measured_gpu_seconds", "used_gpu_seconds", *SIZING_FACTS}
    elsewhere = {measurements.HOLDS, measurements.ALERT, measurements.PROBE, measurements.WAITING_HOURLY}
    names = set(pick(influx.query(played_25.database, "SHOW MEASUREMENTS"), "name"))
    assert (
        {measurement.name for measurement in measurements.MEASUREMENTS if measurement not in elsewhere}
        <= names
        <= {measurement.name for measurement in measurements.MEASUREMENTS}
    )
    for measurement in (known for known in measurements.MEASUREMENTS if known.name in names):
        fields = dict(
            pick(influx.query(played_25.database, f"SHOW FIELD KEYS FROM {measurement.name}"), "fieldKey", "fieldType")
        )
        assert fields == {
            field.name: FIELD_TYPES[field.type]
            for field in measurement.fields
            if field.name in fields or field.name not in unwritten
        }
        assert set(pick(influx.query(played_25.database, f"SHOW TAG KEYS FROM {measurement.name}"), "tagKey")) - {
            "project"
        } == set(measurement.tags)
