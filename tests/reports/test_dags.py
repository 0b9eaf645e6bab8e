import pytest

from condormeter.model.dags.files import job_type
from dev.made_up import T0, event, finished, running, save
from dev.record import RECORDINGS
from tests.helpers import cli, pick, report, succeed


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("filter_bank_0001", "filter_bank"),
        ("filter_bank_00A3", "filter_bank"),
        ("align_ID0000004", "align"),
        ("splice1+fit17", "fit"),
        ("1293539_DS", "DS"),
        ("add_face", "add_face"),
        ("057c8caf-66f6-4612-abf7-cdea5b666b1b_label", "label"),
    ],
)
def test_job_types(node, expected):
    assert job_type(node) == expected


def node(name, cluster, start, wall, dagman=100, dag="/w/a.dag", **attributes):
    place = {"DAGNodeName": name, "DAGManJobId": dagman, "DAGManNodesLog": f"{dag}.nodes.log", "QDate": T0 + start}
    return finished(wall, wall, cluster, T0 + start, **place | attributes)


def test_a_rescue_is_merged_and_a_rerun_is_not(tmp_path):
    first = node("fit_1", 1, 0, 10), node("sum_1", 2, 20, 10, ExitCode=1)
    rescue, rerun = node("sum_1", 3, 50, 30, dagman=101), node("fit_1", 4, 900, 99, dagman=102)
    path = save(tmp_path / "history", *first, rescue, rerun, node("fit_1", 5, 5, 7, dagman=103, dag="/w/b.dag"))
    assert pick(report("dag", "--from", path), "dag", "dagman_id", "submissions") == [
        ("/w/a.dag", 100, 2),
        ("/w/b.dag", 103, 1),
        ("/w/a.dag", 102, 1),
    ]
    assert pick(report("dag", "101.0", "--from", path), "job_type", "runs", "retries", "wall_seconds") == [
        ("sum", 2, 1, 40),
        ("fit", 1, 0, 10),
    ]
    assert pick(report("dag", "b", "--from", path), "wall_seconds") == [7]
    assert len(report("dag", "a.dag", "--from", path, "--apart")) == 3
    assert "no DAG is called c" in cli("report", "dag", "c", "--from", path).err


def test_statistics_and_the_users_own_types(tmp_path):
    path = save(tmp_path / "history", *(node(f"x{n % 2}_{n}", n, 0, n, Task="t") for n in range(1, 101)))
    (row,) = report("dag", "--from", path, "--type-attribute", "Task")
    assert pick([row], "job_type", "median_wall_seconds", "p95_wall_seconds", "max_wall_seconds") == [
        ("t", 50.5, 95, 100)
    ]
    rows = report("dag", "--from", path, "--type-pattern", r"^x(\d)")
    assert pick(rows, "job_type", "core_hours_share") == [
        ("0", pytest.approx(2550 / 5050)),
        ("1", pytest.approx(2500 / 5050)),
    ]


def test_the_critical_path_through_a_splice(tmp_path):
    (tmp_path / "top.dag").write_text(
        "\ufeffjob first_1 a.sub\r\nSplice s part.dag\r\nJOB last_1 a.sub\r\n"
        "parent first_1 \\\r\n child s\r\nPARENT s CHILD last_1"
    )
    (tmp_path / "part.dag").write_text("JOB quick_1 a.sub\nJOB slow_1 a.sub\n")
    story = [
        (1, "first_1", {0: 0, 1: 10, 5: 20}),
        (2, "s+quick_1", {0: 20, 1: 21, 5: 30}),
        (3, "s+slow_1", {0: 20, 1: 25, 4: 125}),
        (3, None, {1: 140, 5: 190}),
        (4, "last_1", {0: 191, 1: 192, 5: 200}),
    ]
    log = tmp_path / "top.dag.nodes.log"
    log.write_text(
        "".join(
            event(code, T0 + at, cluster, node=name) for cluster, name, times in story for code, at in times.items()
        )
    )
    steps = report("dag", "--from", log, "--section", "critical_path")
    assert pick(steps, "dag_node", "waiting_seconds", "running_seconds", "lost_seconds") == [
        ("first_1", 10, 10, 0),
        ("s+slow_1", 20, 50, 100),
        ("last_1", 2, 8, 0),
    ]
    assert "The bottleneck is the badput of slow: 00:01:40, or 50%" in succeed("report", "dag", "--from", log).out


def test_the_critical_path_descends_into_a_sub_dag(tmp_path):
    path = save(
        tmp_path / "history",
        node("first_1", 1, 0, 10, DAGParentNodeNames=""),
        node("inner", 2, 10, 52, JobUniverse=7, DAGParentNodeNames="first_1"),
        node("deep_1", 3, 11, 50, dagman=2, dag="/w/inner.dag", DAGParentNodeNames=""),
        node("last_1", 4, 63, 5, DAGParentNodeNames="inner"),
    )
    assert pick(report("dag", "--from", path, "--section", "critical_path"), "dag_node") == [
        "first_1",
        "deep_1",
        "last_1",
    ]


def test_a_dag_that_is_still_running(tmp_path):
    going = running(70, 2, DAGNodeName="fit_2", DAGManJobId=100, DAGManNodesLog="/w/a.dag.nodes.log")
    (row,) = report("dag", "--from", save(tmp_path / "ads", node("fit_1", 1, 0, 10), going))
    assert pick([row], "nodes", "unfinished_nodes", "wall_seconds", "max_wall_seconds") == [(2, 1, 80, 10)]


@pytest.mark.parametrize("version", ["23", "25"])
def test_a_real_dags_directory(version):
    rows = report("dag", "--from", RECORDINGS / version / "flow")
    assert dict(pick(rows, "job_type", "runs")) == {"prepare": 1, "filter_bank": 4, "align": 2, "merge": 2}
    assert set(pick(rows, "core_hours_share")) == {None}, "the rescue's nodes log lacks the earlier nodes' cores"


def test_a_dag_that_includes_itself(tmp_path):
    (tmp_path / "a.dag").write_text("JOB a a.sub\nINCLUDE a.dag\n")
    assert "a.dag:2: " in cli("report", "dag", "--from", tmp_path).err


def test_a_running_node_counts_up_to_the_logs_last_event(tmp_path):
    story = [
        (0, 0, 1, "slow_1"),
        (0, 0, 2, "quick_1"),
        (1, 5, 1, None),
        (1, 5, 2, None),
        (5, 605, 2, None),
        (0, 4505, 3, "late_1"),
    ]
    (tmp_path / "a.dag").write_text("JOB slow_1 x\nJOB quick_1 x\nJOB late_1 x\n")
    (tmp_path / "a.dag.nodes.log").write_text(
        "".join(event(code, T0 + at, cluster, node=name) for code, at, cluster, name in story)
    )
    assert pick(report("dag", "--from", tmp_path / "a.dag"), "job_type", "wall_seconds")[:2] == [
        ("slow", 4500),
        ("quick", 600),
    ]
    assert pick(report("running", "--from", tmp_path), "wall_seconds") == [4500]


def test_imported_nodes_logs_of_a_rerun_stay_apart_and_keep_their_dependencies(tmp_path):
    (directory := tmp_path / "flow").mkdir()
    (directory / "a.dag").write_text("JOB first_1 x\nJOB last_1 x\nPARENT first_1 CHILD last_1\n")
    for cluster, start in ((1, T0), (11, T0 + 7200)):
        nodes = [(cluster, "first_1", start), (cluster + 1, "last_1", start + 100)]
        events = (
            event(code, at + delay, number, node=name)
            for number, name, at in nodes
            for code, delay in ((0, 0), (1, 1), (5, 99))
        )
        (directory / "a.dag.nodes.log").write_text("".join(events))
        succeed("import", directory, "--state-dir", tmp_path)
    assert pick(report("dag", "--state-dir", tmp_path), "nodes") == [2, 2]
    latest = report("dag", "--state-dir", tmp_path, "--since", T0 + 7000, "--section", "critical_path")
    assert pick(latest, "dag_node") == ["first_1", "last_1"]
