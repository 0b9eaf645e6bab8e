"""Data that invite a wrong conclusion."""

from dev.made_up import HOUR, T0, finished, save
from tests.helpers import pick, report, succeed


def test_unnamed_jobs_of_two_programs_get_no_common_advice(tmp_path):
    serial = [finished(HOUR, HOUR, n, RequestCpus=8, Cmd="/home/alice/serial") for n in range(1, 21)]
    parallel = [finished(HOUR, 7.9 * HOUR, n, RequestCpus=8, Cmd="/home/alice/parallel") for n in range(21, 41)]
    (row,) = report("efficiency", "--from", save(tmp_path / "ads", *serial, *parallel))
    assert (row["finding"], row["suggested_cores"]) == ("idle_cores", None)
    assert "serial" in row["advice"]
    assert "parallel”" not in row["advice"]


def test_a_replay_that_begins_amid_a_queue_keeps_its_waits(tmp_path):
    """One core runs six jobs of an hour. Four are submitted at once, and two after two hours."""
    submit_hours = [0, 0, 0, 0, 2, 2]
    ads = [finished(HOUR, HOUR, n + 1, T0 + n * HOUR, QDate=T0 + hour * HOUR) for n, hour in enumerate(submit_hours)]
    rows = report("whatif", "--from", save(tmp_path / "ads", *ads), "--machines", "1x1", "--since", T0 + 90 * 60)
    assert pick(rows, "runs", "mean_wait_seconds") == [(2, 2.5 * HOUR)] * 2


def test_a_pool_that_is_full_already_is_called_so(tmp_path):
    ads = [finished(hours * HOUR, HOUR, n, RequestCpus=4) for n, hours in ((1, 10), (2, 4))]
    text = succeed("report", "capacity", "--from", save(tmp_path / "ads", *ads), "--cores", 6, "--since", T0).out
    assert "above capacity: cores 40%" in text
