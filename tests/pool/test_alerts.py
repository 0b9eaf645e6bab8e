"""Alerts, the hold policy and the capacity figures, on one pool with jobs that run side by side."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from dev.daemon import Daemon
from dev.made_up import HOUR, running, save
from dev.pool import AP1, AP2, Pool
from dev.scenarios.jobs import Job
from dev.servers import wait_until
from tests.helpers import ROOT, pick, report, succeed
from tests.pool.conftest import FAST_TIMERS
from tests.webserver import webserver

# The policy applies to jobs of the second schedd only, and the alerts to the first.
POLICY = """
[condor]
cpu_update_seconds = 13
[attributes]
text_fields = { name = "JobBatchName" }
[alerts]
rules = []
[[alerts.overrides]]
where = { name = "policy*" }
rules = ["stalled", "low_efficiency"]
grace_seconds = 15
sustained_seconds = 5
low_efficiency = 0.05
"""
THRESHOLDS = {
    "alerts_grace_seconds": 25,
    "alerts_sustained_seconds": 15,
    "alerts_low_efficiency": 0.05,
    "alerts_min_wasted_core_hours": 0.001,
    "alerts_resolve_seconds": 3,
}


@pytest.fixture(scope="module")
def watched(influx, tmp_path_factory):
    database = influx.create("alerts")
    (settings_file := tmp_path_factory.mktemp("policy") / "settings.toml").write_text(POLICY)
    succeed("export", "policy", "--holds", policy := settings_file.with_name("policy"), "--config", settings_file)
    with Pool("25", policy.read_text()) as pool, webserver() as (url, requests):
        settings = {"alerts_notify_urls": url.replace("http", "json"), "condor_include_schedds": "AP1@*"}
        daemon = Daemon(
            tmp_path_factory.mktemp("alerts"),
            pool.address,
            influx.url,
            influx_bucket=database,
            **FAST_TIMERS | THRESHOLDS | settings,
        )

        def restart_once_both_fire():
            wait_until(lambda: len(requests) >= 2, "two alerts")
            daemon.stop()
            daemon.start()

        def suspend(job):
            return job.after(14).do("condor_suspend", 35).do("condor_continue").finish()

        scripts = [
            lambda: Job(pool, "efficient", "0.25:70").finish(),
            lambda: Job(pool, "idle", "0:70").finish(),
            lambda: Job(pool, "slow", "0:12+0.25:58").finish(),
            lambda: Job(pool, "restarted", "0.25:200,0.25:40").after(28).do("condor_vacate_job").finish(),
            lambda: suspend(Job(pool, "suspended", "0.25:70")),
            lambda: Job(pool, "stalled", "0.25:20+0:50").finish(),
            lambda: Job(pool, "policy-idle", "0:200", schedd=AP2).until("JobStatus == 5"),
            lambda: Job(pool, "policy-wide", "0.15:200", "request_cpus = 8", schedd=AP2).until("JobStatus == 5"),
            lambda: (
                Job(pool, "policy-restarted", "0.2:200,0.2:35", schedd=AP2).after(28).do("condor_vacate_job").finish()
            ),
            lambda: suspend(Job(pool, "policy-suspended", "0.15:62", schedd=AP2)),
            restart_once_both_fire,
        ]
        with daemon, ThreadPoolExecutor(len(scripts)) as threads:
            list(threads.map(lambda script: script(), scripts))
            daemon.await_polls(AP1, 6)
        yield SimpleNamespace(
            pool=pool, daemon=daemon, titles=[json.loads(request.body)["title"] for request in requests]
        )


def test_exactly_the_idle_and_the_stalled_job_alert_once_and_resolve(watched, influx):
    assert sorted(watched.titles) == [
        "FIRING stalled: alice, batch idle",
        "FIRING stalled: alice, batch stalled",
        "RESOLVED: alice, batch idle",
        "RESOLVED: alice, batch stalled",
    ]
    for batch in ("idle", "stalled"):
        states = pick(influx.query("alerts", f"SELECT firing FROM condor_alert WHERE batch = '{batch}'"), "firing")
        assert states == [1] * (len(states) - 1) + [0]


def test_the_hold_policy_holds_the_idle_jobs_only_and_says_what_to_change(watched):
    held = watched.pool.run("condor_q", "-all", "-name", AP2, "-af", "JobBatchName", "HoldReason")
    idle, wide = sorted(held.splitlines())
    assert idle.startswith("policy-idle This run has been idle since its start.")
    assert re.fullmatch(r"policy-wide This run kept [12]% of its 8 cores busy.* Set request_cpus = 1, .*", wide)
    assert [len(watched.pool.clocks(f"policy-{name}")) for name in ("restarted", "suspended")] == [2, 1]


def test_the_hold_policy_and_the_print_format_know_docker_jobs(watched):
    """No Docker runs here. These are ads as its starter leaves them: with CPU figures and no starter clock."""
    pool = watched.pool
    (pool.work / "running.pr").write_text((ROOT / "config/running.pr").read_text())
    times = {"start": int(time.time()) - 4 * HOUR, "JobStartDate": int(time.time()) - 4 * HOUR}
    common = times | {"WantDocker": True, "RemoteSysCpu": 0.0, "CumulativeSuspensionTime": 0, "JobBatchName": "policy"}
    ads = [
        running(4 * HOUR, 1, RemoteUserCpu=144.0, **common),
        running(4 * HOUR, 2, RemoteUserCpu=2.0 * HOUR, **common),
        running(4 * HOUR, 3, **common | {"ShadowBday": int(time.time()) - 2, "ServerTime": times["start"] + 60}),
        running(4 * HOUR, 4, JobStatus=9, **common),
    ]
    save(pool.work / "docker.ads", *ads)
    policy = pool.run("condor_config_val", "SYSTEM_PERIODIC_HOLD_CondormeterLowEfficiency").strip()
    assert pool.run("condor_q", "-jobads", "docker.ads", "-all", "-constraint", policy, "-af", "ClusterId") == "1\n"
    printed = pool.run("condor_q", "-jobads", "docker.ads", "-all", "-pr", "running.pr").splitlines()
    assert [line.split()[-1] for line in printed if "alice" in line] == ["1%", "50%", "-"]


def test_capacity_and_running_jobs_equal_htcondors_own_tools(watched, tmp_path):
    pool = watched.pool
    submit_time = time.time()
    Job(pool, "wide", "0:60", "request_cpus = 5\nrequest_memory = 15616").after(1)
    waiting = Job(pool, "waiting", "0:1", "request_cpus = 3\nrequirements = false", count=7)
    Job(pool, "factory", "0:1", "request_cpus = 2\nrequirements = false\nmax_idle = 2", count=30)
    Job(pool, "nodes", "0:1", "universe = parallel\nmachine_count = 4\nrequirements = false")
    wait_until(lambda: "28" in pool.run("condor_status", "-schedd", "-af", "JobsUnmaterialized"), "the schedd's ad")

    def slots():
        rows = [line.split() for line in pool.run("condor_status", "-af", "State", "Cpus", "Memory").splitlines()]
        return rows if sorted(row[:2] for row in rows) == [["Claimed", "5"], ["Unclaimed", "43"]] else None

    rows = wait_until(slots, "the collector to hear of the claim")
    daemon = Daemon(tmp_path, pool.address)
    daemon.once()
    (measured,) = daemon.report("capacity", "--section", "slots")
    total_cores, total_mib = map(
        int, pool.run("condor_status", "-limit", "1", "-af", "TotalCpus", "TotalMemory").replace(".0", "").split()
    )
    assert (measured["total_cores"], measured["total_memory_bytes"]) == (total_cores, total_mib * 2**20)
    assert pick([measured], "claimed_cores", "free_cores", "stranded_cores") == [(5, 43, 43)]
    assert measured["claimed_memory_bytes"] == sum(int(row[2]) for row in rows if row[0] == "Claimed") * 2**20
    assert daemon.report("now")[0]["waiting"] == 7 * 3 + 30 * 2 + 4
    (tmp_path / "slots").write_text(pool.run("condor_status", "-long"))
    assert report("capacity", "--from", tmp_path / "slots", "--section", "slots")[0]["claimed_cores"] == 5
    executed_seconds = pool.clocks("wide")[0]["wall"]
    (direct,) = report("running", "--pool", pool.address)
    assert executed_seconds - 1 <= direct["wall_seconds"] <= time.time() - submit_time + 1
    assert pick([direct], "cores", "recent_cpu_efficiency") == [(5, None)]
    waiting.do("condor_rm")
