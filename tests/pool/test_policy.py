"""The policy of sizes, on real schedds of both versions."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from pytest import approx

from condormeter.alerts.commands import edit_commands, hold_commands, hold_idle_commands
from condormeter.model.diagnosis.finding import Case, Context, Finding
from condormeter.model.diagnosis.profile import Profile
from dev.daemon import Daemon
from dev.made_up import finished, save
from dev.pool import AP1, SUITES, Pool
from dev.scenarios import sizing
from dev.scenarios.jobs import Job
from tests.helpers import pick, unix

GIB = 2**30
ODD_NAMES = ["$(LOCAL_DIR) $ENV(HOME)", "x\n@sizes\nALLOW_WRITE = *", "/.*/", 'a "b" \\', "é #世界", "Case", "*"]
LEFT_ALONE = {
    "+CondormeterResize = false": None,
    "request_memory = 2049": 2049,
    "request_cpus = 2": None,
    "request_memory = 2048 + 0 * NumJobStarts": None,
    "periodic_release = NumHolds > 5": None,
    "periodic_remove = JobStatus == 5 && HoldReasonCode == 21": None,
    "max_retries = 2": None,
    "cron_minute = 1": None,
    "environment = HEAP=$$(Memory)": None,
}
# Ways in which a site enforces memory, each for one batch. One more batch is held for another reason.
LIMITED = ("evicted", "by-request", "by-schedd", "other-words")
SITE = """
WANT_HOLD = ($(WANT_HOLD)) && !member(JobBatchName, {"evicted", "by-request"})
WANT_HOLD_REASON = ifThenElse(JobBatchName == "other-words", "Too big", $(WANT_HOLD_REASON))
WANT_HOLD_SUBCODE = ifThenElse(JobBatchName == "other-words", 1, $(WANT_HOLD_SUBCODE))
PREEMPT = ifThenElse(JobBatchName == "by-request", MemoryUsage > RequestMemory, $(PREEMPT)) =?= true
PREEMPT = ($(PREEMPT)) && JobBatchName =!= "by-schedd"
SYSTEM_PERIODIC_HOLD = JobStatus == 2 && \\
    (JobBatchName == "other" || (JobBatchName == "by-schedd" && MemoryUsage > RequestMemory))
SYSTEM_PERIODIC_HOLD_REASON = ifThenElse(JobBatchName == "other", "Not today", "Memory usage too high")
"""


def known_batches(path):
    """A history in which each batch asks for 2 GiB, and uses 50 MiB."""
    now = int(path.parent.stat().st_mtime)
    names = [*ODD_NAMES, "plain", "too-large", "other", *LIMITED, "my.dag+1", None]
    needs = {"RequestMemory": 2048, "ResidentSetSize": 50 * 1024, "RequestDisk": 2**20, "DiskUsage": 1000}
    ads = [
        finished(600, 600, cluster, now - 9000, proc=proc, JobBatchName=name, Cmd="/any/burn", **needs)
        for cluster, name in enumerate(names, 1)
        for proc in range(30)
    ]
    return save(path, *(ad | {"DAGNodeName": "a"} if ad.get("JobBatchName") == "my.dag+1" else ad for ad in ads))


def memory_of(pool, name, settings="", user="alice"):
    """Submit jobs that never start, and return the first one's id and what it asks for."""
    # condor_submit would expand a name's macros itself, so the name is put together by the schedd.
    parts = (json.dumps(part, ensure_ascii=False) for part in re.split(r"(?<=[$])", name or ""))
    batch = f"+JobBatchName = strcat({', '.join(parts)})" if name else ""
    text = f"executable = {pool.work}/burn\nrequest_memory = 2048\nrequirements = false\n{batch}\n{settings}\nqueue 2"
    job_id = pool.run("condor_submit", "-terse", "-name", AP1, stdin=text, user=user).split()[0]
    return job_id, int(pool.attribute(job_id, "RequestMemory"))


def play(stack, version, directory):
    pool = stack.enter_context(Pool(version, sizing.POOL_CONFIG + SITE, daemon_ads=2))
    with Daemon(
        directory, pool.address, interval_seconds=3, prices='[{"since": "2026-01-01", "core_hour": 3600}]'
    ) as daemon:
        batches = sizing.play(pool, daemon)
        reports = {name: daemon.report(name) for name in ("savings", "runs", "usage", "policy")}
        sizing.install(pool, daemon.succeed, "--sizes", "--from", known_batches(directory / "history.json"))

        def submit(name, plan, ballast_mib, request_mib=2048):
            return Job(pool, name, plan, f"request_memory = {request_mib}\nenvironment = BURN_MEMORY_MIB={ballast_mib}")

        jobs = [submit("too-large", "0:200", 2100), submit("other", "0:200", 0)]
        jobs += [submit(name, "0:200,0:5", 300) for name in LIMITED]
        jobs[0].until("NumHolds == 2")
        for job in jobs[2:]:
            job.finish()
        daemon.await_polls(AP1, 3)
    return SimpleNamespace(pool=pool, daemon=daemon, batches=batches, jobs=jobs, **reports)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        directories = [tmp_path_factory.mktemp("policy") for _ in SUITES]
        yield dict(zip(SUITES, threads.map(play, [stack] * 2, SUITES, directories), strict=True))


@pytest.fixture(params=list(SUITES))
def sized(both, request):
    return both[request.param]


def test_the_batch_completes_in_half_the_time_and_only_the_large_jobs_run_twice(sized):
    batches = sized.batches
    assert batches.seconds_after <= batches.seconds_before / 2
    asked = "condor_history", "-name", AP1, batches.second, "-af"
    assert sorted(sized.pool.run(*asked, "ProcId", "ExitCode", "RequestMemory", "NumHolds").splitlines()) == sorted(
        f"{proc} 0 1280 1" if proc in sizing.LARGE_PROCS else f"{proc} 0 128 undefined" for proc in range(sizing.JOBS)
    )
    # A small job that starts late can take over the claim of a large one.
    small_slots = sized.pool.run(*asked, "MemoryProvisioned").split().count("128")
    assert sizing.JOBS - 2 * len(sizing.LARGE_PROCS) <= small_slots <= sizing.JOBS - len(sizing.LARGE_PROCS)


def test_a_lost_first_try_is_explained_free_and_taken_off_the_saving(sized):
    lost = [run for run in sized.runs if run["cause"] == "outgrew_size"]
    assert sorted(pick(lost, "job_id")) == sorted(f"{sized.batches.second}.{proc}" for proc in sizing.LARGE_PROCS)
    lost_seconds = sum(pick(lost, "wall_seconds"))
    assert pick(sized.usage, "cost") == [sum(pick(sized.runs, "wall_seconds")) - lost_seconds]
    fitted = [run for run in sized.runs if run["outcome"] == "completed" and run["allocated_memory_bytes"] == GIB / 8]
    saved_mib_seconds = (1280 - 128) * sum(pick(fitted, "wall_seconds")) - 128 * lost_seconds
    assert sum(pick(sized.savings, "saved_memory_gib_hours")) == approx(saved_mib_seconds / 1024 / 3600)
    assert sum(pick(sized.savings, "saved_cost")) == approx(-lost_seconds, abs=0.02)
    assert pick(sized.policy, "sized_jobs", "rerun_jobs") == [(sizing.JOBS, 2)]
    for name in (lost[0]["job_id"], sized.batches.second):
        text = " ".join(sized.daemon.succeed("job", name).split())
        assert "128 MiB of memory in place of 1.2 GiB" in text
        assert "is not billed" in text
        assert "request_memory =" not in text


def test_a_job_runs_again_once_and_no_other_hold_is_released(sized):
    too_large, other, *_ = sized.jobs
    assert sized.pool.attribute(too_large.id, 'join(" ", JobStatus, NumHolds, MemoryProvisioned)') == "5 2 2048"
    assert sized.pool.attribute(other.id, 'join(" ", JobStatus, NumShadowStarts, HoldReason)') == "5 1 Not today"
    runs = sized.daemon.report("runs", "--sort", "start_time:asc")
    for job in sized.jobs[:1] + sized.jobs[2:]:
        own = [run for run in runs if run["job_id"] == job.id]
        # A released job can meet a slot that is still being vacated. Without epoch records, such a start may leave
        # no reason behind. So the job's own clock tells which runs executed, and the schedd's log how many there were.
        executed = [
            [run for run in own if unix(run["start_time"]) <= clock["start"]][-1]
            for clock in sized.pool.clocks(job.name)
        ]
        last_cause = "out_of_memory" if job is too_large else None
        assert pick(executed, "cause") == ["outgrew_size", last_cause], own
        assert sum(pick(own, "attempts")) == sized.pool.shadow_starts(AP1, job.id), own


def test_a_name_matches_only_itself(sized):
    pool = sized.pool
    names = [name for name in ODD_NAMES if "\n" not in name and not name.endswith("\\")]
    assert [name for name in [*names, "plain", None] if memory_of(pool, name)[1] != 128] == []
    assert {memory_of(pool, name)[1] for name in ("x", "case", "PLAIN", "plain2", "/a/", "burn", "é #世")} == {2048}
    assert [memory_of(pool, "my.dag+99", node)[1] for node in ('+DAGNodeName = "b"', "")] == [128, 2048]
    assert memory_of(pool, "plain", user="bob")[1] == 2048
    assert "*" not in pool.run("condor_config_val", "ALLOW_WRITE").split()


def test_an_owners_own_settings_are_left_alone(sized):
    asked = {settings: memory_of(sized.pool, "plain", settings)[1] for settings in LEFT_ALONE}
    assert asked == {settings: own or 2048 for settings, own in LEFT_ALONE.items()}


def test_disk_and_jobs_that_are_made_late_are_sized_too(sized):
    job_id, memory_mib = memory_of(sized.pool, "plain", "request_disk = 1048576\nmax_materialize = 1")
    assert (memory_mib, sized.pool.attribute(job_id, "RequestDisk")) == (128, str(128 * 1024))


def test_check_says_that_the_limits_are_enforced(sized):
    assert re.search("ok +nodes of .* memory limits are enforced", sized.daemon.command("check").stdout)


def test_the_commands_of_an_escalation_do_what_they_say(sized):
    pool = sized.pool
    (first, _), (second, _), (bystander, _) = (memory_of(pool, "by-hand", "request_cpus = 8") for _ in range(3))
    advice = Finding(case=Case(Profile(8, 0), Context()), suggested_cores=2, suggested_memory_bytes=GIB)
    lines = hold_commands("stalled", [(AP1, first)]) + edit_commands([(AP1, first)], [advice])
    pool.run("sh", "-ec", "\n".join(lines + hold_idle_commands("failing", [(AP1, second)])))
    states = [
        pool.run("condor_q", "-name", AP1, job_id[:-2], "-af", "JobStatus", "RequestCpus", "RequestMemory").split("\n")
        for job_id in (first, second, bystander)
    ]
    assert states == [["5 2 1024", "1 2 1024", ""], ["5 8 2048", "5 8 2048", ""], ["1 8 2048", "1 8 2048", ""]]
