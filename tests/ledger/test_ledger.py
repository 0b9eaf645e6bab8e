import errno
import json
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import pytest
from pytest import approx

from condormeter.ledger.database import BULK_JOBS
from condormeter.ledger.opening import open_ledger
from condormeter.ledger.queries import PRUNED_UNTIL
from condormeter.ledger.recorder import Recorder
from condormeter.ledger.retention import prune
from condormeter.model.runs.measures import EnergyModel
from condormeter.model.runs.reconcile import Policy
from dev.daemon import COMMAND
from dev.made_up import DAY, HOUR, T0, epoch, finished, save
from dev.servers import wait_until
from tests.helpers import cli, pick, report, succeed


@pytest.fixture
def history(tmp_path):
    return save(tmp_path / "history", *(finished(HOUR, 60, day + 1, T0 + day * DAY) for day in range(6)))


def newer(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (newer, "from a newer release"),
        (lambda path: path.write_bytes(b"rubbish" * 999), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "damaged"),
    ],
)
def test_a_ledger_that_cannot_be_trusted_is_refused_and_left_alone(tmp_path, history, spoil, message):
    succeed("import", history, "--state-dir", tmp_path)
    spoil(path := tmp_path / "ledger.sqlite3")
    before = path.read_bytes()
    for command in (["import", history], ["report", "jobs"], ["check"]):
        result = cli(*command, "--state-dir", tmp_path)
        assert (result.code, message in result.err + result.out) == (1, True)
    assert path.read_bytes() == before


def test_pruning_waits_for_delivery_and_leaves_influxdb_whole(tmp_path, history, influx, database):
    options = "--state-dir", tmp_path, "--influx-url", influx.url, "--influx-bucket", database
    succeed("import", history, "--state-dir", tmp_path)
    with open_ledger(tmp_path) as ledger:
        assert prune(ledger, T0 + 3 * DAY, ["influx"]) == 0
        succeed("import", history, *options)
        assert prune(ledger, T0 + 3 * DAY, ["influx"]) == 3
    assert "left out, lest they count twice" in succeed("import", history, *options).err
    assert pick(report("jobs", "--state-dir", tmp_path), "job_id") == ["4.0", "5.0", "6.0"]
    assert "has pruned jobs" in succeed("report", "usage", "--state-dir", tmp_path).out
    for measurement in ("condor_run", "condor_usage_hourly", "condor_usage_daily"):
        assert influx.query(database, f"SELECT sum(core_seconds) FROM {measurement}")[0]["sum"] == approx(6 * HOUR)


def test_an_epoch_record_does_not_bring_a_pruned_job_back(tmp_path, history):
    succeed("import", history, "--state-dir", tmp_path)
    with open_ledger(tmp_path) as ledger:
        prune(ledger, T0 + 3 * DAY, [])
    succeed("import", save(tmp_path / "epochs", epoch(HOUR, 60)), "--state-dir", tmp_path)
    assert len(report("runs", "--state-dir", tmp_path)) == 3


def test_long_work_lets_another_writer_in_after_each_of_its_transactions(tmp_path):
    ads = (finished(9, 1, n) for n in range(1, 4 * BULK_JOBS + 1))
    succeed("import", save(tmp_path / "history", *ads), "--state-dir", tmp_path)
    writes, is_waiting = [], threading.Event()
    with open_ledger(tmp_path) as ledger, open_ledger(tmp_path) as other, ThreadPoolExecutor() as threads:

        def write():
            with ledger.transaction():
                return ledger.value("SELECT count(energy_wh) FROM runs")

        def start_a_writer(statement):
            """Each batch of the long work is committed while a writer waits."""
            if statement == "COMMIT" and len(writes) < 4:
                is_waiting.clear()
                writes.append(threads.submit(write))
                is_waiting.wait(60)

        ledger.sql.set_trace_callback(lambda statement: statement == "BEGIN IMMEDIATE" and is_waiting.set())
        other.sql.set_trace_callback(start_a_writer)
        Recorder(other, Policy(EnergyModel(10))).recompute()
    assert [task.result() for task in writes] == [batches * BULK_JOBS for batches in (1, 2, 3, 4)]


def test_recompute_applies_new_energy_settings_everywhere(tmp_path, history, influx, database, monkeypatch):
    options = "--state-dir", tmp_path, "--influx-url", influx.url, "--influx-bucket", database
    assert "Points sent" in succeed("import", history, *options).err
    monkeypatch.setenv("CONDORMETER_ENERGY_DEFAULT_WATTS_PER_CORE", "10")
    succeed("recompute", *options)
    assert pick(report("usage", "--state-dir", tmp_path), "energy_wh") == [60]
    for measurement in ("condor_run", "condor_job", "condor_usage_daily"):
        assert influx.query(database, f"SELECT sum(energy_wh) FROM {measurement}")[0]["sum"] == approx(60)


def test_a_reader_that_pauses_does_not_hold_the_write_ahead_log(tmp_path):
    succeed("import", save(tmp_path / "ads", *(finished(9, 1, n) for n in range(1, 501))), "--state-dir", tmp_path)
    command = [*COMMAND, "report", "runs", "--format", "json", "--state-dir", tmp_path]
    with open_ledger(tmp_path) as ledger, subprocess.Popen(command, stdout=subprocess.PIPE) as reader:
        first = reader.stdout.read(1)
        PRUNED_UNTIL.put(ledger, 1)
        ledger.sql.execute("PRAGMA busy_timeout = 100")
        wait_until(lambda: not ledger.value("PRAGMA wal_checkpoint(TRUNCATE)"), "the log to be emptied", 20)
        assert reader.poll() is None
        assert pick(json.loads(first + reader.stdout.read()), "job_id") == [f"{n}.0" for n in range(1, 501)]


@pytest.mark.parametrize("code", [errno.EBADF, errno.ENOLCK])
def test_a_lock_that_fails_as_on_nfs_names_the_cause(tmp_path, code):
    with mock.patch("fcntl.flock", side_effect=OSError(code, "no lock")):
        result = cli("import", save(tmp_path / "ads", finished(9, 1)), "--state-dir", tmp_path)
    assert (result.code, "NFS" in result.err) == (1, True)
