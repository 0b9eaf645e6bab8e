"""The digest, to files and to a real SMTP server."""

import re
import subprocess
from email import message_from_bytes, policy

import pytest

from dev.daemon import COMMAND, environment
from dev.made_up import DAY, HOUR, T0, finished, save
from dev.servers import free_port
from tests.helpers import cli, succeed
from tests.mailserver import mail_variables, mailserver

WEEK = ("--since", "2026-01-08", "--until", "2026-01-15")


def batch(owner, name, cluster, count, cpu_share, day=8, **attributes):
    own = {"Owner": owner, "JobBatchName": name, "RequestCpus": 8, "RequestMemory": 2048} | attributes
    start = T0 + day * DAY
    cpu = cpu_share * own["RequestCpus"] * 2 * HOUR
    return [finished(2 * HOUR, cpu, cluster, start, proc=proc, QDate=start, **own) for proc in range(count)]


@pytest.fixture
def place(tmp_path):
    ads = [
        *batch("alice", "last-week", 1, 10, 0.05, day=2),
        *batch("alice", "<b>sweep</b>", 2, 30, 0.12),
        *batch("alice", "small", 3, 2, 0.12),
        *batch("alice", "medium", 4, 5, 0.12),
        *batch("alice", "gpu", 5, 3, 0.9, RequestGPUs=4, GPUsAverageUsage=0.08),
        *batch("alice", "fine", 6, 100, 0.95),
        *batch("bob", "secret-project", 7, 4, 0.9, ExitCode=3),
        *batch("carol", "perfect", 8, 50, 0.95),
        *batch("dave", "tiny", 9, 1, 0.1, RequestCpus=2),
        *batch("../erin", "odd-name", 10, 9, 0.1),
    ]
    succeed("import", save(tmp_path / "history", *ads), "--state-dir", tmp_path)
    return "--state-dir", tmp_path


def read(path):
    mail = message_from_bytes(path.read_bytes(), policy=policy.default)
    return [" ".join(mail.get_body([kind]).get_content().split()) for kind in ("plain", "html")]


def test_each_owner_with_something_to_change_gets_their_own(place, tmp_path):
    succeed("digest", *WEEK, *place, "--out", out := tmp_path / "out")
    assert sorted(path.name for path in out.glob("*.eml")) == ["..%2Ferin.eml", "alice.eml", "bob.eml"]
    text, html = read(out / "alice.eml")
    assert f"You used {140 * 16:,} core-hours and 24 GPU-hours, and 140 jobs ended." in text
    assert "That is down from 95% in the period before." in text
    savings = re.findall(r"\d\. Batch (\S+): this would have saved ([\d,]+ \S+)\.", text)
    assert savings == [("gpu", "18 GPU-hours"), ("<b>sweep</b>", "420 core-hours"), ("medium", "70 core-hours")]
    assert "&lt;b&gt;sweep" in html
    assert not re.search("bob|secret-project|carol", text + html)
    assert "4 runs, 64 core-hours: exit code. Job 7.3, for one: Exit code 3." in read(out / "bob.eml")[0]
    assert "Who wasted most - alice" in read(out / "admins/pool.eml")[0]


def test_it_is_sent_once_although_it_is_killed_and_run_again(place):
    def kill_at_the_second():
        if len(mails) == 2:
            process.kill()
            process.wait()

    with mailserver(on_mail=kill_at_the_second) as (server, mails):
        addresses = {"owner_address": "{owner}@example.org", "admins": "admin@example.org"}
        variables = environment(
            **mail_variables(server | addresses), mail_owner_addresses='{"../erin": "e@example.org"}'
        )
        command = [*COMMAND, "digest", *WEEK, *map(str, place)]
        process = subprocess.Popen(command, env=variables)
        assert process.wait() == -9
        again = [subprocess.run(command, env=variables, capture_output=True, text=True, check=False) for _ in range(2)]
    assert sorted(recipient for (recipient,), _ in mails) == [
        f"{name}@example.org" for name in ("admin", "alice", "bob", "e")
    ]
    assert [result.stderr.splitlines()[0] for result in again] == [
        "Mails sent: 2. Sent before, for this period: 2.",
        "Mails sent: 0. Sent before, for this period: 4.",
    ]
    assert "cut off unconfirmed" in again[0].stderr


def test_a_mail_server_that_is_down_loses_no_digest(place, monkeypatch):
    assert "give --out" in cli("digest", *WEEK, *place).err
    settings = {
        "HOST": "127.0.0.1",
        "PORT": (port := free_port()),
        "SENDER": "a@example.org",
        "ADMINS": "b@example.org",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"CONDORMETER_MAIL_{name}", str(value))
    assert "Connection refused" in cli("digest", *WEEK, *place).err
    with mailserver(port) as (_, mails):
        succeed("digest", *WEEK, *place)
    assert [mail["Subject"] for _, mail in mails] == ["The HTCondor pool, 2026-01-08 to 2026-01-14"]
