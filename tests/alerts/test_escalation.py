"""An alert that goes on, through a real SMTP server."""

import pytest

from condormeter.ledger.alerts import add_silence
from condormeter.model.alerts import Silence
from dev.made_up import HOUR, T0, running
from tests.helpers import cli, succeed
from tests.mailserver import mail_variables, mailserver

ADDRESSES = {"admins": ["admin@a.org"], "owner_address": "{owner}@a.org", "group_contacts": {"phys": ["pi@a.org"]}}
LADDER = {"mail_owners": True, "copy_contacts": False, "copy_admins": False}


def wide(hours, cluster=1, **attributes):
    age = hours * HOUR
    usual = {"RequestCpus": 8, "AcctGroup": "phys", "JobBatchName": "'; rm -rf $HOME #"}
    return running(age, cluster, StatsLifetimeStarter=age, RemoteUserCpu=0.95 * age, **usual | attributes)


def test_it_goes_to_the_owner_twice_then_the_contact_then_the_administrators(watch):
    with mailserver() as (server, mails):
        watcher, sent = watch(mail=server | ADDRESSES, **LADDER), {}
        for hours in (1, 2, 25, 26, 27, 50, 51, 74, 200, 201, 202):
            watcher.restart(**LADDER)
            watcher.at(hours * HOUR, *([wide(hours)] if hours <= 200 else []))
            new = mails[sum(len(own[1]) for own in sent.values()) :]
            sent |= {hours: (new[0][1]["Subject"].split()[0], sorted(to[0] for to, _ in new))} if new else {}
    everybody = ["admin@a.org", "alice@a.org", "pi@a.org"]
    assert sent == {
        2: ("FIRING", ["alice@a.org"]),
        26: ("REMINDER", ["alice@a.org"]),
        50: ("ESCALATED", everybody[1:]),
        74: ("ESCALATED", everybody),
        202: ("RESOLVED:", everybody),
    }
    assert [line for line in mails[4][1].get_content().splitlines() if "condor_" in line] == [
        "condor_hold -name ap -reason 'Held by an administrator, after the alert low_efficiency' 1.0",
        "condor_qedit -name ap -constraint "
        "'member(JobStatus, {1, 5}) && RequestCpus == 8 && member(ClusterId, {1})' RequestCpus=1",
    ]
    assert "condor_hold" not in mails[2][1].get_content()


def test_it_is_announced_again_when_its_silence_ends(watch):
    watcher = watch()
    for hours in (1, 2, 3, 4, 5):
        watcher.at(hours * HOUR, wide(hours))
        if hours == 2:
            add_silence(watcher.ledger, Silence(0, T0, T0 + 3 * HOUR + 1, "", "me", owner="alice"))
        assert len(watcher.titles) == (0, 1, 1, 2, 2)[hours - 1]


def test_the_list_tells_a_batchs_groups_apart(watch, tmp_path):
    watcher = watch()
    for hours in (1, 2):
        watcher.at(hours * HOUR, wide(hours), wide(hours, 2, AcctGroup="bio"))
    text = " ".join(succeed("alerts", "list", "--state-dir", tmp_path).out.split())
    assert [text.count(part) for part in ("In phys: Running", "In bio: Running", "request_cpus")] == [1, 1, 1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_mail_has_a_reply_to_and_the_sites_template(tmp_path, monkeypatch, encoding):
    (path := tmp_path / "mail.txt").write_text(
        "subject: [HTC] {subject}\r\n\r\nHej!\r\n{text}\r\n-- Tack\r\n", encoding
    )
    with mailserver() as (server, mails):
        own = {"admins": "a@a.org", "reply_to": "help@a.org", "template_file": path}
        for name, value in mail_variables(server | own).items():
            monkeypatch.setenv(f"CONDORMETER_{name.upper()}", str(value))
        succeed("alerts", "test")
        path.write_text("Hej!")
        assert "needs {text}" in cli("alerts", "test").err
    ((_, mail),) = mails
    first, text, last = mail.get_content().splitlines()
    assert (mail["Subject"], mail["Reply-To"]) == ("[HTC] TEST: condormeter", "help@a.org")
    assert (first, text[:14], last) == ("Hej!", "This is a test", "-- Tack")
