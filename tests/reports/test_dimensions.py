"""`project`, `site` and a site's own attributes, in reports, bills and exports."""

import duckdb
import pytest

from condormeter.reports.questions import NAMES
from dev.made_up import DAY, HOUR, T0, finished, running, save
from dev.stand_in import StandInPool
from tests.helpers import cli, pick, report, succeed

JANUARY = "--since", "2026-01", "--until", "2026-02"
PRICES = """
[[prices]]
since = 2025-01-01
core_hour = 1
[[prices]]
since = 2025-01-01
where = { site = "cloud" }
core_hour = 10
"""


@pytest.fixture
def history(tmp_path):
    """Each job's hours are a power of two, so a sum tells which jobs are in it."""
    places = [("atlas", "cloud"), ("atlas", "home"), ("cms", "cloud"), (None, None)]
    ads = [
        finished(2**n * HOUR, 60, n + 1, T0 + DAY, ProjectName=project, MachineAttrGLIDEIN_Site0=site, Era="run3")
        for n, (project, site) in enumerate(places)
    ]
    edges = [finished(60, 60, 10 + n, T0 + days * DAY, Owner="other") for n, days in enumerate((-1, 32))]
    return save(tmp_path / "history", *ads, *edges)


@pytest.fixture(params=["files", "ledger"])
def source(request, history, tmp_path):
    if request.param == "files":
        return "--from", history, *JANUARY
    succeed("import", history, "--state-dir", tmp_path)
    return "--state-dir", tmp_path, *JANUARY


def test_reports_group_and_narrow_by_them(source):
    assert dict(pick(report("usage", "--by", "project", *source), "project", "core_hours")) == {
        "atlas": 1 + 2,
        "cms": 4,
        None: 8,
    }
    for conditions, hours in ((["site=cloud"], 1 + 4), (["site=cloud", "PROJECT=atlas"], 1), (["project="], 8)):
        flags = [f"--where={condition}" for condition in conditions]
        assert pick(report("usage", *flags, *source), "core_hours") == [hours]
        assert sum(pick(report("runs", *flags, *source), "wall_seconds")) == hours * HOUR
    assert pick(report("efficiency", "--by", "site", "--where", "project=cms", *source), "site", "runs") == [
        ("cloud", 1)
    ]


@pytest.mark.parametrize("name", sorted({*NAMES} - {"job", "alerts"}))
def test_every_report_names_a_condition_that_makes_no_sense(name, history):
    for condition, message in (("colour=red", "choose from"), ("atlas", "KEY=VALUE")):
        result = cli("report", name, "--from", history, "--where", condition)
        assert (result.code, message in result.err) == (1, True)


def test_a_projects_statement_has_each_sites_price(source, tmp_path):
    (config := tmp_path / "c.toml").write_text(PRICES)
    flags = "--where", "project=atlas", "--config", config, *source
    charges = report("usage", "--section", "charges", *flags)
    assert pick(charges, "site", "quantity", "price", "cost") == [("cloud", 1, 10, 10), ("home", 2, 1, 2)]
    assert "Statement for project atlas, January 2026\n\nTotal: 12.00." in succeed("report", "usage", *flags).out


def test_exports_and_influxdb_have_them(history, tmp_path, influx, database, monkeypatch):
    monkeypatch.setenv("CONDORMETER_APEL_DEFAULT_BENCHMARK", "10")
    succeed("import", history, "--state-dir", tmp_path, "--influx-url", influx.url, "--influx-bucket", database)
    assert pick(
        influx.query(database, "SELECT wall_seconds FROM condor_run WHERE project = 'cms'"), "wall_seconds"
    ) == [4 * HOUR]
    assert not {"project", "site"} & set(pick(influx.query(database, "SHOW TAG KEYS FROM condor_run"), "tagKey"))
    succeed("export", "parquet", tmp_path / "out", "--state-dir", tmp_path)
    query = f"SELECT sum(wall_seconds) FROM '{tmp_path}/out/runs/*/*.parquet' WHERE site = 'cloud'"
    assert duckdb.sql(query).fetchall() == [((1 + 4) * HOUR,)]
    apel = "export", "apel", tmp_path / "apel", "--site", "S", "--month", "2026-01", "--state-dir", tmp_path
    assert "Jobs reported: 2." in succeed(*apel, "--where", "project=atlas").err


def test_a_sites_entry_replaces_ours_and_its_type_is_the_declared_one(history, monkeypatch):
    monkeypatch.setenv("CONDORMETER_ATTRIBUTES_TEXT_FIELDS", '{"project": "Era", "site": "", "beam_time": "Era"}')
    monkeypatch.setenv("CONDORMETER_ATTRIBUTES_NUMBER_FIELDS", '{"set_up_time": "86400"}')
    (row,) = report("runs", "--from", history, "--top", 1, *JANUARY)
    assert (row["project"], row["beam_time"], row["set_up_time"], "site" in row) == ("run3", "run3", 86_400, False)
    assert "86,400" in succeed("report", "runs", "--from", history, "--sort", "set_up_time").out


def test_a_project_does_not_make_polls_fetch_whole_ads(tmp_path):
    with StandInPool() as pool, pool.daemon(tmp_path) as daemon:
        for age in (1000, 1400):
            pool.time, usage = T0 + age, {"RemoteUserCpu": age / 2, "RemoteSysCpu": 0.0, "StatsLifetimeStarter": age}
            pool.schedds["ap"].put(running(0, ProjectName=f"at {age}", JobStartDate=T0, **usage))
            daemon.poll_all(is_last=False)
    assert pick(report("running", "--state-dir", tmp_path), "cpu_seconds", "project") == [(700, "at 1000")]


def test_a_price_is_for_the_project_as_it_is_spelt(tmp_path):
    (config := tmp_path / "c.toml").write_text(PRICES.replace('site = "cloud"', 'project = "atlas"'))
    ads = [finished(HOUR, 60, n + 1, ProjectName=name) for n, name in enumerate(("atlas", "Atlas"))]
    rows = report("usage", "--by", "project", "--config", config, "--from", save(tmp_path / "ads", *ads))
    assert dict(pick(rows, "project", "cost")) == {"atlas": 10, "Atlas": 1}


def test_numbers_and_absent_tags_can_be_chosen(history, monkeypatch):
    monkeypatch.setenv("CONDORMETER_ATTRIBUTES_NUMBER_FIELDS", '{"cluster_id": "ClusterId"}')
    monkeypatch.setenv("CONDORMETER_ATTRIBUTES_TAGS", '{"lab": "ProjectName"}')
    for condition, hours in (("cluster_id=3", 4), ("lab=", 8)):
        assert pick(report("usage", "--where", condition, "--from", history, *JANUARY), "core_hours") == [hours]


def test_no_site_gets_advice_that_would_harm_the_batchs_other_runs(tmp_path):
    size = {"RequestCpus": 4, "JobBatchName": "mixed"}
    ads = [
        finished(2 * HOUR, cores * (2 * HOUR - 60), cores, proc=proc, MachineAttrGLIDEIN_Site0=site, **size)
        for site, cores in (("light", 1), ("heavy", 4))
        for proc in range(10)
    ]
    for choice in (["--by", "site"], ["--where", "site=light"]):
        rows = report("efficiency", *choice, "--from", save(tmp_path / "ads", *ads))
        assert set(pick(rows, "suggested_cores")) == {4}


def test_a_sites_black_hole_is_found_within_it_and_dated_by_its_own_failures(tmp_path):
    def batch(cluster, start, fails_on):
        for proc, host in enumerate("abc" * 20):
            place = {"LastRemoteHost": f"slot1@{host}", "MachineAttrGLIDEIN_Site0": host.upper()}
            yield finished(60, 50, cluster, start + proc, proc=proc, ExitCode=int(host in fails_on), **place)

    history = save(tmp_path / "ads", *batch(1, T0, "abc"), *batch(2, T0 + DAY, "c"))
    (row,) = report("hosts", "--where", "site=C", "--from", history)
    assert (row["host"], row["verdict"], row["fault_start_time"]) == ("c", "black_hole", "2026-01-02T00:00:02Z")


def test_a_dag_and_a_replay_are_split_too(tmp_path):
    dag = {"DAGManNodesLog": "/flow.dag.nodes.log", "DAGManJobId": 1}
    ads = [
        finished(HOUR, 60, n + 2, DAGNodeName=f"step_{n}", MachineAttrGLIDEIN_Site0=site, **dag)
        for n, site in enumerate("aab")
    ]
    flags = "--by", "site", "--from", save(tmp_path / "ads", *ads)
    assert pick(report("dag", *flags), "site", "job_type", "nodes") == [("a", "step", 2), ("b", "step", 1)]
    assert set(pick(report("whatif", "--machines", "1x1", *flags), "site", "runs")) == {("a", 2), ("b", 1)}
