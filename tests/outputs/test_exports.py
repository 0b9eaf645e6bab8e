"""APEL's messages, Parquet files, and several ledgers as one."""

import subprocess

import duckdb
import pytest
from pytest import approx

from benchmarks.large_ledger import DAY_RUNS, fill
from condormeter.ledger.opening import open_ledger
from condormeter.ledger.retention import prune
from condormeter.text import iso_time
from dev.daemon import COMMAND
from dev.made_up import DAY, HOUR, T0, epoch, finished, save
from dev.servers import wait_until
from tests.helpers import cli, pick, report, succeed


def restarted(cluster=1):
    common = {"JobStartDate": T0, "RequestCpus": 4, "AcctGroup": "atlas.prod"}
    first = epoch(HOUR, 10_000, cluster, VacateReasonCode=1019, NumShadowStarts=1, MachineAttrHS06PerSlot0=10, **common)
    common |= {"NumShadowStarts": 2, "RemoteWallClockTime": 4.0 * HOUR, "MachineAttrHS06PerSlot0": 20}
    return [first, finished(3 * HOUR, 40_000, cluster, T0 + 2 * HOUR, ResidentSetSize=5000, **common)]


def messages(directory):
    """Each record, with its message's header. The sync message comes last."""
    for path in sorted(directory.iterdir()):
        header, _, body = path.read_text().partition("\n")
        for record in body.split("%%")[:-1]:
            yield {"header": header} | dict(line.split(": ", 1) for line in record.strip().splitlines())


def test_apel(tmp_path, monkeypatch):
    monkeypatch.setenv("CONDORMETER_APEL_VOS", '{"atlas": "atlas"}')
    ads = [*restarted(), finished(60, 50, 2), finished(60, 0, 3, RemoteUserCpu=None)]
    ads += [finished(0, 1, 6, Owner="x%%\nSite: other")]
    ads += [finished(2 * DAY, 5, 4, T0 + 30 * DAY), finished(60, 0, 5, JobUniverse=7)]
    export = "export", "apel", "--site", "S", "--month", "2026-01", "--from", save(tmp_path / "ads.json", *ads)
    (tmp_path / "job").mkdir()
    (tmp_path / "job/S_2026-01_job_00007.txt").write_text("from an earlier, longer export\nSite: S\n%%\n")
    for kind in ("job", "job", "summary"):
        result = cli(*export, "--kind", kind, tmp_path / kind)
        assert (result.code, "Job 3.0 on ap is left out: its CPU time is unknown" in result.err) == (3, True)
        assert "Job 2.0 on ap is left out: its benchmark" in result.err
    hostile, job, _ = messages(tmp_path / "job")
    assert hostile["Site"] == "S"
    keys = ("WallDuration", "CpuDuration", "Processors", "ServiceLevel", "StartTime", "EndTime", "MemoryReal")
    assert [float(job[key]) for key in keys] == [4 * HOUR, 50_000, 4, (10 + 3 * 20) / 4, T0, T0 + 5 * HOUR, 5000]
    _, summary, sync = messages(tmp_path / "summary")
    assert pick([summary], "VO", "NormalisedWallDuration", "NormalisedCpuDuration", "NumberOfJobs") == [
        ("atlas", str(HOUR * 10 + 3 * HOUR * 20), str(10_000 * 10 + 40_000 * 20), "1")
    ]
    assert pick([summary], "NodeCount", "Processors") == [("1", "4")]
    assert pick([sync], "header", "SubmitHost", "NumberOfJobs") == [("APEL-sync-message: v0.1", "ap", "2")]


def test_a_month_that_is_partly_pruned_is_not_exported(tmp_path):
    ads = [finished(60, 50, n, T0 + 20 * n * DAY, MachineAttrHS06PerSlot0=10) for n in range(1, 4)]
    succeed("import", save(tmp_path / "ads", *ads), "--state-dir", tmp_path)
    with open_ledger(tmp_path) as ledger:
        assert prune(ledger, T0 + 45 * DAY, []) == 2
    export = "export", "apel", "--site", "S", "--state-dir", tmp_path, tmp_path / "out", "--month"
    result = cli(*export, "2026-02")
    assert (result.code, "with smaller ones" in result.err, (tmp_path / "out").exists()) == (1, True, False)
    succeed(*export, "2026-03")


@pytest.mark.parametrize("month", ["2026-13", "November", "2026-01-05", "2199-01"])
def test_a_malformed_month_is_named_before_anything_is_written(tmp_path, month):
    result = cli("export", "apel", "--site", "S", "--month", month, tmp_path / "out")
    assert (result.code, f"--month {month}:" in result.err, list(tmp_path.iterdir())) == (1, True, [])


def test_parquet_has_the_reports_rows_and_rewrites_only_changed_months(tmp_path, monkeypatch):
    monkeypatch.setenv("CONDORMETER_STATE_DIR", str(tmp_path))
    monkeypatch.setenv("CONDORMETER_ATTRIBUTES_NUMBER_FIELDS", '{"cause": "Events"}')
    out, (first, second) = tmp_path / "out", restarted()

    def export(*ads):
        succeed("import", save(tmp_path / "ads", *ads))
        before = {path: path.stat().st_ino for path in out.rglob("*.parquet")}
        succeed("export", "parquet", out)
        return sorted(
            str(path.parent.relative_to(out))
            for path in out.rglob("*.parquet")
            if path.stat().st_ino != before.get(path)
        )

    assert len(export(second, finished(60, 5, 2, T0 + 40 * DAY, Events=7))) == 4
    assert export(second) == []
    assert export(first) == ["jobs/month=2026-01", "runs/month=2026-01"]
    for name in ("runs", "jobs"):
        table = duckdb.sql(f"SELECT * EXCLUDE month FROM '{out}/{name}/*/*.parquet' ORDER BY end_time").to_arrow_table()
        rows = [
            {key: iso_time(value.timestamp()) if key.endswith("_time") else value for key, value in row.items()}
            for row in table.to_pylist()
        ]
        assert rows == list(map(approx, report(name)))


def test_a_killed_export_leaves_only_whole_files(tmp_path):
    fill(tmp_path, 3 * DAY_RUNS)
    command, out = [*COMMAND, "export", "parquet", tmp_path / "out", "--state-dir", tmp_path], tmp_path / "out"
    with subprocess.Popen(command) as process:
        wait_until(lambda: any(out.glob(".unfinished/*")), "the first draft", pause_seconds=0.005)
        process.kill()
    assert all(duckdb.sql(f"SELECT count(*) FROM '{path}'").fetchall()[0][0] for path in out.rglob("*.parquet"))
    subprocess.run(command, check=True)
    assert duckdb.sql(f"SELECT count(*) FROM '{out}/runs/*/*.parquet'").fetchall() == [(3 * DAY_RUNS,)]
    assert sorted(path.name for path in out.iterdir()) == [".months.json", "jobs", "runs"]


def test_several_ledgers_are_read_as_one(tmp_path):
    first, second = restarted()
    shared, decoy = finished(HOUR, 5, 2), finished(2 * HOUR, 5, 2, schedd="other", Owner="bob")
    for name, ads in (
        ("a", [first, shared, finished(60, 5, 3)]),
        ("b", [second, shared, decoy]),
        ("all", [first, second, shared, decoy, finished(60, 5, 3)]),
    ):
        succeed("import", save(tmp_path / "ads", *ads), "--state-dir", tmp_path / name)
    both = "--state-dir", tmp_path / "a", "--state-dir", tmp_path / "b"
    assert pick(report("usage", *both), "owner", "jobs", "runs", "core_hours") == [
        ("alice", 3, 4, approx(17 + 1 / 60)),
        ("bob", 1, 1, 2),
    ]
    for name in ("runs", "jobs", "failures"):
        assert sorted(report(name, *both), key=repr) == sorted(report(name, "--state-dir", tmp_path / "all"), key=repr)
    assert "It ran 2 times" in succeed("job", "1.0", *both).out


def test_an_export_of_other_jobs_loses_no_earlier_one(tmp_path):
    ads = [finished(60, 50, n, schedd=f"ap{n}", MachineAttrHS06PerSlot0=10) for n in (1, 2)]
    both, one = save(tmp_path / "both", *ads), save(tmp_path / "one", ads[0])
    apel = "export", "apel", "--site", "S", "--month", "2026-01", "--from", both, tmp_path / "apel"
    for choice in (["--schedd", "ap1"], ["--schedd", "ap2"], ["--group", "mistyped"]):
        succeed(*apel, *choice)
    assert pick(messages(tmp_path / "apel"), "SubmitHost") == ["ap1", "ap1", "ap2", "ap2"], "a job and a sync of each"
    succeed("export", "parquet", "--from", both, tmp_path / "parquet")
    result = cli("export", "parquet", "--from", one, tmp_path / "parquet")
    assert (result.code, "2 rows from another ledger" in result.err) == (1, True)
