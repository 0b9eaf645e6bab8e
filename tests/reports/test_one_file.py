"""A new report and a new finding each take one file. They are added to a copy of the package."""

import json
import shutil
import subprocess

import pytest

from dev.daemon import COMMAND, environment
from dev.made_up import HOUR, finished, save
from dev.servers import Web
from tests.helpers import ROOT, pick

REPORT = '''
from condormeter.ledger.usage import count_ended
from condormeter.reports.columns import columns
from condormeter.reports.question import Question, parameter
from condormeter.reports.report import Report, Section


class Tally(Question):
    """Counts the jobs."""

    sections = (Section("tally", columns("NUMBER jobs"), {"jobs": "Jobs counted"}),)
    tab = 5, "Tallies"
    factor: int = parameter(1, "N", "Count each so often.")

    def answer(self, asked):
        jobs = self.factor * count_ended(asked.ledger, asked.selection, "jobs")
        return Report("Tally", [self.sections[0].of([{"jobs": jobs}])])
'''
FINDING = """
from condormeter.model.diagnosis.finding import Finding


class Odd(Finding):
    name = "odd"

    @classmethod
    def find(cls, case):
        return cls(case=case, wasted_core_seconds=1e9) if case.cores == 7 else None

    def words(self):
        return "Seven is an odd number."
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    package = shutil.copytree(ROOT / "daemon/condormeter", tmp_path / "copy/condormeter")
    (package / "reports/questions/tally.py").write_text(REPORT)
    (package / "model/diagnosis/findings/odd.py").write_text(FINDING)
    monkeypatch.setenv("PYTHONPATH", str(package.parent), prepend=":")
    return "--from", save(tmp_path / "history", *(finished(HOUR, 7 * HOUR, n, RequestCpus=7) for n in (1, 2)))


def run(*words):
    return subprocess.check_output([*COMMAND, *words], env=environment(), text=True)


def test_a_report_gets_its_command_page_route_and_description(source, tmp_path):
    assert json.loads(run("report", "tally", "--factor", "3", "--format", "json", *source)) == [{"jobs": 6}]
    with Web(tmp_path, *source) as server:
        assert server.ask("api/v1/reports/tally?factor=4").json() == [{"jobs": 8}]
        assert ("Jobs counted" in server.ask("tally").text, "Tallies" in server.ask("").text) == (True, True)
        operation = server.ask("api/v1/openapi.json").json()["paths"]["/api/v1/reports/tally"]["get"]
    assert (operation["summary"], "factor" in pick(operation["parameters"], "name")) == ("Counts the jobs.", True)


def test_a_finding_reaches_the_views(source):
    for command in (["job", "1.0"], ["report", "efficiency"]):
        assert "Seven is an odd number." in run(*command, *source)
