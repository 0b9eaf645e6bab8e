"""`condormeter check`, with no pool."""

import re
import shutil
import tempfile
from pathlib import Path
from urllib.parse import unquote_plus

import pytest

from condormeter.outputs.influx.dashboards import shipped_queries
from dev.made_up import DAY, HOUR
from tests.helpers import cli, need_root, succeed
from tests.webserver import webserver


@pytest.fixture
def check(tmp_path, database):
    return lambda url, *options: cli(
        "check", "--no-pool", "--state-dir", tmp_path, "--influx-url", url, "--influx-bucket", database, *options
    )


def test_it_reads_its_probe_back_and_runs_every_shipped_query(check, influx):
    result = check(influx.url)
    assert (result.code, "and gave it back" in result.out) == (0, True)
    assert f"answered all {len(shipped_queries())} queries" in result.out


def test_a_server_that_loses_the_write_fails(check, influx):
    with webserver(lambda request: (204, {}, b"") if request.body else request.forward(influx.url)) as (url, _):
        result = check(url)
    assert (result.code, "but a query does not find it" in result.out) == (1, True)


def test_it_names_the_queries_that_fail_and_no_others(check, influx):
    def answer(request):
        if "condor_job_type_hourly" in unquote_plus(request.path):
            return 200, {}, b'{"results":[{"statement_id":0,"error":"would exceed file limit"}]}'
        return request.forward(influx.url)

    with webserver(answer) as (url, _):
        result = check(url)
    failures = [line for line in result.out.splitlines() if line.startswith("FAIL")]
    assert (result.code, bool(failures)) == (1, True)
    assert all("dashboard DAGs" in line and "file limit" in line for line in failures), failures


def test_no_drop_down_reads_more_than_three_days_of_frequent_points():
    for shipped_query in shipped_queries():
        if "drop-down" in shipped_query.place and re.search(
            "condor_(queue|running|slots)|condormeter_health", shipped_query.query
        ):
            hours = re.search(r"now\(\) - (\d+)h", shipped_query.query)
            assert (int(hours[1]) * HOUR if hours else shipped_query.range_seconds) <= 3 * DAY, shipped_query.place


def test_a_retention_policy_is_split_for_grafana(influx, database, tmp_path):
    options = "--state-dir", tmp_path, "--influx-url", influx.url, "--influx-bucket", f"{database}/autogen"
    assert f"INFLUX_BUCKET={database} INFLUX_URL_OPTIONS=?rp=autogen" in succeed("check", "--no-pool", *options).out


def test_root_meets_what_the_service_would(tmp_path, influx, database, monkeypatch):
    need_root()
    for name in ("CREDENTIALS_DIRECTORY", "STATE_DIRECTORY"):
        monkeypatch.setenv(name, str(tmp_path))
    with tempfile.TemporaryDirectory(dir="/run") as directory:
        (token := Path(directory, "token")).touch(0o600)
        token.parent.chmod(0o777)
        monkeypatch.setenv("CONDORMETER_INFLUX_TOKEN_FILE", str(token))
        command = (
            "check",
            "--no-pool",
            "--state-dir",
            directory,
            "--influx-url",
            influx.url,
            "--influx-bucket",
            database,
        )
        succeed(*command, "--user", "root")
        assert f"FAIL  service: the user nobody cannot read {token}" in cli(*command, "--user", "nobody").out
        shutil.chown(token, "nobody")
        succeed(*command, "--user", "nobody")
    with tempfile.NamedTemporaryFile(dir="/var/tmp") as hidden:
        monkeypatch.setenv("CONDORMETER_INFLUX_TOKEN_FILE", hidden.name)
        assert "the unit hides /var/tmp (PrivateTmp)" in cli("check", "--no-pool", "--user", "nobody").out
