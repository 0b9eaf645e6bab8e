import csv
import io
import json
import random
from datetime import UTC, datetime

import pytest
from pytest import approx

from condormeter.errors import CondormeterError
from condormeter.reports.selection import parse_time
from dev.made_up import DAY, HOUR, T0, epoch, finished, running, save
from tests.helpers import HOSTILE_TEXTS, cli, pick, report, succeed, unix

MIB = 2**20


def test_twelve_months_add_up_to_the_year(tmp_path):
    chance = random.Random(1)
    spans = [(T0 + chance.randrange(-30 * DAY, 380 * DAY), chance.randrange(1, 50 * DAY)) for _ in range(300)]
    history = save(
        tmp_path / "history",
        *(finished(wall, wall // 2, n + 1, start, QDate=start) for n, (start, wall) in enumerate(spans)),
    )
    year = "--from", history, "--since", "2026", "--until", "2027", "--timezone", "Asia/Kolkata"
    first, stop = unix("2026-01-01T00:00+05:30"), unix("2027-01-01T00:00+05:30")
    hours = sum(max(0, min(start + wall, stop) - max(start, first)) for start, wall in spans) / HOUR
    months = report("usage", *year, "--by", "month")
    assert pick(months, "month") == [f"2026-{month:02}" for month in range(1, 13)]
    assert sum(pick(months, "core_hours")) == approx(hours) == report("usage", *year)[0]["core_hours"]
    assert sum(pick(months, "jobs")) == sum(first <= start + wall < stop for start, wall in spans)


def test_usage_figures(tmp_path):
    machine = {"MachineAttrHS06PerSlot0": 10, "RequestGPUs": 2, "RequestCpus": 4}
    path = save(
        tmp_path / "ads",
        finished(HOUR, 2 * HOUR, 1, **machine),
        finished(2 * HOUR, HOUR, 2, ExitCode=1),
        epoch(3 * HOUR, 0, 3, LastVacateTime=T0 + 3 * HOUR),
        running(5 * HOUR, 4),
    )
    (row,) = report("usage", "--from", path, "--by", "Group, schedd")
    expected = {
        "jobs": 2,
        "runs": 3,
        "core_hours": 4 + 2 + 3 + 5,
        "cpu_hours": 3,
        "cpu_efficiency": 3 / 9,
        "gpu_hours": 2,
    }
    expected |= {"hs06_hours": 40, "failed_core_hours": 2, "evicted_core_hours": 3, "provisional_core_hours": 5}
    assert {key: row[key] for key in expected} == approx(expected)
    assert "choose from owner" in cli("report", "usage", "--from", path, "--by", "1; DROP TABLE runs").err


def test_efficiency_ranks_by_idle_core_hours_and_advises(tmp_path):
    sizes = {"RequestCpus": 8, "RequestMemory": 8192, "ResidentSetSize": 2_000_000, "ResidentSetSize_RAW": 1000 * 1024}
    path = save(
        tmp_path / "ads",
        finished(10 * HOUR, 19 * HOUR, 1, Owner="bob", **sizes),
        finished(HOUR, 0, 2),
        finished(HOUR, 3 * HOUR, 3),
    )
    rows = report("efficiency", "--from", path)
    assert pick(rows, "owner", "idle_core_hours", "suggested_cores") == [("bob", 80 - 19, 2), ("alice", 1, 3)]
    assert pick(rows[:1], "memory_bytes", "suggested_memory_bytes") == [(1000 * MIB, 1280 * MIB)]
    assert report("efficiency", "--from", path, "--since", T0 + 5 * HOUR)[0]["idle_core_hours"] == approx(61 / 2)


def test_one_job_gets_a_verdict(tmp_path):
    again = {
        "start": T0 + 400,
        "JobStartDate": T0,
        "RemoteWallClockTime": 400.0,
        "NumShadowStarts": 2,
        "RequestCpus": 4,
    }
    path = save(tmp_path / "ads", epoch(300, 300, LastVacateTime=T0 + 300, RequestCpus=4), finished(100, 100, **again))
    out = succeed("job", "1", "--from", path).out
    assert "1 of 2 runs had to leave the slot early, which took 75% of the time." in out
    assert "Set request_cpus = 1" in out
    assert "no record of job 9.0" in cli("job", "9.0", "--from", path).err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("30d", "2026-02-13T12:00Z"),
        (" Yesterday", "2026-03-14T00:00Z"),
        ("2026-02", "2026-02-01T00:00Z"),
        ("2026/02/03", "2026-02-03T00:00Z"),
        ("3 feb 2026", "2026-02-03T00:00Z"),
        ("23.02.2026", "2026-02-23T00:00Z"),
        ("2026-02-03t04:05+02:00", "2026-02-03T02:05Z"),
    ],
)
def test_times_as_people_type_them(text, expected):
    assert parse_time(text, datetime(2026, 3, 15, 12, tzinfo=UTC)) == unix(expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("03/02/2026", "ambiguous"),
        ("30", "not a time"),
        ("2026-13-01", "not a time"),
        ("2026-01-01 10:00 CST", "not a time"),
    ],
)
def test_unclear_times_are_refused(text, cause):
    with pytest.raises(CondormeterError, match=cause):
        parse_time(text, datetime.now(UTC))


def test_an_owners_text_stays_text(tmp_path):
    path = save(
        tmp_path / "ads.json", *(finished(9, 1, n, JobBatchName=text) for n, text in enumerate(HOSTILE_TEXTS, 1))
    )
    arguments = "report", "usage", "--from", path, "--by", "batch"
    assert set(pick(json.loads(succeed(*arguments, "--format", "json").out), "batch")) == {
        text[:1024] for text in HOSTILE_TEXTS
    }
    cells = pick(csv.DictReader(io.StringIO(succeed(*arguments, "--format", "CSV").out)), "batch")
    assert len(cells) == len(HOSTILE_TEXTS)
    assert not any(cell.startswith("=") for cell in cells)
    assert succeed(*arguments).out.replace("\n", "").isprintable()
    assert report("jobs", "--from", path, "--owner", "x' OR '1'='1") == []


def test_now_says_how_many_cores_the_share_used_is_of(tmp_path):
    measured = running(HOUR, RequestCpus=2, RemoteUserCpu=1800.0, RemoteSysCpu=0.0, StatsLifetimeStarter=HOUR)
    queue = save(tmp_path / "queue", measured, running(5, cluster=2, RequestCpus=4))
    heading, cores = succeed("report", "now", "--from", queue).out.splitlines()[2:4]
    assert "Measured" in heading
    assert cores.split()[:5] == ["Cores", "6", "2", "0.5", "25.0%"]
