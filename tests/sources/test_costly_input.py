"""No ad or file costs unbounded time or memory. Each command runs in a process of its own, which must survive."""

import gzip
import json
import resource
import subprocess
from importlib.metadata import version

import pytest

from dev.daemon import COMMAND
from dev.made_up import T0, Expression, event, finished, long_form, save
from tests.helpers import pick

DOUBLING = {f"A{n}": f"strcat(A{n + 1}, A{n + 1})" for n in range(40)} | {"A40": '"x"'}
COSTLY = {
    "doubling": DOUBLING | {"RequestMemory": "size(A0)"},
    "in a nested ad": {"RequestMemory": f"size([{'; '.join(map(' = '.join, DOUBLING.items()))}].A0)"},
    "by a made-up name": DOUBLING | {"RequestMemory": 'size(eval(strcat("A", 0)))'},
    "by replacing": {"RequestMemory": "size(" + 'replaceall(".", ' * 12 + '"xx"' + ', "xxxxxxxxxx")' * 12 + ")"},
    "for a site's tag": DOUBLING | {"Project": "A0"},
    "60,000 terms": {"RequestMemory": "+".join(["1"] * 60_000)},
    "nearly too many terms": {"RequestMemory": "+".join(["1"] * 9_990)},
}


def run_in_a_gib(*arguments):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))

    command = [*COMMAND, *map(str, arguments), "--format", "json"]
    return subprocess.run(command, capture_output=True, text=True, check=False, preexec_fn=limit)


@pytest.mark.parametrize("name", ["ads", "ads.json"])
def test_a_costly_expression_is_unknown_and_its_run_counts(tmp_path, monkeypatch, name):
    def spelt(text):
        return f"/Expr({text})/" if name.endswith("json") else Expression(text)

    monkeypatch.setenv("CONDORMETER_ATTRIBUTES_TAGS", '{"project": "Project"}')
    plain = {"RequestMemory": "ifThenElse(Size > 1, Size * 2, 1)", "Size": "1 + 2", "Project": 'strcat("p", Size)'}
    ads = [
        finished(60, 9, cluster, **{key: spelt(text) for key, text in attributes.items()})
        for cluster, attributes in enumerate([*COSTLY.values(), plain], 1)
    ]
    path = save(tmp_path / name, *ads)
    path.write_text(path.read_text().replace('"/Expr(', '"\\/Expr(').replace(')/"', ')\\/"'))
    done = run_in_a_gib("report", "runs", "--from", path)
    assert done.returncode == 0, done.stderr
    # The last one is within our limit. HTCondor's library adds it up in release 24, and finds it too deep in 25.
    long_sum_bytes = 9_990 * 2**20 if version("htcondor").startswith("24.") else None
    assert pick(json.loads(done.stdout), "wall_seconds", "requested_memory_bytes", "project") == [
        *[(60, None, "none")] * (len(COSTLY) - 1),
        (60, long_sum_bytes, "none"),
        (60, 6 * 2**20, "p3"),
    ]


def test_a_huge_record_costs_the_others_nothing(tmp_path):
    ads = [finished(60, 9, 1), finished(60, 9, 2, Environment="x" * 9 * 2**20), finished(60, 9, 3)]
    (path := tmp_path / "history").write_text("".join(f"{long_form([ad])[:-1]}*** Offset = 0\n" for ad in ads))
    done = run_in_a_gib("report", "runs", "--from", path)
    assert (done.returncode, pick(json.loads(done.stdout), "job_id")) == (3, ["1.0", "3.0"])
    assert "longer than the limit of 4 MiB, and was left out" in done.stderr


@pytest.mark.parametrize("start", ["", event(0, T0), long_form([finished(60, 9)])])
def test_endless_blank_lines_are_refused(tmp_path, start):
    blank = gzip.compress(b"\n" * 2**26)
    (path := tmp_path / "log.gz").write_bytes(gzip.compress(start.encode()) + blank * 20)
    done = run_in_a_gib("report", "runs", "--from", path)
    assert (done.returncode, "blank lines go on for more than the limit" in done.stderr) == (3, True)
