"""One fault at a time, on a pool with no execute node."""

import json
import shutil
import signal
import socket
import sqlite3
import subprocess
import time
import urllib.error
from contextlib import ExitStack, closing

import psutil
import pytest

from dev.daemon import Daemon
from dev.made_up import T0, finished, long_form
from dev.pool import AP1, AP2, Pool
from dev.servers import free_port, wait_until
from tests.helpers import pick
from tests.pool.chaos import is_alive

CONFIG = """
DAEMON_LIST = MASTER COLLECTOR SCHEDD AP2
AP2.HISTORY_HELPER_MAX_HISTORY = 150
ALLOW_ADVERTISE_SCHEDD = *
SCHEDD_INTERVAL = 3000
"""


@pytest.fixture(scope="module")
def pool():
    with Pool("25", CONFIG, daemon_ads=2) as pool:
        pool.run("./load", AP1, "running", 20, user="alice")
        yield pool


@pytest.fixture
def history(pool):
    """Appends records to a real schedd's history file, which the schedd then serves."""

    def append(clusters, schedd=AP1, **attributes):
        with (pool.directory / schedd[:3] / "history").open("a") as file:
            for cluster in clusters:
                ad = finished(100, 50, cluster, **{"start": T0 + cluster, "schedd": schedd} | attributes)
                file.write(f"{long_form([ad])[:-1]}*** Offset = 0 ClusterId = {cluster} ProcId = 0\n")

    yield append
    for path in pool.directory.glob("ap?/history*"):
        path.unlink()


@pytest.fixture
def make(tmp_path, pool, influx, database):
    return lambda name="daemon", **settings: Daemon(
        tmp_path / name, pool.address, influx.url, influx_bucket=database, **settings
    )


def clusters(daemon):
    return sorted(int(row["job_id"].split(".")[0]) for row in daemon.report("jobs"))


def gap_events(done):
    return [entry for entry in map(json.loads, done.stderr.splitlines()) if entry["event"] == "history.gap"]


def test_repeated_late_and_unreadable_records_hide_nothing(make, history, influx, database):
    daemon = make()
    history(range(100, 120))
    daemon.once()
    history(range(120, 125))
    history([112])  # The very record at which the next read would stop.
    history([125], start=T0 - 999_999)
    history([126], GlobalJobId=7, ClusterId=None)
    history(range(127, 130))
    done = daemon.once()
    assert clusters(daemon) == [*range(100, 126), *range(127, 130)]
    assert (gap_events(done), "ads.skipped" in done.stderr) == ([], True)
    daemon.once()
    assert (
        influx.query(database, f"SELECT last(ads_read) FROM condormeter_health WHERE schedd = '{AP1}'")[0]["last"] == 0
    )
    shutil.rmtree(daemon.state_dir)
    daemon.once()
    assert influx.query(database, "SELECT count(job_id) FROM condor_run")[0]["count"] == 29


@pytest.mark.parametrize("records", [700, 1300], ids=["one census", "a census of each half"])
def test_a_backlog_is_read_in_slices(make, history, records):
    ended = list(range(100, 100 + records))
    # Jobs end roughly in the order of their ids, but one of the first ends last, and one of the last ends first.
    history([ended[-1], *ended[1:-1], ended[0]])
    daemon = make(condor_history_slice_records=100, condor_workers=1)
    daemon.once()
    assert clusters(daemon) == ended


def test_a_rotation_that_outruns_the_daemon_is_a_gap_until_it_is_imported(make, history, pool, tmp_path):
    daemon = make()
    history(range(100, 110))
    daemon.once()
    history(range(110, 120))
    shutil.move(pool.directory / "ap1/history", tmp_path / "history.old")
    history(range(120, 130))
    (gap,) = gap_events(daemon.once())
    assert (gap["cause"], gap["span"]) == ("rotation", "2026-01-01T00:03:29Z to 2026-01-01T00:03:40Z")
    assert "MAX_HISTORY_LOG" in gap["fix"]
    assert "Incomplete" in daemon.command("report", "usage").stdout
    assert "Gaps filled: 1" in daemon.command("import", tmp_path / "history.old", pool.directory / "ap1/history").stderr
    assert (clusters(daemon), gap_events(daemon.once())) == (list(range(100, 130)), [])
    assert "Incomplete" not in daemon.command("report", "usage").stdout


def test_the_scan_limit_is_a_gap_with_its_fix(make, history):
    daemon = make()
    history(range(100, 110), AP2)
    daemon.once()
    history(range(110, 400), AP2)
    (gap,) = gap_events(daemon.once())
    assert (gap["cause"], "HISTORY_HELPER_MAX_HISTORY" in gap["fix"]) == ("scan_limit", True)
    assert "serves only the newest 150 records" in daemon.command("check").stdout


def test_a_per_job_history_directory_is_followed_and_left_alone(make, tmp_path):
    (directory := tmp_path / "perjob").mkdir()
    daemon = make(condor_per_job_history_dirs=directory)
    for cluster in (100, 101):
        (directory / f"history.{cluster}.0").write_text(long_form([finished(9, 1, cluster)]))
        daemon.once()
    assert (clusters(daemon), len(list(directory.iterdir()))) == ([100, 101], 2)


def test_more_frozen_schedds_than_workers_slow_nobody(make, pool, influx, database):
    with ExitStack() as stack:
        for number in range(5):
            port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            stack.enter_context(pool.advertised(f"frozen{number}", f"<127.0.0.1:{port}>"))
        with make(condor_workers=1, condor_timeout_seconds=600) as daemon:
            daemon.await_polls(AP1, 5)
            assert [daemon.metric("up", f"frozen{number}") for number in range(5)] == [None] * 5, "they still hang"
            workers = psutil.Process(daemon.process.pid).children()
            assert daemon.stop() == 0
    skipped = [entry["schedd"] for entry in daemon.log() if entry["event"] == "poll.skipped"]
    assert [skipped.count(f"frozen{number}") for number in range(5)] == [1] * 5
    assert len(workers) > 5
    assert not any(map(is_alive, workers))


def test_a_frozen_or_moved_schedd_never_looks_empty(make, pool, influx, database):
    with make(condor_timeout_seconds=2) as daemon:
        daemon.await_polls(AP1)
        schedd = pool.schedd_process(AP1)
        schedd.send_signal(signal.SIGSTOP)
        try:
            wait_until(lambda: daemon.metric("up", AP1) == 0, "the failure")
            assert json.loads(daemon.get("/healthz"))["status"] == "degraded"
            assert len(daemon.report("running")) == 20
        finally:
            schedd.send_signal(signal.SIGCONT)
        moved = pool.schedd_process(AP2)
        moved.kill()
        wait_until(lambda: daemon.metric("up", AP2) == 0, "the second schedd to be missed")
        wait_until(lambda: daemon.metric("up", AP1) == daemon.metric("up", AP2) == 1, "both to be back")
    assert set(pick(influx.query(database, "SELECT running_jobs FROM condor_queue"), "running_jobs")) == {20}


def test_a_worker_that_crashes_and_a_collector_that_is_down(make, pool, history):
    with make(condor_timeout_seconds=2) as daemon:
        daemon.await_polls(AP1)
        (collector,) = pool.processes("condor_collector")
        collector.send_signal(signal.SIGSTOP)
        try:
            for worker in psutil.Process(daemon.process.pid).children():
                worker.send_signal(signal.SIGSEGV)
            daemon.await_polls(AP1)
            daemon.stop()
            history([100])
            daemon.start()
            wait_until(lambda: clusters(daemon) == [100], "the job, from a schedd that only the ledger remembers")
        finally:
            collector.send_signal(signal.SIGCONT)


def test_a_second_daemon_is_refused(make):
    with make() as daemon:
        daemon.await_polls(AP1, 1)
        second = daemon.command("run", "--once")
    assert (second.returncode, "another condormeter is using" in second.stderr) == (1, True)


def test_a_full_disk_loses_nothing(make, history):
    daemon = make()
    daemon.state_dir.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", daemon.state_dir], check=True)
    try:
        with daemon:
            daemon.await_polls(AP1)
            filler = daemon.state_dir / "filler"
            with pytest.raises(OSError, match="No space"):
                filler.write_bytes(bytes(2**23))
            history(range(100, 400))
            wait_until(lambda: "free some space" in daemon.log_path.read_text(), "the complaint")
            with pytest.raises(urllib.error.HTTPError, match="503"):
                daemon.get("/healthz")
            filler.unlink()
            wait_until(lambda: clusters(daemon) == list(range(100, 400)), "the catching up")
    finally:
        subprocess.run(["umount", daemon.state_dir], check=True)


def test_a_clock_that_steps_either_way(make, tmp_path):
    """The machine's clock is not ours to set, so libfaketime moves the daemon's."""
    daemon, offset = make(), tmp_path / "offset"
    offset.write_text("+0")
    library = subprocess.check_output("dpkg -L libfaketime | grep libfaketimeMT.so.1", shell=True, text=True).strip()
    fake = {"FAKETIME_TIMESTAMP_FILE": str(offset), "FAKETIME_NO_CACHE": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    daemon.environment |= {"LD_PRELOAD": library, "FAKETIME_FORCE_MONOTONIC_FIX": "0", **fake}
    with daemon:
        daemon.await_polls(AP1)
        before = pick(daemon.report("running"), "wall_seconds")
        for step in ("-1h", "+1d"):
            (tmp_path / "draft").write_text(step)
            (tmp_path / "draft").rename(offset)
            daemon.await_polls(AP1, 3)
        after = pick(daemon.report("running"), "wall_seconds")
    assert [round(entry["seconds"] / 3600) for entry in daemon.log() if entry["event"] == "clock.stepped"] == [-1, 25]
    assert all(0 < later - earlier < 300 for earlier, later in zip(before, after, strict=True))


def test_two_daemons_with_half_each_equal_one(make, history, influx, database, tmp_path, pool):
    history(range(100, 140))
    history(range(100, 130), AP2)
    make("one", condor_include_schedds="ap1*").once()
    make("two", condor_exclude_schedds="ap1*", condor_poll_slots=False).once()
    Daemon(tmp_path / "whole", pool.address, influx.url, influx_bucket=influx.create("whole")).once()
    for query, expected in (
        ("sum(core_seconds) FROM condor_run", 7000),
        ("sum(core_seconds) FROM condor_usage_daily", 7000),
        ("sum(running_jobs) FROM condor_queue", 20),
        ("count(total_cores) FROM condor_slots", 1),
    ):
        assert [list(influx.query(name, f"SELECT {query}")[0].values())[-1] for name in (database, "whole")] == [
            expected
        ] * 2


def test_an_influxdb_added_later_gets_the_runs_and_samples_have_their_own_bucket(
    make, history, influx, database, pool, tmp_path
):
    history(range(100, 105))
    Daemon(tmp_path / "daemon", pool.address).once()
    make(influx_samples_bucket=influx.create("samples")).once()
    assert influx.query(database, "SELECT count(job_id) FROM condor_run")[0]["count"] == 5
    assert influx.query(database, "SELECT * FROM condor_running") == []
    samples = influx.query("samples", "SELECT * FROM condor_running")
    assert sorted(pick(samples, "cpu_efficiency")) == pytest.approx([(1017 + 2 * n) / (19_000 - n) for n in range(20)])


def test_systemds_notify_protocol(make, tmp_path):
    daemon = make(condor_timeout_seconds=1)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(path := str(tmp_path / "notify"))
        systemd.settimeout(30)
        daemon.environment["NOTIFY_SOCKET"] = path
        with daemon:
            assert [systemd.recv(99), systemd.recv(99)] == [b"READY=1", b"WATCHDOG=1"]
            # A writer that never lets go of the ledger stops every poll.
            with closing(sqlite3.connect(daemon.state_dir / "ledger.sqlite3", 30)) as hog:
                hog.execute("BEGIN IMMEDIATE")
                systemd.settimeout(4)
                with pytest.raises(TimeoutError):
                    [systemd.recv(99) for _ in range(20)]
            systemd.settimeout(30)
            assert systemd.recv(99) == b"WATCHDOG=1"
        assert b"STOPPING=1" in iter(lambda: systemd.recv(99), None)


@pytest.mark.slow
def test_memory_and_descriptors_stay_flat_over_2000_polls(make, history):
    readings = []
    with make(interval_seconds=0.02, condor_include_schedds="ap1*") as daemon:
        process = psutil.Process(daemon.process.pid)
        for step in range(12):
            history(range(100 + 5 * step, 105 + 5 * step))
            daemon.await_polls(AP1, 200)
            time.sleep(0.1)
            family = [process, *process.children()]
            readings.append((process.memory_info().rss / 2**20, process.num_fds(), len(family)))
    print("MiB, descriptors and processes after every 200 polls:", readings)
    (early_mib, early_fds, _), (late_mib, late_fds, _) = readings[1], readings[-1]
    assert late_mib < early_mib * 1.1
    assert late_fds <= early_fds + 4


def test_a_schedd_that_is_gone_for_good_is_forgotten_with_its_runs_and_alerts(make, pool):
    address = pool.run("condor_status", "-schedd", AP1, "-af", "MyAddress").strip()
    settings = {
        "condor_include_schedds": "passing",
        "condor_forget_schedd_seconds": 2,
        "condor_cpu_update_seconds": 10**6,
    }
    with make(alerts_low_efficiency=0.9, alerts_sustained_seconds=0, **settings) as daemon:
        with pool.advertised("passing", address):
            wait_until(lambda: "alert.fired" in daemon.log_path.read_text(), "the alert")
            with pool.advertised("passing", f"<127.0.0.1:{free_port()}>"):
                wait_until(lambda: daemon.metric("up", "passing") == 0, "the failure")
        wait_until(lambda: "schedd.forgotten" in daemon.log_path.read_text(), "the daemon to give up")
        assert json.loads(daemon.get("/healthz"))["status"] == "ok"
    assert "alert.resolved" in daemon.log_path.read_text()
    assert (daemon.report("running"), pick(daemon.report("runs"), "basis")) == ([], ["observed"] * 20)
