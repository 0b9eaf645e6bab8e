"""Owners edit their jobs between polls, on a schedd that keeps no epoch history."""

from unittest import mock

import pytest

from condormeter.model.runs import reconcile
from dev.made_up import DAY, HOUR, T0, finished, job, running, save
from dev.stand_in import StandInPool
from tests.helpers import cli, pick, report, succeed

SLOT = {"MachineAttrCpus0": 4, "CpusProvisioned": 4, "RemoteHost": "slot1@node", "JobStartDate": T0}
PAST = T0 - 40 * DAY


@pytest.fixture
def pool():
    with StandInPool("ap", "other") as pool:
        pool.schedds["ap"].epoch_ads = None
        yield pool


@pytest.fixture
def schedd(pool):
    return pool.schedds["ap"]


@pytest.fixture
def poll(pool, tmp_path):
    def poll(age, **flags):
        pool.time = T0 + age
        with pool.daemon(tmp_path, **flags) as daemon:
            daemon.poll_all(is_last=False)
            assert daemon.faults.current == {}
            return daemon

    return poll


@pytest.fixture
def rows(tmp_path):
    return lambda name, *options: report(name, "--state-dir", tmp_path, *options)


@pytest.mark.parametrize(
    "edit",
    [
        {"JobCurrentStartDate": PAST, "ShadowBday": PAST},
        {"JobCurrentStartDate": T0 + 99 * DAY, "ShadowBday": None},
        {"JobCurrentStartDate": None, "ShadowBday": 5},
        {"CpusProvisioned": 1, "MachineAttrCpus0": 1},
        {"JobUniverse": 7},
        {"RoutedToJobId": "9.0", "MachineAttrCpus0": None, "RemoteHost": None},
        {"GlobalJobId": f"other#1.0#{T0}"},
        {"GlobalJobId": f"made-up#1.0#{T0 + HOUR}", "QDate": T0 + HOUR},
    ],
)
def test_a_run_goes_on_as_it_was_first_seen(schedd, poll, rows, tmp_path, edit):
    def edited(ad):
        return {name: value for name, value in (ad | edit).items() if value is not None}

    schedd.put(running(0, **SLOT))
    poll(HOUR)
    schedd.put(edited(running(0, RemoteUserCpu=5.0, **SLOT)))
    poll(2 * HOUR)
    assert pick(rows("running"), "schedd", "wall_seconds", "cores") == [("ap", 2 * HOUR, 4)]
    assert "Doubt about job 1.0 of alice" in succeed("report", "usage", "--state-dir", tmp_path).out
    schedd.retire(edited(finished(3 * HOUR, 9, **SLOT | {"RemoteHost": None})))
    poll(3 * HOUR)
    assert pick(rows("usage", "--by", "schedd,month"), "schedd", "month", "jobs", "runs", "core_hours") == [
        ("ap", "2026-01", 1, 1, 12)
    ]
    assert rows("runs")[0]["doubt"]


@pytest.mark.parametrize("is_in_queue", [True, False])
def test_a_job_cannot_date_itself_back_to_before_a_poll_that_did_not_find_it(schedd, poll, rows, is_in_queue):
    schedd.put(job(7, JobStatus=1, QDate=PAST))
    poll(0)
    honest, forged = (finished(DAY, 9, cluster, PAST, QDate=PAST, TotalSubmitProcs=1) for cluster in (7, 8))
    schedd.retire(honest)
    if is_in_queue:
        schedd.put(forged | {"JobStatus": 5, "CompletionDate": 0, "EnteredCurrentStatus": T0 + 30})
    else:
        schedd.retire(forged)
    poll(60)
    assert pick(rows("runs"), "job_id", "doubt") == [("7.0", None)]
    assert pick(rows("usage", "--until", "2026-01"), "jobs", "core_hours") == [(1, 24)]


def test_a_borrowed_id_cannot_move_the_cursor_past_anothers_record(schedd, poll, rows):
    old = [finished(9, 1, cluster) for cluster in range(1, 10)]
    schedd.retire(*old)
    poll(60)
    copies = [ad | {"ClusterId": 100 + ad["ClusterId"]} for ad in old]
    schedd.retire(finished(9, 1, 50, Owner="bob"), *copies)
    assert poll(120).monitors["ap"].health.gaps == 0
    assert (len(rows("jobs")), pick(rows("jobs", "--owner", "bob"), "doubt")) == (19, [None])


def test_a_renamed_schedds_jobs_count_once_and_are_honest(pool, schedd, poll, rows):
    schedd.retire(finished(9, 1, 1))
    poll(60)
    pool.schedds["new"] = pool.schedds.pop("ap")
    schedd.retire(finished(9, 1, 2), finished(9, 1, 3, schedd="new"))
    poll(2 * DAY)
    assert sorted(pick(rows("jobs"), "job_id", "schedd", "doubt")) == [
        ("1.0", "ap", None),
        ("2.0", "new", None),
        ("3.0", "new", None),
    ]


@pytest.mark.parametrize("pool_names", [(None, None), ("old", "new"), (None, "new")])
def test_a_renamed_collector_has_the_same_cores(pool, poll, rows, pool_names):
    pool.slot_ads = [{"Name": "a", "Machine": "a", "State": "Unclaimed", "Cpus": 22, "Memory": 16_000}]
    pool.schedds["ap"].retire(finished(2 * HOUR, 9))
    poll(HOUR, pool_name=pool_names[0])
    pool.address = "stand-in:9618"
    poll(HOUR + 60, pool_name=pool_names[1])
    assert pick(rows("capacity", "--section", "slots"), "pool", "total_cores") == [(pool_names[1] or "stand-in", 22)]
    assert rows("now")[0]["total"] == 22
    assert max(filter(None, pick(rows("capacity", "--by", "hour"), "capacity_cores"))) == 22


def test_a_job_that_cannot_be_worked_out_is_counted_and_marks_its_reports(schedd, poll, tmp_path):
    def fail_for_one(ad):
        return 1 / 0 if ad.cluster == 2 else job_from_ad(ad)

    job_from_ad, ads = reconcile._job_from_ad, [finished(9, 1, 1), finished(9, 1, 2, Owner="bob")]
    schedd.retire(*ads)
    usage = "report", "usage", "--state-dir", tmp_path
    with mock.patch.object(reconcile, "_job_from_ad", fail_for_one):
        assert poll(60).monitors["ap"].health.unreadable_jobs == 1
        assert "job 2.0 could not be worked out" in cli("job", "2.0", "--state-dir", tmp_path).err
        assert cli("report", "usage", "--from", save(tmp_path / "ads", *ads)).code == 3
    assert "Incomplete: 1 job, such as 2.0, could not" in succeed(*usage).out
    assert "Incomplete" not in succeed(*usage, "--owner", "alice").out + succeed(*usage, "--since", "2026-02").out
    succeed("recompute", "--state-dir", tmp_path)
    assert "Incomplete" not in succeed(*usage).out


@pytest.mark.parametrize(("pause_seconds", "core_hours"), [(600, []), (2 * HOUR, [8])])
def test_a_run_that_polls_must_have_seen_is_not_billed(schedd, poll, rows, pause_seconds, core_hours):
    schedd.put(job(1, JobStatus=1))
    for age in range(60, 3 * HOUR, pause_seconds):
        poll(age)
    schedd.retire(finished(2 * HOUR, 9, 1, T0 + 600, TotalSubmitProcs=1, **SLOT | {"JobStartDate": T0 + 600}))
    poll(3 * HOUR)
    assert [hours for hours in pick(rows("usage"), "core_hours") if hours] == core_hours
    assert ("which no poll saw" in (rows("jobs")[0]["doubt"] or "")) == (not core_hours)


@pytest.mark.parametrize("universe", [5, 9])
def test_a_job_that_never_left_its_first_hold_has_no_run(schedd, poll, rows, universe):
    claims = {"NumShadowStarts": 1, "NumJobStarts": 1, "RequestCpus": 1000, "JobUniverse": universe}
    schedd.retire(finished(600, 9, JobStatus=3, LastJobStatus=5, HoldReasonCode=15, CompletionDate=0, **claims))
    poll(700)
    assert (rows("runs"), "was never started" in rows("jobs")[0]["doubt"]) == ([], True)


def test_a_local_job_that_asks_for_no_core_is_charged_for_one(schedd, poll, rows):
    schedd.retire(finished(HOUR, 9, JobUniverse=12, RequestCpus=0))
    poll(2 * HOUR)
    assert pick(rows("usage"), "core_hours") == [1]
