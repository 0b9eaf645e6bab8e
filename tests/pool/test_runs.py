"""What reached InfluxDB, held against the clocks that the jobs kept themselves."""

import json
import re
from itertools import pairwise
from pathlib import Path

import pytest
from pytest import approx

from dev.pool import AP1, AP2
from dev.scenarios import jobs as scenario
from dev.scenarios import rescued_dag
from tests.helpers import cli, copy_ledger, pick, report, succeed, unix
from tests.pool.conftest import FAST_TIMERS

OUTCOMES = {
    "efficient": ["completed"],
    "wasteful": ["completed"],
    "short": ["completed"],
    "failing": ["failed"],
    "evicted": ["evicted", "completed"],
    "held": ["held", "completed"],
    "removed": ["removed"],
    "abandoned": ["held"],
    "retried": ["failed", "failed", "completed"],
    "exithold": ["held"],
    "lingering": ["completed"],
    "local": ["completed"],
    "routed": ["completed"],
    "grid": ["completed"],
    "orphaned": ["unknown", "completed"],
    "suspended": ["evicted", "completed"],
    "reconnected": ["completed"],
    "second": ["completed"],
}


def may_be_refused(run):
    """A startd that is still vacating refuses a restart, at once or after the shadow has tried for ten seconds.

    Without an epoch record, the first is a moment's run of unknown end.
    """
    is_a_moment = run["outcome"] == "unknown" and not run["cpu_seconds"] and (run["wall_seconds"] or 0) <= 2
    return run["outcome"] == "not_started" or is_a_moment


def executed_runs(played, name):
    runs = sorted(played.points("condor_run", name), key=lambda run: run["start_time"])
    # The schedd's own log tells a refused start from one that was made up.
    assert len(runs) <= played.pool.shadow_starts(runs[0]["schedd"], runs[0]["job_id"])
    runs = [run for run in runs if not may_be_refused(run)]
    # After its shadow is killed, a job may be matched to its old slot, which is still busy.
    starts = pick(played.pool.clocks(name), "start")
    return [
        run
        for run in runs
        if name != "orphaned" or any(run["start_time"] <= start < run["end_time"] for start in starts)
    ]


def assert_timed_rightly(played, run, first_clock, last_clock):
    """A run begins between its shadow's birth and the job's first instruction, and ends likewise.

    On a quiet machine those are a second apart. On a busy one they can be many, so no fixed tolerance would do.
    """
    born, gone = played.pool.shadow_times(first_clock)
    assert born - 1 <= run["start_time"] <= first_clock["start"]
    assert min(gone, last_clock["start"] + last_clock["wall"]) - 2 < run["end_time"] <= gone + 1
    assert run["wall_seconds"] == run["end_time"] - run["start_time"]


def overhead_seconds(played, names):
    """The most by which a shadow outlasted its job, and the rounding of both ends."""
    clocks = [clock for name in names for clock in played.pool.clocks(name)]
    times = map(played.pool.shadow_times, clocks)
    return 2 + max(0, *(gone - born - clock["wall"] for clock, (born, gone) in zip(clocks, times, strict=True)))


def efficiency_range(played, clock, sampled_seconds):
    """The least and the most that the job's own clock allows for a sample taken at that age of its run."""
    born, _ = played.pool.shadow_times(clock)
    first_time, last_time = played.pool.sample_times(clock, sampled_seconds)
    least, most = played.pool.cpu_seconds_around(clock, first_time, last_time)
    return least / (last_time - born), most / max(1, first_time - clock["start"])


def logged_seconds(played, name, first_code, last_code):
    """Between two events of the job's log."""
    log, cluster = (played.pool.work / "ap1-alice.log").read_text(), int(played.jobs[name].id.partition(".")[0])
    first, last = (
        re.search(rf"(?m)^{code:03} \({cluster:03}\.\S+ (\S+ \S+)", log)[1] for code in (first_code, last_code)
    )
    return unix(f"{last}Z") - unix(f"{first}Z")


@pytest.mark.parametrize("name", OUTCOMES)
def test_each_run_agrees_with_the_jobs_own_clock(played, name):
    runs, clocks = executed_runs(played, name), played.pool.clocks(name)
    assert len(runs) == len(clocks) == len(OUTCOMES[name])
    for run, clock, outcome in zip(runs, clocks, OUTCOMES[name], strict=True):
        assert_timed_rightly(played, run, clock, clock)
        has_end_record = run["basis"] == "measured" and run["outcome"] != "lost"
        if has_end_record:
            assert run["cpu_seconds"] == approx(clock["cpu"], abs=2)
        else:
            assert (run["cpu_seconds"] or 0) <= clock["cpu"] + 1
        if outcome == "unknown":
            assert run["outcome"] in ("unknown", "lost")
        else:
            assert run["outcome"] == outcome or (
                played.version == "23" and not has_end_record and run["outcome"] == "unknown"
            )
        assert run["host"] == (None if name == "local" else "pool.test")


def test_segments_of_a_self_checkpointing_job_are_one_run(played):
    (run,), segments = played.points("condor_run", "checkpointing"), played.pool.clocks("checkpointing")
    assert len(segments) == 3
    assert_timed_rightly(played, run, segments[0], segments[-1])
    assert run["cpu_seconds"] == approx(sum(segment["cpu"] for segment in segments), abs=2 * 3)


def test_a_parallel_job_holds_the_cores_of_all_its_nodes(played):
    (run,), nodes = (
        played.points("condor_run", "parallel"),
        played.pool.clocks("parallel0") + played.pool.clocks("parallel1"),
    )
    assert run["cores"] == 2 * 2
    assert_timed_rightly(played, run, nodes[0], nodes[0])
    assert run["cpu_seconds"] <= sum(node["cpu"] for node in nodes) + 1


def test_suspension_belongs_to_the_run_that_was_suspended(played):
    first, second = executed_runs(played, "suspended")
    assert first["suspended_seconds"] == approx(logged_seconds(played, "suspended", 10, 11), abs=1)
    assert (first["suspended_seconds"] > 0, second["suspended_seconds"]) == (True, 0)


def test_jobs_that_never_executed(played):
    assert pick(played.points("condor_run", "noinput"), "outcome", "cpu_seconds") == [("not_started", 0)]
    assert played.points("condor_run", "unstarted") == []
    assert pick(played.points("condor_job", "unstarted"), "status", "runs", "cpu_efficiency") == [("removed", 0, None)]


def test_tags_energy_and_waits(played):
    (wasteful,), (failing,) = played.points("condor_run", "wasteful"), played.points("condor_run", "failing")
    assert pick([wasteful], "pool", "schedd", "owner", "group", "project") == [("test", AP1, "bob", "physics", "higgs")]
    assert wasteful["energy_wh"] == approx(wasteful["wall_seconds"] / 3600 * 4 * 12.5 / 2)
    assert failing["project"] == scenario.HOSTILE.replace('\\"', '"').replace("\\", "%5C")
    assert failing["exit_code"] == 7
    assert played.points("condor_run", "second")[0]["schedd"] == AP2
    after_hold = sorted(played.points("condor_run", "held"), key=lambda run: run["start_time"])[1]
    # A release that no poll saw is taken to be the next start.
    assert after_hold["held_seconds"] >= logged_seconds(played, "held", 12, 13) - overhead_seconds(played, ["held"])
    assert after_hold["wait_seconds"] >= after_hold["held_seconds"]


def test_no_live_sample_shows_an_earlier_runs_cpu(played):
    judged = 0
    for name in ("evicted", "held", "retried", "suspended", "orphaned"):
        clocks = played.pool.clocks(name)
        for sample in played.points("condor_running", name):
            began = sample["time"] / 1e9 - sample["wall_seconds"]
            clock = min(clocks, key=lambda clock, began=began: abs(clock["start"] - began))
            if sample["cpu_seconds"] is not None:
                judged += clock is not clocks[0]
                _, used_seconds = played.pool.cpu_seconds_around(clock, began, sample["time"] / 1e9 + 2)
                assert sample["cpu_seconds"] <= used_seconds + 0.9, (name, sample)
    assert judged


def test_live_efficiency_is_of_one_moment(played):
    # The starter first reports after 2 s. Polls are as far apart, so not every job is seen before that.
    young = [sample for sample in played.points("condor_running") if sample["wall_seconds"] < 2]
    assert set(pick(young, "cpu_efficiency")) == {None}
    (clock,), samples = played.pool.clocks("efficient"), played.points("condor_running", "efficient")
    assert samples[-1]["cpu_efficiency"] > 0
    for sample in (sample for sample in samples if sample["cpu_efficiency"] is not None):
        least, most = efficiency_range(played, clock, sample["wall_seconds"] - sample["sample_age_seconds"])
        assert least <= sample["cpu_efficiency"] <= most, sample


def test_queue_totals_fall_to_zero_and_stop(played):
    bob = [row for row in played.points("condor_queue") if (row["owner"], row["group"]) == ("bob", "physics")]
    assert max(pick(bob, "running_cores")) == 4
    assert pick(bob[-1:], "running_jobs", "running_cores", "idle_jobs") == [(0, 0, 0)]
    alice = [
        row
        for row in played.points("condor_queue")
        if (row["schedd"], row["owner"], row["group"]) == (AP1, "alice", "none")
    ]
    assert pick(alice[-1:], "running_jobs", "held_jobs", "completed_jobs") == [(0, 2, 1)]


def test_sums_in_influxdb_equal_the_ledgers(played, influx):
    runs, jobs = played.daemon.report("runs"), played.daemon.report("jobs")
    for measurement, rows, count in (("condor_run", runs, "attempts"), ("condor_job", jobs, "runs")):
        for key in ("wall_seconds", "cpu_seconds", "energy_wh", count):
            (stored,) = influx.query(played.database, f"SELECT sum({key}) FROM {measurement}")
            assert stored["sum"] == approx(sum(row[key] or 0 for row in rows))
    for job in jobs:
        own = [run for run in runs if (run["schedd"], run["job_id"]) == (job["schedd"], job["job_id"])]
        assert job["wall_seconds"] == sum(pick(own, "wall_seconds"))


def test_the_daemon_is_quiet_but_for_the_schedd_that_was_killed(played):
    # A schedd logs every query. If the other one stalled for about as long as the timeout, its fault is true too.
    silence_seconds = max(later - earlier for earlier, later in pairwise(played.pool.logged_times(AP1, "")))
    faulty = [AP2, AP1] if silence_seconds >= FAST_TIMERS["condor_timeout_seconds"] - 2 else [AP2]
    assert {(entry["event"], entry.get("subject")) for entry in played.daemon.log()} <= {
        ("daemon.started", None),
        ("poll.skipped", None),  # Polls are 2 s apart here, so a busy machine skips some.
        *((event, f"schedd {schedd}") for event in ("fault.began", "fault.ended") for schedd in faulty),
    }


def test_polls_history_files_and_the_event_log_agree(played, tmp_path):
    def runs(*arguments):
        rows = report("runs", "--schedd", AP1, "--owner", "alice", *arguments)
        # DAG nodes log elsewhere, and a log cannot time an attempt that never executed.
        logged = (
            row for row in rows if row["universe"] != "scheduler" and not row["dag_node"] and not may_be_refused(row)
        )
        return sorted(logged, key=lambda row: (row["job_id"], row["start_time"]))

    files = list((played.pool.directory / "ap1").glob("*history"))
    log, options = (
        played.pool.work / "ap1-alice.log",
        ["--log-schedd", AP1, "--log-owner", "alice", "--log-timezone", "UTC"],
    )
    polled = runs("--state-dir", played.daemon.state_dir)
    unlogged = {played.points("condor_run", name)[0]["job_id"] for name in ("grid", "routed")}
    orphan, slack_seconds = played.jobs["orphaned"].id, overhead_seconds(played, [*OUTCOMES, "parallel0"])
    for sources in ([log], [log, *files], [*files, log]):
        from_files = runs(*(word for path in sources for word in ("--from", path)), *options)
        mine, theirs = (
            [row for row in rows if row["job_id"] not in {*unlogged, orphan}] for rows in (from_files, polled)
        )
        assert pick(mine, "job_id") == pick(theirs, "job_id")
        assert pick(mine, "wall_seconds") == approx(pick(theirs, "wall_seconds"), abs=slack_seconds)
    succeed("import", *files, log, *options, "--state-dir", tmp_path)
    copy = copy_ledger(played.daemon.state_dir, tmp_path / "copy")
    succeed("import", log, *files, played.pool.directory / "perjob", *options, "--state-dir", copy)
    together = runs("--state-dir", copy)
    assert pick(together, "job_id") == pick(polled, "job_id")
    assert pick(together, "wall_seconds") == approx(pick(polled, "wall_seconds"), abs=slack_seconds)


@pytest.mark.parametrize("source", ["ledger", "dagman.out"])
def test_dag_profile_agrees_with_the_nodes_own_clocks(played, source):
    logs = [word for path in (played.pool.work / "flow").glob("*.dagman.out") for word in ("--from", path)]
    arguments = ["--state-dir", played.daemon.state_dir] if source == "ledger" else [*logs, "--log-timezone", "UTC"]
    rows = {row["job_type"]: row for row in report("dag", *arguments)}
    assert {name: (row["nodes"], row["runs"], row["retries"], row["failures"]) for name, row in rows.items()} == {
        "prepare": (1, 1, 0, 0),
        "filter_bank": (2, 4, 1, 1),
        "align": (2, 2, 0, 0),
        "merge": (1, 2, 1, 1),
    }
    slack_seconds = overhead_seconds(played, rescued_dag.PLANS)
    for name, row in rows.items():
        clocks = [clock for node in rescued_dag.PLANS if node.startswith(name) for clock in played.pool.clocks(node)]
        assert row["wall_seconds"] == approx(sum(pick(clocks, "wall")), abs=slack_seconds * len(clocks))
    assert rows["filter_bank"]["held_seconds"] == approx(rescued_dag.HELD_SECONDS, abs=slack_seconds + 3)
    path = report("dag", *arguments, "--section", "critical_path")
    assert pick(path, "dag_node")[::2] == ["prepare_01", "merge_1"]


def test_dagman_holds_no_cores_and_has_no_efficiency(played):
    dagmen = [run for run in played.points("condor_run") if run["universe"] == "scheduler"]
    assert pick(dagmen, "cores", "cpu_efficiency") == [(0, None)] * 3


def test_a_job_straight_from_the_pool(played):
    result = succeed(
        "job", played.jobs["evicted"].id, "--pool", played.pool.address, "--schedd", AP1, "--format", "json"
    )
    rows, clocks = json.loads(result.out), played.pool.clocks("evicted")
    for row, clock in zip((row for row in rows if not may_be_refused(row)), clocks, strict=True):
        assert_timed_rightly(played, row | {key: unix(row[key]) for key in ("start_time", "end_time")}, clock, clock)
    assert "It ran 2 times" in result.err or len(rows) > 2
    assert "choose with --schedd" in cli("job", "1.0", "--pool", played.pool.address).err


def test_the_print_format_shows_the_current_run(played):
    def shown(name, clock):
        """The efficiencies that were printed during that start. Each must be true of its sample's moment."""
        born, _ = played.pool.shadow_times(clock)
        for before, after, row in played.printed:
            if row[0] == played.jobs[name].id and clock["start"] < before < after < clock["start"] + clock["wall"]:
                minutes, seconds = map(int, row[4][-5:].split(":"))
                assert before - clock["start"] - 1 <= minutes * 60 + seconds <= after - born + 1
                if row[5] != "-":
                    least, most = efficiency_range(played, clock, int(row[6]))
                    assert least - 0.005 <= int(row[5].rstrip("%")) / 100 <= most + 0.005, row
                yield row[5]

    (clock,), (evicted, restarted) = played.pool.clocks("efficient"), played.pool.clocks("evicted")
    assert set(shown("efficient", clock)) - {"-", "0%"}
    assert set(shown("evicted", evicted)) - {"-"}
    assert "-" in set(shown("evicted", restarted)) <= {"-", "0%", "1%"}


def test_the_daemon_of_the_older_pool_ran_on_the_sqlite_of_el9(played_23):
    assert [Path(path).parent.name for path in played_23.loaded if "libsqlite3.so" in path] == ["sqlite-3.34.1"]
