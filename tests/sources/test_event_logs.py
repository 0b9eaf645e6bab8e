import os

import pytest

from dev.made_up import DAY, T0, event, finished, save
from tests.helpers import cli, pick, report, succeed, unix


@pytest.fixture
def log(tmp_path):
    def write(*events):
        (tmp_path / "job.log").write_text("".join(events))
        return tmp_path / "job.log"

    return write


def test_a_repeated_termination_is_one_job_of_unknown_wall_time(log):
    path = log(event(0, T0), event(5, T0 + 100), event(5, T0 + 900))
    assert pick(report("jobs", "--from", path), "status", "wall_seconds") == [("completed", None)]
    assert "core-hours lack 1 run " in succeed("report", "usage", "--from", path).out


def test_the_year_turns(log):
    path = log(event(1, "12/31 23:50:00"), event(5, "01/01 00:10:00"))
    os.utime(path, (T0 + DAY, T0 + DAY))
    (run,) = report("runs", "--from", path, "--log-timezone", "utc")
    assert (run["wall_seconds"], unix(run["end_time"])) == (1200, T0 + 600)


def test_a_date_after_the_files_own_is_last_years(log):
    path = log(event(1, "01/05 00:00:00"), event(5, "01/05 00:10:00"))
    os.utime(path, (T0 + 3 * DAY, T0 + 3 * DAY))
    assert "begin in 2025" in succeed("report", "runs", "--from", path).err
    assert report("runs", "--from", path, "--log-year", 2019)[0]["end_time"].startswith("2019-01-05")


def test_the_hour_that_comes_twice(log):
    path = log(event(1, "2026-10-25 02:50:00"), event(5, "2026-10-25 02:10:00"))
    (run,) = report("runs", "--from", path, "--log-timezone", "Europe/Berlin")
    assert (run["start_time"], run["wall_seconds"]) == ("2026-10-25T00:50:00Z", 1200)


def test_a_hold_is_no_run_time(log):
    times = {0: 0, 1: 10, 12: 310, 13: 3910}
    path = log(*(event(code, T0 + at) for code, at in times.items()), event(1, T0 + 3920), event(5, T0 + 4120))
    assert pick(report("runs", "--from", path), "wall_seconds", "outcome", "held_seconds") == [
        (300, "held", 0),
        (200, "completed", 3600),
    ]
    assert pick(report("jobs", "--from", path), "wall_seconds") == [500]


def test_each_run_has_its_own_cpu(log):
    path = log(event(1, T0), event(4, T0 + 1083, cpu=228), event(1, T0 + 2000), event(5, T0 + 2337, cpu=186))
    assert pick(report("runs", "--from", path), "wall_seconds", "cpu_seconds", "host") == [
        (1083, 228, "node2"),
        (337, 186, "node2"),
    ]


def test_a_failed_reconnect_leaves_the_cpu_unknown(log):
    path = log(event(1, T0), event(22, T0 + 50), event(24, T0 + 90), event(1, T0 + 100), event(5, T0 + 361, cpu=160))
    assert pick(report("runs", "--from", path), "outcome", "wall_seconds", "cpu_seconds") == [
        ("lost", 90, None),
        ("completed", 261, 160),
    ]


def test_a_log_read_in_the_wrong_zone_still_finds_its_job(log, tmp_path):
    path = log(event(0, "2026-01-01 02:00:00"), event(1, "2026-01-01 02:00:01"), event(5, "2026-01-01 02:01:40"))
    runs = report(
        "runs", "--from", path, "--from", save(tmp_path / "history", finished(100, 50)), "--log-timezone", "UTC"
    )
    assert pick(runs, "owner", "wall_seconds") == [("alice", 100)]


def test_a_match_that_is_ambiguous_is_reported_and_not_counted(log, tmp_path):
    history = save(tmp_path / "history", finished(100, 50, schedd="one"), finished(100, 50, schedd="two"))
    arguments = "report", "usage", "--from", history, "--from", log(event(0, T0), event(1, T0), event(5, T0 + 100))
    result = cli(*arguments)
    assert (result.code, "job 1.0 of a log is ambiguous" in result.err, "2 jobs" in result.out) == (3, True, True)
    assert "2 jobs" in succeed(*arguments, "--log-schedd", "two").out


def test_the_same_id_on_another_schedd_is_another_job(log, tmp_path):
    path = log(event(0, T0 + 50), event(1, T0 + 60), event(5, T0 + 130))
    assert len(report("jobs", "--from", save(tmp_path / "history", finished(100, 50)), "--from", path)) == 2


def test_bad_events_are_named_by_line_and_the_rest_is_kept(log):
    bad = event(5, T0 + 50).replace("Usr", "???")
    result = cli(
        "report",
        "jobs",
        "--format",
        "csv",
        "--from",
        log(event(0, T0), bad, event(1, T0, 2), event(5, T0 + 9, 2), event(5, T0, 3)[:60]),
    )
    assert result.code == 3
    assert "job.log:3: HTCondor's parser refuses" in result.err
    assert "the last event is incomplete" in result.err
    assert [line.split(",")[0] for line in result.out.splitlines()] == ["job_id", "2.0"]


@pytest.mark.parametrize(("apart_seconds", "jobs"), [(0, 1), (5, 2), (900, 2), (3600, 2), (86_400, 2)])
@pytest.mark.parametrize("events", [(0, 1), (0, 1, 5)])
def test_logs_with_one_id_are_one_job_only_if_they_were_submitted_together(tmp_path, apart_seconds, jobs, events):
    for name, time in (("one.log", T0), ("other.log", T0 + apart_seconds)):
        (tmp_path / name).write_text("".join(event(code, time + 100 * place) for place, code in enumerate(events)))
    assert len(report("jobs", "--unfinished", "--from", tmp_path)) == jobs


def test_a_log_that_is_read_in_two_zones_is_one_job(tmp_path):
    (path := tmp_path / "log").write_text(event(0, "2026-01-01 10:00:00") + event(5, "2026-01-01 11:00:00"))
    for zone in ("UTC", "Asia/Kolkata"):
        succeed("import", path, "--log-timezone", zone, "--state-dir", tmp_path)
    assert len(report("jobs", "--state-dir", tmp_path)) == 1
