"""Polls and their cursors, against a schedd in this process."""

import sqlite3
from unittest import mock

import htcondor2
import pytest
from pytest import approx

from condormeter.ledger.alerts import load_alerts
from condormeter.ledger.opening import read_ledger
from condormeter.ledger.recorder import Recorder
from condormeter.sources.pool.workers import NoAnswerError
from dev.made_up import DAY, HOUR, T0, finished, job, running
from dev.stand_in import StandInPool
from tests.helpers import pick, report


@pytest.fixture
def pool():
    with StandInPool() as pool:
        yield pool


@pytest.fixture
def schedd(pool):
    return pool.schedds["ap"]


@pytest.fixture
def poll(pool, tmp_path):
    """Polls at that age of the pool, and returns the schedd's health. Each poll is a new daemon's first."""

    def poll(age, **flags):
        pool.time = T0 + age
        with pool.daemon(tmp_path, **flags) as daemon:
            daemon.poll_all(is_last=False)
            return daemon.monitors["ap"].health if daemon.monitors else None

    return poll


@pytest.fixture
def rows(tmp_path):
    return lambda name, *options: report(name, "--state-dir", tmp_path, *options)


def sampled(cpu, age, cluster=1, **attributes):
    return running(0, cluster, RemoteUserCpu=float(cpu), StatsLifetimeStarter=age, JobStartDate=T0, **attributes)


def test_only_jobs_with_news_are_fetched(schedd, poll, rows):
    schedd.put(*(sampled(500, 1000, cluster) for cluster in range(1, 21)), job(30, JobStatus=1))
    assert [poll(1100).ads_read, poll(1160).ads_read] == [20, 0]
    schedd.put(sampled(1400, 2000, 7))
    assert poll(2100).ads_read == 1
    assert pick(rows("running")[5:7], "wall_seconds", "cpu_efficiency") == [(2100, 0.5), (2100, 0.7)]
    assert rows("running")[6]["recent_cpu_efficiency"] == approx(0.9)


def test_a_job_that_ends_is_one_run_and_no_longer_runs(schedd, poll, rows):
    schedd.put(sampled(500, 1000))
    poll(1100)
    schedd.retire(finished(1150, 600))
    poll(1160)
    assert (rows("running"), pick(rows("runs"), "wall_seconds", "cpu_seconds")) == ([], [(1150, 600)])


def test_a_restart_between_two_polls_is_two_runs_without_epoch_history(schedd, poll, rows):
    schedd.epoch_ads = None
    schedd.put(sampled(500, 1000, NumShadowStarts=1))
    poll(1100)
    earlier = {"RemoteWallClockTime": 1110.0, "LastVacateTime": T0 + 1110, "JobStartDate": T0, "JobLastStartDate": T0}
    schedd.put(running(0, start=T0 + 1130, NumShadowStarts=2, **earlier))
    poll(1160)
    assert pick(rows("runs"), "wall_seconds", "outcome") == [(1110, "evicted")]
    assert pick(rows("running"), "wall_seconds", "total_wall_seconds", "cpu_seconds") == [(30, 1140, None)]


@pytest.mark.parametrize(
    ("seconds", "next_run", "expected"),
    [
        (1, {"JobCurrentStartExecutingDate": T0 + 51}, ("not_started", "unknown", 0)),
        (0, {"JobCurrentStartExecutingDate": T0 + 51}, ("not_started", "unknown", 0)),
        (30, {}, ("not_started", "unknown", 0)),
        (30, {"NumHolds": 1, "LastHoldReasonCode": 13}, ("not_started", "input_transfer", 0)),
        # These two did execute, or may have, after the poll that saw them.
        (30, {"JobCurrentStartExecutingDate": T0 + 5}, ("evicted", "preempted", None)),
        (30, {"JobCurrentStartExecutingDate": T0 + 51}, ("evicted", "preempted", None)),
    ],
)
def test_a_start_that_fails_between_two_polls_is_no_eviction(schedd, poll, rows, seconds, next_run, expected):
    schedd.epoch_ads = None
    starting = {"JobStatus": 2, "JobStartDate": T0, "NumJobStarts": 0}
    schedd.put(job(1, JobCurrentStartDate=T0, NumShadowStarts=1, **starting))
    poll(0)
    earlier = {"RemoteWallClockTime": float(seconds), "LastVacateTime": T0 + seconds, "JobLastStartDate": T0}
    schedd.put(job(1, JobCurrentStartDate=T0 + 50, NumShadowStarts=2, **starting, **earlier, **next_run))
    poll(60)
    assert pick(rows("runs"), "wall_seconds", "outcome", "cause", "cpu_seconds") == [(seconds, *expected)]


def test_the_cursor_reads_each_record_once(schedd, poll, rows):
    schedd.retire(*(finished(9, 1, cluster) for cluster in range(1, 31)))
    assert [poll(60).ads_read, poll(120).ads_read] == [30, 0]
    schedd.retire(finished(9, 1, 31, start=T0 - DAY), finished(9, 1, 32))
    assert (poll(180).ads_read, len(rows("jobs"))) == (2, 32)


def test_the_cursor_stays_until_its_records_are_stored(schedd, poll, rows):
    schedd.retire(finished(9, 1, 1))
    poll(60)
    schedd.retire(finished(9, 1, 2))
    record = Recorder.record

    def fail_on_news(recorder, ads=(), **options):
        if any(ad.cluster == 2 for ad in ads):
            raise sqlite3.OperationalError("disk I/O error")
        return record(recorder, ads, **options)

    with mock.patch.object(Recorder, "record", fail_on_news):
        assert poll(120).up == 0
    assert (poll(180).up, pick(rows("jobs"), "job_id")) == (1, ["1.0", "2.0"])


def test_a_history_that_has_lost_the_cursor_is_a_gap(schedd, poll):
    schedd.retire(*(finished(cluster, 1, cluster) for cluster in range(1, 11)))
    assert poll(60).open_gaps == 0
    schedd.history_ads = [finished(50, 1, 50)]
    assert [poll(120).open_gaps, poll(180).gaps] == [1, 1]


@pytest.mark.parametrize("error", [htcondor2.HTCondorException("no answer"), KeyError("a bug"), MemoryError()])
def test_any_error_takes_a_schedd_down_and_ends_no_run(schedd, poll, rows, error):
    schedd.put(sampled(500, 1000))
    assert poll(1100).up == 1
    schedd.error = error
    assert (poll(1160).up, len(rows("running")), rows("runs")) == (0, 1, [])


def test_a_hung_docker_job_loses_its_efficiency_and_stalls(schedd, poll, rows, tmp_path):
    for age in range(600, 4 * HOUR, 600):
        schedd.put(running(0, JobStartDate=T0, WantDocker=True, RemoteUserCpu=0.91 * min(age, HOUR)))
        poll(age)
    (row,) = rows("running")
    assert (row["recent_cpu_efficiency"], row["cpu_efficiency"]) == (0, approx(0.91 * HOUR / age, abs=0.03))
    with read_ledger(tmp_path) as ledger:
        assert [alert.rules for alert in load_alerts(ledger) if alert.is_firing] == [["stalled"]]


def test_a_busy_docker_job_does_not_stall_between_its_reports(schedd, poll, rows):
    for age in range(1260, 3 * HOUR, 300):
        schedd.put(running(0, JobStartDate=T0, WantDocker=True, RemoteUserCpu=float(age // 900 * 900)))
        poll(age)
        assert (rows("running")[0]["recent_cpu_efficiency"] or 1) > 0.7


def test_waiting_jobs_and_transfer_shadows_are_no_runs(schedd, poll, rows, influx, database):
    shadow = running(0, 3, ProcId=-1001, GlobalJobId=f"ap#3.0#{T0}")
    schedd.put(job(1, JobStatus=9, RequestCpus=2), job(2, JobStatus=10, ShadowBday=T0), shadow)
    schedd.epoch_ads.append(shadow | {"EpochWriteDate": T0 + 30})
    schedd.cluster_ads.append(job(4, ProcId=None, RequestCpus=4, TotalSubmitProcs=100, JobMaterializeNextProcId=10))
    for age in (60, 120):
        health = poll(age, influx={"url": influx.url, "bucket": database})
        assert (health.ads_read, health.ads_skipped) == (0, 0)
    assert rows("runs") == rows("running") == []
    totals = influx.query(database, "SELECT * FROM condor_queue")
    assert pick(totals, "running_jobs", "idle_jobs", "idle_cores", "unmaterialized_cores") == [(0, 2, 3, 90 * 4)] * 2


def test_a_hibernating_node_is_not_free(pool, poll, rows):
    slot = {"State": "Unclaimed", "PartitionableSlot": True, "Cpus": 8, "Memory": 16_000}
    pool.slot_ads = [slot | {"Name": "a", "Machine": "a"}, slot | {"Name": "b", "Machine": "b", "Offline": True}]
    poll(60)
    assert pick(rows("capacity", "--section", "slots"), "total_cores", "free_cores", "offline_cores") == [(16, 8, 8)]


@pytest.mark.parametrize("advertised", [0, 1, 2, 3], ids=["none-yet", "one-late", "all", "one-stale"])
def test_a_node_keeps_its_size_while_the_ads_of_its_slots_come_and_go(pool, poll, rows, advertised):
    whole = {"TotalSlotCpus": 8, "TotalSlotMemory": 16_384, "PartitionableSlot": True}
    pool.slot_ads = [
        {"Name": "slot1@a_1", "Machine": "a", "State": "Unclaimed", "Cpus": 4, "Memory": 14_336} | whole,
        {"Name": "slot2@a_1", "Machine": "a", "State": "Owner", "Cpus": 1, "Memory": 1024},
        *(
            {"Name": f"slot1_{number}@a_1", "Machine": "a", "State": "Claimed", "Cpus": 2, "Memory": 1024}
            for number in range(1, advertised + 1)
        ),
    ]
    poll(60)
    (slots,) = rows("capacity", "--section", "slots")
    assert pick([slots], "total_cores", "claimed_cores", "free_cores") == [(9, 4, 4)]
    assert slots["total_memory_bytes"] == 17 * 2**30


def test_a_running_dag_node_has_its_job_type(schedd, poll, rows):
    schedd.put(sampled(500, 1000, DAGNodeName="align_0017", DAGManJobId=9))
    poll(HOUR)
    assert pick(rows("usage", "--by", "job_type"), "job_type", "core_hours") == [("align", 1)]


def test_an_excluded_schedds_runs_end_where_they_were_last_seen(schedd, poll, rows):
    schedd.put(sampled(500, 1000))
    poll(HOUR)
    poll(2 * HOUR, condor={"exclude_schedds": ["ap"]})
    assert (rows("running"), pick(rows("runs"), "wall_seconds", "basis")) == ([], [(HOUR, "observed")])


@pytest.mark.parametrize("ends_meanwhile", [False, True])
def test_a_dead_schedds_run_ends_and_counts_once_when_it_returns(schedd, poll, rows, ends_meanwhile):
    schedd.put(sampled(500, 1000))
    poll(10 * HOUR)
    schedd.is_listed, schedd.error = False, htcondor2.HTCondorException("no answer")
    poll(20 * HOUR)
    assert len(rows("running")) == 1
    poll(35 * HOUR)
    assert (rows("running"), pick(rows("runs"), "wall_seconds")) == ([], [10 * HOUR])
    schedd.is_listed, schedd.error = True, None
    if ends_meanwhile:
        schedd.retire(finished(40 * HOUR, 600, JobStartDate=T0))
    poll(40 * HOUR)
    assert pick(rows("usage"), "core_hours", "runs") == [(40, int(ends_meanwhile))]


def test_one_reading_of_the_pool_has_no_recent_figure(pool, schedd):
    schedd.put(sampled(500, 1000))
    pool.time = T0 + 1100
    assert pick(report("running", "--pool", pool.address), "cpu_efficiency", "recent_cpu_efficiency") == [(0.5, None)]


def test_the_newest_jobs_do_not_wait_for_a_first_whole_read_of_the_history(schedd, poll, rows):
    schedd.retire(*(finished(100 + cluster, 50, cluster) for cluster in range(1, 6)))
    with (
        mock.patch("condormeter.collect.poll._NEWEST_RECORDS", 2),
        mock.patch("condormeter.sources.pool.history._History.scan", side_effect=htcondor2.HTCondorException("slow")),
    ):
        assert not poll(200).up
    assert pick(rows("jobs"), "job_id") == ["4.0", "5.0"]
    poll(260)
    assert pick(rows("runs"), "job_id") == ["1.0", "2.0", "3.0", "4.0", "5.0"]


@pytest.mark.parametrize("sample_every_polls", [0, 1], ids=["quick pass", "full pass"])
def test_an_ad_that_stalls_projections_fails_no_poll(pool, schedd, tmp_path, sample_every_polls):
    answer = schedd.query

    def stalling(constraint, projection=(), **options):
        if projection:
            raise NoAnswerError("no answer")
        return answer(constraint, **options)

    schedd.put(sampled(500, 1000))
    with pool.daemon(tmp_path, sample_every_polls=sample_every_polls) as daemon:
        for age, schedd.query in ((1100, answer), (1160, stalling)):
            pool.time = T0 + age
            daemon.poll_all(is_last=False)
            assert daemon.monitors["ap"].health.up
