"""The verdicts on HTCondor's daemons that take hours, or a large pool, to come about."""

import json

import htcondor2
import pytest

from dev.made_up import DAY, HOUR, T0
from dev.stand_in import StandInPool
from tests.helpers import pick, report, succeed


def node(name, started=T0 - DAY, **attributes):
    return {"Name": f"slot1@{name}", "Machine": name, "Cpus": 1, "DaemonStartTime": started} | attributes


@pytest.fixture
def pool(tmp_path):
    with StandInPool() as pool, pool.daemon(tmp_path) as daemon:

        def poll(seconds=60, collector_started=T0 - DAY, **collector):
            pool.time += seconds
            times = {"StatsLastUpdateTime": pool.time, "StatsLifetime": pool.time - collector_started}
            pool.collector_ads = [{"Name": "central"} | times | collector]
            daemon.poll_all(is_last=False)
            rows = report("daemons", "--state-dir", tmp_path)
            return {row["name"]: row["verdict"] for row in rows if row["verdict"] != "ok" and row["nodes"] is None}

        def alerts():
            return pick(json.loads(succeed("alerts", "list", "--state-dir", tmp_path, "--format", "json").out), "rule")

        pool.poll, pool.alerts, pool.slot_ads = poll, alerts, [node("a"), node("b")]
        yield pool


@pytest.mark.parametrize(
    ("ad", "verdict"),
    [
        ({"RecentDaemonCoreDutyCycle": 0.97}, "overloaded"),
        ({"RecentDaemonCoreDutyCycle": 0.9}, None),
        ({"RecentDaemonCoreDutyCycle": 0.97, "LastHeardFrom": T0 - 800}, "silent"),
        ({"ShadowsRunning": 200, "MaxJobsRunning": 200}, "at_limit"),
        ({"TransferQueueUploadWaitTime": 900, "TransferQueueNumWaitingToUpload": 4}, "transfers_queued"),
        ({"TransferQueueUploadWaitTime": 20, "TransferQueueNumWaitingToUpload": 400}, None),
    ],
)
def test_a_schedd(pool, ad, verdict):
    pool.schedds["ap"].ad = ad
    assert pool.poll().get("ap") == verdict


def test_an_overload_must_last_and_fires_though_the_schedd_does_not_answer(pool):
    pool.schedds["ap"].ad, pool.schedds["ap"].error = (
        {"RecentDaemonCoreDutyCycle": 0.99},
        htcondor2.HTCondorException("timed out"),
    )
    assert [(pool.poll(300), pool.alerts())[1] for _ in range(3)] == [[], [], ["overloaded_schedd"]]
    pool.schedds["ap"].ad = {"RecentDaemonCoreDutyCycle": 0.2}
    assert [(pool.poll(900), pool.alerts())[1] for _ in range(2)] == [["overloaded_schedd"], []]


@pytest.mark.parametrize(("pause_seconds", "cycle_seconds", "is_stopped"), [(400, 5, 0), (1000, 5, 1), (1500, 600, 0)])
def test_a_negotiator_that_finishes_no_cycle(pool, pause_seconds, cycle_seconds, is_stopped):
    cycle = {"LastNegotiationCycleEnd0": T0, "LastNegotiationCycleDuration0": cycle_seconds}
    pool.negotiator_ads = [{"Name": "cm", "RecentDaemonCoreDutyCycle": 0.99} | cycle]
    assert pool.poll(pause_seconds) == ({"cm": "stopped"} if is_stopped else {})


def test_a_negotiator_that_was_never_seen_and_stays_away(pool):
    pool.negotiator_ads = []
    pool.poll()
    assert (pool.poll(600), pool.alerts()) == ({"of stand-in": "stopped"}, ["stopped_negotiator"])
    assert pool.poll(2 * DAY) == {"of stand-in": "stopped"}
    pool.negotiator_ads = [{"Name": "cm"}]
    assert pool.poll() == {}


def test_a_spare_negotiator_raises_no_alert(pool):
    pool.poll()
    pool.negotiator_ads = [{"Name": "spare"}]
    assert (pool.poll(), pool.poll(HOUR), pool.alerts()) == ({"cm": "vanished"}, {"cm": "vanished"}, [])


def test_nodes_vanish_for_a_day_and_glideins_never(pool):
    pool.slot_ads.append(node("pilot", GLIDEIN_Site="Far"))
    pool.poll()
    pool.slot_ads = [node("a")]
    assert [pool.poll(), pool.poll(23 * HOUR), pool.poll(2 * HOUR)] == [{"b": "vanished"}, {"b": "vanished"}, {}]


def test_a_collector_that_restarts_is_given_time_to_fill(pool):
    pool.poll()
    pool.slot_ads, started = [node("a")], pool.time + 30
    assert [pool.poll(seconds, started) for seconds in (60, 600, 600)] == [{}, {}, {"b": "vanished"}]


def test_restarts_and_lost_updates(pool):
    for _ in range(4):
        pool.slot_ads = [node("a"), node("b", pool.time)]
        found = pool.poll(RecentUpdatesLost=30, RecentUpdatesTotal=970)
    assert found == {"b": "restarting", "central": "losing_updates"}
