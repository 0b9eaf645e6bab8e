"""`report running`, `runs` and `jobs`: one row for each."""

from collections.abc import Callable, Iterable, Iterator

from msgspec import structs

from condormeter.ledger.database import Ledger
from condormeter.ledger.filters import WHOLE, Page
from condormeter.ledger.queries import find_jobs, find_runs, has_unfinished_jobs
from condormeter.ledger.running import running_now
from condormeter.ledger.schedds import pools_by_schedd, schedds_with_running_jobs
from condormeter.model.facts import Job, Outcome, Run
from condormeter.model.groups import at_depth
from condormeter.model.running.jobs import EXECUTION_BEGINS
from condormeter.model.running.snapshot import Snapshot, snapshot
from condormeter.reports.coverage import coverage_notes, stale_notes, with_coverage_notes
from condormeter.reports.ordering import AS_IT_COMES, Order
from condormeter.reports.report import Report, Row, Section
from condormeter.reports.rows import keys_of, record_rows, site_values
from condormeter.reports.selection import Selection
from condormeter.settings.sections import Settings

_RUN_COLUMNS = {
    "job_id": "Job",
    "owner": "Owner",
    "batch": "Batch",
    "host": "Host",
    "start_time": "Start",
    "wall_seconds": "Wall",
    "cores": "Cores",
    "cpu_seconds": "CPU",
    "cpu_efficiency": "Effic.",
    "gpu_efficiency": "GPU use",
    "energy_wh": "Energy",
    "outcome": "Outcome",
    "cause": "Cause",
    "basis": "Basis",
}
_JOB_COLUMNS = {
    "end_time": "End",
    "job_id": "Job",
    "owner": "Owner",
    "group": "Group",
    "batch": "Batch",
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
    "batch": "Batch",
    "host": "Host",
    "state": "State",
    "cores": "Cores",
    "wall_seconds": "Wall",
    "cpu_efficiency": "Effic.",
    "recent_cpu_efficiency": "Recent",
    "gpu_efficiency": "GPU use",
    "sample_age_seconds": "Sample age",
    "memory_bytes": "Memory",
    "requested_memory_bytes": "Asked",
}


_SPARE = (
    *("basis", "virtual_memory_bytes", "energy_wh", "cpu_seconds", "sample_age_seconds", "group", "schedd", "batch"),
    *(
        "requested_memory_bytes",
        "runs",
        "memory_bytes",
        "exit_signal",
        "gpu_efficiency",
        "cause",
        "host",
        "cores",
        "state",
    ),
)


def _section(
    ledger: Ledger,
    selection: Selection,
    name: str,
    rows: Iterable[Row],
    keys: list[str],
    columns: dict[str, str],
    order: Order,
) -> Section:
    if depth := selection.group_depth:
        rows = (row | {"group": at_depth(row["group"], depth)} for row in rows)
    shown = columns | {"schedd": "Schedd"} if len(pools_by_schedd(ledger)) > 1 else columns
    # The column by which it is sorted must be seen.
    shown = shown | {order.key: shown.get(order.key, order.key)} if order.key else shown
    return Section(name, "", rows, keys, shown, spare=[key for key in _SPARE if key != order.key])


def _ordered(
    kind: type[Run | Job], find: Callable[[Page], Iterable[Run | Job]], names: list[str], order: Order
) -> Iterable[Row]:
    """The ledger sorts by what it stores. --top alone gives the latest."""
    if order.key is None and order.limit is not None:
        order = structs.replace(order, key="end_time", is_descending=True)
    order.check(keys_of(kind, names))
    if (order.key or "end_time") in kind.__struct_fields__ and order.key not in names:
        return record_rows(
            kind, find(Page(order.key or "end_time", order.is_descending, order.limit, order.offset)), names
        )
    return order.apply(record_rows(kind, find(WHOLE), names), keys_of(kind, names))


@with_coverage_notes
def runs_report(
    ledger: Ledger, selection: Selection, settings: Settings, order: Order = AS_IT_COMES, outcome: Outcome | None = None
) -> Report:
    names = settings.attributes.names
    rows = _ordered(Run, lambda page: find_runs(ledger, selection, page, outcome), names, order)
    return Report("Runs", [_section(ledger, selection, "runs", rows, keys_of(Run, names), _RUN_COLUMNS, order)])


@with_coverage_notes
def jobs_report(
    ledger: Ledger,
    selection: Selection,
    settings: Settings,
    order: Order = AS_IT_COMES,
    outcome: Outcome | None = None,
    *,
    unfinished: bool = False,
) -> Report:
    names = settings.attributes.names
    rows = _ordered(Job, lambda page: find_jobs(ledger, selection, page, outcome, unfinished=unfinished), names, order)
    has_others = not (unfinished or outcome) and has_unfinished_jobs(ledger, selection)
    notes = ["Jobs that have not ended are left out. See --unfinished."] * has_others
    return Report(
        "Jobs", [_section(ledger, selection, "jobs", rows, keys_of(Job, names), _JOB_COLUMNS, order)], notes=notes
    )


def running_report(
    ledger: Ledger,
    selection: Selection,
    settings: Settings,
    order: Order = AS_IT_COMES,
    *,
    is_one_reading: bool = False,
) -> Report:
    """`is_one_reading` says that no daemon has followed the jobs, so that none has two CPU figures to compare."""
    names, policy = settings.attributes.names, settings.policy

    def rows() -> Iterator[Row]:
        for each in running_now(ledger, policy):
            job = each.job
            place = {"pool": each.pool, "schedd": each.schedd, "owner": job.owner, "group": job.group}
            row = place | structs.asdict(snapshot(job, each.time, policy.energy)) | dict.fromkeys(names)
            if is_one_reading and job.previous_sample == EXECUTION_BEGINS:
                row["recent_cpu_efficiency"] = None
            in_period = job.start_time < selection.until_time and each.time >= selection.since_time
            if in_period and selection.admits_names(row):
                yield row | {"start_time": job.start_time, "poll_time": each.time} | site_values(job.tags, job.fields)

    notes = stale_notes(schedds_with_running_jobs(ledger))
    notes += coverage_notes(ledger, selection, knows_finished_jobs=not is_one_reading)
    keys = keys_of(Snapshot, names)
    section = _section(ledger, selection, "running", order.apply(rows(), keys), keys, _RUNNING_COLUMNS, order)
    return Report("Running jobs", [section], notes=notes)
