"""The API, and the limits of the server."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from condormeter.ledger.directory import sole_daemon
from condormeter.ledger.opening import open_ledger
from condormeter.ledger.schedds import QUEUE_TIME
from condormeter.settings.sections import Settings
from dev.alert_watch import AlertWatch
from dev.made_up import DAY, T0, event, finished, save
from dev.servers import Web
from tests.helpers import cli, pick, report, succeed


@pytest.mark.parametrize(
    "name", ["runs", "jobs", "usage", "efficiency", "failures", "hosts", "capacity", "shares", "whatif"]
)
def test_a_report_is_that_of_the_command(site, demo_config, name):
    rows = site.ask(f"api/v1/reports/{name}?until=yesterday&group=physics&subgroups").json()
    assert rows
    assert rows == report(name, "--config", demo_config, "--until", "yesterday", "--group", "physics", "--subgroups")


def test_what_a_log_does_not_say_of_unfinished_jobs_is_unknown(tmp_path):
    (log := tmp_path / "job.log").write_text(event(0, T0) + event(1, T0 + 5) + event(0, T0 + 6, cluster=2))
    with Web(tmp_path, "--from", log) as server:
        rows, page = server.ask("api/v1/reports/now").json(), server.ask("").text
    assert pick(rows, "resource", "held", "used", "waiting") == [
        ("cores", None, None, None),
        ("memory_bytes", None, None, None),
    ]
    assert (page.count("Unknown amount"), "None in use" in page) == (2, False)


def test_a_job_is_that_of_the_command(site, demo_config):
    job_id = site.ask("api/v1/reports/jobs?top=1").json()[0]["job_id"]
    assert (
        site.ask(f"api/v1/jobs/{job_id}").text
        == succeed("job", job_id, "--config", demo_config, "--format", "json").out
    )
    assert site.ask("api/v1/jobs/99999.0").status == 404


@pytest.mark.parametrize(
    "query",
    [
        *(
            f"usage?{query}"
            for query in ("since=soon", "by=colour", "timezone=Mars", "section=none", "format=xml", "sort=x")
        ),
        *(f"usage?{flag}=/etc" for flag in ("from", "state_dir", "config", "pool", "html")),
        *("runs?top=100001", "runs?outcome=fine", "runs?sort=x", "runs?owner=a&owner=b", "hosts?by=colour"),
        *("whatif?add=many", "whatif?load=99", "whatif?load=nan", "whatif?target_wait=1h", "capacity?cores=0"),
    ],
)
def test_a_bad_parameter_is_named(site, query):
    answer = site.ask(f"api/v1/reports/{query}")
    assert (answer.status, answer.json()["parameter"]) == (400, query.split("?")[1].split("=")[0])


def test_every_described_route_answers(site):
    job_id = site.ask("api/v1/reports/jobs?top=1").json()[0]["job_id"]
    paths = site.ask("api/v1/openapi.json").json()["paths"]
    assert {"/api/v1/reports/usage", "/api/v1/jobs/{id}"} <= paths.keys()
    assert {path: site.ask(f"{path.format(id=job_id)[1:]}?top=2").status for path in paths} == dict.fromkeys(paths, 200)


def test_only_reading_and_only_by_a_known_name(site):
    assert [site.ask("usage", method=method).status for method in ("HEAD", "POST", "PUT", "DELETE")] == [
        200,
        405,
        405,
        405,
    ]
    assert site.ask("usage", {"Host": "rebound.example"}).status == 400
    for path in ("", "nothing/here", "api/v1/reports/now"):
        policy = site.ask(path).headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy
        assert "unsafe" not in policy


def test_it_listens_beyond_loopback_only_when_told(demo_config, monkeypatch):
    monkeypatch.setenv("CONDORMETER_WEB_ADDRESS", "0.0.0.0")
    monkeypatch.setattr("condormeter.web.app.serve", lambda *_: None)
    result = cli("serve", "--config", demo_config)
    assert (result.code, "web.open_to_all" in result.err) == (1, True)
    monkeypatch.setenv("CONDORMETER_WEB_OPEN_TO_ALL", "true")
    succeed("serve", "--config", demo_config)


def test_a_query_past_its_time_is_refused(demo_config, tmp_path, monkeypatch):
    monkeypatch.setenv("CONDORMETER_WEB_QUERY_SECONDS", "0.0001")
    with Web(tmp_path, "--config", demo_config) as server:
        answer = server.ask("api/v1/reports/runs?sort=cpu_seconds")
    assert (answer.status, "limit of 0.0001 s" in answer.text) == (503, True)


def test_readers_take_turns_and_further_replays_are_refused(site):
    with ThreadPoolExecutor(20) as threads:
        assert {answer.status for answer in threads.map(site.ask, ["usage"] * 20)} == {200}
        replays = threads.map(
            site.ask, [f"api/v1/reports/whatif?load=3&add=1x32:256:4&target_wait={n}h" for n in (1, 2, 3)]
        )
        assert {replay.status for replay in replays} == {200, 503}


def test_the_first_page_says_that_the_daemon_has_stopped(tmp_path):
    with open_ledger(tmp_path) as ledger, Web(tmp_path, "--state-dir", tmp_path) as server, sole_daemon(tmp_path, []):
        AlertWatch(ledger, Settings(), "ap.test").record([finished(60, 60, schedd="ap.test")])
        for age_seconds, is_stale in ((10, False), (7200, True)):
            with ledger.transaction():
                QUEUE_TIME.put(ledger, int(time.time()) - age_seconds, "ap.test")
            assert ("Out of date" in server.ask("").text) == is_stale


def test_pages_lead_on_from_a_shared_id_and_from_an_old_batch(tmp_path):
    ads = [finished(60, 60, 1, schedd=name, JobBatchName="old") for name in ("ap1", "ap2")]
    ads += [finished(60, 60, 2, T0 + 200 * DAY, JobBatchName="new")]
    with Web(tmp_path, "--from", save(tmp_path / "ads", *ads)) as server:
        assert re.findall(r'href="\./job\?id=1\.0&amp;schedd=(\w+)', server.ask("search?q=1.0").text) == ["ap1", "ap2"]
        assert server.ask("search?q=old").text.count(">1.0</a>") == 2


def test_a_page_shows_htcondors_own_words_as_they_are(tmp_path):
    reason = "Try again with --big-disk. See --help."
    held = finished(600, 60, JobStatus=5, LastJobStatus=2, HoldReasonCode=3, HoldReason=reason, ExitCode=None)
    with Web(tmp_path, "--from", save(tmp_path / "history", held)) as server:
        assert [reason[:-1] in server.ask(page).text for page in ("failures", "job?id=1.0")] == [True, True]
