"""/metrics: its counters, its bounds, and who may see which labels. tests/pool/test_prometheus.py has the rest."""

import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import htcondor2
import pytest
from prometheus_client.parser import text_string_to_metric_families
from pytest import approx

from condormeter.service.listener import listening
from dev.made_up import DAY, HOUR, T0, epoch, finished, job, running, save
from dev.servers import ask, free_port, is_listening, wait_until
from dev.stand_in import StandInPool
from tests.helpers import HOSTILE_TEXTS, need_root, report, succeed


@pytest.fixture
def serve(tmp_path):
    @contextmanager
    def serve(health=(), **settings):
        port = free_port()
        with (
            StandInPool("ap", "far") as pool,
            pool.daemon(tmp_path, health={"port": port} | dict(health), **settings) as daemon,
            listening(daemon, "127.0.0.1", port),
        ):
            wait_until(lambda: is_listening(port), "the listener")
            url = f"http://127.0.0.1:{port}/metrics"

            def poll(seconds=60):
                pool.time += seconds
                daemon.poll_all(is_last=True)

            def series(name, headers=None, **labels):
                families = text_string_to_metric_families(ask(url, headers).text)
                samples = (sample for family in families for sample in family.samples)
                return [
                    own for own in samples if own.name == f"condormeter_{name}" and labels.items() <= own.labels.items()
                ]

            def total(name, **labels):
                return sum(sample.value for sample in series(name, **labels))

            poll(0)
            yield SimpleNamespace(pool=pool, ap=pool.schedds["ap"], poll=poll, series=series, total=total, url=url)

    return serve


def test_the_past_adds_nothing_to_a_counter(serve, tmp_path):
    with serve() as own:
        own.ap.retire(*(finished(HOUR, 60, 1, T0 - DAY, proc=proc) for proc in range(50)))
        own.poll(2 * DAY)
        missed, elsewhere = finished(HOUR, 60, 2, T0 + HOUR), finished(60, 6, 3, own.pool.time - 90, schedd="other")
        succeed("import", save(tmp_path / "old", missed, elsewhere), "--state-dir", tmp_path)
        own.ap.retire(finished(30, 12, 4, own.pool.time, RequestCpus=2, QDate=own.pool.time))
        own.poll()
        assert own.total("ended_runs_total", owner="alice", outcome="completed") == 0, "a new series begins at 0"
        own.poll()
        names = (
            "ended_runs",
            "run_core_seconds",
            "run_cpu_seconds",
            "run_measured_core_seconds",
            "badput_core_seconds",
        )
        assert [own.total(f"{name}_total") for name in names] == [1, 60, 12, 60, 0]
        assert len(report("runs", "--state-dir", tmp_path)) == 53


def test_a_counter_stands_still_until_what_was_taken_back_is_made_up(serve, tmp_path):
    def evicted(cluster, start, seconds):
        return epoch(seconds, 9, cluster, start, VacateReasonCode=1019, NumShadowStarts=1, QDate=start)

    with serve() as own:
        own.ap.put(running(0, QDate=T0, NumShadowStarts=1))
        own.poll(600)
        stopped = {"JobStatus": 1, "EnteredCurrentStatus": T0 + 900, "RemoteWallClockTime": 900.0, "ShadowBday": None}
        own.ap.put(running(0, NumShadowStarts=1, LastVacateTime=T0 + 900, VacateReasonCode=1019, **stopped))
        own.poll(400)
        seen = [own.total("badput_core_seconds_total")]
        own.ap.epoch_ads.append(evicted(1, T0, 700))
        own.poll()
        seen.append(own.total("badput_core_seconds_total"))
        own.ap.epoch_ads.append(evicted(2, own.pool.time, 500))
        own.poll(600)
        true_seconds = sum(run["core_seconds"] for run in report("runs", "--state-dir", tmp_path))
        assert [*seen, own.total("badput_core_seconds_total")] == [900, 900, approx(true_seconds)]
        assert true_seconds < 900 + 500


def test_a_silent_schedd_has_no_series_and_an_empty_one_has_zeros(serve):
    with serve() as own:
        own.ap.put(running(0, RequestCpus=4))
        own.poll()
        assert {s.labels["schedd"]: s.value for s in own.series("allocated_cores")} == {"ap": 4, "far": 0}
        own.ap.error = htcondor2.HTCondorException("down")
        own.poll()
        assert own.series("jobs", schedd="ap") == own.series("ended_runs_total", schedd="ap") == []
        assert own.total("schedd_up") == 1
        own.ap.error = None
        own.poll()
        assert own.total("allocated_cores") == 4


def test_labels_are_bounded_and_nothing_is_lost(serve):
    with serve({"max_accounts": 31}) as own:  # The zeros of the two empty queues take two.
        own.ap.put(*(running(0, 1, proc=n, RequestCpus=2, AcctGroup=f"g{n}") for n in range(100)))
        own.ap.put(*(running(0, 2 + n, Owner=f"user{n}") for n in range(50)))
        own.poll()
        found = own.series("allocated_cores", schedd="ap")
        assert (len(found), sum(sample.value for sample in found)) == (30, 250)
        assert (own.total("allocated_cores", owner="alice"), len(own.series("allocated_cores", owner="alice"))) == (
            200,
            21,
        )
        assert own.total("allocated_cores", owner="other") == 42


def test_an_owners_text_stays_text(serve):
    with serve() as own:
        hold = {"JobStatus": 5, "HoldReasonCode": 1}
        own.ap.put(*(job(n, AcctGroup=text, JobBatchName=text, **hold) for n, text in enumerate(HOSTILE_TEXTS, 1)))
        own.poll()
        assert len(own.series("held_jobs", cause="user_hold")) == len(HOSTILE_TEXTS)
        assert (
            subprocess.run(["promtool", "check", "metrics"], input=ask(own.url).text, text=True, check=False).returncode
            == 0
        )


@pytest.mark.parametrize(
    ("headers", "settings", "sees_people"),
    [
        ({}, {}, True),
        ({"X-Forwarded-For": "192.0.2.1"}, {}, False),
        ({"X-Forwarded-For": "192.0.2.1"}, {"web": {"open_to_all": True}}, False),
        ({"Host": "evil.example"}, {}, False),
        ({"X-User": "boss"}, {"web": {"user_header": "X-User", "admins": ["boss"]}}, False),
        ({"Via": "proxy", "Authorization": "bearer s3cret"}, {}, True),
        ({"Via": "proxy", "Authorization": "Basic s3cret"}, {}, False),
    ],
)
def test_who_sees_names(serve, tmp_path, headers, settings, sees_people):
    (token := tmp_path / "token").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    with serve({"token_file": token}, **settings) as own:
        own.pool.accounting_ads = [{"Name": "secretive", "IsAccountingGroup": True, "EffectiveQuota": 4}]
        own.ap.put(running(0, RequestCpus=4, AcctGroup="secretive"))
        own.poll()
        text = ask(own.url, headers).text
        assert ("alice" in text, "secretive" in text) == (sees_people, sees_people)
        assert sum(sample.value for sample in own.series("allocated_cores", headers)) == 4
        assert ask(own.url, {"Authorization": "Bearer wrong"}).status == 401


def test_another_account_of_this_host_sees_no_names(serve):
    need_root()
    with serve() as own:
        own.ap.put(running(0))
        own.poll()
        text = subprocess.check_output(["curl", "-sf", "--noproxy", "*", own.url], user="nobody", text=True)
        assert ("condormeter_allocated_cores{" in text, "alice" in text) == (True, False)
