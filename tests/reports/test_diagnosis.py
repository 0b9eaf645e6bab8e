"""Jobs whose trouble is known by construction, and what `job` and `report efficiency` make of them."""

import json

import pytest
from pytest import approx

from dev.made_up import HOUR, T0, Expression, epoch, finished, job, running, save
from tests.helpers import pick, report, succeed

MIB, GIB = 2**20, 2**30
MEMORY_HOLD = "Error from slot1_1@node1: Job has gone over cgroup memory limit of 2048 megabytes. Peak usage: 2047"
MISSING_INPUT = (
    "Transfer input files failure at access point ap while sending files to execution point slot1_1@node1. "
    "Details: reading from file /home/alice/genome.fa: (errno 2) No such file or directory"
)


def batch(name, count, cluster, wall, cpu, **attributes):
    usual = {"Owner": name, "JobBatchName": name, "RequestMemory": 2048, "ResidentSetSize": 1500 * 1024}
    return [finished(wall, cpu, cluster, proc=proc, **usual | attributes) for proc in range(count)]


def held(cluster, code, subcode, reason, **attributes):
    hold = {"JobStatus": 5, "HoldReasonCode": code, "HoldReasonSubCode": subcode, "HoldReason": reason}
    return job(cluster, **{"ServerTime": T0 + 9 * HOUR, "EnteredCurrentStatus": T0} | hold | attributes)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    transfer = {"JobCurrentStartTransferInputDate": T0, "JobCurrentFinishTransferInputDate": T0 + 2 * HOUR}
    transfer |= {"JobCurrentStartExecutingDate": T0 + 2 * HOUR, "RequestCpus": 4}
    ran = {"JobCurrentStartDate": T0, "NumShadowStarts": 1, "LastJobStatus": 2}
    out_of_memory = ran | {"JobCurrentStartExecutingDate": T0, "EnteredCurrentStatus": T0 + HOUR, "Owner": "tight"}
    out_of_memory |= {"RemoteWallClockTime": 3600.0, "RemoteUserCpu": 3240.0, "RequestMemory": 2048}
    out_of_memory |= {"ResidentSetSize": 2047 * 1024, "VacateReason": "Claim deactivated", "VacateReasonCode": 1004}
    ads = [
        *batch("stager", 5, 1, 8900, 0.97 * 4 * 1700, **transfer),
        *batch("idlegpu", 10, 2, 5 * HOUR, 4.5 * HOUR, RequestGPUs=4, GPUsAverageUsage=0.08),
        *batch("goodgpu", 50, 3, 10 * HOUR, 16 * HOUR, RequestCpus=8, RequestGPUs=1, GPUsAverageUsage=0.95),
        held(4, 34, 102, MEMORY_HOLD, **out_of_memory),
        finished(4, 0, 5, ExitCode=127),
        held(6, 13, 2, MISSING_INPUT, **ran, RemoteWallClockTime=1.0, EnteredCurrentStatus=T0 + 1),
        *batch("hoarder", 10, 7, 5 * HOUR, 4.8 * HOUR, RequestMemory=200_000, ResidentSetSize=1571 * 1024),
        *batch("parallel", 20, 8, 5 * HOUR, 0.9 * 8 * 5 * HOUR, RequestCpus=8),
        *batch("mixed", 400, 9, HOUR, 0.95 * HOUR, JobBatchName="serial"),
        *batch("mixed", 2, 10, 5 * HOUR, 0.8 * 16 * 5 * HOUR, JobBatchName="threads", RequestCpus=16),
        job(11, JobStatus=1, ServerTime=T0 + HOUR, RequestMemory=600_000)
        | {"Requirements": Expression('TARGET.OpSys == "LINUX" && TARGET.Memory >= RequestMemory')},
        held(12, 15, 0, "submitted on hold at user's request"),
        *batch("single", 20, 13, 5 * HOUR, 4.9 * HOUR, RequestCpus=8),
    ]
    ads += [ad for number in range(30) for ad in batch(f"user{number}", 10, 100 + number, 4 * HOUR, 2.5 * HOUR)]
    slots = [
        {"MyType": "Machine", "Name": f"slot1@node{number}", "Machine": f"node{number}", "State": "Unclaimed"}
        | {"PartitionableSlot": True, "OpSys": "LINUX", "Start": True, "Requirements": True, "MyCurrentTime": T0}
        | {"Cpus": 64, "Memory": memory, "GPUs": 2, "Disk": 10**9}
        | {"TotalSlotCpus": 64, "TotalSlotMemory": memory, "TotalSlotGPUs": 2}
        for number, memory in enumerate((128_000, 256_000))
    ]
    directory = tmp_path_factory.mktemp("pool")
    save(directory / "jobs", *ads)
    save(directory / "slots", *slots)
    return directory


def findings(source, job_id):
    return json.loads(succeed("job", job_id, "--from", source, "--section", "findings", "--format", "json").out)


def text_of(source, job_id):
    return " ".join(succeed("job", job_id, "--from", source).out.split())


@pytest.mark.parametrize(
    ("job_id", "verdicts", "words"),
    [
        ("1.0", ["transfer_bound"], ["81% of the time", "(97%), so keep the cores"]),
        ("3.0", ["efficient"], ["The GPU was 95% busy"]),
        ("5.0", ["failed"], ["exit code 127 after 00:00:04"]),
        ("6.0", ["transfer_failed"], ["/home/alice/genome.fa"]),
        ("8.0", ["efficient"], ["nothing to change"]),
        ("11.0", ["unmatchable"], ["No machine meets TARGET.Memory >= RequestMemory", "on offer is 256000"]),
        ("12.0", ["held"], ["submitted on hold at user's request"]),
    ],
)
def test_a_job_that_needs_no_other_size(pool, job_id, verdicts, words):
    rows, text = findings(pool, job_id), text_of(pool, job_id)
    assert pick(rows, "finding") == verdicts
    assert pick(rows, "suggested_cores", "suggested_memory_bytes", "suggested_gpus") == [(None, None, None)]
    assert [word for word in words if word not in text] == [], text
    assert "request_" not in text
    assert "Look for waits" not in text


def test_a_memory_hold_gives_its_own_reason_and_a_larger_request(pool):
    ((verdict, memory_bytes),), text = (
        pick(findings(pool, "4.0"), "finding", "suggested_memory_bytes"),
        text_of(pool, "4.0"),
    )
    assert verdict == "out_of_memory"
    assert memory_bytes > 2048 * MIB
    assert MEMORY_HOLD in text
    assert "Claim deactivated" not in text
    assert f"request_memory = {memory_bytes // MIB} MB" in text


def test_sizes_are_suggested_where_something_lies_idle(pool):
    assert pick(findings(pool, "2.0"), "finding", "suggested_gpus") == [("idle_gpus", 1)]
    assert pick(findings(pool, "13.0"), "finding", "suggested_cores") == [("idle_cores", 1)]
    ((verdict, memory_bytes),) = pick(findings(pool, "7.0"), "finding", "suggested_memory_bytes")
    assert verdict == "excess_memory"
    assert 1571 * MIB < memory_bytes <= 2048 * MIB


def test_the_ranking_follows_the_scarcest_thing_held(pool):
    rows = report("efficiency", "--from", pool)
    by_owner = {row["owner"]: row for row in rows}
    assert pick(rows[:3], "owner", "finding") == [
        ("idlegpu", "idle_gpus"),
        ("hoarder", "excess_memory"),
        ("single", "idle_cores"),
    ]
    assert by_owner["idlegpu"]["idle_gpu_hours"] == approx(10 * 5 * (4 - 0.08))
    assert by_owner["hoarder"]["idle_memory_gib_hours"] == approx(10 * 5 * (200_000 - 1571) / 1024)
    # Its cores are the idlest of all, and its GPU is well used.
    assert max(rows, key=lambda row: row["idle_core_hours"])["owner"] == "goodgpu"
    assert (by_owner["goodgpu"]["finding"], by_owner["goodgpu"]["waste_core_hours"]) == ("efficient", 0)
    assert (by_owner["stager"]["finding"], by_owner["stager"]["suggested_cores"]) == ("transfer_bound", 4)
    assert (by_owner["parallel"]["finding"], by_owner["parallel"]["suggested_cores"]) == ("efficient", 8)
    assert (by_owner["mixed"]["finding"], by_owner["mixed"]["suggested_cores"]) == ("efficient", None)


def test_a_cluster_is_summed_up(tmp_path):
    ads = batch("alice", 6, 7, HOUR, HOUR, RequestCpus=4)
    ads += [finished(4, 0, 7, proc=proc, ExitCode=127, RequestCpus=4, JobBatchName="alice") for proc in (6, 7, 8)]
    path = save(tmp_path / "history", *ads, finished(HOUR, HOUR, 70))
    text = text_of(path, "7")
    assert "Cluster 7 of alice on ap: 6 completed, 3 failed" in text
    assert "9 jobs had 9 runs, and 24.0 core-hours" in text
    assert pick(findings(path, "7"), "finding", "suggested_cores") == [("idle_cores", 1), ("failed", None)]


def test_what_an_earlier_run_left_in_the_ad_is_unknown(tmp_path):
    left = {"JobCurrentStartTransferInputDate": T0, "JobCurrentFinishTransferInputDate": T0 + 600, "RequestGPUs": 1}
    left |= {"GPUsAverageUsage": 0.9, "GPUsMemoryUsage": 7000, "JobStartDate": T0}
    first = epoch(HOUR, 100, NumShadowStarts=1, VacateReasonCode=1004, **left)
    first["JobCurrentStartExecutingDate"] = T0 + 600
    second = finished(5, 1, start=T0 + 2 * HOUR, NumShadowStarts=2, RemoteWallClockTime=HOUR + 5.0, **left)
    second["JobCurrentStartExecutingDate"] = T0 + 2 * HOUR
    rows = report("runs", "--from", save(tmp_path / "epochs", first), "--from", save(tmp_path / "history", second))
    assert pick(rows, "input_seconds", "gpu_efficiency", "gpu_memory_bytes") == [
        (600, 0.9, 7000 * MIB),
        (None, None, None),
    ]


def test_a_young_job_gets_no_advice(tmp_path):
    path = save(tmp_path / "queue", running(1500, RequestCpus=8, RemoteUserCpu=30.0, StatsLifetimeStarter=1400))
    assert pick(findings(path, "1.0"), "finding", "suggested_cores") == [("no_evidence", None)]


def test_failures_by_cause(pool):
    rows = {row["cause"]: row for row in report("failures", "--from", pool)}
    keys = ("runs", "holds_without_run", "lost_core_hours", "whose_move", "message")
    assert {cause: pick([row], *keys)[0] for cause, row in rows.items()} == {
        "out_of_memory": (1, 0, 1, "owner", MEMORY_HOLD),
        "exit_code": (1, 0, approx(4 / HOUR), "owner", "Exit code 127"),
        "input_transfer": (1, 0, approx(1 / HOUR), "owner", MISSING_INPUT),
        "submitted_on_hold": (0, 1, 0, "owner", "submitted on hold at user's request"),
    }
    assert pick(report("failures", "--from", pool, "--by", "owner"), "owner", "runs") == [("tight", 1), ("alice", 2)]


def test_listings_filter_sort_and_cut(pool):
    assert pick(report("runs", "--from", pool, "--outcome", "failed"), "job_id") == ["5.0"]
    assert pick(report("jobs", "--from", pool, "--batch", "threads"), "job_id") == ["10.0", "10.1"]
    assert pick(report("runs", "--from", pool, "--sort", "wall_seconds", "--top", 2), "owner") == ["goodgpu"] * 2
    assert pick(report("jobs", "--from", pool, "--sort", "cpu_efficiency:asc", "--top", 1), "job_id") == ["5.0"]
    assert pick(report("usage", "--from", pool, "--by", "week"), "week") == ["2026-W01"]


@pytest.mark.parametrize(
    "command",
    [*(f"report {name}" for name in ("runs", "jobs", "usage", "efficiency", "failures", "hosts", "capacity")), "job 6"],
)
def test_tables_fit_80_columns(pool, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    lines = succeed(*command.split(), "--from", pool).out.splitlines()
    assert 40 < max(map(len, lines)) <= 80
    assert " 1 cores" not in " ".join(lines)


def test_dropped_columns_are_named_and_reasons_stay_whole(pool, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert "No room for Basis" in succeed("report", "runs", "--from", pool).out
    assert MISSING_INPUT in " ".join(succeed("report", "failures", "--from", pool).out.split())
    assert "<bool>" not in succeed("report", "jobs", "--help").out
