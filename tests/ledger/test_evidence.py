"""Observations merge field by field, whatever release or setting read them first."""

import json
import sqlite3
from contextlib import closing

import msgspec
import pytest

from condormeter.ledger.evidence import EvidenceStore
from condormeter.ledger.opening import read_ledger
from dev.made_up import T0, epoch, finished, save
from tests.helpers import pick, report, succeed


@pytest.fixture
def take(tmp_path):
    return lambda *ads: succeed("import", save(tmp_path / "ads", *ads), "--state-dir", tmp_path).err


def test_importing_again_fills_in_a_fact_and_stores_no_second_ad(take, tmp_path):
    take(finished(100, 50))
    assert "Jobs changed: 1." in take(finished(100, 50, ResidentSetSize=2048))
    assert "Jobs changed: 0." in take(finished(100, 50))
    assert pick(report("runs", "--state-dir", tmp_path), "memory_bytes") == [2 * 2**20]
    with read_ledger(tmp_path) as ledger:
        assert [len(stored.evidence.observations) for stored in EvidenceStore(ledger).after(0, 9)] == [1]


def test_a_newly_configured_site_field_reaches_the_job_and_its_run(take, tmp_path, monkeypatch):
    take(ad := finished(100, 50, Events=7))
    monkeypatch.setenv("CONDORMETER_ATTRIBUTES_NUMBER_FIELDS", '{"events": "Events"}')
    take(ad)
    assert [pick(report(name, "--state-dir", tmp_path), "events") for name in ("runs", "jobs")] == [[7], [7]]


def test_stored_evidence_does_not_depend_on_the_order_of_fields(take, tmp_path):
    take(finished(100, 50, RemoteSysCpu=9.0))
    with closing(sqlite3.connect(tmp_path / "ledger.sqlite3")) as ledger, ledger:
        names, body = ledger.execute("SELECT names, body FROM evidence JOIN layouts ON layout = layouts.id").fetchone()
        layout, evidence = json.loads(names), msgspec.msgpack.decode(body)
        layout["Observation"].reverse()
        evidence[0][0].reverse()
        ledger.execute("INSERT INTO layouts VALUES (99, ?)", [json.dumps(layout)])
        ledger.execute("UPDATE evidence SET layout = 99, body = ?", [msgspec.msgpack.encode(evidence)])
    succeed("recompute", "--state-dir", tmp_path)
    assert pick(report("runs", "--state-dir", tmp_path), "cpu_seconds", "system_cpu_seconds") == [(59, 9)]


def test_a_job_in_many_batches_has_changed_once(take):
    ads = [make(9, 1, cluster) for make in (epoch, finished) for cluster in range(1, 3001)]
    assert "Records: 6000. Jobs changed: 3000." in take(*ads)


def test_a_job_with_hundreds_of_runs_is_the_same_one_by_one_as_at_once(tmp_path):
    def ad(number):
        totals = {"RemoteWallClockTime": 50.0 * number, "NumShadowStarts": number + 1, "JobStartDate": T0}
        return epoch(50, number % 50, start=T0 + 60 * number, VacateReasonCode=1004, **totals)

    ads = [ad(number) for number in range(300)]
    # The run that comes last lies among those that were set aside.
    for number, part in enumerate([*(ads[first : first + 30] for first in range(30, 300, 30)), ads[1:30], ads[:1]]):
        succeed("import", save(tmp_path / f"part{number}", *part), "--state-dir", tmp_path / "state")
        if number == 8:
            with read_ledger(tmp_path / "state") as ledger:
                assert len(EvidenceStore(ledger).after(0, 1)[0].evidence.observations) < 130
    runs = report("runs", "--state-dir", tmp_path / "state")
    assert pick(runs, "wall_seconds", "cpu_seconds") == [(50, number % 50) for number in range(300)]
    for name, options in (("runs", []), ("jobs", ["--unfinished"])):
        at_once = report(name, "--from", save(tmp_path / "all", *ads), *options)
        assert report(name, "--state-dir", tmp_path / "state", *options) == at_once
