"""Hourly and daily sums in a real InfluxDB must equal its runs and jobs, whatever has happened to the ledger."""

import json
import re
import shutil
import subprocess
import time
from urllib.parse import unquote_plus

import pytest

from condormeter.ledger.opening import UNBROKEN_SINCE, open_ledger
from dev.daemon import COMMAND
from dev.made_up import DAY, T0, epoch, event, finished, save
from dev.servers import Influx
from dev.stand_in import StandInPool
from tests.helpers import cli, copy_ledger, make_recheck_due, pick, report, succeed
from tests.webserver import webserver

JOBS, WALL_SECONDS = 1000, 600


class Site:
    def __init__(self, directory, influx, database):
        self.directory, self.influx, self.database = directory, influx, database
        self.state_dir = directory / "state"

    def options(self, url=None, bucket=None):
        place = "--state-dir", self.state_dir
        return *place, "--influx-url", url or self.influx.url, "--influx-bucket", bucket or self.database

    def history(self, first, last):
        ads = (finished(WALL_SECONDS, 300, n, T0 + n * 60, Owner=f"user{n % 3}") for n in range(first, last + 1))
        return save(self.directory / f"history-{first}-{last}", *ads)

    def take(self, first, last, url=None):
        return cli("import", self.history(first, last), *self.options(url))

    def totals(self, database=None):
        """Jobs and core-seconds, by single points, hours and days."""
        names = ("condor_job", "condor_usage_hourly", "condor_usage_daily")
        query = "SELECT sum(jobs) AS jobs, sum(core_seconds) AS seconds FROM {}"
        rows = [row for name in names for row in self.influx.query(database or self.database, query.format(name))]
        return [(row["jobs"], round(row["seconds"])) for row in rows]

    def assert_whole(self, jobs=JOBS, database=None):
        assert self.totals(database) == [(jobs, jobs * WALL_SECONDS)] * 3
        (runs,) = self.influx.query(database or self.database, "SELECT sum(core_seconds) FROM condor_run")
        assert runs["sum"] == jobs * WALL_SECONDS


@pytest.fixture
def site(tmp_path, influx, database):
    return Site(tmp_path, influx, database)


def copy_the_file(state_dir, backup):
    backup.mkdir()
    shutil.copy(state_dir / "ledger.sqlite3", backup)


@pytest.mark.parametrize("back_up", [copy_ledger, copy_the_file, shutil.copytree])
def test_a_restored_ledger_lowers_no_sum(site, tmp_path, back_up):
    site.take(1, 100)
    back_up(site.state_dir, tmp_path / "backup")
    site.take(101, JOBS)
    shutil.copytree(tmp_path / "backup", site.state_dir, dirs_exist_ok=True)
    assert site.take(851, JOBS).code == 0
    site.assert_whole()
    assert len(report("jobs", "--state-dir", site.state_dir)) == JOBS


def test_a_lost_ledger_catches_up_and_refills_another_bucket(site, influx):
    site.take(1, 100)
    shutil.rmtree(site.state_dir)
    site.take(1, JOBS)
    site.assert_whole()
    succeed("resend", *site.options(bucket=influx.create("refilled")))
    site.assert_whole(database="refilled")


def test_a_lost_ledger_does_not_double_runs_that_history_has_only_as_totals(site, influx, database):
    totals = {"RemoteWallClockTime": 700.0, "CumulativeRemoteUserCpu": 350.0, "NumShadowStarts": 3, "JobStartDate": T0}
    last = finished(100, 50, start=T0 + 2000, **totals)
    evicted = {"JobStartDate": T0, "VacateReasonCode": 1004}
    earlier = [
        epoch(200, 100, NumShadowStarts=1, **evicted),
        epoch(400, 200, start=T0 + 1000, NumShadowStarts=2, RemoteWallClockTime=200.0, **evicted),
    ]
    succeed("import", save(site.directory / "all", *earlier, last), *site.options())
    shutil.rmtree(site.state_dir)
    succeed("import", save(site.directory / "history", last), *site.options())
    assert site.totals() == [(1, 700)] * 3
    runs = influx.query(database, "SELECT wall_seconds, outcome FROM condor_run WHERE attempts > 0")
    assert pick(runs, "wall_seconds", "outcome") == [(200, "evicted"), (400, "evicted"), (100, "completed")]


def test_imports_and_a_resend_side_by_side(site):
    site.take(1, 10)

    def slowly(request):
        time.sleep(0.3 * bool(request.body))
        return request.forward(site.influx.url)

    with webserver(slowly) as (url, _):
        commands = [["import", site.history(11, 500)], ["import", site.history(501, JOBS)], ["resend"]]
        processes = [
            subprocess.Popen([*COMMAND, *command, *site.options(url)], stderr=subprocess.PIPE, text=True)
            for command in commands
        ]
        messages = "".join(process.communicate()[1] for process in processes)
    assert ([process.returncode for process in processes], "daemon" in messages) == ([0, 0, 0], False), messages
    site.assert_whole()


FILE_LIMIT = b'{"results":[{"statement_id":0,"error":"Query would exceed file limit of 432 parquet files"}]}'


def fail_inside_a_200():
    return 200, {}, FILE_LIMIT


def time_out():
    time.sleep(3)
    return 504, {}, b""


@pytest.mark.parametrize("fail", [fail_inside_a_200, time_out])
def test_a_failing_query_holds_back_sums_and_nothing_else(site, monkeypatch, fail):
    site.take(1, 900)
    shutil.rmtree(site.state_dir)
    monkeypatch.setenv("CONDORMETER_INFLUX_TIMEOUT_SECONDS", "2.5")
    with webserver(lambda request: fail() if "/query" in request.path else request.forward(site.influx.url)) as (
        url,
        _,
    ):
        result = site.take(851, JOBS, url)
    assert (result.code, "runs and jobs were sent, but hourly and daily sums" in result.err) == (1, True)
    assert [jobs for jobs, _ in site.totals()] == [JOBS, 900, 900]
    monkeypatch.delenv("CONDORMETER_INFLUX_TIMEOUT_SECONDS")
    site.take(JOBS, JOBS)
    site.assert_whole()


def test_a_server_that_refuses_long_queries_is_read_in_pieces(site):
    site.take(1, 900)
    shutil.rmtree(site.state_dir)

    def answer(request):
        """As InfluxDB 3 Core does, it counts only the stretches that have data."""
        if span := re.search(r"time >= (\d+) AND time < (\d+)", unquote_plus(request.path)):
            first, stop = (int(group) // 10**9 for group in span.groups())
            if min(stop, T0 + 5 * DAY) - max(first, T0 - 5 * DAY) > 3 * DAY:
                return fail_inside_a_200()
        return request.forward(site.influx.url)

    with webserver(answer) as (url, _):
        assert site.take(851, JOBS, url).code == 0
    site.assert_whole()


def test_a_token_that_may_not_read_lowers_no_sum_and_says_so(tmp_path, monkeypatch):
    with Influx(tmp_path / "influx", "auth-enabled = true") as influx:
        influx.query("", "CREATE USER admin WITH PASSWORD 'a' WITH ALL PRIVILEGES")
        influx.credentials = "admin:a"
        site = Site(tmp_path, influx, influx.create("b"))
        influx.query("", "CREATE USER writer WITH PASSWORD 'w'; GRANT WRITE ON b TO writer")
        monkeypatch.setenv("CONDORMETER_INFLUX_TOKEN", "writer:w")
        assert "resend --trust-ledger" in site.take(1, 900).err
        succeed("resend", "--trust-ledger", *site.options())
        site.assert_whole(900)

        shutil.rmtree(site.state_dir)
        assert "Incomplete: hourly and daily sums that begin before" in site.take(851, JOBS).err
        assert cli("resend", *site.options()).code == 3
        assert [jobs for jobs, _ in site.totals()] == [JOBS, 900, 900]
        assert "are incomplete in InfluxDB" in cli("check", "--no-pool", *site.options()).out
        with StandInPool() as pool, pool.daemon(site.state_dir, influx={"url": influx.url, "bucket": "b"}) as daemon:
            daemon.run_once()
            assert list(daemon.faults.warnings) == ["sums in InfluxDB"]
        assert influx.query("b", "SELECT withheld_sums FROM condormeter_health")[0]["withheld_sums"] > 0

        influx.query("", "GRANT ALL ON b TO writer")
        site.take(JOBS, JOBS)
        site.assert_whole()
        assert "incomplete" not in succeed("check", "--no-pool", *site.options()).out


def test_a_sum_that_changes_while_it_is_on_its_way_is_sent_again(site):
    late = [site.history(11, 20)]

    def answer(request):
        if request.body and request.lines[0].startswith("condor_usage") and late:
            subprocess.run([*COMMAND, "import", late.pop(), "--state-dir", site.state_dir], check=True)
        return request.forward(site.influx.url)

    with webserver(answer) as (url, _):
        site.take(1, 10, url)
    site.take(1, 10)
    site.assert_whole(20)


def job(cluster, start=T0, **attributes):
    return finished(WALL_SECONDS, 300, cluster, start, QDate=start, **attributes)


def take(site, *ads):
    succeed("import", save(site.directory / "ads", *ads), *site.options())


def test_a_restored_ledger_that_lacks_a_later_tag_doubles_nothing(site, tmp_path, monkeypatch):
    ads = [job(n, ProjectName="p") for n in range(1, 5)]
    take(site, *ads[:3])
    copy_ledger(site.state_dir, tmp_path / "backup")
    monkeypatch.setenv("CONDORMETER_ATTRIBUTES_TAGS", '{"project": "ProjectName"}')
    take(site, *ads[:3])
    shutil.rmtree(site.state_dir)
    shutil.copytree(tmp_path / "backup", site.state_dir)
    take(site, ads[3])
    site.assert_whole(4)


@pytest.mark.parametrize(
    "ads",
    [
        pytest.param([job(2), job(2, T0 + DAY, Owner="bob")], id="one id for two jobs"),
        pytest.param([job(1, Owner="none"), job(2, Owner="none")], id="an owner named none"),
        pytest.param([job(1, AcctGroup="none"), job(2)], id="a group named none"),
    ],
)
def test_points_that_are_read_back_find_their_jobs(site, ads):
    take(site, *ads)
    shutil.rmtree(site.state_dir)
    take(site, job(9, T0 + 3 * DAY))
    site.assert_whole(3)
    take(site, *ads)
    site.assert_whole(3)


def test_a_lost_ledger_with_another_pool_tag_doubles_nothing(site, monkeypatch):
    monkeypatch.setenv("CONDORMETER_POOL_NAME", "old name")
    site.take(1, 600)
    shutil.rmtree(site.state_dir)
    monkeypatch.setenv("CONDORMETER_POOL_NAME", "new")
    site.take(401, JOBS)
    site.assert_whole()


def test_another_pools_schedd_of_the_same_name_is_left_alone(site, monkeypatch):
    for name, first, last in (("north", 1, 400), ("south", 401, JOBS)):
        monkeypatch.setenv("CONDORMETER_POOL_NAME", name)
        site.state_dir = site.directory / name
        site.take(first, last)
    site.assert_whole()
    assert len(report("jobs", "--state-dir", site.state_dir)) == 600


@pytest.mark.parametrize("logs_come_first", [True, False])
def test_logs_without_a_schedd_are_not_doubled_after_a_lost_ledger(site, logs_come_first):
    times = [
        (n, code, T0 + age) for n in range(1, 21) for code, age in ((0, 0), (1, n * 60), (5, n * 60 + WALL_SECONDS))
    ]
    (log := site.directory / "log").write_text("".join(event(code, time, n) for n, code, time in times))
    for path in [log, site.history(1, 20)][:: 1 if logs_come_first else -1]:
        shutil.rmtree(site.state_dir, ignore_errors=True)
        succeed("import", path, *site.options())
    site.assert_whole(20)


def test_a_lost_ledger_doubles_nothing_of_a_renamed_schedd(site):
    site.take(1, 20)
    shutil.rmtree(site.state_dir)
    with StandInPool("renamed") as pool:
        pool.time = T0 + DAY
        pool.schedds["renamed"].retire(
            *(finished(WALL_SECONDS, 300, n, T0 + n * 60, Owner=f"user{n % 3}") for n in range(11, 31))
        )
        with pool.daemon(site.state_dir, influx={"url": site.influx.url, "bucket": site.database}) as daemon:
            daemon.run_once()
    site.assert_whole(30)


def test_a_change_of_permissions_is_no_restore(site):
    def unbroken_since():
        with open_ledger(site.state_dir) as ledger:
            return UNBROKEN_SINCE.get(ledger)

    site.take(1, 10)
    before = unbroken_since()
    subprocess.run(["chmod", "-R", "g+rwX", site.state_dir], check=True)
    assert unbroken_since() == before
    subprocess.run(["cp", "-a", site.state_dir, site.directory / "backup"], check=True)
    site.take(11, 20)
    subprocess.run(["cp", "-aT", site.directory / "backup", site.state_dir], check=True)
    assert unbroken_since() > before


@pytest.mark.parametrize("old_values", ["attempts=0i,end_time=0i,core_seconds=0", "wall_seconds=7,core_seconds=7"])
def test_an_overwritten_value_that_comes_back_is_mended_within_a_day(site, influx, database, old_values):
    site.take(1, JOBS)
    (point,) = influx.query(database, "SELECT attempts FROM condor_run WHERE job_id = '5.0' GROUP BY *")
    tags = ",".join(f"{name}={value}" for name, value in point.items() if name not in ("time", "attempts"))
    influx.write(database, f"condor_run,{tags} {old_values} {point['time']}")
    site.take(1, 1)
    assert influx.query(database, "SELECT sum(core_seconds) FROM condor_run")[0]["sum"] < JOBS * WALL_SECONDS
    make_recheck_due(site.state_dir)
    site.take(1, 1)
    site.assert_whole()


def test_a_point_that_is_read_back_twice_is_not_erased(site):
    site.take(1, 100)
    shutil.rmtree(site.state_dir)

    def twice(request):
        status, headers, body = request.forward(site.influx.url)
        if "SELECT *" in unquote_plus(request.path):
            answer = json.loads(body)
            for series in answer["results"][0]["series"]:
                series["values"] *= 2
            body = json.dumps(answer).encode()
        return status, headers, body

    with webserver(twice) as (url, _):
        assert site.take(101, JOBS, url).code == 0
    site.assert_whole()
