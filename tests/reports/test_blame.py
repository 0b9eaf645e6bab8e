"""Whose fault a lost or slow run is, in every view."""

import json

import pytest
from pytest import approx

from dev.made_up import DAY, HOUR, T0, epoch, finished, save
from tests.helpers import pick, report, succeed, unix

BROKE = T0 + 10 * DAY + 5 * HOUR
PRICES = "billing.charge_lost_runs = false\n[[prices]]\nsince = 2026-01-01\ncore_hour = 1\n"


def ran(cluster, proc, host, start, wall=HOUR, **attributes):
    own = {"LastRemoteHost": f"slot1@{host}", "JobBatchName": "scan", "QDate": start - 60} | attributes
    return finished(wall, wall, cluster, start, proc=proc, **own)


def pool():
    """`bad` is sound for ten days, and then fails all for two hours. `slow` always takes three times as long."""
    ads = [ran(1, n, f"good{n % 6}", T0 + n * HOUR) for n in range(300)]
    ads += [ran(2, n, "bad", T0 + n * 8 * HOUR) for n in range(25)]
    ads += [ran(3, n, "bad", BROKE + n * 300, 90, ExitCode=127) for n in range(24)]
    ads += [ran(4, n, "slow", T0 + n * 6 * HOUR, 3 * HOUR) for n in range(48)]
    # The decoys: one real failure of the same batch, and a batch that fails wherever it runs.
    ads += [ran(5, 0, "good1", BROKE + 600, 5, ExitCode=127)]
    broken = {"Owner": "bob", "JobBatchName": "typo", "ExitCode": 127}
    return ads + [ran(6, n, ("bad", "good2", "good3")[n % 3], BROKE + n * 200, 90, **broken) for n in range(30)]


@pytest.fixture(scope="module", params=["files", "ledger"])
def source(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("blame")
    path = save(directory / "history", *pool())
    if request.param == "files":
        return "--from", path
    succeed("import", path, "--state-dir", directory)
    return "--state-dir", directory


def findings(source, job_id):
    rows = json.loads(succeed("job", job_id, *source, "--section", "findings", "--format", "json").out)
    return pick(rows, "finding")


@pytest.mark.parametrize(
    ("job_id", "expected"),
    [
        ("3.0", "bad_host"),
        ("3.23", "bad_host"),
        ("3", "bad_host"),
        ("4.20", "slow_host"),
        ("2.3", "efficient"),
        ("5.0", "failed"),
        ("6.0", "failed"),
        ("6", "failed"),
    ],
)
def test_a_jobs_finding(source, job_id, expected):
    assert findings(source, job_id)[0] == expected


def test_a_victim_is_told_to_submit_again_and_not_to_check_paths(source):
    text = " ".join(succeed("job", "3.5", *source).out.split())
    assert "Submit the job again" in text
    assert "check its path" not in text
    assert "check its path" in " ".join(succeed("job", "5.0", *source).out.split())


def test_a_fault_is_dated_from_when_it_began(source):
    for since in (T0, BROKE + HOUR // 2):
        (row,) = (row for row in report("hosts", *source, "--since", since) if row["host"] == "bad")
        assert (row["verdict"], unix(row["fault_start_time"])) == ("black_hole", approx(BROKE, abs=300))


def test_failures_say_whose_move_it_is(source):
    rows = report("failures", *source, "--since", T0, "--by", "owner,cause")
    assert sorted(pick(rows, "owner", "runs", "whose_move")) == [
        ("alice", 1, "owner"),
        ("alice", 24, "site"),
        ("bob", 30, "owner"),
    ]


def test_the_efficiency_report_and_the_digest_agree(source, tmp_path):
    period = "--since", BROKE, "--until", BROKE + 2 * HOUR
    rows = report("efficiency", *source, *period, "--by", "batch")
    assert sorted(pick(rows, "batch", "finding")) == [("scan", "bad_host"), ("typo", "failed")]
    succeed("digest", *source, *period, "--out", tmp_path / "mails")
    mail = " ".join((tmp_path / "mails/alice.eml").read_text().replace("=\n", "").split())
    assert "black hole" in mail
    assert "check its path" not in mail


def test_victims_are_free_where_lost_runs_are(source, tmp_path):
    (config := tmp_path / "c.toml").write_text(PRICES)
    rows = report("usage", *source, "--since", T0, "--config", config, "--by", "owner")
    assert pick(rows, "owner", "cost") == [("alice", approx(300 + 25 + 48 * 3 + 5 / HOUR, abs=0.01)), ("bob", 0.75)]


def test_a_hosts_typical_cause_goes_by_hours(tmp_path):
    ads = [ran(1, n, "node", T0 + n * 60, 5, ExitCode=1) for n in range(9)]
    ads += [ran(2, 0, "node", T0, 9 * HOUR, ExitCode=None, ExitBySignal=True, ExitSignal=11)]
    rows = report("failures", "--from", save(tmp_path / "history", *ads), "--by", "host")
    assert pick(rows, "host", "cause") == [("node", "signal")]


def test_badput_counts_in_the_ranking_and_who_wastes_nothing_is_not_listed(tmp_path):
    killed = {"ExitCode": None, "ExitBySignal": True, "ExitSignal": 9, "RequestMemory": 2048}
    killed |= {"ResidentSetSize": 2047 * 1024, "Owner": "tight", "RequestCpus": 6}
    ads = [finished(6 * HOUR, 36 * HOUR, 1, proc=proc, **killed) for proc in range(17)]
    ads += [finished(9 * HOUR, 9 * HOUR, 2, proc=proc, Owner="wide", RequestCpus=4) for proc in range(10)]
    ads += [finished(90 * HOUR, 89 * HOUR, 3, proc=proc, Owner="thrifty") for proc in range(90)]
    source = "--from", save(tmp_path / "history", *ads)
    assert pick(report("efficiency", *source), "owner", "savable_core_hours") == [
        ("tight", approx(612)),
        ("wide", approx(270)),
        ("thrifty", 0),
    ]
    assert "thrifty" not in succeed("report", "efficiency", *source).out


def test_a_job_that_failed_is_not_just_completed(source):
    assert "failed" in succeed("job", "5.0", *source).out.splitlines()[0]
    assert "failed" in succeed("report", "jobs", *source, "--since", T0, "--owner", "bob", "--top", 1).out


@pytest.mark.parametrize(
    ("code", "cause"), [(1005, "vacated"), (1009, "vacated"), (1017, "vacated"), (1037, "preempted")]
)
def test_vacate_codes(tmp_path, code, cause):
    path = save(tmp_path / "epochs", epoch(600, 500, VacateReasonCode=code, VacateReason="why", VacateTime=T0 + 600))
    assert pick(report("runs", "--from", path), "cause") == [cause]


def steady():
    return [ran(1, n, f"n{n % 6}", T0 + n * 1800) for n in range(300)]


def failing(cluster, hosts, step=1):
    return [ran(cluster, n, host, BROKE - 7 * DAY + n * step, 5, ExitCode=127) for n, host in enumerate(hosts)]


OTHER_HOSTS = [f"n{number}" for number in range(1, 6)]
BOBS = [ran(9, n, "n0", BROKE - 7 * DAY + 10 + n, Owner="bob", JobBatchName="fit") for n in range(6)]


@pytest.mark.parametrize(
    ("ads", "verdict"),
    [
        pytest.param(failing(2, ["n0"] * 30), "black_hole", id="nothing speaks for the host"),
        pytest.param(failing(2, ["n0"] * 30 + OTHER_HOSTS), "ok", id="the cluster fails everywhere"),
        pytest.param(failing(2, ["n0"] * 30, 60) + failing(3, OTHER_HOSTS, 300), "ok", id="all fail at that time"),
        pytest.param(failing(2, ["n0"] * 30) + BOBS, "ok", id="others do well on it"),
    ],
)
def test_a_sound_batch_that_breaks(tmp_path, ads, verdict):
    source = "--from", save(tmp_path / "history", *steady(), *ads)
    assert pick(report("hosts", *source, "--host", "n0"), "verdict") == [verdict]
    assert findings(source, "2.0") == ["failed" if verdict == "ok" else "bad_host"]


def test_what_a_slow_host_brings_about_is_not_the_owners(tmp_path):
    limit = {"JobStatus": 5, "CompletionDate": 0, "ExitCode": None, "ServerTime": T0 + 7 * DAY, "HoldReasonCode": 47}
    ads = [ran(2, n, "slow", T0 + n * 3 * HOUR, 3 * HOUR, RemoteUserCpu=float(HOUR)) for n in range(48)]
    ads += [ran(3, n, "slow", T0 + DAY + n * HOUR, 4 * HOUR, HoldReason="too long", **limit) for n in range(2)]
    source = "--from", save(tmp_path / "history", *steady(), *ads)
    assert findings(source, "2.9") == ["slow_host"]
    assert pick(report("efficiency", *source), "finding") == ["slow_host"]
    assert pick(report("failures", *source), "cause", "whose_move") == [("time_limit", "site")]
    assert "shorter" not in succeed("job", "3.0", *source).out
