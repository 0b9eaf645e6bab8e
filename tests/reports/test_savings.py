"""Savings, against arithmetic."""

import pytest
from pytest import approx

from dev.made_up import DAY, HOUR, T0, save
from tests.helpers import pick, report, succeed
from tests.reports.test_sizes import batch, out_of_memory

FEBRUARY = T0 + 35 * DAY
WIDE = batch([900] * 20, request_mib=2048, RequestCpus=16)
SAVED = ("month", "saved_core_hours", "saved_memory_gib_hours", "saved_cost")


@pytest.fixture
def source(tmp_path):
    (config := tmp_path / "c.toml").write_text(
        "[[prices]]\nsince = 2026-01-01\ncore_hour = 0.1\nmemory_gib_hour = 0.01"
    )
    return lambda *ads: ("--from", save(tmp_path / "history", *ads), "--config", config)


def test_fewer_cores_save_over_the_later_runs_only(source):
    given = source(*WIDE, *batch([900] * 10, 2, FEBRUARY, request_mib=2048, seconds=2 * HOUR))
    rows = report("savings", *given)
    assert pick(rows, *SAVED) == [("2026-02", 15 * 10 * 2, 0, 30), ("2026-01", 0, 0, 0)]
    assert pick(rows, "advised_batches", "changed_batches") == [(1, 1), (1, 0)]
    assert report("savings", *given, "--since", "2026-02") == rows[:1]
    assert "Saved: 300 core-hours. Together that is worth 30.00" in succeed("report", "savings", *given).out


@pytest.mark.parametrize(
    "later",
    [
        [],
        batch([900] * 10, 2, FEBRUARY, "other", 2048),
        batch([900] * 10, 2, FEBRUARY, request_mib=2048, Owner="bob"),
        batch([900] * 10, 2, FEBRUARY, request_mib=2048, RequestCpus=16),
        batch([900] * 10, 2, T0, request_mib=2048),
        batch([900] * 10, 2, T0 + 430 * DAY, request_mib=2048),
    ],
    ids=["ended", "other batch", "other owner", "unchanged", "side by side", "over a year later"],
)
def test_nothing_else_is_credited(source, later):
    assert set(pick(report("savings", *source(*WIDE, *later)), *SAVED[1:])) == {(0, 0, 0)}


def test_a_request_that_was_lowered_without_advice_earns_nothing(source):
    busy = batch([900] * 20, request_mib=2048, RequestCpus=16, RemoteUserCpu=15.5 * HOUR)
    assert report("savings", *source(*busy, *batch([900] * 10, 2, FEBRUARY, request_mib=2048))) == []


def test_runs_that_the_smaller_memory_cost_are_taken_off(source):
    later = batch([900] * 10, 2, FEBRUARY, request_mib=2048) + out_of_memory(
        [2048] * 2, 3, start=FEBRUARY, request_mib=2048
    )
    (row,) = report("savings", *source(*batch([900] * 20, request_mib=32768), *later), "--since", "2026-02")
    assert pick([row], *SAVED, "rerun_jobs") == [("2026-02", -2, 10 * 30 - 2 * 2, approx(2.96 - 0.2), 2)]


def test_a_cut_below_the_need_is_not_credited_for_the_time_that_it_adds(source):
    before = batch([900] * 20, request_mib=2048, RequestCpus=16, RemoteUserCpu=3.9 * HOUR)
    after = batch([900] * 10, 2, FEBRUARY, request_mib=2048, seconds=4 * HOUR)
    (row,) = report("savings", *source(*before, *after), "--since", "2026-02")
    assert row["saved_core_hours"] == 10 * (16 - 4)


def saved_in_february(source, *ads):
    return pick(report("savings", *source(*ads), "--since", "2026-02"), *SAVED[1:3], "saved_gpu_hours", "rerun_jobs")


def test_runs_that_did_not_complete_earn_nothing(source):
    large, small = batch([900] * 20, request_mib=16384), {"start": FEBRUARY, "request_mib": 1024}
    assert saved_in_february(source, *large, *batch([1020] * 20, 2, ExitCode=137, **small)) == [(-20, -20, 0, 20)]
    assert saved_in_february(source, *WIDE, *batch([900] * 20, 2, FEBRUARY, request_mib=2048, ExitCode=1)) == [
        (0, 0, 0, 0)
    ]


@pytest.mark.parametrize("cluster", [1, 3])
def test_one_job_with_the_old_request_does_not_undo_a_change(source, cluster):
    (late,) = batch([900], cluster, FEBRUARY + DAY, request_mib=2048, RequestCpus=16)
    late |= {"ProcId": 99, "GlobalJobId": f"ap#{cluster}.99#{FEBRUARY + DAY}"}
    assert saved_in_february(source, *WIDE, *batch([900] * 20, 2, FEBRUARY, request_mib=2048), late) == [(300, 0, 0, 0)]


def test_a_gpu_that_is_given_up_and_a_dag_that_is_submitted_again(source):
    idle = batch([900] * 20, request_mib=2048, RequestGPUs=1, GPUsAverageUsage=0.0)
    assert saved_in_february(source, *idle, *batch([900] * 20, 2, FEBRUARY, request_mib=2048)) == [(0, 0, 20, 0)]
    first = [ad | {"JobBatchName": "my.dag+7", "DAGNodeName": f"step_{ad['ProcId']}"} for ad in WIDE]
    again = [ad | {"DAGNodeName": f"step_{ad['ProcId']}"} for ad in batch([900] * 20, 9, FEBRUARY, "my.dag+8", 2048)]
    assert saved_in_february(source, *first, *again) == [(300, 0, 0, 0)]


def test_one_trial_is_no_measure_and_much_longer_runs_are_other_work(source):
    later = batch([900] * 10, 2, FEBRUARY, request_mib=2048, seconds=10 * HOUR)
    assert saved_in_february(source, WIDE[0], *later) == []
    assert saved_in_february(source, *WIDE, *later) == [(15 * 10 * 4, 0, 0, 0)]
