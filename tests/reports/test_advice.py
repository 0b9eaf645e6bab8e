"""Advice that knows what a batch has done since, and what a run did over time."""

import json

import pytest
from pytest import approx

from dev.made_up import DAY, HOUR, T0, epoch, finished, job, running, save
from dev.stand_in import StandInPool
from tests.helpers import ROOT, pick, report, succeed

MIB, GIB = 2**20, 2**30


def batch(cluster, count, day, name="scan", **attributes):
    start = T0 + day * DAY
    return [
        finished(HOUR, 0.95 * HOUR, cluster, start, proc=proc, QDate=start, JobBatchName=name, **attributes)
        for proc in range(count)
    ]


def section(name, job_id, *source):
    return json.loads(succeed("job", job_id, *source, "--section", name, "--format", "json").out)


def test_a_request_that_was_lowered_is_mended(tmp_path):
    source = "--from", save(tmp_path / "history", *batch(1, 40, 0, RequestCpus=16), *batch(2, 10, 3, RequestCpus=1))
    (row,) = report("efficiency", *source)
    assert (row["finding"], row["savable_core_hours"]) == ("mended", approx(0, abs=1e-6))
    assert "That has been mended: since 2026-01-04, such jobs ask for 1 core" in row["advice"]
    assert "request_cpus" not in row["advice"] + succeed("job", "1.0", *source).out


@pytest.mark.parametrize(
    "later", [batch(2, 10, 3, "other", RequestCpus=1), batch(2, 10, 0, RequestCpus=1), batch(2, 10, 3, RequestCpus=16)]
)
def test_other_work_mends_nothing(tmp_path, later):
    (row,) = report("efficiency", "--from", save(tmp_path / "history", *batch(1, 40, 0, RequestCpus=16), *later))
    assert row["finding"] == "idle_cores"
    assert "request_cpus = 1" in row["advice"]
    assert "other" not in row["advice"]


def test_advice_names_its_batch(tmp_path):
    ads = *batch(1, 40, 0, "wide", RequestCpus=16), *batch(2, 900, 0, "narrow")
    (row,) = report("efficiency", "--from", save(tmp_path / "history", *ads))
    assert "wide" in row["advice"]
    assert "narrow" not in row["advice"]


@pytest.mark.parametrize(
    ("version", "line"),
    [("25.2.1", "Set request_memory = 2560 MB and retry_request_memory = 147456 MB"), ("24.0.9", "periodic_release")],
)
def test_a_few_large_jobs_get_a_second_try(tmp_path, version, line):
    own = {"RequestMemory": 150 * 1024, "CondorVersion": f"$CondorVersion: {version} 2025-10-01 $"}
    ads = batch(1, 198, 0, ResidentSetSize=2 * MIB, **own) + batch(2, 2, 0, ResidentSetSize=120 * MIB, **own)
    (row,) = report("efficiency", "--from", save(tmp_path / "history", *ads))
    assert pick([row], "finding", "suggested_memory_bytes", "suggested_retry_memory_bytes") == [
        ("excess_memory", 2560 * MIB, 144 * GIB)
    ]
    assert line in row["advice"]
    assert ("retry_request_memory" in row["advice"]) == (version == "25.2.1")


def test_many_large_jobs_do_not(tmp_path):
    own = {"RequestMemory": 150 * 1024}
    ads = batch(1, 120, 0, ResidentSetSize=2 * MIB, **own) + batch(2, 80, 0, ResidentSetSize=120 * MIB, **own)
    assert pick(report("efficiency", "--from", save(tmp_path / "history", *ads)), "finding") == ["efficient"]


def test_dagman_points_to_its_report(tmp_path):
    path = save(tmp_path / "history", finished(9 * HOUR, 5, 7, JobUniverse=7))
    assert "`condormeter report dag 7`" in " ".join(succeed("job", "7.0", "--from", path).out.split())


@pytest.fixture(scope="module")
def polled(tmp_path_factory):
    """Two 8-core jobs with a tenth of their cores' time. The first is busy for an hour, and then idle for nine."""
    state_dir, size = tmp_path_factory.mktemp("series"), {"RequestCpus": 8, "RequestMemory": 4096}
    cpu_at = {1: lambda age: 8.0 * min(age, HOUR), 2: lambda age: 0.8 * age}
    with StandInPool() as pool, pool.daemon(state_dir) as daemon:
        for age in range(900, 10 * HOUR, 900):
            pool.time = T0 + age
            for cluster, cpu in cpu_at.items():
                use = {"RemoteUserCpu": cpu(age), "StatsLifetimeStarter": age, "ResidentSetSize": age * 64}
                pool.schedds["ap"].put(running(age, cluster, JobBatchName=f"b{cluster}", **size | use))
            daemon.poll_all(is_last=False)
        pool.time = T0 + 10 * HOUR + 5
        for cluster in cpu_at:
            own = size | {"JobBatchName": f"b{cluster}", "ResidentSetSize": 10 * HOUR * 64}
            own["JobCurrentStartExecutingDate"] = T0
            pool.schedds["ap"].retire(finished(10 * HOUR, 8 * HOUR, cluster, **own))
        daemon.poll_all(is_last=True)
    return "--state-dir", state_dir


def test_a_series_is_bounded_and_adds_up(polled):
    for job_id, early_cores, late_cores in (("1.0", 8, 0), ("2.0", 0.8, 0.8)):
        rows = section("series", job_id, *polled)
        assert 1 < len(rows) <= 16
        assert (rows[0]["used_cores"], rows[-1]["used_cores"]) == (approx(early_cores), approx(late_cores, abs=0.01))
        assert sum(row["used_cores"] * (row["to_seconds"] - row["from_seconds"]) for row in rows) == approx(8 * HOUR)
        assert rows[-1]["memory_bytes"] == approx(10 * HOUR * 64 * 1024, rel=0.01)


def test_the_advice_follows_the_series(polled):
    assert pick(section("findings", "1.0", *polled), "finding", "suggested_cores") == [("idle_phase", None)]
    assert pick(section("findings", "2.0", *polled), "finding", "suggested_cores") == [("idle_cores", 1)]
    rows = report("efficiency", *polled, "--since", T0, "--by", "batch")
    assert sorted(pick(rows, "batch", "finding")) == [("b1", "idle_phase"), ("b2", "idle_cores")]


STOPPED = {"JobStatus": 3, "CompletionDate": 0, "ExitCode": None, "VacateReasonCode": 34, "VacateReason": "over"}
OUT_OF_MEMORY, OUT_OF_DISK = STOPPED | {"VacateReasonSubCode": 102}, STOPPED | {"VacateReasonSubCode": 104}


def with_memory(cluster, asked_mib, used_mib, **attributes):
    return batch(cluster, 40, cluster, RequestMemory=asked_mib, ResidentSetSize=used_mib * 1024, **attributes)


@pytest.mark.parametrize(
    ("ads", "is_mended"),
    [
        ([ad for day, cores in enumerate((16, 12, 8, 4, 1), 1) for ad in batch(day, 9, day, RequestCpus=cores)], True),
        (batch(1, 40, 1, RequestCpus=16) + batch(2, 1, 2, RequestCpus=15), False),
        ([*batch(1, 40, 1, RequestCpus=16), job(2, JobStatus=1, QDate=T0 + 2 * DAY, JobBatchName="scan")], True),
        (with_memory(1, 1024, 1024, **OUT_OF_MEMORY) + with_memory(2, 2048, 1500), True),
        (with_memory(1, 1024, 1024, **OUT_OF_MEMORY) + with_memory(2, 1100, 1100, **OUT_OF_MEMORY), False),
        (with_memory(1, 64_000, 4096) + with_memory(2, 1024, 1024, **OUT_OF_MEMORY), False),
        (batch(1, 40, 1, RequestDisk=MIB, **OUT_OF_DISK) + batch(2, 40, 2, RequestDisk=10 * MIB), True),
        (batch(1, 40, 2, RequestDisk=MIB, **OUT_OF_DISK) + batch(2, 40, 1, RequestDisk=10 * MIB), False),
    ],
)
def test_only_a_request_that_puts_an_end_to_it_mends_a_fault(tmp_path, ads, is_mended):
    dated = (
        ad | {"EnteredCurrentStatus": ad["QDate"], "ServerTime": T0 + 9 * DAY} if ad["JobStatus"] == 1 else ad
        for ad in ads
    )
    source = "--from", save(tmp_path / "ads", *dated)
    assert ("mended" in pick(section("findings", "1", *source), "finding")) == is_mended
    assert (pick(report("efficiency", *source), "finding") == ["mended"]) == is_mended


def test_who_has_followed_the_advice_for_a_second_try_is_left_in_peace(tmp_path):
    ads = batch(1, 190, 0, RequestMemory=2560, ResidentSetSize=2 * MIB)
    for proc in range(190, 200):
        first = {"RequestMemory": 2560, "ResidentSetSize": 2560 * 1024, "VacateReasonCode": 34, "VacateReason": "over"}
        second = {"RequestMemory": 147_456, "ResidentSetSize": 120 * MIB, "RemoteWallClockTime": HOUR + 600.0}
        own = {"proc": proc, "JobBatchName": "scan", "JobStartDate": T0}
        ads.append(epoch(600, 570, 1, VacateReasonSubCode=102, NumShadowStarts=1, **first | own))
        ads.append(finished(HOUR, HOUR, 1, T0 + 700, NumShadowStarts=2, **second | own))
    source = "--from", save(tmp_path / "ads", *ads)
    assert pick(report("efficiency", *source), "finding") == ["efficient"]
    assert "request_memory" not in succeed("job", "1", *source).out + succeed("job", "1.195", *source).out


def test_a_cluster_is_advised_as_its_whole_batch_is(tmp_path):
    own = {"RequestMemory": 150 * 1024}
    ads = batch(1, 198, 0, ResidentSetSize=2 * MIB, **own) + batch(2, 2, 0, ResidentSetSize=120 * MIB, **own)
    rows = section("findings", "1", "--from", save(tmp_path / "history", *ads))
    assert pick(rows, "suggested_memory_bytes", "suggested_retry_memory_bytes") == [(2560 * MIB, 144 * GIB)]


def test_a_logs_rounded_memory_is_never_above_the_runs_peak():
    source = "--from", ROOT / "tests/recordings/25/troubles", "--format", "json"
    (run,) = json.loads(succeed("job", "7.0", *source).out)
    stretches = json.loads(succeed("job", "7.0", "--section", "series", *source).out)
    assert pick(stretches, "memory_bytes") == [run["memory_bytes"]] * 2
