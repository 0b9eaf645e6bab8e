"""Real jobs that each have one thing wrong with them."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from pytest import approx

from dev.daemon import Daemon
from dev.pool import AP1, SUITES, Pool
from dev.scenarios import troubles
from dev.servers import wait_until
from tests.helpers import pick, report, succeed
from tests.pool.conftest import FAST_TIMERS
from tests.pool.grafana import panel_values

MIB = 2**20


@pytest.fixture(scope="module")
def both(influx, tmp_path_factory):
    with ExitStack() as stack:

        def play(version):
            pool = stack.enter_context(Pool(version, troubles.POOL_CONFIG, daemon_ads=2))
            database = influx.create(f"troubles{version}")
            settings = {"influx_bucket": database, "interval_seconds": 3, "sample_every_polls": 1, **FAST_TIMERS}
            with Daemon(tmp_path_factory.mktemp("troubles"), pool.address, influx.url, **settings) as daemon:
                daemon.await_polls(AP1, 1)
                jobs = troubles.play(pool)
                daemon.await_polls(AP1, 4)
                wait_until(lambda: daemon.metric("backlog_points") == 0, "delivery")
            daemon.once()
            return SimpleNamespace(
                pool=pool, daemon=daemon, jobs=jobs, database=database, query=lambda text: influx.query(database, text)
            )

        with ThreadPoolExecutor() as threads:
            played = dict(zip(SUITES, threads.map(play, SUITES), strict=True))
        yield played


@pytest.fixture(params=list(SUITES))
def troubled(both, request):
    return both[request.param]


def runs(troubled, batch):
    """Without the activations that a busy startd now and then refuses."""
    found = troubled.query(f"SELECT * FROM condor_run WHERE batch = '{batch}' AND attempts > 0")
    return [run for run in found if not was_refused(run)]


def was_refused(run):
    """HTCondor 23 keeps no epoch record. If the job starts again before the next poll, at most its shadow was seen."""
    if run["outcome"] == "not_started":
        return run["cause"] in ("claim_refused", "unknown")
    return run["basis"] != "measured" and run["executing_seconds"] is None and run["cpu_seconds"] is None


def test_transfer_time_agrees_with_the_plug_ins_clock(troubled):
    job_id, log = troubled.jobs["transfer"].id, troubled.pool.work / "ap1-alice.log"
    from_log = [row for row in report("runs", "--from", log, "--log-timezone", "UTC") if row["job_id"] == job_id]
    for (run,) in (runs(troubled, "transfer"), from_log):
        for way in ("input", "output"):
            assert run[f"{way}_seconds"] == approx(troubled.pool.clocks(way)[0]["wall"], abs=3)
    assert runs(troubled, "transfer")[0]["input_bytes"] == approx(3_000_000, rel=0.01)


@pytest.mark.parametrize(
    ("name", "finding", "words"),
    [
        ("transfer", "transfer_bound", "File transfer took"),
        ("no-input", "transfer_failed", "/no/such/data.h5"),
        ("no-output", "transfer_failed", "result.h5"),
        ("memory", "out_of_memory", "memory usage exceeded request_memory"),
        ("exit-127", "failed", "exit code 127"),
        ("idle-gpus", "idle_gpus", "request_gpus = 1"),
        ("busy-gpu", "efficient", "nothing to change"),
        ("on-hold", "held", "submitted on hold"),
        ("too-large", "unmatchable", "the most Memory on offer is 16000"),
        ("queued", "waiting", "waits its turn"),
    ],
)
def test_the_verdict(troubled, name, finding, words):
    sources = [("--pool", troubled.pool.address), ("--state-dir", troubled.daemon.state_dir)]
    for source in sources[:1] if name in ("too-large", "queued", "on-hold") else sources:
        output = succeed("job", troubled.jobs[name].id, *source, "--section", "findings", "--format", "json").out
        first = json.loads(output)[0]
        assert (first["finding"], first["suggested_cores"]) == (finding, None)
        assert words in first["text"]


def test_gpu_use_is_what_the_monitor_reported_and_the_panels_agree(troubled, influx):
    for batch, gpus, load in (("idle-gpus", 4, 0.02), ("busy-gpu", 1, 0.95)):
        (run,) = runs(troubled, batch)
        assert (run["gpus"], run["gpu_efficiency"]) == (gpus, approx(load, rel=0.25))
        assert run["gpu_memory_bytes"] == load * 8000 * MIB
    (sums,) = troubled.query("SELECT sum(used_gpu_seconds) FROM condor_usage_hourly")
    assert sums["sum"] == approx(troubled.query("SELECT sum(used_gpu_seconds) FROM condor_run")[0]["sum"])
    idle = panel_values(influx, troubled.database, "waste", "Idle GPU-hours by owner")["idle_gpu_hours"]
    (row,) = troubled.daemon.report("efficiency")
    assert idle == [approx(row["idle_gpu_hours"])]
    idle = panel_values(influx, troubled.database, "waste", "Idle memory by owner")["idle_gib_hours"]
    ended = [row for row in troubled.daemon.report("runs") if row["memory_bytes"]]
    idle_byte_seconds = sum(
        row["wall_seconds"] * (row["allocated_memory_bytes"] - row["memory_bytes"]) for row in ended
    )
    assert idle == [approx(idle_byte_seconds / 2**30 / 3600)]
    lost = panel_values(influx, troubled.database, "waste", "Badput core-hours, by cause", interval_seconds=10**8)
    by_cause = dict(pick(troubled.daemon.report("failures"), "cause", "lost_core_hours"))
    assert lost["out_of_memory"] == [approx(by_cause["out_of_memory"])]
    assert troubled.query("SELECT max(running_gpus) FROM condor_queue")[0]["max"] == 6


def test_causes_and_disk_reach_influxdb(troubled):
    causes = {"memory": "out_of_memory", "no-input": "input_transfer", "no-output": "output_transfer"}
    assert {batch: pick(runs(troubled, batch), "cause") for batch in causes} == {
        batch: [cause] for batch, cause in causes.items()
    }
    assert pick(runs(troubled, "no-input"), "reason_code", "reason_subcode") == [(13, 2)]
    assert pick(runs(troubled, "disk"), "disk_bytes", "requested_disk_bytes") == [
        (approx(6 * MIB, rel=0.1), 10_240_000)
    ]


def seconds_by_job(rows):
    """Without epoch records, the pool has only the sum of a job's earlier runs."""
    seconds = Counter()
    for row in rows:
        seconds[row["job_id"]] += row["wall_seconds"] or 0
    return seconds


def test_a_researcher_without_the_ledger_asks_the_pool(troubled):
    address, ledger = ("--pool", troubled.pool.address), ("--state-dir", troubled.daemon.state_dir)
    for name in ("runs", "jobs"):
        asked, recorded = (seconds_by_job(report(name, *source)) for source in (address, ledger))
        assert asked == recorded
        assert len(asked) >= 7
    assert report("efficiency", *address, "--by", "batch")[0]["batch"] == "idle-gpus"
    causes = set(pick(report("failures", *address, "--by", "batch,cause"), "batch", "cause"))
    assert {("memory", "out_of_memory"), ("no-input", "input_transfer")} <= causes
    assert "No finished job" not in succeed("report", "running", *address, "--owner", "alice").out
