"""Sizes, their trial on the past, and the policy's file."""

import random
import time

import pytest
from pytest import approx

from condormeter.model.facts import Job, Run
from condormeter.model.runs.sized import apply_sizes
from dev.made_up import DAY, HOUR, T0, finished, save
from tests.helpers import HOSTILE_TEXTS, cli, pick, report, succeed

MIB, GIB = 2**20, 2**30


def batch(peaks_mib, cluster=1, start=T0, name="scan", request_mib=8192, seconds=HOUR, **attributes):
    usual = {"QDate": start, "JobBatchName": name, "RequestMemory": request_mib}
    return [
        finished(
            seconds, seconds, cluster, start + proc, proc=proc, ResidentSetSize=int(peak * 1024), **usual | attributes
        )
        for proc, peak in enumerate(peaks_mib)
    ]


def out_of_memory(peaks_mib, cluster, **attributes):
    hold = {"JobStatus": 5, "HoldReasonCode": 34, "HoldReasonSubCode": 102, "ExitCode": None, "CompletionDate": None}
    return batch(peaks_mib, cluster, **hold | attributes)


@pytest.fixture
def ask(tmp_path):
    return lambda name, ads, *flags: report(name, "--from", save(tmp_path / "history.json", *ads), *flags)


@pytest.mark.parametrize(
    ("draw", "most_unused"),
    [
        (lambda dice: dice.gauss(2000, 60), 0.15),
        (lambda dice: dice.uniform(500, 3000), 0.47),
        (lambda dice: dice.lognormvariate(7, 0.25), 0.56),
        (lambda dice: 7000 if dice.random() < 0.003 else dice.gauss(1000, 30), 0.25),
    ],
)
def test_a_size_fits_later_jobs_closely(ask, draw, most_unused):
    dice = random.Random(7)
    learnt, later = [draw(dice) for _ in range(600)], [draw(dice) for _ in range(5000)]
    (row,) = ask("sizes", batch(learnt))
    size_mib = row["sized_memory_bytes"] / MIB
    reruns = sum(peak > size_mib for peak in later)
    assert reruns / len(later) <= 0.01
    assert 1 - sum(later) / (size_mib * len(later) + 8192 * reruns) <= most_unused


def test_a_size_needs_evidence_and_belongs_to_one_request(ask):
    ads = batch([900] * 30) + batch([900] * 4, 2, request_mib=9000) + batch([7900] * 30, 3, name="full")
    ads += batch([900] * 30, 4, name="cut") + out_of_memory([400] * 3, 5, name="cut")
    rows = {(row["batch"], row["requested_memory_bytes"] / MIB): row for row in ask("sizes", ads)}
    assert {key: row["sized_memory_bytes"] for key, row in rows.items()} == {
        ("scan", 8192): 1024 * MIB,
        ("scan", 9000): None,
        ("full", 8192): None,
        ("cut", 8192): None,
    }
    assert rows["scan", 8192]["saved_memory_gib_hours"] == approx(30 * 7)
    assert "3 of 33 jobs ran out" in rows["cut", 8192]["evidence"]
    assert rows["scan", 8192]["suggested_memory_bytes"] == 1152 * MIB


def test_a_size_follows_a_batch_that_grows(ask):
    (row,) = ask("sizes", batch([1000] * 1500) + batch([2000] * 6, 2, T0 + DAY))
    assert 2000 * MIB <= row["sized_memory_bytes"] <= 2560 * MIB


def test_a_size_leaves_room_for_a_steady_rise(ask):
    (row,) = ask("sizes", batch([1000 + 10 * step for step in range(40)]))
    assert row["sized_memory_bytes"] >= (1000 + 10 * 55) * MIB


@pytest.mark.parametrize(("peak_mib", "size_mib"), [(20, 128), (900, 1024)])
def test_a_rise_that_fits_into_the_size_does_not_raise_it(ask, peak_mib, size_mib):
    peaks_mib = [peak_mib + step / 100 for step in range(200)]
    (row,) = ask("sizes", batch([3000, *peaks_mib], request_mib=4096))
    assert row["sized_memory_bytes"] == size_mib * MIB


def test_failed_runs_show_no_peak(ask):
    (row,) = ask("sizes", batch([20] * 500, ExitCode=1, seconds=5) + batch([3000] * 10, 2, T0 + DAY))
    assert row["sized_memory_bytes"] >= 3000 * MIB


def test_the_trial_learns_only_from_the_past(ask):
    ads = batch([900] * 30) + batch([900] * 19 + [5000], 2, T0 + DAY) + batch([900] * 10, 3, T0 + 90 * DAY)
    ads = [ad | {"RequestCpus": 2, "RemoteUserCpu": 2.0 * HOUR} for ad in ads]
    (row,) = ask("policy", ads, "--sizes")
    assert pick([row], "sized_jobs", "rerun_jobs", "held_jobs", "lost_core_hours") == [(20, 1, 0, 2)]
    assert row["saved_memory_gib_hours"] == approx(19 * 7 - 1)
    assert ask("policy", ads, "--since", "2026-01-02") == [row]
    assert pick(ask("policy", ads, "--section", "jobs"), "job_id", "effect") == [("2.19", "rerun")]


def test_the_trial_replays_the_waits(ask, tmp_path):
    slot = {"MyType": "Machine", "Name": "slot1@a", "Machine": "a", "State": "Unclaimed", "PartitionableSlot": True}
    slot |= dict.fromkeys(("Cpus", "TotalSlotCpus"), 32) | dict.fromkeys(("Memory", "TotalSlotMemory"), 16384)
    ads = batch([900] * 30, name="scan", seconds=1)
    ads += [ad | {"QDate": T0 + DAY} for turn in range(4) for ad in batch([900] * 2, 2 + turn, T0 + DAY + turn * HOUR)]
    flags = (
        "--from",
        save(tmp_path / "slots", slot | {"MyCurrentTime": T0}),
        "--since",
        "2026-01-02",
        "--section",
        "scenarios",
    )
    assert pick(ask("policy", ads, *flags), "mean_wait_seconds") == approx([1.5 * HOUR, 1.5 * HOUR, 0], abs=2)


def test_the_trial_of_holds_goes_by_the_alert_thresholds(ask, tmp_path):
    def wide(cluster, cpu_hours, hours=4, **attributes):
        return finished(hours * HOUR, cpu_hours * HOUR, cluster, RequestCpus=8, JobBatchName=str(cluster), **attributes)

    ads = [wide(1, 4), wide(2, 16), wide(3, 1, hours=1), wide(4, 0), wide(5, 4, Owner="bob")]
    (config := tmp_path / "c.toml").write_text('[alerts]\nexempt_owners = ["bob"]')
    rows = ask("policy", ads, "--holds", "--config", config)
    assert pick(rows, "batch", "rules", "held_jobs", "lost_core_hours", "freed_core_hours") == [
        ("1", "low_efficiency", 1, 8 * 1.5, 8 * 2.5),
        ("4", "stalled", 1, 8 * 1.5, 8 * 2.5),
    ]


def test_the_policy_has_the_chosen_batches_that_still_run(tmp_path):
    lately = int(time.time()) - DAY
    ads = batch([900] * 30, 1, lately, "fresh") + batch([900] * 30, 2, lately - 40 * DAY, "silent")
    ads += batch([900] * 30, 3, lately, "exempt", AcctGroup="vip")
    (config := tmp_path / "c.toml").write_text('[policy]\nexempt_groups = ["VIP"]')
    command = "export", "policy", "--sizes", tmp_path / "p", "--from", save(tmp_path / "h", *ads), "--config", config
    succeed(*command)
    assert [line for line in (tmp_path / "p").read_text().splitlines() if "/b/" in line] == [
        "  * memory/alice/1/0/8192/b/fresh 1024"
    ]
    assert "is up to date" in succeed(*command).err


def test_no_name_reaches_the_configuration_as_it_is(tmp_path):
    names = [*HOSTILE_TEXTS, "$(A)", "a\n@sizes\nB = 1"]
    ads = [ad for place, name in enumerate(names, 1) for ad in batch([900] * 6, place, int(time.time()) - DAY, name)]
    succeed("export", "policy", "--sizes", "--holds", tmp_path / "p", "--from", save(tmp_path / "h.json", *ads))
    entries = (tmp_path / "p").read_text().partition("@=sizes\n")[2].partition("@sizes")[0].splitlines()
    assert len(entries) >= len(names) - 1
    assert not set("".join(entries)) & set("$@#\"'(){}")


def test_a_policy_that_htcondor_refuses_leaves_the_old_one(tmp_path, monkeypatch):
    (path := tmp_path / "p").write_text("A = 1\n")
    monkeypatch.setattr("condormeter.outputs.policy.holds._CPU", "(((")
    result = cli("export", "policy", "--holds", path)
    assert (result.code, "parser refuses" in result.err) == (1, True)
    assert [(own.name, own.read_text()) for own in tmp_path.iterdir()] == [("p", "A = 1\n")]


def test_jobs_that_only_crash_or_that_opt_out_get_no_size(ask):
    ads = batch([20] * 50, ExitCode=1) + batch([900] * 30, 2, name="own", CondormeterResize=False)
    ads += batch([900] * 30, 3, name="retries", JobMaxRetries=3)
    assert pick(ask("sizes", ads), "batch", "sized_memory_bytes") == [("scan", None)]


def test_a_dags_next_submission_has_the_size(ask):
    ads = batch([900] * 30, 2, name="my.dag+1", DAGNodeName="a") + batch(
        [900] * 30, 9, T0 + DAY, "my.dag+8", DAGNodeName="a"
    )
    assert pick(ask("policy", ads, "--sizes"), "batch", "sized_jobs") == [("my.dag+", 30)]


def test_a_job_whose_own_request_has_replaced_the_policys_is_not_called_sized(ask):
    marks = {"CondormeterSizedMemory": 128, "CondormeterOwnMemory": 2048}
    ads = [ad for own in (128, 2048, 4096) for ad in batch([50], own, request_mib=own, **marks)]
    assert pick(ask("jobs", ads), "sized_memory_bytes") == [128 * MIB, None, None]


@pytest.mark.parametrize(
    ("outcomes", "last_request_mib", "causes"),
    [
        (["evicted"], 2048, ["outgrew_size"]),
        (["evicted"], 128, ["unknown"]),
        (["not_started"], 128, ["unknown"]),
        (["evicted", "not_started"], 2048, ["outgrew_size", "unknown"]),
    ],
    ids=["grown", "another job's slot", "refused", "grown and refused"],
)
def test_a_larger_slot_alone_does_not_show_that_a_job_outgrew_its_size(outcomes, last_request_mib, causes):
    """A schedd gives a job any claim that is large enough. No poll has seen these runs' peaks."""
    job = Job(sized_memory_bytes=128 * MIB, own_memory_bytes=2 * GIB, requested_memory_bytes=last_request_mib * MIB)
    runs = [Run(outcome=outcome, cause="unknown", allocated_memory_bytes=128 * MIB) for outcome in outcomes]
    apply_sizes(job, [*runs, Run(outcome="completed", allocated_memory_bytes=2 * GIB)])
    assert [run.cause for run in runs] == causes
