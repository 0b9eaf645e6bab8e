"""A real InfluxDB, behind a stand-in that plays faults and the versions that cannot be had."""

import subprocess
import threading
import urllib.request

import pytest

from condormeter.ledger.opening import open_ledger
from condormeter.ledger.outbox import add_to_spool, oldest_in_spool
from condormeter.outputs.influx.backlog import backlog
from condormeter.outputs.influx.lines import Influx as Client
from condormeter.settings.sections import InfluxSettings
from condormeter.sources.influx.connection import InfluxUnavailableError
from dev.made_up import DAY, T0, finished, save
from dev.servers import Influx, VictoriaMetrics, wait_until
from tests.helpers import HOSTILE_TEXTS, cli, need, pick, succeed
from tests.webserver import webserver

JOBS = 40


@pytest.fixture
def send(tmp_path, database):
    history = save(tmp_path / "history", *(finished(100, 50, n) for n in range(1, JOBS + 1)))
    return lambda url, bucket=database: cli(
        "import", history, "--state-dir", tmp_path, "--influx-url", url, "--influx-bucket", bucket
    )


def stored(influx, database):
    return sum(pick(influx.query(database, "SELECT count(job_id) FROM condor_run"), "count"))


@pytest.mark.parametrize(
    ("status", "fix"),
    [
        (401, "token"),
        (403, "token"),
        (404, "Create the bucket"),
        (302, "influx.url"),
        (429, "429"),
        (500, "500"),
        (503, "503"),
        (400, "refuses every write"),
    ],
)
def test_a_failing_server_loses_nothing(send, influx, database, status, fix):
    def answer(request):
        return (
            (status, {"Location": "/elsewhere"}, b"no")
            if request.path.startswith("/write")
            else request.forward(influx.url)
        )

    with webserver(answer) as (url, requests):
        result = send(url)
    assert (result.code, fix in result.err) == (1, True), result.err
    assert "/elsewhere" not in [request.path for request in requests]
    assert send(influx.url).code == 0
    assert stored(influx, database) == JOBS


def test_retry_after_is_passed_on():
    with (
        webserver(lambda _: (429, {"Retry-After": "7"}, b"")) as (url, _),
        pytest.raises(InfluxUnavailableError) as caught,
    ):
        Client(InfluxSettings(url=url, version=2)).probe("bucket")
    assert caught.value.retry_after_seconds == 7


def test_a_slow_server_is_given_up_and_tried_again(send, influx, database, monkeypatch):
    def answer(request):
        response = request.forward(influx.url)
        if request.body:
            has_given_up.wait(60)
        return response

    has_given_up = threading.Event()
    monkeypatch.setenv("CONDORMETER_INFLUX_TIMEOUT_SECONDS", "0.5")
    with webserver(answer) as (url, _):
        assert "does not answer" in send(url).err
        has_given_up.set()
    monkeypatch.delenv("CONDORMETER_INFLUX_TIMEOUT_SECONDS")
    assert (send(influx.url).code, stored(influx, database)) == (0, JOBS)


def test_a_body_that_is_too_large_is_halved(send, influx, database):
    with webserver(
        lambda request: (413, {}, b"") if request.body and len(request.lines) > 7 else request.forward(influx.url)
    ) as (url, _):
        assert send(url).code == 0
    assert stored(influx, database) == JOBS


@pytest.mark.parametrize(("version", "status"), [("v2.7.11", 400), ("v2.7.11", 422), ("3.10.1", 400)])
def test_one_bad_line_on_later_versions_blocks_nothing(send, tmp_path, monkeypatch, version, status):
    kept = set()

    def answer(request):
        if not request.body:
            return 204, {"X-Influxdb-Version": version}, b""
        assert request.path.startswith("/api/v2/write?bucket=b&org=physics&precision=ns")
        assert request.headers["Authorization"] == "Token s3cret"
        bad = {line for line in request.lines if line.startswith("condor_run") and 'job_id="7.0"' in line}
        kept.update(set(request.lines) - bad if status == 422 or not bad else ())
        return (status, {}, b"partial write: s3cret" if status == 422 else b"s3cret is bad") if bad else (204, {}, b"")

    (tmp_path / "token").write_text("\ufeffs3cret\r\n")
    monkeypatch.setenv("CONDORMETER_INFLUX_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("CONDORMETER_INFLUX_ORG", "physics")
    with webserver(answer) as (url, _):
        result = send(url, "b")
    assert sum(line.startswith("condor_run") for line in kept) == JOBS - 1
    assert "influx.points_refused" in result.err
    assert "s3cret" not in result.err


def test_refused_lines_are_set_aside_and_can_be_sent_again(send, tmp_path, influx, database):
    influx.write(database, f'condor_run cores="a text" {T0 * 10**9}')
    assert "field type conflict" in send(influx.url).err
    options = "--state-dir", tmp_path, "--influx-url", influx.url, "--influx-bucket", database
    assert "resend --refused" in cli("check", *options).out
    assert cli("resend", "--refused", *options).code == 1
    influx.query(database, "DROP MEASUREMENT condor_run")
    succeed("resend", "--refused", *options)
    assert stored(influx, database) == JOBS
    assert "resend --refused" not in succeed("check", *options).out


def test_points_older_than_the_retention_fail_nothing(send, tmp_path, influx, database):
    influx.query("", f'ALTER RETENTION POLICY autogen ON "{database}" DURATION 1h SHARD DURATION 1h')
    assert f"Older than the bucket's retention, and so dropped there: {2 * JOBS + 2}." in send(influx.url).err
    options = "--state-dir", tmp_path, "--influx-url", influx.url, "--influx-bucket", database
    assert "were older than InfluxDB's bucket keeps" in succeed("check", *options).out
    influx.query("", f'ALTER RETENTION POLICY autogen ON "{database}" DURATION INF')
    succeed("resend", "--refused", *options)
    assert stored(influx, database) == JOBS


def test_a_time_range_refills_a_new_database_with_the_same_bytes(tmp_path, influx, database):
    history = save(tmp_path / "history", *(finished(100, 50, day + 1, T0 + day * DAY) for day in range(5)))
    with webserver(lambda request: request.forward(influx.url)) as (url, requests):
        options = "--state-dir", tmp_path, "--influx-url", url, "--influx-bucket", database
        succeed("import", history, *options)
        first = {line for request in requests if request.body for line in request.lines}
        requests.clear()
        influx.query(database, "DELETE FROM /.*/")
        succeed("resend", "--since", "2026-01-02", "--until", "2026-01-04", *options)
    assert {line for request in requests if request.body for line in request.lines} < first
    assert pick(influx.query(database, "SELECT job_id FROM condor_run"), "job_id") == ["2.0", "3.0"]


def test_hostile_text_arrives_as_text(tmp_path, influx, database):
    ads = [finished(9, 1, n, JobBatchName=text, AcctGroup=text, Owner=text) for n, text in enumerate(HOSTILE_TEXTS, 1)]
    succeed(
        "import",
        save(tmp_path / "ads.json", *ads),
        "--state-dir",
        tmp_path,
        "--influx-url",
        influx.url,
        "--influx-bucket",
        database,
    )
    rows = influx.query(database, "SELECT * FROM condor_run")
    assert set(pick(rows, "batch")) == {
        "".join(character if character >= " " else " " for character in text[:1024]) for text in HOSTILE_TEXTS
    }
    assert len(set(pick(rows, "group"))) == len(HOSTILE_TEXTS)


def test_a_full_buffer_drops_the_oldest_samples_and_counts_them(tmp_path):
    with open_ledger(tmp_path) as ledger:
        add_to_spool(ledger, [(1, b"a total")], 200, is_sample=False)
        for _ in range(20):
            add_to_spool(ledger, [(2, b"a sample and another")], 200, is_sample=True)
        waiting = backlog(ledger)
        assert waiting.dropped_points > 0
        assert waiting.backlog_points + waiting.dropped_points == 41
        assert oldest_in_spool(ledger, 9, is_sample=False)[1] == [b"a total"]
        assert ledger.value("SELECT sum(bytes) FROM spool") <= 200


def test_tls_with_a_sites_ca_and_a_systemd_credential(send, tmp_path, monkeypatch):
    certificate, key = tmp_path / "ca.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1".split()  # noqa: SIM905
    subprocess.run(["openssl", *request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    settings = (
        f'auth-enabled = true\nhttps-enabled = true\nhttps-certificate = "{certificate}"\nhttps-private-key = "{key}"'
    )
    with Influx(tmp_path / "secure", settings) as secure:
        secure.url = secure.url.replace("http", "https")
        secure.query("", "CREATE USER meter WITH PASSWORD 'pa:ss' WITH ALL PRIVILEGES")
        secure.credentials = "meter:pa:ss"
        secure.create("b")
        monkeypatch.delenv("SSL_CERT_FILE")
        assert "influx.ca_file" in send(secure.url, "b").err
        monkeypatch.setenv("CONDORMETER_INFLUX_CA_FILE", str(certificate))
        assert "influx.token_file" in cli("check", "--influx-url", secure.url, "--state-dir", tmp_path).out
        (tmp_path / "influx-token").write_text("meter:pa:ss\n")
        monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
        assert send(secure.url, "b").code == 0
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert stored(secure, "b") == JOBS


def test_the_version_2_transport_on_an_independent_server(send, tmp_path, monkeypatch):
    need("victoria-metrics")
    monkeypatch.setenv("CONDORMETER_INFLUX_VERSION", "2")
    with VictoriaMetrics(tmp_path / "victoria") as server:
        assert send(server.url).code == 0

        def exported():
            urllib.request.urlopen(f"{server.url}/internal/force_flush").close()
            with urllib.request.urlopen(
                f"{server.url}/api/v1/export?match=condor_run_cpu_efficiency&start=1"
            ) as response:
                return response.read().decode()

        assert f'"values":[{",".join(["0.5"] * JOBS)}]' in wait_until(exported, "the points", 30)
