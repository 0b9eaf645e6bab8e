"""What an owner writes into an ad counts only as far as it can be true."""

import pytest

from dev.made_up import DAY, HOUR, T0, epoch, finished, job, long_form, running, save
from dev.record import RECORDINGS
from tests.helpers import pick, report, succeed

START = T0 + 100
SLOT = {"MachineAttrCpus0": 4, "CpusProvisioned": 4, "MemoryProvisioned": 2048, "GPUsProvisioned": 1}
PAST = T0 - 40 * DAY
EDITS = {
    "an earlier start": {"JobCurrentStartDate": PAST},
    "a later start": {"JobCurrentStartDate": START + HOUR - 60},
    "a start in the future": {"JobCurrentStartDate": START + 400 * DAY},
    "a shorter run": {"LastRemoteWallClockTime": 1.0, "RemoteWallClockTime": 1.0},
    "a run without end": {"LastRemoteWallClockTime": 700.0 * DAY},
    "fewer cores": {"CpusProvisioned": 1},
    "more cores": {"CpusProvisioned": 1000},
    "less memory": {"MemoryProvisioned": 1},
    "the scheduler universe": {"JobUniverse": 7},
    "routing": {"RoutedToJobId": "9.0", "MachineAttrCpus0": None},
    "another job's id": {"GlobalJobId": f"ap#2.0#{T0}"},
    "no id": {"GlobalJobId": 5},
    "a later submission": {"GlobalJobId": f"ap#1.0#{START + HOUR}", "QDate": START + HOUR},
    "another pool": {"LastRemotePool": "elsewhere"},
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("witness", ["epoch", "poll"])
def test_no_edit_changes_a_run_that_was_seen(tmp_path, witness, edit):
    seen = epoch(HOUR, 9, 1, START, **SLOT) if witness == "epoch" else running(HOUR, 1, START, **SLOT)
    ads = [seen | {"RemoteHost": "slot1@node"}, finished(50, 9, 2, Owner="bob"), finished(HOUR, 9, 1, START, **SLOT)]
    ads[-1] = {name: value for name, value in (ads[-1] | edit).items() if value is not None}
    source = "--from", save(tmp_path / "ads", *ads)
    usage = report("usage", "--by", "owner,pool,month", *source)
    assert pick(usage, "owner", "pool", "month", "jobs", "runs") == [
        ("alice", None, "2026-01", 1, 1),
        ("bob", None, "2026-01", 1, 1),
    ]
    assert pick(usage[:1], "core_hours", "gpu_hours", "memory_gib_hours") == [(4, 1, 2)]
    assert {row["owner"]: bool(row["doubt"]) for row in report("jobs", *source)} == {"alice": True, "bob": False}


NEVER_RAN = {"JobStatus": 3, "LastJobStatus": 1, "EnteredCurrentStatus": T0 + DAY}


@pytest.mark.parametrize(
    ("claims", "words"),
    [
        ({"JobCurrentStartDate": PAST, "LastRemoteWallClockTime": 9e5, "NumShadowStarts": 1}, "before its submission"),
        ({"JobCurrentStartDate": PAST, "LastRemoteWallClockTime": 9e5, "QDate": PAST}, "before its submission"),
        ({"RemoteWallClockTime": 9e5}, "before its submission"),
        ({"JobCurrentStartDate": T0, "RemoteWallClockTime": 9e3, "NumJobStarts": 0}, "was never started"),
        ({"JobCurrentStartDate": T0 + 9 * DAY, "RemoteWallClockTime": 9e3}, "after its end"),
        ({"EnteredCurrentStatus": PAST}, "an end at 2025-11-22"),
    ],
)
def test_a_job_that_never_ran_uses_nothing(tmp_path, claims, words):
    source = "--from", save(tmp_path / "ads", job(**NEVER_RAN) | claims)
    assert pick(report("usage", "--by", "month", *source), "month", "runs", "core_hours") == [("2026-01", 0, 0)]
    assert words in report("jobs", *source)[0]["doubt"]
    assert words in succeed("job", "1.0", *source).out


@pytest.mark.parametrize(
    "totals",
    [{"JobStartDate": PAST, "RemoteWallClockTime": 9e5}, {"RemoteWallClockTime": 9e5}, {"NumShadowStarts": 10**9}],
)
def test_earlier_runs_must_fit_into_the_jobs_life(tmp_path, totals):
    ad = finished(HOUR, 9, 1, START, **{"JobStartDate": T0 + 1, "RemoteWallClockTime": HOUR + 50.0} | totals)
    (row,) = report("jobs", "--from", save(tmp_path / "ads", ad))
    assert (row["runs"], row["wall_seconds"], "do not fit" in row["doubt"]) == (1, HOUR, True)


def test_a_local_job_holds_what_it_asks_for(tmp_path):
    ad = finished(HOUR, 9, JobUniverse=12, RequestCpus=2, CpusProvisioned=900, MemoryProvisioned=10**6)
    (row,) = report("runs", "--from", save(tmp_path / "ads", ad))
    assert (row["cores"], row["allocated_memory_bytes"], "has no slot" in row["doubt"]) == (2, None, True)


def test_a_job_that_the_router_gave_back_ran_here_and_is_honest(tmp_path):
    ad = finished(HOUR, 9, RoutedToJobId="9.0", Managed="Schedd", MachineAttrCpus0=1)
    assert pick(report("runs", "--from", save(tmp_path / "ads", ad)), "wall_seconds", "doubt") == [(HOUR, None)]


@pytest.mark.parametrize(
    "claims",
    [
        {"EpochWriteDate": T0 + 1},
        {"EpochAdType": "SPAWN"},
        {"Arguments": "Event: ULOG_SUBMIT for HTCondor Node A (1.0.0)"},
    ],
)
@pytest.mark.parametrize("banner", ["", "*** Offset = 0 ClusterId = 1 ProcId = 0\n"])
def test_no_attribute_makes_a_record_pass_for_another_kind(tmp_path, claims, banner):
    (path := tmp_path / "history").write_text(long_form([finished(HOUR, 9, **claims)])[:-1] + banner)
    assert pick(report("jobs", "--from", path), "status", "wall_seconds") == [("completed", HOUR)]


@pytest.mark.parametrize("version", ["23", "25"])
def test_no_real_honest_job_has_a_doubt(version):
    files = [
        part
        for name in ("queue", "epochs", "history")
        for path in (RECORDINGS / version).glob(f"{name}*")
        for part in ("--from", path)
    ]
    jobs = report("jobs", "--unfinished", *files)
    assert len(jobs) > 25
    assert [(row["batch"], row["doubt"]) for row in jobs if row["doubt"]] == []
