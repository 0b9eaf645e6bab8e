"""Who gets an alert, through a real SMTP server and a webhook, and what happens when those fail."""

import json
import time
from collections import Counter

import pytest

from condormeter.alerts.messages import Notice
from condormeter.alerts.notify import Notifier
from condormeter.errors import CondormeterError
from condormeter.ledger.opening import open_ledger
from condormeter.model.alerts import Subject
from condormeter.settings.sections import Settings
from dev.made_up import T0, running
from dev.servers import free_port
from tests.helpers import cli, pick, succeed
from tests.mailserver import mail_variables, mailserver
from tests.webserver import webserver


def hanging(cluster=1, **attributes):
    return running(7200, cluster, StatsLifetimeStarter=7200, **attributes)


def notice(name):
    return Notice(Subject.of_batch("alice", name), "RESOLVED", [], ending="Done.")


@pytest.mark.parametrize(
    ("alerts", "expected"),
    [
        ({}, {"admin@example.org": 3, "pi@example.org": 1}),
        ({"mail_owners": True}, {"admin@example.org": 3, "pi@example.org": 1, "alice@example.org": 1, "rob@b.org": 1}),
        (
            {"mail_owners": True, "copy_admins": False},
            {"admin@example.org": 1, "pi@example.org": 1, "alice@example.org": 1, "rob@b.org": 1},
        ),
    ],
)
def test_each_reader_gets_their_own_alerts(watch, alerts, expected):
    addresses = {"admins": ["admin@example.org"], "owner_address": "{owner}@example.org"}
    addresses |= {"owner_addresses": {"bob": "rob@b.org"}, "group_contacts": {"physics*": ["pi@example.org"]}}
    forged = "x\r\nBcc: eve@evil.example\r\n =?utf-8?q?=0D=0ATo:_eve@evil.example?="
    with mailserver() as (server, mails):
        watch(mail=server | addresses, **alerts).at(
            7200,
            hanging(1, JobBatchName=forged, NotifyUser="eve@evil.example", AcctGroup="physics.eve@evil.example"),
            hanging(2, Owner="bob"),
            hanging(3, Owner="eve@evil.example,"),
        )
    assert Counter(address for recipients, _ in mails for address in recipients) == expected
    for recipients, mail in mails:
        assert (mail.get_all("To"), mail["Bcc"], len(mail.keys())) == (recipients, None, 9)
        assert recipients != ["alice@example.org"] or "bob" not in mail.as_string()


def test_a_mail_server_that_is_down_loses_nothing_and_holds_up_no_webhook(watch):
    port = free_port()
    watcher = watch(mail={"host": "127.0.0.1", "port": port, "sender": "a@example.org", "admins": ["b@example.org"]})
    for name in "abc":
        watcher.notifier.enqueue([notice(name)], T0)
    webhook, mailer = watcher.notifier.routes
    for _ in range(8):
        with pytest.raises(CondormeterError, match="Connection refused"):
            watcher.notifier.send_next(mailer)
    assert [watcher.notifier.send_next(webhook) for _ in range(4)] == [True, True, True, False]
    with mailserver(port) as (_, mails):
        watcher.at(0)
    assert [mail["Subject"][-1] for _, mail in mails] == ["a", "b", "c"]


def test_a_refused_address_blocks_nobody(watch, tmp_path):
    with mailserver(refused=["alice@example.org"]) as (server, mails):
        watch(mail=server | {"owner_address": "{owner}@example.org"}, mail_owners=True).at(
            7200, hanging(1), hanging(2, Owner="bob")
        )
    assert [recipients for recipients, _ in mails] == [["bob@example.org"]]
    assert "550 no such user" in succeed("alerts", "list", "--state-dir", tmp_path).out


def test_a_message_that_a_service_always_refuses_is_passed_and_the_reason_kept(tmp_path):
    def answer(request):
        return (400, {}, b"too rude for /s3cret") if b"poison" in request.body else (200, {}, b"")

    with open_ledger(tmp_path) as ledger, webserver(answer) as (url, requests):
        notifier = Notifier(ledger, Settings(alerts={"notify_urls": [f"json{url[4:]}/s3cret"]}))
        for name in ("poison", "b", "c"):
            notifier.enqueue([notice(name)], int(time.time()))
        for _ in range(2):
            with pytest.raises(CondormeterError, match=r"URL number 1 .* which is kept: .*400.*too rude") as raised:
                notifier.send_next(*notifier.routes)
            assert "s3cret" not in str(raised.value)
        assert [notifier.send_next(*notifier.routes) for _ in range(3)] == [True, True, False]
    assert [json.loads(request.body)["title"][-1] for request in requests if b"poison" not in request.body] == [
        "b",
        "c",
    ]
    rows = json.loads(
        succeed("alerts", "list", "--section", "undelivered", "--format", "json", "--state-dir", tmp_path).out
    )
    assert pick(rows, "title") == ["RESOLVED: alice, batch poison"]


def test_the_test_prints_each_services_answer(monkeypatch):
    with mailserver(refused=["gone@example.org"]) as (server, mails), webserver() as (url, requests):
        settings = mail_variables(server) | {"mail_admins": "admin@example.org gone@example.org"}
        settings["alerts_notify_urls"] = f"json{url[4:]} json://127.0.0.1:{free_port()}/s3cret"
        for name, value in settings.items():
            monkeypatch.setenv(f"CONDORMETER_{name.upper()}", str(value))
        result = cli("alerts", "test")
    lines = result.out.splitlines()
    assert ([line.split()[0] for line in lines], result.code) == (["ok", "FAIL", "ok", "FAIL"], 1)
    assert ["refused" in lines[1], "250 queued" in lines[2], "550 no such user" in lines[3]] == [True] * 3
    assert (len(mails), len(requests), "s3cret" in result.out) == (1, 1, False)
