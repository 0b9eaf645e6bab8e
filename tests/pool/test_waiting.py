"""Jobs that wait for each reason that HTCondor has, and the submit lines that the diagnosis advises."""

import json
import time
from types import SimpleNamespace

import pytest
from pytest import approx

from condormeter.model.diagnosis.requests import retry_lines
from condormeter.model.units import MIB
from condormeter.sources.pool.collector import find_schedds
from condormeter.sources.pool.queue import find_submitters
from dev.daemon import Daemon
from dev.pool import AP1, AP2, Pool
from dev.servers import wait_until
from tests.helpers import ROOT, pick
from tests.pool.conftest import FAST_TIMERS

CONFIG = f"""
{(ROOT / "config/99-condormeter.conf").read_text()}
use POLICY : HOLD_IF_MEMORY_EXCEEDED
use POLICY : HOLD_IF_DISK_EXCEEDED
NUM_CPUS = 16
GLIDEIN_Site = "Far"
STARTD_ATTRS = GLIDEIN_Site
START = TARGET.Unwelcome isnt true
GROUP_NAMES = small
GROUP_QUOTA_small = 1
# Otherwise a schedd fills the node with further jobs, past any quota.
CLAIM_PARTITIONABLE_LEFTOVERS = false
ONE_LIMIT = 1
AP2.MAX_JOBS_RUNNING = 1
SYSTEM_ON_VACATE_COOL_DOWN = JobBatchName == "vacated" ? 3600 : 0
# A shadow that is used again leaves no end of its first job in the log.
SHADOW_WORKLIFE = 0
# CPU comes in whole seconds. Between closer samples, they would hide the fall of a job that gets little of it.
SHADOW_QUEUE_UPDATE_INTERVAL = 24
"""
LONG, IN_AN_HOUR = "0:900", int(time.time()) + 7200
CAUSES = {
    "huge": ("request_memory = 900000", "unmatchable", "the most Memory on offer is 16000"),
    "unwelcome": ("+Unwelcome = true", "unmatchable", "START = TARGET.Unwelcome isnt true"),
    "gpu": ("request_gpus = 1\nrequire_gpus = Capability >= 9.0", "unmatchable", "Capability >= 9.0,"),
    "parallel": ("universe = parallel\nmachine_count = 2", "unmatchable", "DedicatedScheduler"),
    "deferred": (f"deferral_time = {IN_AN_HOUR}", "deferred", "own start time"),
    "cron": (f"cron_month = {(time.gmtime().tm_mon + 1) % 12 + 1}\non_exit_remove = false", "deferred", "start time"),
    "wide": ("request_cpus = 16", "busy", "None has room"),
    "on-hold": ("hold = true", "submitted_on_hold", "condor_release"),
}
DISK_LINES = (
    "request_disk = 10 MB\nretry_request_disk = 256 MB\nshould_transfer_files = yes\nenvironment = BURN_DISK_MIB=40"
)
BUSY_SECONDS = 60
WAITING = (*CAUSES, "limited", "quota", "many", "vacated")


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    timers = FAST_TIMERS | {"condor_cpu_update_seconds": 28}
    with Pool("25", CONFIG) as pool, Daemon(tmp_path_factory.mktemp("waiting"), pool.address, **timers) as daemon:
        ids = {
            "limited": pool.submit("limited", LONG, "concurrency_limits = ONE", count=3),
            "quota": pool.submit("quota", LONG, "accounting_group = small\naccounting_group_user = project7", count=3),
            "many": pool.submit("many", LONG, schedd=AP2, user="bob", count=3),
            "vacated": pool.submit("vacated", LONG),
            "phases": pool.submit("phases", f"0.6:{BUSY_SECONDS}+0:60"),
        }
        for name, version in (("retry", (25, 2, 1)), ("portable", None)):
            lines = "\n".join(retry_lines(128 * MIB, 512 * MIB, version))
            ids[name] = pool.submit(name, "0:30", f"{lines}\nenvironment = BURN_MEMORY_MIB=200")
        ids["disk"] = pool.submit("disk", "0:30", DISK_LINES)
        wait_until(lambda: pool.clocks("vacated") and pool.clocks("limited"), "the first jobs to run")
        pool.run("condor_vacate_job", "-name", AP1, "-fast", ids["vacated"])
        for name, (settings, *_) in CAUSES.items():
            # The nodes are dedicated to the first schedd.
            ids[name] = pool.submit(name, LONG, settings, **{"schedd": AP2} if name == "parallel" else {"count": 3})

        def rows():
            return {row["batch"]: row for row in daemon.report("waiting")}

        def is_settled():
            found = rows()
            return all(found.get(name, {}).get("cause") not in (None, "next_cycle") for name in WAITING)

        wait_until(is_settled, "each cause to be found", pause_seconds=3)
        yield SimpleNamespace(pool=pool, daemon=daemon, ids=ids, rows=rows)


@pytest.mark.parametrize("name", CAUSES)
def test_each_kind_has_its_cause(watched, name):
    row, (_, cause, words) = watched.rows()[name], CAUSES[name]
    assert (row["cause"], row["jobs"]) == (cause, 1 if name == "parallel" else 3)
    assert words in row["advice"]
    since_time = int(watched.pool.attribute(watched.ids[name], "EnteredCurrentStatus", row["schedd"]))
    assert row["oldest_seconds"] == approx(time.time() - since_time, abs=20)


def test_limits_are_told_apart(watched):
    rows = watched.rows()
    assert pick(map(rows.get, ("limited", "quota", "many", "vacated")), "cause", "jobs") == [
        ("concurrency_limit", 2),
        ("group_quota", 2),
        ("max_jobs_running", 2),
        ("cool_down", 1),
    ]


def test_the_pool_itself_gives_the_same_causes(watched):
    asked = {row["batch"]: row for row in watched.daemon.report("waiting", "--pool", watched.pool.address)}
    assert pick(map(asked.get, WAITING), "cause", "jobs") == pick(map(watched.rows().get, WAITING), "cause", "jobs")


def test_a_job_that_has_only_waited_is_explained_from_the_ledger(watched):
    cluster = watched.ids["huge"].partition(".")[0]
    assert "can never match" in watched.daemon.command("job", f"{cluster}.2", "--schedd", AP1).stdout
    assert "3 idle" in watched.daemon.command("job", cluster, "--schedd", AP1).stdout
    assert "no record" in watched.daemon.command("job", f"{cluster}.3", "--schedd", AP1).stderr
    text = watched.daemon.command("job", watched.ids["on-hold"], "--schedd", AP1).stdout
    assert "It is held, and has not run" in text


def test_without_a_ledger_the_pool_is_that_of_htcondors_configuration(watched, tmp_path):
    user = Daemon(tmp_path, "")
    user.environment["_CONDOR_COLLECTOR_HOST"] = watched.pool.address
    assert "can never match" in user.command("job", watched.ids["huge"], "--schedd", AP1).stdout
    assert "limited" in pick(user.report("running"), "batch")


def ended(watched, name):
    """The runs that executed. A restart can first meet a slot that is still being vacated."""
    wait_until(lambda: watched.daemon.report("jobs", "--batch", name), f"{name} to end", 200, pause_seconds=3)
    return [run for run in watched.daemon.report("runs", "--batch", name) if run["outcome"] != "not_started"]


@pytest.mark.parametrize("name", ["retry", "portable"])
def test_a_job_that_outgrows_its_small_request_completes_with_the_large_one(watched, name):
    assert pick(ended(watched, name), "cause", "allocated_memory_bytes") == [
        ("out_of_memory", 128 * MIB),
        (None, 512 * MIB),
    ]


def test_so_does_one_that_outgrows_its_disk(watched):
    assert pick(ended(watched, "disk"), "cause") == ["out_of_disk", None]


def test_each_submitter_leads_to_its_owner(watched):
    schedds = {schedd.name: schedd for schedd in find_schedds(watched.pool.address)}
    assert set(find_submitters(schedds[AP1])) == {("alice", "alice"), ("small.project7", "alice")}


def test_a_run_that_is_busy_and_then_idle_shows_it(watched):
    (run,) = ended(watched, "phases")
    (clock,) = watched.pool.clocks("phases")
    done = watched.daemon.command(
        "job", watched.ids["phases"], "--schedd", AP1, "--section", "series", "--format", "json"
    )
    stretches = json.loads(done.stdout)

    def assert_shown_by(age_seconds, slack_seconds):
        least, most = watched.pool.cpu_seconds_around(clock, *watched.pool.sample_times(clock, age_seconds))
        shown = sum(
            row["used_cores"] * max(0, min(age_seconds, row["to_seconds"]) - row["from_seconds"]) for row in stretches
        )
        assert least - slack_seconds <= shown <= most + slack_seconds, stretches

    for row in stretches:
        assert_shown_by(row["to_seconds"], 0.1)
    # The fall lies between two samples, and the line through them cuts its corner.
    assert_shown_by(BUSY_SECONDS, 6)
    assert run["site"] == "Far"


def test_the_recipe_for_glideins(watched):
    ended(watched, "phases")
    assert pick(watched.daemon.report("hosts", "--by", "site"), "site") == ["Far"]
