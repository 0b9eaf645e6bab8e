"""The replay, against queueing theory and against cases that can be worked out by hand."""

import random
from math import factorial
from statistics import fmean

import pytest
from pytest import approx

from condormeter.model.diagnosis.profile import Kind
from condormeter.model.planning.replay import Replay
from condormeter.model.planning.slots import Machines
from condormeter.model.planning.workload import RecordedRun, Workload
from dev.made_up import HOUR, T0, finished, save
from tests.helpers import cli, pick, report, succeed


@pytest.mark.parametrize(("servers", "erlangs"), [(1, 0.6), (8, 6.4)])
def test_waits_agree_with_erlangs_c_formula(servers, erlangs):
    chance, time, runs, kind = random.Random(servers), 0, [], Kind("alice", None, None, 1, 0)
    for number in range(300_000):
        time += chance.expovariate(erlangs / 1000)
        runs.append(
            RecordedRun(
                ("ap", number, 0), kind, time, time + chance.expovariate(1 / 1000), 0, 0, True, None, None, None
            )
        )
    waits = [placement[3] for placement in Replay(Workload.of(runs, 0), [(1, 0, 0)], [Machines(servers, 1)]).placed()]
    busy = erlangs**servers / factorial(servers) * servers / (servers - erlangs)
    must_wait = busy / (busy + sum(erlangs**count / factorial(count) for count in range(servers)))
    assert fmean(wait > 0 for wait in waits) == approx(must_wait, rel=0.05)
    assert fmean(waits) == approx(must_wait * 1000 / (servers - erlangs), rel=0.05)


def slot(cores, memory_mib=64_000):
    names = {"MyType": "Machine", "Name": "slot1@a", "Machine": "a", "State": "Unclaimed", "MyCurrentTime": T0}
    return names | {"Cpus": cores, "Memory": memory_mib}


def in_turns(jobs, at_once, cluster=1, cpu_share=1, **attributes):
    """They were submitted together, and each ran for an hour."""
    cpu = cpu_share * attributes.get("RequestCpus", 1) * HOUR
    return [finished(HOUR, cpu, cluster, T0 + proc // at_once * HOUR, proc=proc, **attributes) for proc in range(jobs)]


def last(path, *options):
    return report("whatif", "--from", path, *options)[-1]


def test_scenarios(tmp_path):
    path = save(tmp_path / "ads", slot(8), *in_turns(8, 2, cpu_share=0.2, RequestCpus=4))
    rows = report("whatif", "--from", path, "--add", "1x8")
    assert pick(rows, "scenario", "mean_wait_seconds", "p95_wait_seconds", "utilization", "is_trusted") == [
        ("recorded", 1.5 * HOUR, 3 * HOUR, 1, True),
        ("replayed as it was", 1.5 * HOUR, 3 * HOUR, 1, True),
        ("+1x8", 0.5 * HOUR, HOUR, 1, True),
    ]
    assert last(path, "--machines", "2x7")["mean_wait_seconds"] == 1.5 * HOUR, "a job does not span two machines"
    assert last(path, "--right-size")["p95_wait_seconds"] == 0
    assert pick([last(path, "--load", 1.5)], "runs", "p95_wait_seconds") == [(12, 5 * HOUR)]
    assert pick([last(path, "--load", 0.5)], "runs", "p95_wait_seconds") == [(4, HOUR)]
    for target, count in (("3h", 0), ("1h", 2), ("10m", 6)):
        assert last(path, "--add", "1x4", "--target-wait", target)["added_machines"] == count
    assert (
        "No number of such machines"
        in succeed("report", "whatif", "--from", path, "--add", "1x2", "--target-wait", "1h").out
    )


def test_memory_can_run_out_first_and_jobs_that_fit_nowhere_are_named(tmp_path):
    path = save(
        tmp_path / "ads", *in_turns(8, 8, RequestMemory=32_768), *in_turns(1, 1, 2, RequestGPUs=1, JobBatchName="gpu")
    )
    assert pick([last(path, "--machines", "1x64:64")], "bottleneck", "p95_wait_seconds", "unfit_runs") == [
        ("memory", 3 * HOUR, 1)
    ]
    assert pick(report("whatif", "--from", path, "--machines", "1x64:64", "--section", "unfit"), "job_id", "batch") == [
        ("2.0", "gpu")
    ]


def test_owners_share_the_pool(tmp_path):
    late = finished(HOUR, HOUR, 2, T0 + 9 * HOUR, Owner="bob", QDate=T0 + 600, RequestGPUs=1)
    path = save(tmp_path / "ads", *in_turns(18, 2), late)
    rows = report("whatif", "--from", path, "--machines", "1x2::1", "--section", "waits")
    assert pick([row for row in rows if row["size"] == "with GPUs"], "mean_wait_seconds") == [
        9 * HOUR - 600,
        HOUR - 600,
    ]


def test_an_owner_keeps_a_slot_for_further_jobs_while_its_claim_is_young():
    def run(proc, owner, submit_time):
        kind, start_time = Kind(owner, "batch", None, 1, 0), 500 * proc
        return RecordedRun(
            ("ap", 1, proc), kind, start_time, start_time + 500, start_time - submit_time, 0, True, *[None] * 3
        )

    load = Workload.of([*(run(proc, "alice", 0) for proc in range(10)), run(10, "bob", 100)], 0)
    # Her claims serve three jobs each: the third starts at 1,000 s, and a fourth would at 1,500 s, which is past 1,200.
    assert Replay(load, [(1, 0, 0)] * 2, [Machines(1, 2, 0, 0)]).start_times[10] == 1500


def test_a_dag_node_stays_behind_its_parents(tmp_path):
    def node(cluster, name, parents, submit_hours, start_hours):
        dag = {
            "DAGNodeName": name,
            "DAGParentNodeNames": parents,
            "DAGManJobId": 9,
            "DAGManNodesLog": "/w.dag.nodes.log",
        }
        return finished(HOUR, HOUR, cluster, T0 + start_hours * HOUR, QDate=T0 + submit_hours * HOUR, **dag)

    path = save(tmp_path / "ads", node(1, "a", "", 0, 0), node(2, "b", "", 0, 5), node(3, "c", "a,b", 6, 6))
    assert pick([last(path, "--machines", "1x3")], "p95_wait_seconds", "utilization") == [(0, 3 / (3 * 2))]


def test_a_replay_that_misses_the_record_says_so(tmp_path):
    path = save(tmp_path / "ads", slot(64), *in_turns(8, 1))
    assert "Do not trust this replay" in succeed("report", "whatif", "--from", path).out
    assert last(path)["is_trusted"] is False


@pytest.mark.parametrize("spec", ["10", "0x8", "4x8:0", "4x8:lots", "4x8:1:1:1", "999999x8"])
def test_a_malformed_spec_is_named(tmp_path, spec):
    result = cli("report", "whatif", "--add", spec, "--state-dir", tmp_path, "--html", tmp_path / "page")
    assert (result.code, f"--add {spec}:" in result.err, list(tmp_path.iterdir())) == (1, True, [])


def test_added_machines_need_some_to_be_added_to(tmp_path):
    path = save(tmp_path / "ads", *in_turns(8, 2))
    result = cli("report", "whatif", "--from", path, "--add", "1x8")
    assert (result.code, "--machines" in result.err) == (1, True)
    rows = report("whatif", "--from", path, "--machines", "1x1", "--add", "1x3")
    assert pick(rows, "p95_wait_seconds") == [3 * HOUR, 7 * HOUR, HOUR]


def test_no_number_of_plain_machines_shortens_the_wait_for_a_gpu(tmp_path):
    ads = slot(8) | {"GPUs": 1}, *in_turns(4, 1, RequestGPUs=1), *in_turns(200, 200, 2, RequestCpus=1)
    arguments = "report", "whatif", "--from", save(tmp_path / "ads", *ads), "--target-wait", "1h", "--add"
    assert "the jobs with GPUs need machines with GPUs" in " ".join(succeed(*arguments, "1x8").out.split())
