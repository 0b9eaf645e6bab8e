"""APEL's own loader stores our messages in a real MariaDB.

No package registry has APEL, so APEL_SOURCE must name a clone of github.com/apel/apel.
"""

import os
import subprocess
from pathlib import Path

import pytest

from dev.made_up import HOUR, T0, finished, save
from dev.servers import MariaDb
from tests.helpers import need, succeed
from tests.outputs.test_exports import restarted

SOURCE = os.environ.get("APEL_SOURCE")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SOURCE, reason="APEL_SOURCE names no clone of APEL")]
LOAD = """
import pathlib, sys
from apel.db.loader import Loader
port, directory = int(sys.argv[1]), pathlib.Path(sys.argv[2])
loader = Loader(f"{directory}-queue", False, "mysql", "127.0.0.1", port, "apel", "root", "", None)
for path in sorted(directory.iterdir()):
    loader.load_msg(path.read_text(), "/CN=test")
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    need("mariadbd")
    with MariaDb(tmp_path_factory.mktemp("db")) as server:
        yield server


@pytest.fixture
def send(server, tmp_path):
    server.query("DROP DATABASE IF EXISTS apel; CREATE DATABASE apel")
    server.query(Path(SOURCE, "schemas/server.sql").read_text(), "apel")
    machine = {"MachineAttrHS06PerSlot0": 10}
    ads = [*restarted(), finished(100, 50, 2, **machine), finished(300, 70, 3, Owner="x%%\n'é", **machine)]
    ads += [finished(10, 5, 4, schedd="other", JobUniverse=11, MaxHosts=2, **machine)]

    def send(kind):
        export = "export", "apel", "--site", "S", "--month", "2026-01", "--kind", kind
        succeed(*export, "--from", save(tmp_path / "ads.json", *ads), tmp_path / kind)
        # Debian's own Python has APEL's dependencies.
        command = ["/usr/bin/python3", "-B", "-c", LOAD, str(server.port), tmp_path / kind]
        subprocess.run(command, env={"PYTHONPATH": SOURCE}, check=True)

    return send


def numbers(server, statement):
    return [[float(value) for value in row] for row in server.query(statement, "apel")]


def test_job_records_are_stored_once_and_agree_with_the_sync_records(server, send):
    send("job"), send("job")
    stored = "SELECT WallDuration, CpuDuration, ServiceLevel FROM VJobRecords ORDER BY WallDuration"
    assert numbers(server, stored) == [[10, 5, 10], [100, 50, 10], [300, 70, 10], [4 * HOUR, 50_000, 17.5]]
    assert server.query("SELECT SubmitHost, NumberOfJobs FROM VSyncRecords ORDER BY 1", "apel") == [
        ["ap", "3"],
        ["other", "1"],
    ]
    assert numbers(server, "SELECT TIMESTAMPDIFF(SECOND, '1970-01-01', max(EndTime)) FROM VJobRecords") == [
        [T0 + 5 * HOUR]
    ]


@pytest.mark.parametrize("benchmark", ["hepspec", "hepscore23"])
def test_summaries_are_stored_once(server, send, benchmark, monkeypatch):
    monkeypatch.setenv("CONDORMETER_APEL_BENCHMARK_TYPE", benchmark)
    send("summary"), send("summary")
    sums = "sum(NumberOfJobs), sum(WallDuration), sum(NormalisedWallDuration), sum(NormalisedCpuDuration)"
    assert numbers(server, f"SELECT {sums} FROM VNormalisedSummaries") == [
        [4, 4 * HOUR + 410, HOUR * 10 + 3 * HOUR * 20 + 410 * 10, 10_000 * 10 + 40_000 * 20 + 125 * 10]
    ]
    assert numbers(server, "SELECT sum(NumberOfJobs) FROM VSyncRecords") == [[4]]
