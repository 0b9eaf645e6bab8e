"""The manual's examples, links and list of log events."""

import re
import shlex

import pytest

from dev.demo_ledger import fill_ledger
from tests.helpers import ROOT, cli, report

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(
    r"(?m)^    (?:\$ |sudo |runuser .* -- )?condormeter (.*)\n((?:    (?!\$|condormeter).*\n|\n(?=    [^$]))*)"
)
EXAMPLES = {found[1]: found[2] for page in PAGES for found in EXAMPLE.finditer(page.read_text())}
NEEDS_A_SITE = re.compile(
    r"^(run|serve|setup|check|resend|recompute|upgrade|import|alerts (test|unsil))|--pool|/(var|srv)/|my-work"
)
"""Their options are tried here. Other tests run them, with a pool, a server or files of their own."""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = fill_ledger(tmp_path_factory.mktemp("manual"), 5)
    path.write_text(
        path.read_text() + '[mail]\ngroup_contacts = { physics = ["pi@example.org"] }\n[apel]\ndefault_benchmark = 10\n'
    )
    return path


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_runs(example, config, tmp_path, monkeypatch):
    """One that names a recording must print what the manual shows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    (tmp_path / "flow").symlink_to(ROOT / "tests/recordings/25/flow")
    words = [word.rpartition("/")[2] if word.startswith("/") else word for word in shlex.split(example, comments=True)]
    if NEEDS_A_SITE.search(example):
        assert cli(*words, "--help").code == 0
        return
    if words[0] == "job" and "--from" not in words:
        words[1] = report("jobs", "--config", config, "--top", 1)[0]["job_id"]
    is_recorded = "tests/" in example
    result = cli(*words, *([] if is_recorded else ["--config", config]))
    assert result.code in (0, 3), result.err
    shown = (part for line in EXAMPLES[example].splitlines() for part in line.split("...")) if is_recorded else ()
    assert [part for part in shown if " ".join(part.split()) not in " ".join(result.out.split())] == []


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings
            ], (page, anchor)


def test_every_log_event_is_listed():
    source = "".join(path.read_text() for path in (ROOT / "daemon").rglob("*.py"))
    table = re.search(r"(?s)\| Log event.*?\n\n", (ROOT / "docs/operations.md").read_text())[0]
    listed = {name for row in table.splitlines()[2:-1] for name in re.findall("`(.*?)`", row.split("|")[1])}
    assert set(re.findall(r'log\.(?:debug|info|warning|error|exception)\(\s*"(.*?)"', source)) == listed
