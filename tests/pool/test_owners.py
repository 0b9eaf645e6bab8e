"""Owners who forge their ads on a real pool, and a second pool that flocks to it and has the drop-in."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from pytest import approx

from dev.daemon import Daemon
from dev.made_up import DAY, T0
from dev.pool import AP1, Pool
from dev.scenarios.jobs import Job
from dev.servers import wait_until
from tests.helpers import ROOT, pick, report

VISITOR = "visitor@pool.test"
ONE_SCHEDD = """
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
STARTD_ATTRS = $(STARTD_ATTRS) Place
SHADOW_WORKLIFE = 0
# Daemons of two masters share no session, so they must say who they are.
SEC_DAEMON_AUTHENTICATION = REQUIRED
SEC_NEGOTIATOR_AUTHENTICATION = REQUIRED
SEC_ADVERTISE_SCHEDD_AUTHENTICATION = REQUIRED
"""
PAST = T0 - 400 * DAY
DOUBLING = "".join(f"+A{n} = strcat(A{n + 1}, A{n + 1})\n" for n in range(40)) + '+A40 = "x"'
EDITS = {
    "renamed": {"GlobalJobId": f'"elsewhere#1.0#{PAST}"'},
    "backdated": {"JobCurrentStartDate": PAST, "ShadowBday": PAST, "QDate": PAST},
    "shrunk": {"CpusProvisioned": 1, "MachineAttrCpus0": 1},
    "unrouted": {"RoutedToJobId": '"1.0"', "MachineAttrCpus0": "undefined", "RemoteHost": "undefined"},
}


def edit(job, attributes):
    job.pool.run("condor_qedit", job.id, *(part for pair in attributes.items() for part in pair), user="alice")
    return job


def forge(pool, daemon):
    """Each edit comes once a poll has seen the run."""

    def edited(name):
        job = Job(pool, name, "0:25", "request_cpus = 2").after(12)
        return edit(job, EDITS[name]).finish()

    def borrowed():
        honest = Job(pool, "honest", "0:5", "request_cpus = 2", user="bob")
        global_id = pool.attribute(honest.id, "GlobalJobId")
        honest.finish()
        edit(Job(pool, "borrowed", "0:1", "hold = true"), {"GlobalJobId": f'"{global_id}"'}).do("condor_rm").finish()

    def never_ran():
        claims = f"+QDate = {PAST}\n+JobCurrentStartDate = {PAST}\n+LastRemoteWallClockTime = 9e5\n+NumShadowStarts = 1"
        job = Job(pool, "never", "0:1", f"hold = true\n{claims}")
        edit(job, {"GlobalJobId": f'"{AP1}#{job.id}#{PAST}"', "QDate": PAST}).do("condor_rm").finish()

    def costly():
        job = Job(pool, "costly", "0:12", DOUBLING).after(1)
        # HTCondor never answers a query that projects the first. A sum of 60,000 terms would crash the schedd.
        edit(job, {"GPUsMemoryUsage": "size(A0)", "GPUsAverageUsage": "+".join(["1"] * 3000)}).finish()

    daemon.await_polls(AP1)
    with ThreadPoolExecutor(8) as threads:
        tasks = [*(threads.submit(edited, name) for name in EDITS), *map(threads.submit, (borrowed, never_ran))]
        for task in tasks:
            task.result()
    costly()


def submit_sleeper(pool, name, settings):
    """Unlike `burn`, it needs no file of its own pool's."""
    description = f"executable = /bin/sleep\narguments = 8\ntransfer_executable = false\nbatch_name = {name}\n"
    description += f"should_transfer_files = yes\n{settings}\nqueue"
    return pool.run("condor_submit", "-terse", user="alice", stdin=description).split()[0]


def flock(away):
    for place in ("here", "away"):
        submit_sleeper(away, f"ran-{place}", f'requirements = Place == "{place}"')
    wait_until(lambda: len(away.run("condor_history", "-af", "ClusterId").split()) == 2, "both jobs", 200, 2)


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    directory = tmp_path_factory.mktemp("owners")
    with ExitStack() as stack:
        here = Pool("25", f'{ONE_SCHEDD}Place = "here"', daemon_ads=2)
        config = f'{ONE_SCHEDD}Place = "away"\nSCHEDD_NAME = {VISITOR}\nFLOCK_TO = localhost:{here.port}\n'
        config += "MIN_FLOCK_LEVEL = 1\nCONDORMETER_PROTECT_RUNS = true\nCONDORMETER_GROUP_MAP = $(POOL_DIR)/groups\n"
        config += "CONDORMETER_SECURE_EPOCHS = true\n"
        away = Pool("25", config + (ROOT / "config/99-condormeter.conf").read_text(), daemon_ads=2)
        (away.directory / "groups").write_text("* alice physics,teaching\n")
        for pool in (here, away):
            stack.enter_context(pool)
        with (
            Daemon(directory, here.address, interval_seconds=2, condor_timeout_seconds=8) as daemon,
            ThreadPoolExecutor(1) as thread,
        ):
            flocking = thread.submit(flock, away)
            forge(here, daemon)
            flocking.result()
            for schedd in (AP1, VISITOR):
                daemon.await_polls(schedd, 2)
        yield SimpleNamespace(here=here, away=away, daemon=daemon)


def test_no_edit_reaches_another_owner_or_the_past_or_hides_a_run(played):
    complaints = {line["event"] for line in played.daemon.log() if line["level"] in ("error", "warning")}
    assert complaints - {"poll.skipped"} == {"poll.whole_ads"}
    runs = {run["batch"]: run for run in played.daemon.report("runs", "--schedd", AP1) if run["wall_seconds"] > 2}
    assert runs.keys() == {*EDITS, "honest", "costly"}
    for name in (*EDITS, "honest"):
        (clock,) = played.here.clocks(name)
        born_time, gone_time = played.here.shadow_times(clock)
        assert clock["wall"] - 1 <= runs[name]["wall_seconds"] <= gone_time - born_time + 1, name
        assert runs[name]["cores"] == 2
    jobs = played.daemon.report("jobs", "--schedd", AP1)
    assert sorted(job["batch"] for job in jobs if job["doubt"]) == sorted([*EDITS, "borrowed", "never"])
    assert pick([job for job in jobs if job["owner"] == "bob"], "batch", "runs") == [("honest", 1)]
    assert played.daemon.report("usage", "--until", "1d") == []


def test_a_visitors_run_is_booked_to_the_pool_where_it_ran(played, tmp_path):
    visitor = "--schedd", VISITOR
    runs = {run["batch"]: run for run in played.daemon.report("runs", *visitor)}
    assert {name: run["pool"] for name, run in runs.items()} == {"ran-here": "test", "ran-away": played.away.address}
    assert pick(played.daemon.report("usage", *visitor), "core_hours") == [
        approx(runs["ran-here"]["core_seconds"] / 3600)
    ]
    assert len(played.daemon.report("usage", "--by", "pool", *visitor)) == 2
    for name in ("usage", "capacity", "shares"):
        assert (
            f"Left out: what ran in other pools ({played.away.address})" in played.daemon.command("report", name).stdout
        )
    both = Daemon(tmp_path, f"{played.here.address} {played.away.address}", pool_name="", condor_timeout_seconds=8)
    both.once()
    assert dict(pick(both.report("runs", *visitor), "batch", "pool")) == {
        "ran-here": played.here.address,
        "ran-away": played.away.address,
    }


def test_the_drop_in_refuses_what_owners_could_still_do(played):
    away = played.away
    job_id = submit_sleeper(away, "held", f"hold = true\n+JobCurrentStartDate = {PAST}\n+CpusProvisioned = 900")
    attributes = away.run("condor_q", "-all", job_id, "-af", "JobCurrentStartDate", "CpusProvisioned", "AcctGroup")
    assert attributes.split() == ["undefined", "undefined", "physics"]
    for name in ("GlobalJobId", "QDate", "AcctGroup", "JobCurrentStartDate", "RemoteWallClockTime", "RemotePool"):
        with pytest.raises(RuntimeError, match="No attributes were set"):
            away.run("condor_qedit", job_id, name, "7", user="alice")
    with pytest.raises(RuntimeError, match="Permission denied setting accounting_group"):
        submit_sleeper(away, "stranger", "accounting_group = bio")


def test_with_the_drop_in_an_owner_cannot_blame_the_site_or_invent_gpus(played, tmp_path):
    away = played.away
    job_id = submit_sleeper(away, "vacated", 'hold = true\narguments = 300\nrequirements = Place == "away"')
    away.run("condor_qedit", job_id, "GPUsProvisioned", "500", user="alice", check=False)
    away.run("condor_release", job_id, user="alice")
    wait_until(lambda: away.run("condor_q", "-all", job_id, "-af", "NumJobStarts").strip() == "1", "the start")
    away.run(
        "condor_qedit", job_id, "VacateReasonCode", "1013", "VacateReason", '"preempted"', user="alice", check=False
    )
    away.run("condor_vacate_job", "-fast", job_id, user="alice")
    epochs = "--from", away.directory / "ap1/epoch_history", "--batch", "vacated"
    runs = wait_until(
        lambda: [
            run
            for run in report("runs", *epochs)
            if run["executing_seconds"] is not None and run["outcome"] == "evicted"
        ],
        "the epoch record",
    )
    away.run("condor_rm", job_id, user="alice")
    assert pick(runs[:1], "reason_code", "gpus") == [(1022, 0)]


def test_check_says_where_the_safeguards_are_missing(played):
    lines = played.daemon.command("check", "--user", "root").stdout.splitlines()
    assert sum(f"schedd {AP1}: owners can" in line for line in lines) == 6
    assert f"ok    schedd {VISITOR}: has every safeguard against owners' edits" in lines
