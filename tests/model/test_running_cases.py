"""Running jobs as users have met them. Each ad goes through the same reader and model as a live poll."""

import pytest
from pytest import approx

from dev.made_up import T0, running, save
from tests.helpers import pick, report


def now(tmp_path, *ads):
    (row,) = report("running", "--from", save(tmp_path / "queue", *ads))
    return row


def test_an_earlier_runs_wall_time_is_not_this_runs(tmp_path):
    earlier = {"RemoteWallClockTime": 234_973.0, "LastRemoteWallClockTime": 234_973.0, "QDate": T0 - 240_000}
    row = now(tmp_path, running(71_525, RequestCpus=64, RemoteUserCpu=3_513_339.0, NumShadowStarts=2, **earlier))
    assert pick([row], "wall_seconds", "total_wall_seconds") == [(71_525, 71_525 + 234_973)]
    assert row["cpu_efficiency"] == approx(0.768, abs=5e-4)
    assert pick(report("runs", "--from", tmp_path / "queue"), "wall_seconds", "basis") == [(234_973, "derived")]


def test_cpu_is_divided_by_the_time_at_which_it_was_sampled(tmp_path):
    cpu = {"RemoteUserCpu": 1452.0, "RemoteSysCpu": 19.0, "StatsLifetimeStarter": 1511}
    row = now(tmp_path, running(1963, RemoteWallClockTime=37_327.0, NumShadowStarts=4, **cpu))
    assert pick([row], "wall_seconds", "sample_age_seconds") == [(1963, 1963 - 1511)]
    assert pick([row], "cpu_efficiency", "system_cpu_efficiency")[0] == approx((1471 / 1511, 19 / 1511))


@pytest.mark.parametrize(
    "ad",
    [
        running(2, RemoteUserCpu=298.0, RemoteSysCpu=1.0, RemoteWallClockTime=302.0),
        running(600),
        running(1, RemoteUserCpu=9.0, StatsLifetimeStarter=26, RemoteWallClockTime=27.0),
        running(40, RemoteUserCpu=9.0, StatsLifetimeStarter=26, JobCurrentStartExecutingDate=T0 - 30),
        running(40, StatsLifetimeStarter=26, RemoteWallClockTime=27.0),
        running(9000, StatsLifetimeStarter=8000, ShadowBday=T0 + 8900),
        running(9000, JobUniverse=12),
    ],
    ids=["released", "young", "restarted", "transferring", "before the first flush", "reconnected", "local"],
)
def test_no_figure_yet_is_not_zero(tmp_path, ad):
    assert pick([now(tmp_path, ad)], "cpu_seconds", "cpu_efficiency", "recent_cpu_efficiency") == [(None, None, None)]


def test_a_sampled_zero_is_zero(tmp_path):
    assert now(tmp_path, running(7300, StatsLifetimeStarter=6900))["cpu_efficiency"] == 0


def test_a_late_stall_shows_in_the_recent_figure(tmp_path):
    row = now(tmp_path, *(running(age, RemoteUserCpu=36_000.0, StatsLifetimeStarter=age) for age in (36_000, 43_200)))
    assert pick([row], "cpu_efficiency", "recent_cpu_efficiency")[0] == approx((10 / 12, 0))


def test_an_open_suspension_is_taken_off(tmp_path):
    ad = running(1000, JobStatus=7, LastSuspensionTime=T0 + 600, RemoteUserCpu=540.0, StatsLifetimeStarter=900)
    assert pick([now(tmp_path, ad)], "state", "suspended_seconds", "cpu_efficiency") == [
        ("suspended", 400, approx(0.9))
    ]


@pytest.mark.parametrize("status", [1, 5])
def test_an_idle_or_held_job_accrues_no_wall_time(tmp_path, status):
    path = save(tmp_path / "queue", running(99_999, JobStatus=status, ShadowBday=None, RemoteWallClockTime=50.0))
    assert report("running", "--from", path) == []
    assert pick(report("runs", "--from", path), "wall_seconds") == [50]
