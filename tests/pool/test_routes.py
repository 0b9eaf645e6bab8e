"""Real jobs and a real black hole, announced by mail and to a webhook, and then a digest."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
from pytest import approx

from dev.daemon import Daemon
from dev.made_up import DAY
from dev.pool import AP1, Pool
from dev.scenarios import troubles
from dev.scenarios.jobs import Job
from dev.servers import wait_until
from tests.helpers import pick, unix
from tests.mailserver import mail_variables, mailserver
from tests.pool.conftest import FAST_TIMERS
from tests.pool.grafana import firing_rules, panel_values
from tests.webserver import webserver

SECOND_NODE = """
BROKEN = $(STARTD)
BROKEN_ARGS = -local-name BROKEN
BROKEN_ENVIRONMENT = "_CONDOR_NETWORK_HOSTNAME=broken.test _CONDOR_USER_JOB_WRAPPER=/bin/false _CONDOR_STARTER_LOG=$(LOG)/BrokenStarterLog"
BROKEN.STARTD_LOG = $(LOG)/BrokenLog
BROKEN.EXECUTE = $(POOL_DIR)/ap2
BROKEN.NUM_CPUS = 2
BROKEN.START = TARGET.JobBatchName =?= "eaten"
BROKEN.CLAIM_WORKLIFE = 600
BROKEN.STARTD_CRON_JOBLIST =
DAEMON_LIST = $(DAEMON_LIST) BROKEN
DC_DAEMON_LIST = + BROKEN
"""  # noqa: E501
THRESHOLDS = {"grace_seconds": 20, "sustained_seconds": 12, "min_wasted_core_hours": 0.001, "resolve_seconds": 3}
INTERVAL_SECONDS = 3


@pytest.fixture(scope="module")
def routed(influx, tmp_path_factory):
    database, announced_times = influx.create("routes"), {}

    def answer(request):
        announced_times[json.loads(request.body)["title"]] = time.time()
        return 200, {}, b""

    with (
        Pool("25", troubles.POOL_CONFIG + SECOND_NODE) as pool,
        webserver(answer) as (url, _),
        mailserver() as (server, mails),
    ):
        settings = {f"alerts_{name}": value for name, value in THRESHOLDS.items()} | FAST_TIMERS
        settings |= mail_variables(server | {"admins": "admin@example.org", "owner_address": "{owner}@example.org"})
        settings |= {"alerts_notify_urls": url.replace("http", "json"), "alerts_mail_owners": True}
        settings |= {"interval_seconds": INTERVAL_SECONDS, "digest_min_core_hours": 0, "influx_bucket": database}

        def feed_the_black_hole():
            Job(pool, "eaten", "0.1:80", 'requirements = Machine == "pool.test"\nrequest_gpus = 0', count=3, user="bob")
            time.sleep(20)
            Job(pool, "eaten", "0:1", 'requirements = Machine == "broken.test"', count=14, user="bob")

        def silence():
            done = daemon.command("alerts", "silence", "--batch", "hushed", "--for", "1h", "--comment", "known")
            assert done.returncode == 0, done.stderr
            Job(pool, "hushed", "0:200")

        scripts = [
            lambda: Job(pool, "fading", "0.2:45+0:200", "request_cpus = 4"),
            lambda: Job(pool, "idle-gpus", "0.1:200", 'request_gpus = 4\nenvironment = "BURN_GPU=0.02"', user="bob"),
            lambda: Job(pool, "busy-gpu", "0.1:200", 'request_gpus = 1\nenvironment = "BURN_GPU=0.9"'),
            lambda: Job(pool, "too-large", "0:1", "request_memory = 200000", count=3),
            feed_the_black_hole,
            silence,
        ]
        with Daemon(tmp_path_factory.mktemp("routes"), pool.address, influx.url, **settings) as daemon:
            daemon.await_polls(AP1, 1)
            with ThreadPoolExecutor(len(scripts)) as threads:
                list(threads.map(lambda script: script(), scripts))
            wait_until(lambda: "FIRING stalled: alice, batch fading" in announced_times, "the stall", 180)
            wait_until(lambda: daemon.metric("waiting_messages") == daemon.metric("backlog_points") == 0, "delivery")
            yield SimpleNamespace(pool=pool, daemon=daemon, mails=mails, times=announced_times, database=database)


def test_each_alert_reaches_those_who_can_act(routed):
    own = {
        "alice": [
            "FIRING low_efficiency: alice, batch fading",
            "FIRING stalled: alice, batch fading",
            "FIRING unmatchable: alice, batch too-large",
        ],
        "bob": ["FIRING idle_gpus: bob, batch idle-gpus"],
    }
    own["admin"] = sorted([*own["alice"], *own["bob"], "FIRING black_hole: host broken.test"])

    def firing(titles):
        # The sound jobs of the batch "eaten" are light, to spare the machine.
        return sorted(
            title
            for title in titles
            if title.startswith("FIRING") and title != "FIRING low_efficiency: bob, batch eaten"
        )

    assert firing(routed.times) == own["admin"]
    for name, titles in own.items():
        assert firing(mail["Subject"] for to, mail in routed.mails if to == [f"{name}@example.org"]) == titles


def test_the_black_hole_is_announced_within_three_polls_of_its_tenth_failure(routed):
    tenth = routed.daemon.report("runs", "--host", "broken.test", "--sort", "end_time:asc")[9]
    # The schedd's times are whole seconds, and it writes a record a moment after the run's end.
    assert routed.times["FIRING black_hole: host broken.test"] - unix(tenth["end_time"]) <= 3 * INTERVAL_SECONDS + 2


def test_the_silenced_alert_fires_unannounced(routed):
    rows = json.loads(routed.daemon.command("alerts", "list", "--format", "json").stdout)
    assert pick([row for row in rows if row["silenced"]], "batch", "rule") == [("hushed", "stalled")]
    assert [routed.daemon.metric(f'alerts_{name}{{rule="stalled"}}') for name in ("firing", "silenced")] == [2, 1]


def test_grafanas_rules_and_panels_see_the_same(routed, influx):
    assert firing_rules(influx, routed.database, time.time()) >= {
        ("Idle GPUs", "bob"),
        ("Stalled jobs", "alice"),
        ("Jobs that can never match", "alice"),
        ("Bad host", "test"),
    }
    shown = partial(panel_values, influx, routed.database, "waste", interval_seconds=1000 * DAY)
    gpus = shown("GPUs allocated and used")
    assert (gpus["running_gpus"], gpus["used_gpus"]) == ([5], [approx(0.98, abs=0.25)])
    by_owner = shown("GPU efficiency by owner")
    assert dict(zip(by_owner["owner"], by_owner["efficiency"], strict=True)) == approx(
        {"alice": 0.9, "bob": 0.02}, rel=0.25
    )
    assert set(shown("Bad hosts")["host"]) == {"broken.test"}
    assert sum(shown("Runs lost, by cause")["exit_code"]) == 14


def test_the_digest_is_sent_once(routed):
    before = len(routed.mails)
    for _ in range(2):
        done = routed.daemon.command("digest", "--since", "1d")
        assert done.returncode == 0, done.stderr
    digests = {to[0]: mail for to, mail in routed.mails[before:] if "HTCondor" in mail["Subject"]}
    assert sum("HTCondor" in mail["Subject"] for _, mail in routed.mails) == len(digests)
    assert "14 runs" in digests["admin@example.org"].get_body(["plain"]).get_content()
    assert "alice" not in digests["bob@example.org"].as_string()
