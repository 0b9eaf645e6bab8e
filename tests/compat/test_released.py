"""What a release wrote, held against today's code. A later release may add keys and fields, and nothing else."""

import gzip
import json
import re
import tomllib
from pathlib import Path

import pytest
from pytest import approx

from dev.record import RECORDINGS
from tests.helpers import succeed
from tests.webserver import webserver

LINE = re.compile(r"((?:[^ \\]|\\.)+) (.*) (\d+)")
FIELD = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*"|[^,]+)')
ADVICE = re.compile(r"request_\w+ = \d+")
RECORDS = ("condor_run,", "condor_job,", "condor_usage_", "condor_job_type_")


class Release:
    def __init__(self, folder, state_dir):
        self.folder, self.state_dir = folder, state_dir
        self.how = json.loads((folder / "how.json").read_text())
        self.corrections = tomllib.loads((folder / "corrections.toml").read_text())

    def read(self, name):
        return gzip.decompress((self.folder / f"{name}.gz").read_bytes())

    def lines(self, name):
        return self.read(f"{name}.lines").decode().splitlines()

    def corrected_row(self, command, row):
        for correction in self.corrections["report_corrections"]:
            if correction["command"] == command and (row["owner"], row["batch"] or "") in map(
                tuple, correction["rows"]
            ):
                row |= dict.fromkeys(correction.get("unknown", ())) | correction.get("right", {})
        return row

    def corrected(self, lines, *, has_files=False):
        for correction in self.corrections["corrections"]:
            for mark, wrong, right in correction["replace"] if has_files or not correction.get("needs_files") else ():
                lines = [line.replace(wrong, right) if mark in line else line for line in lines]
        return lines

    def restore_ledger(self):
        (self.state_dir / "ledger.sqlite3").write_bytes(self.read("ledger.sqlite3"))


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format*")), ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    found = Release(request.param, tmp_path)
    for name, value in (found.how["settings"] | {"state_dir": tmp_path, "pool_name": "test"}).items():
        monkeypatch.setenv(f"CONDORMETER_{name.upper()}", str(value))
    return found


@pytest.fixture
def sent(influx, database, monkeypatch):
    """Gives the lines that have gone to a real InfluxDB."""
    with webserver(lambda request: request.forward(influx.url)) as (url, requests):
        monkeypatch.setenv("CONDORMETER_INFLUX_URL", url)
        monkeypatch.setenv("CONDORMETER_INFLUX_BUCKET", database)
        yield lambda: [line for request in requests if request.path.startswith("/write") for line in request.lines]


def points(lines):
    """As InfluxDB would keep them: a later line's fields overwrite an earlier one's."""
    stored = {}
    for series, fields, stamp in (LINE.fullmatch(line).groups() for line in lines):
        stored.setdefault((series, int(stamp)), {}).update(FIELD.findall(fields))
    return stored


def assert_same_points(lines, golden_lines):
    found, golden = points(lines), points(golden_lines)
    assert found.keys() == golden.keys()
    for key, fields in golden.items():
        for name, text in fields.items():
            # The last digit of a sum depends on the order in which its parts were added.
            is_sum = not key[0].startswith(("condor_run,", "condor_job,")) and re.fullmatch(r"[-+\d.e]+", text)
            assert found[key][name] == text or (is_sum and float(found[key][name]) == approx(float(text))), (key, name)


def test_its_reports_are_the_same(release):
    release.restore_ledger()
    for command, (golden_rows, golden_header) in json.loads(release.read("reports.json")).items():
        rows = json.loads(succeed(*command.split(), "--format", "json").out)
        assert len(rows) == len(golden_rows) > 0, command
        if "efficiency" in command:  # Its rows are ranked by what can be saved.
            for own in (rows, golden_rows):
                own.sort(key=lambda row: (row["owner"], row.get("batch") or ""))
        for row, golden in zip(rows, golden_rows, strict=True):
            expected = release.corrected_row(command, golden)
            # Its sentences may be reworded, but not its advice.
            for key in filter(expected.get, ("verdict", "advice")):
                assert ADVICE.findall(expected.pop(key)) == ADVICE.findall(row[key]), command
            for key, value in expected.items():
                assert row[key] == approx(value), (command, key)
        assert succeed(*command.split(), "--format", "csv").out.startswith(golden_header), command


def test_its_undelivered_points_are_sent_and_no_other_changes(release, sent, influx, database):
    release.restore_ledger()
    influx.write(database, "\n".join(delivered := release.lines("delivered")))
    succeed("import", release.folder / "early.ads.gz")
    assert_same_points(delivered + sent(), delivered + release.lines("undelivered"))


def test_it_is_resent_point_for_point(release, sent):
    release.restore_ledger()
    succeed("resend")
    assert_same_points(sent(), release.lines("resent"))


def test_its_evidence_gives_the_same_points_again(release, sent):
    release.restore_ledger()
    succeed("recompute")
    succeed("resend")
    assert_same_points(
        [line for line in sent() if line.startswith(RECORDS)], release.corrected(release.lines("resent"))
    )


def test_a_new_ledger_makes_the_same_points_of_the_same_files(release, sent):
    succeed("import", release.folder / "early.ads.gz", RECORDINGS / "25/history.gz")
    assert_same_points(sent(), [line for line in release.lines("delivered") if line.startswith(RECORDS)])
    late = (RECORDINGS / "25" / name for name in ("epochs.gz", "ap1-alice.log.gz", "flow"))
    succeed("import", release.folder / "late.ads.gz", *late, *release.how["log_options"])
    golden = release.lines("delivered") + release.corrected(release.lines("undelivered"), has_files=True)
    assert_same_points(sent(), [line for line in golden if line.startswith(RECORDS)])


def test_a_figure_that_becomes_unknown_leaves_influxdbs_sums(release, sent, influx, database, monkeypatch):
    release.restore_ledger()
    succeed("import", release.folder / "early.ads.gz")
    succeed("resend")
    assert influx.query(database, "SELECT sum(co2_grams) FROM condor_run")[0]["sum"] > 0
    monkeypatch.delenv("CONDORMETER_ENERGY_CO2_GRAMS_PER_KWH")
    succeed("recompute")
    for measurement in ("condor_run", "condor_job", "condor_usage_daily"):
        assert influx.query(database, f"SELECT sum(co2_grams) FROM {measurement}")[0]["sum"] == approx(0)


def test_its_example_configuration_is_accepted_with_every_setting_in_use(release, tmp_path):
    text = re.sub(r"(?m)^# (?=\w+ = |\[\[)", "", (release.folder / "condormeter.toml").read_text())
    assert "retention_days = 800" in text.splitlines()
    (tmp_path / "all.toml").write_text(text)
    result = succeed("report", "runs", "--from", release.folder / "early.ads.gz", "--config", tmp_path / "all.toml")
    assert "1.0" in result.out
