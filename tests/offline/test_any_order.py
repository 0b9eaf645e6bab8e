"""The same observations, in any order and repeated or not, give the same runs, and the runs add up to the job."""

import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from condormeter.influx.points import record_line
from condormeter.ledger import outbox
from condormeter.ledger.database import Ledger
from condormeter.ledger.recorder import Recorder
from condormeter.ledger.tables import JOBS, RUNS
from condormeter.model.evidence import JobLog, Observation, Source
from condormeter.model.reconcile import Rules
from condormeter.sources.files import FileReader
from condormeter.sources.input_file import LogOptions
from condormeter.sources.options import AdOptions
from tests.helpers import RECORDINGS


@cache
def evidence_by_job(version):
    reader, jobs = FileReader(AdOptions(), LogOptions(ZoneInfo("UTC"))), defaultdict(list)
    for path in sorted((RECORDINGS / version).glob("[aehq]*.gz")):
        for item in reader.read(path):
            if isinstance(item, JobLog) or (isinstance(item, Observation) and item.schedd.startswith("ap1")):
                jobs[item.cluster].append(item)
    return [items for _, items in sorted(jobs.items())]


def record(batches):
    """Everything is offered to InfluxDB between batches. Returns the records, and the sums of the points."""
    points = {}
    with tempfile.TemporaryDirectory() as directory, Ledger(Path(directory), durable=False) as ledger:
        for batch in batches:
            ads, logs = ([item for item in batch if isinstance(item, kind)] for kind in (Observation, JobLog))
            Recorder(ledger, Rules()).record(ads, logs, settle=True)
            for row in RUNS.select(ledger, "stamp_ns NOTNULL ORDER BY id"):
                outbox.mark_offered(ledger, "runs", row.id)
                series, fields, stamp = (
                    record_line(row).replace("\\ ", "").partition(" ")[0],
                    record_line(row),
                    row.stamp_ns,
                )
                wall = fields.partition(",wall_seconds=")[2].partition(",")[0]
                points[series, stamp] = float(wall) if wall else points.get((series, stamp), 0)
        return (
            list(RUNS.stream(ledger, "true", order="start_time, end_time")),
            list(JOBS.stream(ledger, "true")),
            sum(points.values()),
        )


@pytest.mark.parametrize("version", ["23", "25"])
@given(data=st.data())
def test_order_and_repeats_change_nothing(version, data):
    items = data.draw(st.sampled_from(evidence_by_job(version)))
    chosen = [items[index] for index in data.draw(st.sets(st.sampled_from(range(len(items))), min_size=1))]
    shuffled = data.draw(st.permutations(chosen + data.draw(st.lists(st.sampled_from(chosen), max_size=4))))
    runs, jobs, stored_wall_seconds = record([[item] for item in shuffled])
    assert (runs, jobs) == record([chosen])[:2]
    assert stored_wall_seconds == approx(sum(run.wall_seconds or 0 for run in runs if run.has_ended))
    assert len(jobs) <= 1
    for job in jobs:
        assert job.runs == sum(run.attempts for run in runs)
        assert (job.wall_seconds or 0) == approx(sum(run.wall_seconds or 0 for run in runs))


@pytest.mark.parametrize("version", ["23", "25"])
@given(data=st.data())
def test_runs_add_up_to_htcondors_own_total(version, data):
    def final(items):
        return [
            item for item in items if getattr(item, "source", None) is Source.HISTORY and not item.counted_elsewhere
        ]

    items = data.draw(st.sampled_from([items for items in evidence_by_job(version) if final(items)]))
    ads = [item for item in items if isinstance(item, Observation)]
    runs, _, _ = record([final(items) + data.draw(st.lists(st.sampled_from(ads), max_size=6))])
    assert sum(run.wall_seconds for run in runs) == approx(final(items)[0].total_wall_seconds, abs=len(runs))
