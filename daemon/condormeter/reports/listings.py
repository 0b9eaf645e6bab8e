"""`report running`, `runs` and `jobs`: one row for each."""

import time
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from msgspec import json, structs

from condormeter.influx import schema
from condormeter.ledger.database import Ledger
from condormeter.ledger.live import going_now
from condormeter.ledger.tables import JOBS, RUNS
from condormeter.model.live import Snapshot, snapshot
from condormeter.model.reconcile import Rules
from condormeter.model.records import Job, Run
from condormeter.reports.report import Report, Row, Section
from condormeter.reports.selection import Selection
from condormeter.text import duration

_STALE_SECONDS = 900


def _keys(measurement: schema.Measurement) -> list[str]:
    names = [field.name for field in measurement.fields if field.name not in ("jobs", "superseded")]
    return [names[0], *measurement.tags, *names[1:]]


RUN_KEYS, JOB_KEYS = _keys(schema.RUN), [*_keys(schema.JOB), "energy_coverage"]
RUN_COLUMNS = {
    "job_id": "Job",
    "owner": "Owner",
    "host": "Host",
    "start_time": "Start",
    "wall_seconds": "Wall",
    "cores": "Cores",
    "cpu_seconds": "CPU",
    "cpu_efficiency": "Effic.",
    "energy_wh": "Est. Wh",
    "outcome": "Outcome",
    "basis": "Basis",
}
_JOB_COLUMNS = {
    "end_time": "End",
    "job_id": "Job",
    "owner": "Owner",
    "group": "Group",
    "runs": "Runs",
    "cpu_seconds": "CPU",
    "wall_seconds": "Wall",
    "cores": "Cores",
    "cpu_efficiency": "Effic.",
    "memory_bytes": "Resident",
    "virtual_memory_bytes": "Virtual",
    "status": "Status",
    "exit_code": "Exit",
    "exit_signal": "Signal",
}
_RUNNING_COLUMNS = {
    "job_id": "Job",
    "owner": "Owner",
    "host": "Host",
    "state": "State",
    "cores": "Cores",
    "wall_seconds": "Wall",
    "cpu_efficiency": "Effic.",
    "recent_cpu_efficiency": "Recent",
    "sample_age_seconds": "Sample age",
    "memory_bytes": "Memory",
    "requested_memory_bytes": "Asked",
}


def record_rows(records: Iterable[Run | Job], keys: Sequence[str]) -> Iterator[Row]:
    values = attrgetter(*keys)
    for record in records:
        row = dict(zip(keys, values(record), strict=True)) | _site_values(record.tags, record.fields)
        if not record.has_ended:
            row["end_time"] = None
        yield row


def _site_values(tags: str | None, fields: str | None) -> Row:
    return json.decode(tags or "{}") | json.decode(fields or "{}") if tags or fields else {}


def _with_schedd(ledger: Ledger, columns: dict[str, str]) -> dict[str, str]:
    return columns | {"schedd": "Schedd"} if ledger.value("SELECT count(*) FROM schedds") > 1 else columns


def runs_report(ledger: Ledger, selection: Selection, site_keys: list[str]) -> Report:
    condition = f"outcome != 'running' AND end_time >= :since AND end_time < :until AND {selection.condition}"
    rows = record_rows(RUNS.stream(ledger, condition, selection.parameters), RUN_KEYS)
    return Report("Runs", [Section("runs", "", rows, RUN_KEYS + site_keys, _with_schedd(ledger, RUN_COLUMNS))])


def jobs_report(ledger: Ledger, selection: Selection, site_keys: list[str], *, unfinished: bool) -> Report:
    has_ended = "status IN ('completed', 'removed')"
    condition = f"end_time >= :since AND end_time < :until AND {selection.condition}"
    jobs = JOBS.stream(ledger, condition if unfinished else f"{has_ended} AND {condition}", selection.parameters)
    section = Section("jobs", "", record_rows(jobs, JOB_KEYS), JOB_KEYS + site_keys, _with_schedd(ledger, _JOB_COLUMNS))
    return Report("Jobs", [section])


def running_report(ledger: Ledger, selection: Selection, site_keys: list[str], rules: Rules) -> Report:
    def rows() -> Iterator[Row]:
        for going in going_now(ledger):
            live = going.live
            in_period = live.start_time < selection.until_time and going.time >= selection.since_time
            if in_period and selection.admits(live.owner, live.group, going.schedd):
                place = {
                    "job_id": live.job_id,
                    "pool": going.pool,
                    "schedd": going.schedd,
                    "owner": live.owner,
                    "group": live.group,
                }
                times = {"start_time": live.start_time, "poll_time": going.time}
                yield (
                    place
                    | structs.asdict(snapshot(live, going.time, rules.energy))
                    | times
                    | _site_values(live.tags, live.fields)
                )

    keys = ["job_id", *schema.RUNNING.tags, *Snapshot.__struct_fields__[1:], "start_time", "poll_time", *site_keys]
    polled = ledger.rows("SELECT name, queue_time FROM schedds WHERE EXISTS (SELECT 1 FROM live WHERE schedd = name)")
    notes = [
        f"Out of date: {name} was last polled {duration(time.time() - queue_time)} ago."
        for name, queue_time in polled
        if queue_time and time.time() - queue_time > _STALE_SECONDS
    ]
    return Report(
        "Running jobs", [Section("running", "", rows(), keys, _with_schedd(ledger, _RUNNING_COLUMNS))], notes=notes
    )
