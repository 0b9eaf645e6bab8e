"""`report now`: what the pool has, what jobs hold of it, and what they really use."""

from collections import Counter

from msgspec import structs

from condormeter.ledger.database import Ledger
from condormeter.ledger.gaps import open_gaps
from condormeter.ledger.gauges import latest_slots
from condormeter.ledger.present import last_totals, present_totals
from condormeter.ledger.schedds import last_queue_time, pools_by_schedd
from condormeter.model.readings import ScheddHealth
from condormeter.model.units import ratio
from condormeter.reports.coverage import freshness_notes
from condormeter.reports.report import Report, Row, Section
from condormeter.reports.selection import Selection
from condormeter.settings.sections import Settings
from condormeter.text import size

_COLUMNS = {
    "name": "",
    "total_text": "In the pool",
    "held_text": "Held",
    "measured_text": "With a figure",
    "used_text": "Used",
    "used_share": "Share used",
}
_COLUMNS |= {"waiting_text": "Waited for"}
_KEYS = ("resource", "total", "held", "measured", "used", "used_share", "waiting")
_QUEUE_COLUMNS = {f"{status}_jobs": status.capitalize() for status in ("running", "idle", "held", "suspended")}
_QUEUE_COLUMNS |= {"unmaterialized_jobs": "Not materialized"}
_RESOURCES = {
    "cores": ("Cores", "running_cores", "measured_cores", "used_cores"),
    "gpus": ("GPUs", "running_gpus", "measured_gpus", "used_gpus"),
    "memory_bytes": ("Memory", "running_memory_bytes", "measured_memory_bytes", "used_memory_bytes"),
}


def now_report(ledger: Ledger, selection: Selection, settings: Settings) -> Report:
    sums = Counter[str]()
    for schedd, (owner, group), totals in present_totals(ledger, settings.policy):
        if selection.admits_names({"schedd": schedd, "owner": owner, "group": group}):
            sums.update(structs.asdict(totals))
    sums["waiting_cores"] = sums["idle_cores"] + sums["unmaterialized_cores"]
    sums["measured_cores"] = sums["recent_measured_cores"] + sums["once_read_cores"]
    sums["used_cores"] = sums["recent_used_cores"] + sums["once_read_used_cores"]
    polled_time = max((last_queue_time(ledger, name) or 0 for name in pools_by_schedd(ledger)), default=0)
    pools, rows = latest_slots(ledger), []
    for resource, (name, held, measured, used) in _RESOURCES.items():
        row: Row = {"resource": resource, "name": name, "held": sums[held], "measured": sums[measured]}
        row["total"] = sum(getattr(each, f"total_{resource}") for _, _, each in pools) if pools else None
        row["used"] = sums[used] if sums[measured] or not sums[held] else None
        row |= {"used_share": ratio(sums[used], sums[measured]), "waiting": sums[f"waiting_{resource}"]}
        if not polled_time and resource != "gpus":
            # A job's log may not give its cores or memory before it ends. Zero would be a wrong figure.
            if sums["running_jobs"] and not row["held"]:
                row["held"] = row["used"] = None
            if sums["idle_jobs"] and not row["waiting"]:
                row["waiting"] = None
        for key in ("total", "held", "measured", "used", "waiting"):
            row[f"{key}_text"] = (
                None if row[key] is None else size(row[key]) if name == "Memory" else f"{round(row[key], 1):,.10g}"
            )
        if not row["measured"] or row["measured_text"] == row["held_text"]:
            row["measured_text"] = None  # The column is needed only while some jobs have a figure and others have none.
        if name != "GPUs" or row["total"] or row["held"] or row["waiting"]:
            rows.append(row)
    queue = {key: sums[key] for key in _QUEUE_COLUMNS} | {"poll_time": polled_time or None}
    notes = [f"Last polled at {selection.local(polled_time)} ({selection.zone})."] * bool(polled_time)
    notes += [
        "Use is that of the jobs that have a figure: cores between their last two figures, or else over the run; "
        "GPUs over the run; and memory at its peak."
    ]
    if not polled_time and (sums["running_jobs"] or sums["idle_jobs"]):
        notes.append("A job whose cores or memory the files do not give adds nothing to those sums.")
    notes += freshness_notes(ledger)
    notes += [
        f"Incomplete: {gap.schedd} had forgotten its {gap.kind} for {gap.span}." for gap in open_gaps(ledger)[-5:]
    ]
    notes += [
        f"Out of date: {name} did not answer its latest poll."
        for name in pools_by_schedd(ledger)
        if last_totals(ledger, name) and not ledger.get(f"health:{name}", ScheddHealth, ScheddHealth(up=1)).up
    ]
    sections = [Section("resources", "", rows, _KEYS, _COLUMNS), Section.of("queue", "Jobs", [queue], _QUEUE_COLUMNS)]
    return Report("The pool now", sections, notes=notes)
