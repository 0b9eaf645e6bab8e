"""Waiting and held jobs, for what a small real pool cannot show. tests/pool/test_waiting.py has the rest."""

import pytest
from pytest import approx

from dev.made_up import DAY, HOUR, T0, Expression, finished, job, save
from dev.stand_in import StandInPool
from tests.helpers import pick, report, succeed

NOW = T0 + 5 * HOUR
SLOT = {"MyType": "Machine", "Name": "slot1@a", "Machine": "a", "State": "Unclaimed", "PartitionableSlot": True}
SLOT |= {"Cpus": 8, "TotalSlotCpus": 8, "Memory": 64_000, "TotalSlotMemory": 64_000, "MyCurrentTime": NOW}
SLOT |= {"Start": True, "Requirements": Expression("START")}
FULL = SLOT | {"Cpus": 0}


def idle(cluster=1, proc=0, **attributes):
    own = {"JobStatus": 1, "EnteredCurrentStatus": T0, "ServerTime": NOW, "JobBatchName": f"b{cluster}"}
    return job(cluster, proc, **own | {"Requirements": Expression("TARGET.Cpus >= RequestCpus")} | attributes)


@pytest.fixture(params=["files", "ledger"])
def source(request, tmp_path):
    with StandInPool() as pool:

        def source(slot, *ads):
            if request.param == "files":
                save(tmp_path / "jobs", *ads)
                save(tmp_path / "slots", slot)
                return "--from", tmp_path
            pool.slot_ads, pool.time = [slot], NOW
            pool.schedds["ap"].put(*(ad for ad in ads if ad["JobStatus"] != 4))
            pool.schedds["ap"].retire(*(ad for ad in ads if ad["JobStatus"] == 4))
            with pool.daemon(tmp_path) as daemon:
                daemon.run_once()
            return "--state-dir", tmp_path

        yield source


LONG_CLAUSE = " || ".join(f'TARGET.Machine == "node{number}.example.org"' for number in range(12))
GPU = {"GPUs": 1, "TotalSlotGPUs": 1, "GPUs_GPU_0": Expression("[Capability = 7.5]")}
GPU |= {"AvailableGPUs": Expression("{GPUs_GPU_0}")}
WANTS_GPU = {"RequestGPUs": 1, "RequireGPUs": Expression("Capability >= 8.0")}
WANTS_GPU["Requirements"] = Expression("countMatches(MY.RequireGPUs, TARGET.AvailableGPUs) >= RequestGPUs")
DEDICATED = {"DedicatedScheduler": "DedicatedScheduler@ap"}
REFUSED = {"LastRejMatchTime": NOW - 60, "AutoClusterId": 1}


@pytest.mark.parametrize(
    ("slot", "attributes", "cause", "words"),
    [
        (SLOT, {}, "next_cycle", "With room for it now: 1"),
        (FULL, {}, "busy", "None has room"),
        (FULL, REFUSED | {"LastRejMatchReason": "insufficient priority"}, "priority", "condor_userprio"),
        (FULL, REFUSED | {"LastRejMatchReason": "no match found"}, "busy", "None has room"),
        (SLOT | {"Healthy": False, "Requirements": Expression("START && Healthy")}, {}, "unavailable", "Healthy"),
        (SLOT | {"Requirements": Expression('START && TARGET.Owner == "bob"')}, {}, "unmatchable", '"bob"'),
        (SLOT | GPU, WANTS_GPU, "unmatchable", "Capability >= 8.0, RequestGPUs = 1, and the most Capability on offer"),
        (SLOT, {"Requirements": Expression(f"true && ({LONG_CLAUSE})")}, "unmatchable", LONG_CLAUSE),
        (SLOT, {"CronHour": 3, "Requirements": Expression("time() >= DeferralTime")}, "deferred", "cron job"),
        (SLOT, {"Requirements": Expression("time() > 4000000000")}, "deferred", "depend on the time"),
        (SLOT | {"Up": False, "Start": Expression('Up || TARGET.Owner == "root"')}, {}, "unavailable", "Up"),
        (SLOT | {"Cpus": 4, "Start": Expression("TARGET.RequestCpus > 3 || Cpus < 8")}, {}, "next_cycle", "room"),
        (SLOT | {"Cpus": 2, "Start": Expression("TARGET.RequestCpus > 3 || Cpus > 4")}, {}, "busy", "None has room"),
        (SLOT | DEDICATED, {"JobUniverse": 11, "MinHosts": 20}, "unmatchable", "have room for 8"),
        (SLOT | DEDICATED | {"Cpus": 5}, {"JobUniverse": 11, "MinHosts": 6}, "busy", "None has room"),
    ],
)
def test_why_a_job_is_idle(source, slot, attributes, cause, words):
    place = source(slot, idle(**attributes))
    (row,) = report("waiting", *place)
    assert pick([row], "owner", "batch", "status", "jobs", "oldest_seconds", "cause") == [
        ("alice", "b1", "idle", 1, 5 * HOUR, cause)
    ]
    assert words in row["advice"]
    assert " ".join(row["advice"].split()) in " ".join(succeed("job", "1.0", *place).out.split())


def test_time_on_hold_is_apart_from_time_in_the_queue(source):
    hold = {"JobStatus": 5, "HoldReasonCode": 1, "HoldReason": "via condor_hold", "EnteredCurrentStatus": NOW - HOUR}
    place = source(FULL, idle(), idle(1, 1), idle(1, 2, **hold))
    assert pick(report("waiting", *place), "status", "jobs", "idle_seconds", "held_seconds") == [
        ("idle", 2, 5 * HOUR, None),
        ("held", 1, None, HOUR),
    ]


@pytest.mark.parametrize(
    ("code", "cause", "words"),
    [
        (20, "missed_start_time", "widen deferral_window"),
        (23, "cannot_start", "the site's to fix"),
        (25, "cannot_start", "cron_ lines"),
        (36, "checkpoint_failed", "checkpoint_exit_code"),
        (49, "cannot_start", "the site's to fix"),
    ],
)
def test_hold_codes(source, code, cause, words):
    (row,) = report("waiting", *source(SLOT, idle(JobStatus=5, HoldReasonCode=code, HoldReason="why")))
    assert row["cause"] == cause
    assert words in row["advice"]


def test_the_usual_wait_is_that_of_like_requests(source):
    def waited(cluster, cores, seconds):
        own = {"RequestCpus": cores, "QDate": T0 - DAY}
        return [finished(60, 60, cluster, T0 - DAY + seconds, proc=proc, **own) for proc in range(30)]

    place = source(FULL, idle(RequestCpus=8), *waited(2, 8, 2 * HOUR), *waited(3, 1, 60))
    assert pick(report("waiting", *place), "usual_wait_seconds") == [approx(2 * HOUR, rel=0.1)]


def test_a_long_queue_is_counted_in_groups_and_each_job_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr("condormeter.sources.pool.waiting._SAMPLED_JOBS", 20)
    with StandInPool() as pool, pool.daemon(tmp_path) as daemon:
        pool.slot_ads, pool.time = [FULL], NOW
        pool.schedds["ap"].put(
            *(idle(n, proc, RequestCpus=cores) for n, cores in ((1, 1), (2, 9)) for proc in range(50))
        )
        daemon.run_once()
        place = "--state-dir", tmp_path
        assert pick(report("waiting", *place), "batch", "jobs", "cause") == [
            ("b1", 50, "busy"),
            ("b2", 50, "unmatchable"),
        ]
        assert "can never match" in succeed("job", "2.37", *place).out


@pytest.mark.parametrize("sampled_jobs", [5, 2000])
def test_holds_with_one_code_are_told_apart(source, monkeypatch, sampled_jobs):
    monkeypatch.setattr("condormeter.sources.pool.waiting._SAMPLED_JOBS", sampled_jobs)
    holds = [(26, 0, "wall time limit exceeded"), *[(26, 0, "memory usage exceeded")] * 8, *[(34, 104, "over")] * 2]
    names = ("HoldReasonCode", "HoldReasonSubCode", "HoldReason")
    ads = (idle(1, proc, JobStatus=5, **dict(zip(names, hold, strict=True))) for proc, hold in enumerate(holds))
    rows = report("waiting", *source(SLOT, *ads))
    assert pick(rows, "cause", "jobs") == [("out_of_memory", 8), ("out_of_disk", 2), ("time_limit", 1)]
