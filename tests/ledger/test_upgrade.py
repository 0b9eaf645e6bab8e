"""Opening a ledger: side by side, without the right to write, and from an older format under faults."""

import gzip
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import classad2
import pytest

from condormeter.ledger.directory import explain
from condormeter.ledger.opening import open_ledger
from condormeter.ledger.upgrade import is_current
from dev.daemon import COMMAND, RELEASES, environment, unpack_release
from dev.made_up import DAY, HOUR, T0, finished, job, save
from dev.pool import AP1, el9_sqlite_variables
from dev.stand_in import StandInPool
from tests.helpers import ROOT, cli, need_root, pick, report, succeed
from tests.webserver import webserver

FORMAT_1 = ROOT / "tests/compat/format1"


@pytest.fixture
def old(tmp_path):
    (state_dir := tmp_path / "old").mkdir()
    (state_dir / "ledger.sqlite3").write_bytes(gzip.decompress((FORMAT_1 / "ledger.sqlite3.gz").read_bytes()))
    return state_dir


def contents(state_dir):
    """All but its state, which tells when the file was first seen."""
    with closing(sqlite3.connect(state_dir / "ledger.sqlite3")) as ledger:
        return sorted(line for line in ledger.iterdump() if 'INTO "ledger_state"' not in line)


@pytest.fixture
def upgraded(old, tmp_path):
    succeed("upgrade", "--state-dir", shutil.copytree(old, tmp_path / "undisturbed"))
    return contents(tmp_path / "undisturbed")


def open_side_by_side(state_dir):
    barrier = threading.Barrier(6)

    def open_it(_):
        barrier.wait()
        with open_ledger(state_dir) as ledger:
            return is_current(ledger)

    with ThreadPoolExecutor(6) as threads:
        return list(threads.map(open_it, range(6)))


def test_first_openers_do_not_collide(tmp_path):
    assert open_side_by_side(tmp_path / "new") == [True] * 6


def test_upgrades_do_not_collide(old, upgraded):
    assert open_side_by_side(old) == [True] * 6
    succeed("upgrade", "--state-dir", old)
    assert contents(old) == upgraded


@pytest.mark.parametrize("release", sorted(FORMAT_1.parent.glob("format*")), ids=lambda folder: folder.name)
def test_a_migrated_ledger_has_the_tables_of_the_schema_file(release, tmp_path):
    (tmp_path / "ledger.sqlite3").write_bytes(gzip.decompress((release / "ledger.sqlite3.gz").read_bytes()))

    def shape(state_dir):
        columns = "SELECT m.name, c.name FROM sqlite_master AS m, pragma_table_info(m.name) AS c WHERE m.type = 'table'"
        with open_ledger(state_dir) as ledger:
            return set(ledger.rows(columns) + ledger.rows("SELECT tbl_name, name FROM sqlite_master WHERE sql NOTNULL"))

    assert shape(tmp_path) == shape(tmp_path / "new")


KILLED_UPGRADE = """
import itertools, os, signal, sys
from pathlib import Path
from condormeter.ledger.database import Ledger
from condormeter.ledger.upgrade import upgrade

commits = itertools.count(1)
ledger = Ledger(Path(sys.argv[1]), "rw")
def trace(sql):
    if sql == "COMMIT" and next(commits) == 4:
        os.kill(os.getpid(), signal.SIGKILL)
ledger.sql.set_trace_callback(trace)
upgrade(ledger, lambda *_: None)
"""


def test_an_upgrade_goes_on_after_a_kill_at_each_of_its_steps(old, upgraded):
    codes = []
    while 0 not in codes and len(codes) < 30:
        codes.append(subprocess.run([sys.executable, "-c", KILLED_UPGRADE, old], check=False).returncode)
        assert len(report("runs", "--state-dir", old)) > 30, "a half upgraded ledger can be read"
    assert (set(codes), len(codes) > 3) == ({-signal.SIGKILL, 0}, True)
    succeed("upgrade", "--state-dir", old)
    assert contents(old) == upgraded


def test_an_upgrade_goes_on_after_the_disk_was_full_at_any_point(old, upgraded, tmp_path):
    need_root()
    (disk := tmp_path / "disk").mkdir()
    size_kib, messages = (old / "ledger.sqlite3").stat().st_size // 1024 + 16, []
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size_kib}k", "tmpfs", disk], check=True)
    try:
        shutil.copy(old / "ledger.sqlite3", disk)
        while (result := cli("upgrade", "--state-dir", disk)).code and len(messages) < 100:
            messages.append(result.err)
            subprocess.run(["mount", "-o", f"remount,size={size_kib + 32 * len(messages)}k", disk], check=True)
        assert contents(disk) == upgraded
    finally:
        subprocess.run(["umount", disk], check=True)
    assert len(messages) > 5
    assert [message for message in messages if "is full: free some space" not in message] == []


def test_an_upgrade_shows_its_progress(old):
    steps = []
    with open_ledger(old, lambda *step: steps.append(step)):
        assert {name for name, done, total in steps if done == total} >= {
            "moving runs",
            "moving jobs",
        }


def test_a_firing_alert_is_neither_repeated_nor_forgotten(old):
    settings = json.loads((FORMAT_1 / "how.json").read_text())["settings"]
    ads = list(classad2.parseAds(gzip.decompress((FORMAT_1 / "queue.ads.gz").read_bytes()).decode()))
    with StandInPool(AP1) as pool, webserver() as (url, requests):
        pool.time = ads[0]["ServerTime"] + 60
        for ad in ads:  # These jobs were made to look as if they had run since before their submission.
            submit_time = ad["JobCurrentStartDate"]
            pool.schedds[AP1].put(dict(ad) | job(ad["ClusterId"], ad["ProcId"], AP1, QDate=submit_time))
        alerts = {name[7:]: value for name, value in settings.items() if name.startswith("alerts_")}
        alerts |= {"notify_urls": [url.replace("http", "json")], "resolve_seconds": 0}
        for running_jobs in (5, 0):
            with pool.daemon(old, alerts=alerts, condor={"cpu_update_seconds": 10**9}) as daemon:
                daemon.run_once()
            assert len(report("running", "--state-dir", old, "--schedd", AP1)) == running_jobs
            assert [json.loads(request.body)["title"][:8] for request in requests] == (
                [] if running_jobs else ["RESOLVED"]
            )
            pool.schedds[AP1].queue.clear()


@pytest.mark.parametrize("is_old", [False, True])
def test_a_user_who_may_only_read_gets_reports_while_no_daemon_runs(old, is_old):
    need_root()
    if not is_old:
        succeed("upgrade", "--state-dir", old)
    expected = report("usage", "--state-dir", old)
    with tempfile.TemporaryDirectory() as directory:
        shutil.copy(old / "ledger.sqlite3", directory)
        Path(directory).chmod(0o755)
        os.setresuid(65534, 65534, 0)
        try:
            rows, refusal = report("usage", "--state-dir", directory), cli("upgrade", "--state-dir", directory)
        finally:
            os.setresuid(0, 0, 0)
    assert rows == expected
    assert (refusal.code, "ermission" in refusal.err, "space" in refusal.err) == (1, True, False)


def test_an_error_in_sql_blames_neither_the_disk_nor_permissions(tmp_path):
    with pytest.raises(sqlite3.Error) as caught, closing(sqlite3.connect(":memory:")) as database:
        database.execute("SELECT HAVING")
    assert explain(caught.value, tmp_path).endswith(f"on SQLite {sqlite3.sqlite_version}; please report it")


ALL_WITH_SQL = (
    "compat reports web/test_api.py web/test_access.py ledger/test_ledger.py ledger/test_sums.py test_cases.py"
)


@pytest.mark.parametrize("chosen", ["compat test_manual.py", pytest.param(ALL_WITH_SQL, marks=pytest.mark.slow)])
def test_the_offline_tests_pass_on_the_sqlite_of_el9(tmp_path, chosen):
    need_root()
    variables = os.environ | el9_sqlite_variables()
    version = subprocess.check_output(
        [sys.executable, "-c", "import sqlite3; print(sqlite3.sqlite_version)"], env=variables
    )
    assert version == b"3.34.1\n"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        f"--basetemp={tmp_path}",
        *(f"tests/{name}" for name in chosen.split()),
    ]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout


def test_an_upgrade_joins_the_spellings_of_a_group_and_keeps_the_history_cursors(tmp_path):
    packed = (ROOT / "tests/compat/format2/ledger.sqlite3.gz").read_bytes()
    (tmp_path / "ledger.sqlite3").write_bytes(gzip.decompress(packed))
    cursor = [["ap#12.3#1767225600", 1767226000], ["a#b#7.0", 1767225900]]
    with closing(sqlite3.connect(tmp_path / "ledger.sqlite3")) as ledger, ledger:
        for table in ("runs", "jobs"):
            ledger.execute(f"""UPDATE {table} SET "group" = iif(owner = 'bob', 'Chem', 'chem')""")
        ledger.execute("INSERT INTO state VALUES (?, ?)", (f"cursor:history:{AP1}", json.dumps(cursor)))
        (jobs,) = ledger.execute("SELECT count(*) FROM jobs WHERE NOT superseded").fetchone()
    succeed("upgrade", "--state-dir", tmp_path)
    assert pick(report("jobs", "--unfinished", "--state-dir", tmp_path), "group") == ["chem"] * jobs
    with open_ledger(tmp_path) as ledger:
        assert json.loads(ledger.value("SELECT history_cursor FROM schedds WHERE name = ?", AP1)) == [
            [12, 3, 1767226000],
            [7, 0, 1767225900],
        ]


PRUNE_BY_A_RELEASE = """
import sys
from pathlib import Path
from condormeter.ledger.opening import open_ledger
from condormeter.ledger.retention import prune

with open_ledger(Path(sys.argv[1])) as ledger:
    assert prune(ledger, int(sys.argv[2]), []) == 3
"""


def test_the_sums_of_periods_that_1_1_0_has_pruned_stay_whole(tmp_path, influx, database):
    variables = environment() | {"PYTHONPATH": str(unpack_release(tmp_path / "1.1.0", RELEASES[1]))}
    history = save(tmp_path / "history", *(finished(HOUR, 60, day + 1, T0 + day * DAY + 1800) for day in range(6)))
    subprocess.run([*COMMAND, "import", history, "--state-dir", tmp_path], env=variables, check=True)
    subprocess.run([sys.executable, "-c", PRUNE_BY_A_RELEASE, tmp_path, str(T0 + 3 * DAY)], env=variables, check=True)
    succeed("resend", "--state-dir", tmp_path, "--influx-url", influx.url, "--influx-bucket", database)
    assert len(report("jobs", "--state-dir", tmp_path)) == 3
    for name, seconds in (("hourly", [1800] * 12), ("daily", [HOUR] * 6)):
        rows = influx.query(database, f"SELECT core_seconds, jobs FROM condor_usage_{name}")
        assert (pick(rows, "core_seconds"), sum(pick(rows, "jobs"))) == (seconds, 6)
