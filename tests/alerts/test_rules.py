"""The rules about GPUs, memory, lost runs, idle jobs and hosts, each beside jobs that only seem to break it."""

import json

import pytest

from dev.made_up import DAY, HOUR, T0, Expression, epoch, finished, job, running
from dev.made_up_pool import BLACK_HOLE, SLOW_HOST, MadeUpPool
from dev.stand_in import StandInPool
from tests.helpers import pick, succeed


@pytest.mark.parametrize(
    ("attributes", "settings", "titles"),
    [
        ({"GPUsAverageUsage": 0.08}, {}, ["FIRING idle_gpus"]),
        ({"GPUsAverageUsage": 2.5}, {}, []),
        ({}, {}, []),
        ({"GPUsAverageUsage": 0.08}, {"grace_seconds": 3 * HOUR}, []),
        ({"GPUsAverageUsage": 0.08}, {"overrides": [{"owners": ["alice"], "idle_gpu_efficiency": 0.01}]}, []),
        ({"GPUsAverageUsage": 0.08}, {"rules": ["low_efficiency", "stalled", "overuse"]}, []),
    ],
)
def test_idle_gpus(watch, attributes, settings, titles):
    watcher = watch(**settings)
    watcher.at(
        2 * HOUR, running(2 * HOUR, RemoteUserCpu=7000.0, StatsLifetimeStarter=7200, RequestGPUs=4, **attributes)
    )
    assert watcher.titles == titles
    assert not titles or f"GPU-hours idle so far: {3.92 * 2:.2f}" in watcher.last_text


@pytest.mark.parametrize(
    ("completed_mib", "hours", "words"),
    [
        (1600, 2, "request_memory = 1920 MB"),
        (150_000, 9, None),
        (None, 2, None),
        (None, 7, "Unless the peak comes late"),
    ],
)
def test_excess_memory(watch, completed_mib, hours, words):
    watcher = watch()
    if completed_mib:
        watcher.record([finished(HOUR, HOUR, 2, RequestMemory=200_000, ResidentSetSize=completed_mib * 1024)])
    titles = watcher.run(hours, lambda age: age, RequestMemory=200_000, ResidentSetSize=1571 * 1024)
    assert titles == ["FIRING excess_memory"] * bool(words)
    assert not words or words in watcher.last_text


def failed(count, cluster, host, start=T0, **attributes):
    own = {"ExitCode": 127, "LastRemoteHost": f"slot1@{host}"} | attributes
    return [finished(4, 0, cluster, start + 5 * proc, proc=proc, **own) for proc in range(count)]


def going(count, cluster, age=600, host=None, **attributes):
    return [running(age, cluster, proc=n, RemoteHost=f"slot1@{host or f'good{n}'}", **attributes) for n in range(count)]


def test_a_batch_that_fails_everywhere_blames_no_host(watch):
    watcher = watch()
    watcher.record([ad for number in range(3) for ad in failed(30, number + 1, f"node{number}")])
    watcher.at(600, *going(5, 9, Owner="bob"))
    assert watcher.titles == ["FIRING failing"]
    assert "90 jobs failed, and none succeeded" in watcher.last_text
    assert "exit code 127" in watcher.last_text


def test_the_first_jobs_of_a_long_batch_to_end_are_its_few_failures(watch):
    watcher = watch()
    watcher.record([ad for number in range(12) for ad in failed(1, number + 1, f"good{number}")])
    watcher.at(600, *going(200, 99))
    assert watcher.titles == []


def test_a_black_hole_is_announced_at_its_tenth_failure_and_the_batch_is_not(watch):
    watcher = watch()
    for count, titles in ((9, []), (10, ["FIRING black_hole"]), (100, ["FIRING black_hole"])):
        watcher.record(ad | {"JobBatchName": "scan"} for ad in failed(count, 1, "bad"))
        watcher.at(600 + count, *going(3, 2, 600 + count, JobBatchName="scan"))
        assert watcher.titles == titles
    assert "10 of its 10 runs failed. Elsewhere, 0% of such jobs failed." in watcher.last_text


def test_a_cluster_that_has_run_on_one_host_alone_does_not_blame_it(watch):
    """A large host can take a whole cluster, and without a batch name another cluster may be other work."""
    watcher = watch()
    watcher.record(failed(10, 1, "large"))
    watcher.at(610, *going(3, 2, 610))
    assert watcher.titles == ["FIRING failing"]


def test_a_host_that_also_runs_jobs_well_is_no_black_hole(watch):
    watcher = watch(min_failed_jobs=99)
    watcher.record(ad | {"JobBatchName": "scan"} for ad in failed(10, 1, "busy"))
    others = going(3, 2, 900, JobBatchName="scan") + going(3, 4, 900, Owner="bob", JobBatchName="fit")
    watcher.at(900, *others, *going(12, 3, 800, "busy", start=T0 + 100, Owner="bob", JobBatchName="fit"))
    assert watcher.titles == []


@pytest.mark.parametrize(("code", "titles"), [(13, ["FIRING holds"]), (1, []), (15, [])])
def test_holds(watch, code, titles):
    hold = {
        "JobStatus": 5,
        "HoldReasonCode": code,
        "HoldReasonSubCode": 2,
        "HoldReason": "reading <b>@all: no such file",
    }
    watcher = watch()
    watcher.record([job(1, proc, ServerTime=T0 + 60, EnteredCurrentStatus=T0 + 9, **hold) for proc in range(12)])
    watcher.at(60)
    assert watcher.titles == titles
    assert not titles or ("no such file" in watcher.last_text and not set("<@") & set(watcher.last_text))


@pytest.mark.parametrize(
    ("code", "step", "titles"), [(1019, HOUR, ["FIRING restarts"]), (1025, HOUR, []), (1019, DAY, [])]
)
def test_restarts(watch, code, step, titles):
    watcher, common = watch(), {"JobStartDate": T0, "VacateReasonCode": code, "VacateReason": "Preempted"}
    watcher.record(
        epoch(3000, 2900, start=T0 + n * step, NumShadowStarts=n + 1, RemoteWallClockTime=3000.0 * n, **common)
        for n in range(10)
    )
    watcher.at(10 * step)
    assert watcher.titles == titles
    assert not titles or "up to 10 lost runs" in watcher.last_text


def test_jobs_that_can_never_match(tmp_path):
    def idle(cluster, memory_mib):
        own = {"JobStatus": 1, "EnteredCurrentStatus": T0, "JobBatchName": f"b{cluster}", "RequestMemory": memory_mib}
        return [job(cluster, n, Requirements=Expression("TARGET.Memory >= RequestMemory"), **own) for n in range(7)]

    def firing(seconds):
        pool.time = T0 + seconds
        with pool.daemon(tmp_path) as daemon:
            daemon.run_once()
        return json.loads(succeed("alerts", "list", "--format", "json", "--state-dir", tmp_path).out)

    with StandInPool() as pool:
        full = {"Name": "slot1@a", "Machine": "a", "PartitionableSlot": True, "Memory": 0, "Start": True}
        pool.slot_ads = [full | {"TotalSlotMemory": 64_000, "Cpus": 0, "TotalSlotCpus": 8}]
        pool.schedds["ap"].put(*idle(1, 200_000), *idle(2, 60_000))
        assert firing(2 * HOUR) == []
        (row,) = firing(3 * HOUR)
        assert pick([row], "rule", "batch", "jobs") == [("unmatchable", "b1", 7)]
        assert "the most Memory on offer is 64000" in row["advice"]
        pool.slot_ads.append(full | {"Name": "slot1@b", "Machine": "b", "TotalSlotMemory": 256_000, "Cpus": 8})
        firing(4 * HOUR)
        assert firing(5 * HOUR) == []


def test_a_healthy_pool_is_quiet(watch):
    """`make bench ONLY=quiet_month` does the same for a month."""
    assert watch().follow(MadeUpPool(T0, 2)) == {}


def test_a_troubled_pool_is_not(watch):
    fired = watch().follow(MadeUpPool(T0, 3, has_troubles=True), 1800)
    assert {(rule, name) for rule, name, _ in fired} >= {
        ("low_efficiency", "theory1"),
        ("idle_gpus", "vision2"),
        ("slow_host", SLOW_HOST),
    }
    assert {name for _, name, _ in fired} <= {"theory1", "vision2", "genomics2", "genomics3", SLOW_HOST, BLACK_HOLE}
