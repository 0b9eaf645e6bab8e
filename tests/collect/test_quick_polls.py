"""The polls between two full passes, which ask a schedd only about starts and ends."""

import threading
from unittest import mock

import htcondor2
import pytest

from condormeter.sources.pool.queue import RUNNING
from dev.made_up import T0, epoch, finished, job, running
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
    """Polls at that age of the pool. Returns how many running jobs the schedd had to send, as updates or whole."""
    schedd, sent = pool.schedds["ap"], []
    query = schedd.query

    def counting_query(constraint, projection=(), limit=None, opts=None):
        ads = query(constraint, projection, limit, opts)
        sent.extend([] if opts or constraint.startswith(f"!{RUNNING}") else ads)
        return ads

    schedd.query = counting_query
    with pool.daemon(tmp_path) as daemon:

        def poll(age):
            pool.time = T0 + age
            sent.clear()
            daemon.poll_all(is_last=False)
            return len(sent)

        yield poll


@pytest.fixture
def rows(tmp_path):
    return lambda name: report(name, "--state-dir", tmp_path)


def sampled(cpu, age, cluster=1, **attributes):
    return running(
        0, cluster, RemoteUserCpu=float(cpu), StatsLifetimeStarter=age, RemoteSysCpu=0.0, JobStartDate=T0, **attributes
    )


@pytest.fixture(autouse=True)
def twenty_jobs(schedd, poll):
    schedd.put(*(sampled(500, 1000, cluster) for cluster in range(1, 21)), job(30, JobStatus=1))
    poll(1100)


def test_four_polls_in_five_fetch_no_job_that_simply_runs(poll, rows):
    assert [poll(1100 + 60 * minute) for minute in range(1, 11)] == [0, 0, 0, 0, 20] * 2
    assert {row["wall_seconds"] for row in rows("running")} == {1700}


def test_a_start_and_an_end_show_at_the_next_poll(schedd, poll, rows):
    schedd.retire(finished(1150, 600, 3))
    schedd.put(running(0, 30, start=T0 + 1155))
    assert poll(1160) == 2  # The new job's update, and then its ad.
    assert pick(rows("runs"), "job_id", "wall_seconds", "cpu_seconds") == [("3.0", 1150, 600)]
    assert [row["job_id"] for row in rows("running")].count("30.0") == 1
    assert len(rows("running")) == 20


def test_an_eviction_shows_at_the_next_poll(schedd, poll, rows):
    evicted = {"JobStatus": 1, "EnteredCurrentStatus": T0 + 1130, "LastVacateTime": T0 + 1130}
    schedd.put(sampled(500, 1000, 3) | evicted | {"RemoteWallClockTime": 1130.0})
    assert poll(1160) == 1
    assert len(rows("running")) == 19


def test_new_figures_arrive_with_the_next_sample_and_need_no_whole_ad(schedd, poll, rows):
    schedd.put(sampled(590, 1100, 7))
    assert [poll(1100 + 60 * minute) for minute in range(1, 6)] == [0, 0, 0, 0, 20]
    assert pick(rows("running")[5:7], "cpu_seconds") == [500, 590]


def test_a_long_wait_between_polls_makes_each_a_full_pass(poll):
    assert [poll(1400), poll(1700)] == [20, 20]


def test_the_count_finds_a_job_that_vanished_without_a_record(schedd, poll, rows):
    del schedd.queue[3, 0]
    assert poll(1160) == 19
    assert len(rows("running")) == 19


def test_the_count_finds_a_job_that_began_with_old_dates(schedd, poll, rows):
    schedd.put(sampled(500, 1000, 40))
    poll(1160)
    assert len(rows("running")) == 21


def test_a_figure_without_the_starters_clock_is_read_at_each_poll(schedd, poll, rows):
    schedd.put(running(0, 20, proc=1, RemoteUserCpu=10.0, WantDocker=True))
    poll(1160), poll(1220)
    schedd.put(running(0, 20, proc=1, RemoteUserCpu=200.0, WantDocker=True))
    assert poll(1280) == 2
    assert rows("running")[-1]["cpu_seconds"] == 200


@pytest.mark.parametrize("record", ["queue", "epoch"])
def test_an_attempt_that_fails_at_once_does_not_hide_the_run_that_starts_in_the_same_second(schedd, poll, rows, record):
    start = T0 + 1150
    dates = {"JobStartDate": start, "JobCurrentStartDate": start, "EnteredCurrentStatus": start}
    refused = dates | {"NumShadowStarts": 1, "NumJobStarts": 0, "JobCurrentStartExecutingDate": None}
    if record == "queue":
        schedd.put(job(30, JobStatus=1, LastJobStatus=2, **refused))
        poll(1150)
    else:
        schedd.epoch_ads.append(epoch(0, 0, 30, start, **refused))
    second = dates | {"NumShadowStarts": 2, "NumJobStarts": 1}
    schedd.put(running(0, 30, start, **second))
    poll(1160)
    assert "30.0" in pick(rows("running"), "job_id")
    schedd.retire(finished(100, 90, 30, start, **second | {"EnteredCurrentStatus": start + 100}))
    poll(1260)
    assert pick(rows("runs"), "outcome", "wall_seconds", "cpu_seconds") == [
        ("not_started", 0, 0),
        ("completed", 100, 90),
    ]


def after_the_history(schedd, change):
    """The change comes once: after the schedd has answered for its history, and before it answers for its queue."""
    history, query, has_changed = schedd.history, schedd.query, threading.Event()

    def history_then_change(*arguments):
        ads = history(*arguments)
        if not has_changed.is_set():
            change()
            has_changed.set()
        return ads

    def late_query(constraint, projection=(), limit=None, opts=None):
        assert has_changed.wait(30)
        return query(constraint, projection, limit, opts)

    schedd.history, schedd.query = history_then_change, late_query


@pytest.mark.parametrize("in_transfer", [True, False])
@pytest.mark.parametrize("age", [1160, 1500], ids=["quick poll", "full pass"])
def test_a_job_that_leaves_the_queue_during_a_poll_is_recorded_from_its_history(schedd, poll, rows, age, in_transfer):
    schedd.put(sampled(500, 1000, 3, TransferringOutput=in_transfer, EnteredCurrentStatus=T0 + 1110))
    poll(1120)
    after_the_history(schedd, lambda: schedd.retire(finished(age, 600, 3)))
    poll(age)
    assert pick(rows("runs"), "job_id", "outcome", "cpu_seconds") == [("3.0", "completed", 600)]


def test_a_job_whose_update_is_older_than_its_history_record_does_not_run_on(schedd, poll, rows):
    history, query, has_updates = schedd.history, schedd.query, threading.Event()

    def query_then_end(constraint, projection=(), limit=None, opts=None):
        ads = query(constraint, projection, limit, opts)
        if not opts and not has_updates.is_set():
            schedd.retire(finished(1500, 600, 3))
            has_updates.set()
        return ads

    schedd.query, schedd.history = query_then_end, lambda *arguments: has_updates.wait(30) and history(*arguments)
    poll(1500)
    assert (len(rows("running")), pick(rows("runs"), "job_id", "outcome")) == (19, [("3.0", "completed")])


def test_a_poll_reads_the_history_once_and_does_not_ask_a_silent_schedd_for_it(schedd, poll):
    with mock.patch.object(schedd, "history", wraps=schedd.history) as history:
        schedd.retire(finished(1150, 600, 3))
        poll(1160)
        assert history.call_count == 1
        schedd.error = htcondor2.HTCondorException("no answer")
        poll(1220)
        history.reset_mock()
        with mock.patch.object(schedd, "jobEpochHistory") as epochs:
            poll(1280)
        assert history.call_count + epochs.call_count == 0


def test_a_full_pass_in_slices_takes_every_jobs_update_once(schedd, poll, rows):
    schedd.put(*(sampled(500, 1000, 21, ProcId=proc, GlobalJobId=f"ap#21.{proc}#{T0}") for proc in range(9)))
    poll(1160)
    schedd.put(*(ad | {"RemoteUserCpu": 700.0, "StatsLifetimeStarter": 1400} for ad in list(schedd.queue.values())))
    with mock.patch("condormeter.collect.poll._SLICE_UPDATES", 4):
        assert poll(1500) == 29
    assert pick(rows("running"), "cpu_seconds") == [700] * 29


@pytest.mark.parametrize("query", ["history", "jobEpochHistory"])
def test_a_history_that_does_not_answer_is_asked_once_and_the_poll_goes_on(schedd, poll, rows, query):
    schedd.put(running(0, 30, start=T0 + 1155))
    schedd.retire(finished(1150, 600, 3))
    with mock.patch.object(schedd, query, side_effect=htcondor2.HTCondorException("no answer")) as silent:
        poll(1160)
    assert silent.call_count == 1
    assert "30.0" in pick(rows("running"), "job_id")
    poll(1220)
    assert pick(rows("runs"), "job_id", "outcome", "cpu_seconds") == [("3.0", "completed", 600)]
