"""Alert rules and state with default settings, on made-up polls."""

import json
import re

import pytest

from dev.made_up import HOUR, T0, finished, running
from tests.helpers import cli, pick, succeed


@pytest.mark.parametrize(
    ("ad", "expected"),
    [
        (running(2, RemoteUserCpu=299.0, RemoteWallClockTime=302.0), []),
        (running(600), []),
        (running(7300, StatsLifetimeStarter=6900), ["FIRING stalled"]),
        (running(1000, RemoteUserCpu=3500.0, StatsLifetimeStarter=1000), ["FIRING overuse"]),
        (running(99_000, StatsLifetimeStarter=6900), []),
        (running(7300, StatsLifetimeStarter=6900, JobStatus=7, LastSuspensionTime=T0 + 7000), []),
        (running(7300, StatsLifetimeStarter=6900, TransferringOutput=True), []),
        (running(7300, StatsLifetimeStarter=6900, JobUniverse=7), []),
    ],
    ids=["released", "young", "no CPU", "overuse", "stale", "suspended", "transferring", "DAGMan"],
)
def test_one_sample(watch, ad, expected):
    watcher = watch()
    watcher.at(ad["ServerTime"] - T0, ad)
    assert watcher.titles == expected


def test_a_slow_start_is_no_alert(watch):
    assert watch().run(5, lambda age: min(age, 1200) + 8 * max(0, age - 1200), RequestCpus=8) == []


def test_a_good_past_does_not_hide_a_stall(watch):
    assert watch().run(12, lambda age: min(age, 10 * HOUR)) == ["FIRING stalled"]


def test_a_job_that_hovers_at_the_threshold_does_not_flap(watch):
    assert watch().run(20, lambda age: age * 0.28 + 40 * (age > 3 * HOUR and age // 900 % 2)) == [
        "FIRING low_efficiency"
    ]


@pytest.mark.parametrize(
    ("settings", "attributes", "fires"),
    [
        ({}, {"RequestGPUs": 1}, False),
        ({"exempt_gpu_jobs": False}, {"RequestGPUs": 1}, True),
        ({"exempt_owners": ["AL*"]}, {}, False),
        ({"overrides": [{"groups": ["io"], "low_efficiency": 0.05}]}, {"AcctGroup": "io"}, False),
        ({"overrides": [{"groups": ["io"], "low_efficiency": 0.05}]}, {"AcctGroup": "cms"}, True),
        ({"overrides": [{"where": {"project": "io"}, "low_efficiency": 0.05}]}, {"ProjectName": "io"}, False),
        ({"overrides": [{"where": {"project": "io"}, "low_efficiency": 0.05}]}, {"ProjectName": "cms"}, True),
        ({"min_wasted_core_hours": 10}, {}, False),
    ],
)
def test_settings(watch, settings, attributes, fires):
    assert watch(**settings).run(4, lambda age: age / 10, **attributes) == ["FIRING low_efficiency"] * fires


def test_ten_thousand_jobs_make_one_message(watch):
    watcher, name = watch(), "<!channel> @all [x](http://evil)"
    for age in (3000, 7200):
        sample = {"RemoteUserCpu": 1.5 * age, "StatsLifetimeStarter": age, "JobBatchName": name}
        watcher.at(age, *(running(age, n, RequestCpus=16 if n == 77 else 8, **sample) for n in range(1, 10_001)))
    (message,) = (json.loads(request.body) for request in watcher.requests)
    wasted = (9999 * 6.5 + 14.5) * 4200 / HOUR
    for part in (
        "affected: 10000",
        f"wasted since it was first seen: {wasted:.2f}",
        "Worst: 77.0 on ap",
        "request_cpus = 2",
    ):
        assert part in message["message"]
    assert not set("<>@[") & set(message["title"])


def test_resolving_and_the_cool_down(watch):
    watcher = watch()

    def bad(age):
        return watcher.at(age, running(age, StatsLifetimeStarter=age))

    assert "firing=1i" in bad(7200)[0]
    assert "firing=1i" in watcher.at(7260)[0]
    assert "firing=0i" in watcher.at(7260 + 900)[0]
    assert "firing=1i" in bad(9000)[0]
    assert watcher.titles == ["FIRING stalled", "RESOLVED"]
    bad(7200 + 6 * HOUR)
    assert watcher.titles == ["FIRING stalled", "RESOLVED", "FIRING stalled"]


def test_a_stall_after_low_efficiency_is_announced(watch):
    assert watch().run(6, lambda age: min(age, 3 * HOUR) / 10) == ["FIRING low_efficiency", "FIRING stalled"]


@pytest.mark.parametrize(
    ("settings", "attributes", "words"),
    [
        ({"exempt_owners": ["alice"]}, {}, "now exempt"),
        ({"rules": ["overuse"]}, {}, "has been turned off"),
        ({"stalled_cores": 0, "low_efficiency": 0}, {}, "thresholds have changed"),
        ({}, {"JobStatus": 7, "LastSuspensionTime": T0 + 2 * HOUR}, "suspended"),
    ],
)
def test_a_job_that_still_hangs_is_not_said_to_have_recovered(watch, settings, attributes, words):
    watcher = watch()
    watcher.run(2, lambda _: 0)
    watcher.restart(**settings)
    assert watcher.run(4, lambda _: 0, 2, **attributes) == ["FIRING stalled", "CLOSED"]
    assert words in watcher.last_text
    assert "recovered" not in watcher.last_text


def test_advice_allows_for_transfers_and_for_the_batchs_other_runs(watch):
    """These jobs have slowed down now. Those that completed used all their cores, after a long transfer."""
    watcher, transfer = watch(), {"JobCurrentStartTransferInputDate": T0 - 9000, "RequestCpus": 4}
    transfer |= dict.fromkeys(("JobCurrentFinishTransferInputDate", "JobCurrentStartExecutingDate"), T0 - 1700)
    watcher.record(
        [finished(9000, 0.97 * 4 * 1700, 9, T0 - 9000, proc=proc, QDate=T0 - 9000, **transfer) for proc in range(20)]
    )
    assert watcher.run(2, lambda age: age / 2, RequestCpus=4) == ["FIRING low_efficiency"]
    assert "File transfer took" in watcher.last_text
    assert "request_cpus" not in watcher.last_text


@pytest.mark.parametrize(("jobs", "advised_cores"), [(10, ["2", "5", "5"]), (1000, ["2", "2", "5"])])
def test_a_large_batchs_advice_is_renewed_less_often(watch, jobs, advised_cores):
    watcher = watch()

    def advised_at(age, sample_age):
        sample = {"RequestCpus": 16, "RemoteUserCpu": 1.5 * sample_age, "StatsLifetimeStarter": sample_age}
        lines = watcher.at(age, *(running(age, cluster, **sample) for cluster in range(1, jobs + 1)))
        return re.findall(r"request_cpus = (\d+)", "".join(lines))

    advised_at(3000, 3000)
    advised = advised_at(7200, 7200)
    watcher.record([finished(7200, 4.5 * 7200, 5000, RequestCpus=16)])
    assert advised + advised_at(7260, 7200) + advised_at(7320, 7200) == advised_cores


def test_a_flood_of_alerts_makes_one_message(watch):
    watcher = watch()
    watcher.at(7200, *(running(7200, n, StatsLifetimeStarter=7200, JobBatchName=f"run{n}") for n in range(1, 301)))
    assert [json.loads(request.body)["title"] for request in watcher.requests] == ["FIRING: 300 alerts"]
    assert watcher.last_text.endswith("There are 290 more.")


def test_a_silence_needs_no_restart_survives_one_and_can_be_lifted(watch, tmp_path, monkeypatch):
    monkeypatch.setattr("time.time", lambda: T0 + 2 * HOUR)
    watcher, place = watch(), ("--state-dir", tmp_path)

    def hang(age):
        watcher.at(age, *(running(age, n, StatsLifetimeStarter=age, Owner=f"user{n}") for n in (1, 2)))
        return [json.loads(request.body)["title"].split()[2] for request in watcher.requests]

    succeed("alerts", "silence", "--owner", "user1", "--for", "2d", "--comment", "known", *place)
    succeed("alerts", "silence", "--owner", "user2", "--rule", "overuse", "--for", "2d", "--comment", "decoy", *place)
    assert hang(7200) == ["user2,"]
    watcher.restart()
    assert hang(7260) == ["user2,"]
    rows = json.loads(succeed("alerts", "list", "--format", "json", *place).out)
    assert pick(rows, "owner", "rule", "silence_id", "since_time") == [
        ("user2", "stalled", None, "2026-01-01T02:00:00Z"),
        ("user1", "stalled", 1, "2026-01-01T02:00:00Z"),
    ]
    assert "2026-01-03 02:00:00" in succeed("alerts", "list", *place).out
    succeed("alerts", "unsilence", 1, *place)
    assert hang(7320) == ["user2,", "user1,"]
    for wrong, words in (
        (["unsilence", 1], "no silence 1"),
        (["silence", "--for", "2d", "--comment", "x"], "name what to silence"),
        (["silence", "--rule", "slow", "--for", "2d", "--comment", "x"], "there is no rule 'slow'"),
        (["silence", "--host", "a", "--for", "soon", "--comment", "x"], "not a duration"),
    ):
        assert words in cli("alerts", *wrong, *place).err
