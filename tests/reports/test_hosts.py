"""Simulated pools with known bad hosts, and with hosts that only look bad."""

import random

import pytest
from pytest import approx

from condormeter.ledger.opening import open_ledger
from condormeter.ledger.revision import Revision
from condormeter.ledger.rollups.refreshing import refresh_rollups
from condormeter.ledger.tables import RUNS
from condormeter.model.facts import Cause, Outcome, Run
from dev.made_up import DAY, HOUR, T0, finished, save
from tests.helpers import pick, report, unix, without_rollups


def simulate(seed, hosts, days, batches_a_day, fate=lambda host, day, run: run):
    """Hosts differ by a fifth in speed. Batches differ widely in length, spread and failure rate."""
    chance = random.Random(seed)
    speeds = {f"node{number}": chance.uniform(0.83, 1.2) for number in range(hosts)}
    for day in range(days):
        for number in range(batches_a_day):
            seconds, spread = chance.choice([60, 600, HOUR, 5 * HOUR]), chance.choice([0.05, 0.3, 1])
            failure_rate = chance.choice([0, 0, 0.01, 0.05, 0.3, 0.95])
            # A batch fills a few hosts, and does not spread evenly.
            for host in chance.choices(chance.sample(sorted(speeds), min(hosts, 40)), k=120):
                run = Run(owner=f"user{number}", batch=f"batch{day}", host=host, cores=1, outcome=Outcome.COMPLETED)
                run.start_time = T0 + day * DAY + chance.randrange(DAY)
                run.wall_seconds = round(seconds * speeds[host] * chance.lognormvariate(0, spread))
                yield fate(host, day, failed(run) if chance.random() < failure_rate else run)


def failed(run):
    run.outcome, run.cause, run.exit_code, run.wall_seconds = Outcome.FAILED, Cause.EXIT_CODE, 1, 3
    return run


def store(state_dir, runs):
    with open_ledger(state_dir) as ledger:
        with ledger.transaction():
            revision = Revision(ledger, RUNS)
            for number, run in enumerate(runs, 1):
                run.end_time = run.start_time + run.wall_seconds
                revision.replace(number, [], [run], lambda _: True)
            revision.write()
        refresh_rollups(ledger)
    return state_dir


def flagged(rows):
    return {row["host"]: row["verdict"] for row in rows if row["verdict"] not in ("ok", None)}


@pytest.mark.parametrize("seed", [1, 2])
def test_of_500_healthy_hosts_at_most_one_is_flagged(tmp_path, seed):
    rows = report("hosts", "--state-dir", store(tmp_path, simulate(seed, 500, 30, 10)))
    assert pick(rows, "verdict").count("ok") >= 495
    assert len(flagged(rows)) <= 1


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    chance = random.Random(3)

    def fate(host, day, run):
        if (host == "node1" and chance.random() < 0.88) or (host == "node2" and 40 <= day < 47):
            return failed(run)
        run.wall_seconds = round(run.wall_seconds * (2.5 if host == "node3" else 1))
        return run

    def decoy(host, batch, day, seconds):
        start_time = T0 + day * DAY
        run = Run(owner="decoy", batch=batch, host=host, cores=1, start_time=start_time, wall_seconds=seconds)
        run.outcome = Outcome.COMPLETED
        return run

    runs = list(simulate(3, 30, 90, 2, fate))
    for day in range(90):
        # One host gets most jobs of an owner whose jobs fail everywhere. Another gets nothing but long jobs.
        runs += [failed(decoy(host, "broken", day, 3)) for host in ["node4"] * 30 + ["node5", "node6"]]
        runs += [decoy(host, "long", day, 20 * HOUR + day) for host in ["big"] * 5 + ["node7"]]
    return store(tmp_path_factory.mktemp("hosts"), runs)


def test_bad_hosts_are_found_and_decoys_are_not(troubled):
    rows = report("hosts", "--state-dir", troubled)
    by_host = {row["host"]: row for row in rows}
    assert flagged(rows) == {"node1": "black_hole", "node2": "black_hole", "node3": "slow"}
    assert by_host["node3"]["relative_run_time"] == approx(2.5, rel=0.25)
    assert by_host["node4"]["failed_runs"] > by_host["node1"]["failed_runs"]
    assert (by_host["node4"]["verdict"], by_host["big"]["verdict"]) == ("ok", "ok")
    first, last = (unix(by_host["node2"][f"fault_{edge}_time"]) for edge in ("start", "end"))
    assert (first, last) == (approx(T0 + 40 * DAY, abs=DAY), approx(T0 + 47 * DAY, abs=DAY))
    assert "node2" not in flagged(report("hosts", "--state-dir", troubled, "--since", "2026-03-01"))


def test_kept_evidence_equals_a_scan(troubled, tmp_path):
    period = "--since", T0 + 3 * DAY + 500, "--until", T0 + 70 * DAY
    scanned = report("hosts", "--state-dir", without_rollups(troubled, tmp_path / "copy"), *period)
    assert report("hosts", "--state-dir", troubled, *period) == list(map(approx, scanned))


def test_glideins_are_grouped_by_a_site_attribute(tmp_path, monkeypatch):
    monkeypatch.setenv("CONDORMETER_ATTRIBUTES_TEXT_FIELDS", '{"site": "GlideinSite"}')
    ads = [
        finished(600, 500, proc=proc, LastRemoteHost=f"glidein@wn{proc}", GlideinSite=site, ExitCode=int(site == "c"))
        for proc, site in enumerate("abc" * 30)
    ]
    path = save(tmp_path / "history", *ads)
    assert flagged(report("hosts", "--from", path)) == {}
    assert pick(report("hosts", "--from", path, "--by", "site"), "site", "runs", "verdict") == [
        ("c", 30, "black_hole"),
        ("a", 30, "ok"),
        ("b", 30, "ok"),
    ]


def test_a_ledger_that_was_never_polled_has_no_last_hour_that_spans_all_its_days(tmp_path):
    """The batch failed on the days on which it ran on node0 alone, so no day compares node0 with another host."""

    def runs():
        for day in range(24):
            for number in range(12):
                host = f"node{1 + number % 4}" if day % 2 else "node0"
                run = Run(owner="ann", batch="fit", host=host, cores=1, wall_seconds=600, outcome=Outcome.COMPLETED)
                run.start_time, run.cluster, run.proc = T0 + day * DAY + HOUR + number, day + 1, number
                yield run if day % 2 else failed(run)

    store(tmp_path, runs())
    for period in ([], ["--since", "2020-01-01"]):
        assert flagged(report("hosts", "--state-dir", tmp_path, *period)) == {}


def test_the_first_rows_of_failures_are_those_of_the_whole_list(troubled):
    whole = report("failures", "--by", "batch", "--state-dir", troubled)
    assert len(whole) > 8
    assert all(pick(whole, "example_job_id"))
    assert report("failures", "--by", "batch", "--top", 5, "--offset", 3, "--state-dir", troubled) == whole[3:8]
