import pytest
from pytest import approx

from condormeter.model.planning.slots import Slot, pool_capacity
from dev.made_up import DAY, HOUR, T0, finished, job, save
from dev.stand_in import StandInPool
from tests.helpers import pick, report, succeed, unix


def cores_on(day):
    """Grows by one core a day, with quiet weekends."""
    return 100 + day + (-50 if day % 7 >= 5 else 20)


@pytest.fixture(scope="module")
def year(tmp_path_factory):
    """Each day one job that uses half of its cores, and a 10-core one that waits from 0:00 to 6:00 and runs no time."""
    directory, ads = tmp_path_factory.mktemp("year"), []
    for day in range(364):
        start = T0 + day * DAY
        ads.append(
            finished(
                DAY,
                DAY * cores_on(day) / 2,
                2 * day + 1,
                start,
                QDate=start,
                RequestCpus=cores_on(day),
                JobBatchName=str(day),
            )
        )
        ads.append(finished(0, 0, 2 * day + 2, start + 6 * HOUR, QDate=start, RequestCpus=10))
    succeed("import", save(directory / "history", *ads), "--state-dir", directory)
    return "--state-dir", directory, "--since", T0, "--cores", 600


def test_demand_over_a_constructed_year(year, monkeypatch):
    monkeypatch.setattr("time.time", lambda: T0 + 365 * DAY)
    days = report("capacity", *year, "--by", "day")
    expected = [(cores_on(day), cores_on(day) / 2, 10 * 6 / 24) for day in range(364)]
    assert pick(days, "allocated_cores", "used_cores", "waiting_cores") == [approx(row) for row in expected]
    (summary,) = report("capacity", *year, "--section", "summary")
    hourly = sorted(cores_on(day) + 10 * (hour < 6) for day in range(364) for hour in range(24))
    for percent in (50, 90, 99):
        assert summary[f"p{percent}_demand_cores"] == approx(hourly[len(hourly) * percent // 100], abs=1)
    mean_cores = sum(map(cores_on, range(364))) / 364
    assert summary["freeable_cores"] == approx(mean_cores * 0.5, abs=1)
    assert summary["trend_cores_per_week"] == approx(7)
    assert unix(summary["full_time"]) == approx(T0 + (600 - 102.5) * DAY, abs=DAY)
    waits = report("capacity", *year, "--section", "waits")
    assert pick(waits, "size", "p50_wait_seconds") == [("9 to 32 cores", 6 * HOUR), ("33 or more cores", 0)]


def test_no_date_that_has_passed_is_forecast(year, monkeypatch):
    monkeypatch.setattr("time.time", lambda: T0 + 700 * DAY)
    (summary,) = report("capacity", *year, "--section", "summary")
    assert pick([summary], "earliest_full_time", "full_time", "is_full_by_trend") == [(None, None, True)]
    assert "is already above the capacity" in succeed("report", "capacity", *year).out


def test_gpu_and_memory_demand(tmp_path):
    ad = finished(6 * HOUR, 1, 1, T0 + 12 * HOUR, RequestGPUs=2, RequestMemory=4096)
    (day,) = report("capacity", "--from", save(tmp_path / "x", ad, finished(0, 0, 2)), "--since", T0, "--by", "day")
    keys = ("allocated_gpus", "waiting_gpus", "allocated_memory_bytes", "demand_memory_bytes")
    assert pick([day], *keys) == [approx((2 / 3, 4 / 3, 2**32 / 3, 2**32))]


def test_too_little_history_gives_no_forecast(year):
    arguments = *year, "--until", T0 + 30 * DAY
    assert "Too little history for a forecast" in succeed("report", "capacity", *arguments).out
    assert report("capacity", *arguments, "--section", "summary")[0]["full_time"] is None
    assert "a period that begins earlier" in succeed("report", "capacity", *arguments, "--since", T0 + DAY).out


def test_noise_gives_no_date(tmp_path):
    sizes = [50, 80, 40, 90, 30, 70, 60, 85, 45, 65]
    ads = [
        finished(7 * DAY, 0, week + 1, T0 + week * 7 * DAY, QDate=T0 + week * 7 * DAY, RequestCpus=size)
        for week, size in enumerate(sizes)
    ]
    assert "no clear growth" in succeed("report", "capacity", "--from", save(tmp_path / "x", *ads), "--cores", 100).out


def test_every_kind_of_slot_counts_once():
    slots = [
        Slot("slot1@a", "a", "Unclaimed", True, False, 6, 100, 1),
        Slot("slot1_1@a", "a", "Claimed", False, False, 2, 4000, 1),
        Slot("slot1_1@a", "a", "Claimed", False, False, 2, 4000, 1),
        Slot("slot1@b", "b", "Drained", True, True, 4, 9000, 0),
        Slot("slot1@c", "c", "Unclaimed", False, False, 1, 2000, 0),
    ]
    pool = pool_capacity(slots, usable_memory_bytes=512)
    assert (pool.machines, pool.total_cores, pool.claimed_cores, pool.free_cores) == (3, 13, 2, 7)
    assert (pool.draining_cores, pool.stranded_cores, pool.total_gpus, pool.free_gpus) == (4, 6, 2, 1)


def test_what_backfill_jobs_have_claimed_is_not_free():
    slots = [
        Slot("slot1@a", "a", "Unclaimed", True, False, 8, 8000, 0),
        Slot("slot2@a", "a", "Unclaimed", True, False, 5, 5000, 0, is_backfill=True),
        Slot("slot2_1@a", "a", "Claimed", False, False, 3, 3000, 0, is_backfill=True),
    ]
    pool = pool_capacity(slots, usable_memory_bytes=512)
    assert (pool.total_cores, pool.claimed_cores, pool.free_cores) == (8, 3, 5)


@pytest.mark.parametrize(("polls", "share"), [(1, 1 / 60), (60, 1)])
def test_waiting_jobs_count_for_as_long_as_polls_saw_them(tmp_path, polls, share):
    with StandInPool() as pool, pool.daemon(tmp_path) as daemon:
        pool.schedds["ap"].put(job(JobStatus=1, RequestCpus=60, RequestGPUs=6, RequestMemory=6144))
        for pool.time in range(T0, T0 + polls * 60, 60):
            daemon.poll_all(is_last=False)
        pool.time = T0 + HOUR
        pool.schedds["ap"].queue.clear()
        pool.schedds["ap"].retire(finished(HOUR, HOUR, 2))
        daemon.poll_all(is_last=True)
        (row,) = report("capacity", "--state-dir", tmp_path, "--since", T0, "--until", T0 + HOUR, "--by", "day")
    assert pick([row], "waiting_cores", "waiting_gpus", "waiting_memory_bytes") == [
        approx((60 * share, 6 * share, 6 * 2**30 * share), rel=0.001)
    ]
