import json
import re
import subprocess
import sys

import pytest

from dev.generate import generated_files
from dev.grafana.rules import RULES
from tests.helpers import ROOT, need


def test_generated_files_have_not_drifted():
    files = generated_files()
    assert [name for name, text in files.items() if (ROOT / name).read_text() != text] == [], "run `make generated`"
    assert {str(path.relative_to(ROOT)) for path in (ROOT / "deploy/grafana").rglob("*.*")} <= files.keys()


def test_prometheus_takes_its_rules_and_they_pass_their_tests():
    need("promtool")
    for command in (
        "check rules --lint-fatal rules.yml",
        "test rules rules_test.yml",
        "check config --syntax-only prometheus.yml",
    ):
        subprocess.run(["promtool", *command.split()], cwd=ROOT / "deploy/prometheus", check=True)
    tests = (ROOT / "deploy/prometheus/rules_test.yml").read_text()
    assert [rule.name for rule in RULES if f"{rule.for_prometheus()['alert']}\n" not in tests] == []


def test_panels_are_described_and_keep_to_the_influxql_of_all_versions():
    boards = [json.loads(text) for name, text in generated_files().items() if "grafana/dashboards/condormeter/" in name]
    assert len(boards) == 10
    for panel in (panel for board in boards for panel in board["panels"]):
        assert panel["description"]
        assert panel["fieldConfig"]["defaults"]["unit"]
        for target in panel["targets"]:
            assert not re.search(r'(?i)slimit|soffset|sample\(|holt_winters|mean\("\w*efficiency|"\."', target["query"])


@pytest.mark.parametrize("name", [path.name for path in sorted((ROOT / "deploy/systemd").glob("*.service"))])
def test_the_unit_is_valid_and_hardened(tmp_path, name):
    need("systemd-analyze")
    for path in (ROOT / "deploy/systemd").iterdir():
        (tmp_path / path.name).write_text(re.sub(r"(?:/opt|/usr/sbin/condor)\S+", sys.executable, path.read_text()))
    unit = tmp_path / name
    subprocess.run(["systemd-analyze", "verify", "--recursive-errors=no", unit, *tmp_path.glob("*.timer")], check=True)
    rating = subprocess.run(
        ["systemd-analyze", "security", "--offline=true", unit], capture_output=True, text=True, check=True
    )
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", rating.stdout)[1]) <= 2.5
