"""A real Prometheus scrapes the daemon on a real pool, whose own daemons then fail one by one."""

import json
import os
import signal
import subprocess
import time
from collections import Counter
from functools import partial
from textwrap import dedent
from types import SimpleNamespace

import pytest
from pytest import approx

from dev.daemon import Daemon
from dev.grafana.rules import RULES
from dev.pool import AP1, AP2, Pool
from dev.servers import Prometheus, wait_until
from tests.helpers import need, pick, report
from tests.pool.grafana import PROMETHEUS_BOARDS, PROMETHEUS_PANELS, in_promql, panel_values

CONFIG = """
GROUP_NAMES = physics
GROUP_QUOTA_physics = 10
MACHINE_RESOURCE_GPUs = GPU-0 GPU-1
use feature : Monitor(GPUs, WaitForExit, 1, $(POOL_DIR)/work/gpu-monitor, SUM:GPUs, PEAK:GPUsMemory)
STARTD_CRON_GPUs_MONITOR_ARGS = 2
BYTES_REQUIRED_TO_QUEUE_FOR_TRANSFER = 0
MAX_CONCURRENT_DOWNLOADS = 1
AP2.MAX_JOBS_RUNNING = 2
NEGOTIATOR_UPDATE_INTERVAL = 2
COLLECTOR_UPDATE_INTERVAL = 5
"""
SETTINGS = {"condor_cpu_update_seconds": 13, "condor_timeout_seconds": 8, "interval_seconds": 2}
# No schedd here is really overloaded, so the threshold comes down to them.
SETTINGS |= {"alerts_daemon_fault_seconds": 3, "alerts_overloaded_duty_cycle": 0.00001}
LONG, TOKEN = "0.1:900", "s3cret"


@pytest.fixture(scope="module")
def scraped(tmp_path_factory, influx):
    need("prometheus")
    directory, database = tmp_path_factory.mktemp("scraped"), influx.create("scraped")
    (directory / "token").write_text(f"{TOKEN}\r\n")
    place = {"health_token_file": directory / "token", "influx_bucket": database}
    with (
        Pool("25", CONFIG) as pool,
        Daemon(directory, pool.address, influx.url, **SETTINGS | place) as daemon,
        Prometheus(directory / "prometheus", daemon.port, TOKEN) as prometheus,
    ):
        wait_until(lambda: prometheus.query("condormeter_jobs"), "the first scrape")
        began = time.time()
        pool.submit("long", LONG, 'request_cpus = 2\nrequest_gpus = 1\nenvironment = "BURN_GPU=0.5"')
        pool.submit("many", LONG, "accounting_group = physics", schedd=AP2, user="bob", count=2)
        pool.submit("huge", LONG, "request_memory = 900000\nrequest_cpus = 3", count=4)
        pool.submit("on-hold", LONG, "hold = true", count=5)
        for name, plan in (("good", "0.5:12"), ("bad", "0.2:10=1")):
            pool.submit(name, plan, "request_cpus = 2")
        wait_until(lambda: sum(pick(prometheus.query("condormeter_ended_runs_total"), "value")) == 2, "two runs")
        wait_until(lambda: prometheus.query('sum(condormeter_measured_cores{window="recent"}) == 4'), "samples")
        wait_until(lambda: prometheus.query("sum(condormeter_measured_gpus) == 1"), "the GPU's use")

        def panel(board, title, **variables):
            """By column. A graph's interval is the whole range."""
            seconds, targets = time.time() - began + 3600, PROMETHEUS_PANELS[board, title]["targets"]
            return {
                target["legendFormat"]: prometheus.query(in_promql(target["expr"], seconds, **variables))
                for target in targets
            }

        yield SimpleNamespace(pool=pool, daemon=daemon, prometheus=prometheus, panel=panel, database=database)


def total(rows, key="value"):
    return sum(row[key] or 0 for row in rows)


def test_promtool_finds_no_fault_in_the_metrics(scraped):
    done = subprocess.run(
        ["promtool", "check", "metrics"],
        input=scraped.daemon.get("/metrics"),
        text=True,
        capture_output=True,
        check=False,
    )
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_every_query_of_every_panel_has_an_answer(scraped):
    empty = [(key, column) for key in PROMETHEUS_PANELS for column, rows in scraped.panel(*key).items() if not rows]
    assert empty == []
    for board in PROMETHEUS_BOARDS.values():
        found = {
            variable["name"]: set(scraped.prometheus.api(f"label/{variable['name']}/values", **{"match[]": metric}))
            for variable in board["templating"]["list"][1:]
            for metric in [variable["query"].removeprefix("label_values(").partition(",")[0]]
        }
        assert (found["pool"], found["schedd"]) == ({"test"}, {AP1, AP2})
        assert (found["owner"] - {"none"}, found["group"]) == ({"alice", "bob"}, {"none", "physics"})


def test_the_panels_agree_with_report_now(scraped):
    panel, (queue,) = scraped.panel, scraped.daemon.report("now", "--section", "queue")
    now = {row["resource"]: row for row in scraped.daemon.report("now")}
    assert pick([queue], "running_jobs", "idle_jobs", "held_jobs") == [(3, 4, 5)]
    for title in ("Running jobs", "Idle jobs", "Jobs by status", "Owners now"):
        shown = {column: total(rows) for column, rows in panel("pool", title).items() if column in queue}
        assert shown == {column: queue[column] for column in shown} != {}
    gpus, memory = (panel("efficiency", f"{name} allocated and used") for name in ("GPUs", "Memory"))
    for rows, expected in (
        (panel("pool", "Running cores")["running_cores"], now["cores"]["held"]),
        (panel("pool", "Running cores by group")["{{group}}"], 4),
        (panel("pool", "Running cores", owner="bob")["running_cores"], 2),
        (panel("pool", "Waiting cores")["waiting_cores"], now["cores"]["waiting"]),
        (panel("pool", "Cores")["total_cores"], now["cores"]["total"]),
        (panel("pool", "Claimed")["claimed"], approx(4 / 48, abs=0.09)),
        (panel("pool", "CPU efficiency now")["efficiency"], approx(now["cores"]["used_share"], abs=0.06)),
        (panel("pool", "Own quota by group", group="physics")["{{group}}"], 10),
        (gpus["running_gpus"], now["gpus"]["held"]),
        (gpus["used_gpus"], approx(now["gpus"]["used"], abs=0.2)),
        (memory["running_memory_bytes"], now["memory_bytes"]["held"]),
        (memory["waiting_memory_bytes"], now["memory_bytes"]["waiting"]),
    ):
        assert total(rows) == expected
    assert pick(panel("pool", "Held jobs by cause")["{{cause}}"], "cause", "value") == [("submitted_on_hold", 5)]


def test_the_counters_agree_with_report_usage(scraped):
    (usage,) = scraped.daemon.report("usage", "--owner", "alice", "--by", "owner")
    runs, query = [run for run in scraped.daemon.report("runs") if run["end_time"]], scraped.prometheus.query
    core_hours = usage["core_hours"] - usage["provisional_core_hours"]
    assert total(query("condormeter_run_core_seconds_total")) == approx(core_hours * 3600)
    assert total(query("condormeter_badput_core_seconds_total")) == approx(usage["lost_core_hours"] * 3600)
    efficiency = total(runs, "cpu_seconds") / total(runs, "measured_core_seconds")
    clocks = scraped.pool.clocks("good") + scraped.pool.clocks("bad")
    assert total(query("condormeter_run_cpu_seconds_total")) == approx(total(clocks, "cpu"), abs=3)
    # increase() reaches a little beyond its samples.
    for rows, expected in (
        (scraped.panel("owners", "Core-hours")["core_hours"], core_hours),
        (scraped.panel("owners", "Core time by owner")["runs"], usage["runs"]),
        (scraped.panel("owners", "Badput core-hours")["failed_core_hours"], usage["failed_core_hours"]),
        (scraped.panel("owners", "CPU efficiency")["efficiency"], efficiency),
        (query("owner:condormeter_cpu_efficiency:ratio_rate1h"), efficiency),
    ):
        assert total(rows) == approx(expected, rel=0.1)


def daemons(scraped, *options):
    return {(row["daemon"], row["name"]): row for row in scraped.daemon.report("daemons", *options)}


def duty_cycles_of_one_ad(pool):
    """The report's and condor_status's, or None if the schedd sent a new ad in between."""
    status = partial(pool.run, "condor_status", "-schedd", AP1, "-af", "RecentDaemonCoreDutyCycle")
    before, rows, after = status(), report("daemons", "--pool", pool.address), status()
    return (dict(pick(rows, "name", "duty_cycle"))[AP1], float(after)) if before == after else None


def test_the_daemons_figures_are_those_of_their_ads(scraped, influx):
    pool, options = scraped.pool, ("--pool", scraped.pool.address)
    version = pool.run("condor_version").split()[1]
    for rows in (daemons(scraped), daemons(scraped, *options)):
        assert Counter(kind for kind, _ in rows) == {"schedd": 2, "collector": 1, "negotiator": 1, "startd": 1}
        assert {row["version"] for row in rows.values()} == {version}
        assert pick([rows["schedd", AP2]], "shadows", "max_shadows", "max_output_transfers") == [(2, 2, 1)]
        assert all(0 < row["duty_cycle"] < 1 for row in rows.values())
        (collector,) = (row for row in rows.values() if row["daemon"] == "collector")
        assert (collector["lost_updates"], collector["updates"] > 10) == (0, True)
    shown, real = wait_until(lambda: duty_cycles_of_one_ad(pool), "a report between two ads of the schedd")
    assert shown == approx(real, rel=0.001)
    assert pick(scraped.panel("health", "Shadows against their limit")["{{name}}"], "name", "value")[1] == (AP2, 1)
    for title, key, expected in (
        ("Daemons now", "is_listed", 5),
        ("Nodes by version", "nodes", 1),
        ("Schedds' duty cycle", "duty_cycle", approx(1, abs=1)),
        ("Collector's duty cycle", "duty_cycle", approx(0.5, abs=0.5)),
        ("Shadows against their limit", "share", approx(1, abs=0.01)),
        ("Negotiation cycle", "cycle_seconds", approx(3, abs=3)),
        ("Matches in a cycle", "cycle_matches", approx(5, abs=5)),
        ("Lost updates", "lost_updates", 0),
        ("Vanished nodes", "vanished_nodes", 0),
        ("Queued input transfers", "queued_input_transfers", 0),
        ("Queued output transfers", "queued_output_transfers", 0),
    ):
        shown = panel_values(influx, scraped.database, "daemons", title, interval_seconds=10**9)
        assert sum(shown[key]) == expected, title
    for board, title, key, expected in (
        ("overview", "Held jobs by cause", "held_jobs", 5),
        ("shares", "Own quota by group", "own_quota_cores", 48),
    ):
        assert sum(panel_values(influx, scraped.database, board, title, interval_seconds=10**9)[key]) == expected


def test_a_saved_condor_status_gives_the_same_daemons(scraped, tmp_path):
    (path := tmp_path / "ads").write_text(scraped.pool.run("condor_status", "-any", "-long"))
    assert daemons(scraped, "--from", path).keys() == {key for key in daemons(scraped) if key[0] != "startd"}


def test_jobs_that_wait_to_transfer_show_in_the_queue(scraped):
    """Their output goes to a pipe that nobody reads, so the first keeps its turn."""
    os.mkfifo(pipe := scraped.pool.work / "pipe")
    pipe.chmod(0o666)
    description = f"""
        executable = /bin/cp
        arguments = /etc/passwd out
        transfer_executable = false
        should_transfer_files = yes
        skip_filechecks = true
        transfer_output_files = out
        transfer_output_remaps = "out={pipe}"
        queue 3"""
    scraped.pool.run("condor_submit", "-name", AP1, user="alice", stdin=dedent(description))
    row = wait_until(
        lambda: (row := daemons(scraped)["schedd", AP1])["queued_output_transfers"] == 2 and row, "a queue"
    )
    assert (row["output_transfers"], row["queued_input_transfers"]) == (1, 0)
    with pipe.open("rb+", buffering=0):
        wait_until(lambda: not daemons(scraped)["schedd", AP1]["output_transfers"], "the queue to empty")


def active_alerts(scraped):
    return {alert["labels"]["alertname"] for alert in scraped.prometheus.api("alerts")["alerts"]}


def test_faults_show_in_the_report_the_alerts_and_the_rules(scraped):
    pool, query = scraped.pool, scraped.prometheus.query
    assert active_alerts(scraped) == {"CondormeterOverloadedSchedd"}
    pool.schedd_process(AP1).kill()
    pool.run("condor_off", "-daemon", "negotiator")
    pool.run("condor_off", "-fast", "-daemon", "startd")
    frozen = pool.schedd_process(AP2)
    frozen.send_signal(signal.SIGSTOP)
    try:
        wait_until(lambda: "CondormeterStoppedNegotiator" in active_alerts(scraped), "the alert")
        wait_until(lambda: query(f'condormeter_schedd_up{{schedd="{AP2}"}} == 0'), "the frozen schedd")
        wait_until(lambda: query(f'condormeter_daemon_recent_restarts{{name="{AP1}"}} == 1'), "the restart")
        wait_until(lambda: query("condormeter_daemon_vanished_nodes == 1"), "the node")
        assert set(pick(query(f'{{schedd="{AP2}", owner!="", rule=""}}'), "__name__")) == set()
    finally:
        frozen.send_signal(signal.SIGCONT)
    rows = daemons(scraped)
    assert pick([rows["negotiator", "pool.test"], rows["startd", "pool.test"]], "verdict") == ["stopped", "vanished"]
    alerts = json.loads(scraped.daemon.command("alerts", "list", "--format", "json").stdout)
    assert ("stopped_negotiator", "pool.test") in pick(alerts, "rule", "host")
    (group,) = scraped.prometheus.api("rules")["groups"]
    assert pick(group["rules"], "health") == ["ok"] * (len(RULES) + 1)
