"""Rollups against a plain scan in this file, after any order of imports, corrections, refreshes and pruning."""

import os
import sqlite3
from contextlib import closing
from unittest import mock

import msgspec
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from benchmarks import large_ledger
from condormeter.ledger.filters import Filter
from condormeter.ledger.opening import open_ledger, read_ledger
from condormeter.ledger.queries import find_jobs, find_runs
from condormeter.ledger.recorder import Recorder
from condormeter.ledger.retention import prune
from condormeter.ledger.rollups.refreshing import refresh_rollups
from condormeter.ledger.rollups.subjects import SUBJECTS
from condormeter.model.runs.evidence import Source
from condormeter.model.runs.reconcile import Policy
from condormeter.reports.question import Asked, question_class
from condormeter.settings.ad_options import AdOptions
from condormeter.settings.sections import Settings
from condormeter.sources.ads import AdReader
from condormeter.text import spell
from dev.made_up import DAY, HOUR, T0, epoch, finished, save
from dev.stand_in import as_classad
from tests.helpers import succeed, without_rollups

OWNERS = ("alice", "bob")
MOMENTS = st.sampled_from([0, 1800, HOUR, DAY, 31 * DAY]).flatmap(lambda edge: st.integers(edge, edge + 2 * HOUR))
LENGTHS = st.sampled_from([0, 1, 1800, HOUR, 5000, DAY, 3 * DAY + 7, 40 * DAY])


@st.composite
def ads_of_a_job(draw, cluster):
    """Its last ad alone gives a derived run, which the epoch record corrects."""
    start, first_seconds, last_seconds = T0 + draw(MOMENTS), draw(LENGTHS), draw(LENGTHS)
    size = {"RequestCpus": draw(st.sampled_from([1, 8])), "RequestGPUs": draw(st.integers(0, 1)), "QDate": T0 - 50}
    names = {"Owner": draw(st.sampled_from(OWNERS)), "JobBatchName": draw(st.sampled_from(["a", "b"]))}
    common = size | names | {"JobStartDate": start}
    first = {"VacateReasonCode": 1004, "NumShadowStarts": 1, "AcctGroup": "first", "ResidentSetSize": 9000}
    last = {"RemoteWallClockTime": float(first_seconds + last_seconds), "NumShadowStarts": 2, "ResidentSetSize": 70}
    restart = start + first_seconds + draw(st.integers(1, HOUR))
    return [
        epoch(first_seconds, first_seconds // 2, cluster, start, **common | first),
        epoch(last_seconds + 3, 1, cluster, restart, ExitCode=1, **common | last),
        finished(last_seconds, draw(st.integers(0, last_seconds)), cluster, restart, **common | last),
    ]


def share(run, since, until):
    if run.end_time == run.start_time:
        return since <= run.end_time < until
    return max(0, min(run.end_time, until) - max(run.start_time, since)) / (run.end_time - run.start_time)


@given(data=st.data())
def test_kept_sums_equal_a_plain_scan(tmp_path_factory, data):
    ads = [ad for cluster in range(1, 6) for ad in data.draw(ads_of_a_job(cluster))]
    since = T0 + data.draw(st.just(0) | MOMENTS)
    until = since + data.draw(st.sampled_from([HOUR, DAY + 1, 31 * DAY, 200 * DAY]))
    reader, state_dir = AdReader(AdOptions()), tmp_path_factory.mktemp("sums")
    with open_ledger(state_dir) as ledger:
        ledger.sql.execute("PRAGMA synchronous = OFF")
        for step in data.draw(st.permutations([*ads, T0 + DAY, T0 + 4 * DAY, None, None, None])):
            if step is None:
                refresh_rollups(ledger)
            elif isinstance(step, int):
                prune(ledger, step, [])
            else:
                source = Source.EPOCH if "EpochWriteDate" in step else Source.HISTORY
                Recorder(ledger, Policy()).record([reader.read(as_classad(step), source)], settle=True)

    with read_ledger(state_dir) as ledger:
        runs, jobs = list(find_runs(ledger, Filter())), list(find_jobs(ledger, Filter()))
    kept = every_report(state_dir, since, until)
    scanned = every_report(without_rollups(state_dir, state_dir / "copy"), since, until)
    for name, rows in kept.items():
        assert rows == [approx(row, abs=1e-6) for row in scanned[name]], name
    usage, waste = ({row["owner"]: row for row in kept[name, "owner"]} for name in ("usage", "efficiency"))

    for owner in OWNERS:
        parts = [(run, share(run, since, until)) for run in runs if run.owner == owner]
        expected = {
            "jobs": sum(job.owner == owner and since <= job.end_time < until for job in jobs),
            "runs": sum(run.attempts for run, _ in parts if since <= run.end_time < until),
            "core_hours": sum(run.wall_seconds * run.cores * part for run, part in parts) / HOUR,
            "gpu_hours": sum(run.wall_seconds * run.gpus * part for run, part in parts) / HOUR,
            "cpu_hours": sum((run.cpu_seconds or 0) * part for run, part in parts) / HOUR,
        }
        assert {key: usage.get(owner, {}).get(key) or 0 for key in expected} == approx(expected, abs=1e-6)
        measured = [(run, part) for run, part in parts if run.measured_core_seconds and part]
        idle_seconds = sum(max(0, run.measured_core_seconds - run.cpu_seconds) * part for run, part in measured)
        assert (waste.get(owner, {}).get("idle_core_hours") or 0) == approx(idle_seconds / HOUR, abs=1e-6)


def every_report(state_dir, since, until):
    choices = {"usage": ("owner", "group,month", "day", "host"), "efficiency": ("owner", "batch")}
    choices |= {"capacity": ("day",), "failures": ("cause,batch",), "shares": ("owner",)}
    found = {}
    with read_ledger(state_dir) as ledger:
        for name, by in ((name, by) for name, all_by in choices.items() for by in all_by):
            question = question_class(name)(since=str(since), until=str(until), by=by)
            answer = question.ask(Asked(ledger, Settings(), question.selection(Settings())))
            rows = [row | {"advice": spell(row.get("advice"))} for section in answer.sections for row in section.rows]
            found[name, by] = rows
    return found


def test_the_benchmarks_filled_ledger_equals_an_imported_one(tmp_path):
    runs = 3 * large_ledger.DAY_RUNS
    large_ledger.fill(tmp_path / "filled", runs)
    ads = (ad for copy in enumerate(large_ledger.shifts_seconds(runs)) for ad in large_ledger.one_day(*copy))
    with mock.patch.dict(os.environ, CONDORMETER_POOL_NAME="test"):
        succeed("import", save(tmp_path / "history", *ads), "--state-dir", tmp_path / "imported")

    def decoded(value):
        return msgspec.msgpack.decode(value) if isinstance(value, bytes) else value

    def rows(name, table):
        with closing(sqlite3.connect(tmp_path / name / "ledger.sqlite3")) as ledger:
            found = ledger.execute(f"SELECT * FROM {table}")
            kept = [place for place, (column, *_) in enumerate(found.description) if column != "recorded_time"]
            return [tuple(decoded(row[place]) for place in kept) for row in found]

    for table in ("evidence", "runs", "jobs", "dag_links"):
        assert rows("filled", table) == rows("imported", table), table
    for table in ("host_evidence", *(rollup.name for subject in SUBJECTS for rollup in subject.rollups)):
        assert rows("filled", table) == list(map(approx, rows("imported", table))), table
