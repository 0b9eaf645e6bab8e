"""`report now`."""

from msgspec import structs

from condormeter.ledger.gauges import latest_slots
from condormeter.ledger.schedds import HEALTH, QUEUE_TIME, QUEUE_TOTALS, open_gaps
from condormeter.model.units import ratio
from condormeter.reports.columns import Unit, columns, headings
from condormeter.reports.coverage import freshness_notes, gap_note, last_poll_time
from condormeter.reports.present import present_sums, running_words
from condormeter.reports.question import Asked, Keys, Question, split_by, split_parameter
from condormeter.reports.report import Caveat, CaveatKind, Report, Row, Section
from condormeter.text import Words, size

_AMOUNTS = ("total", "held", "measured", "used", "waiting")
_RESOURCES = Section(
    "resources",
    columns("WORD resource NUMBER total held measured used RATIO used_share NUMBER waiting"),
    headings("""name:, total_text: In the pool, held_text: Allocated, measured_text: Measured, used_text: Used,
        used_share: Share used, waiting_text: Waited for"""),
    for_tables=columns("NAME name SPELT total_text held_text measured_text used_text waiting_text"),
)
_JOB_HEADINGS = {f"{status}_jobs": status.capitalize() for status in ("running", "idle", "held", "suspended")}
_JOB_HEADINGS |= {"unmaterialized_jobs": "Not materialized"}
_QUEUE = Section("queue", dict.fromkeys(_JOB_HEADINGS, Unit.NUMBER) | {"poll_time": Unit.TIME}, _JOB_HEADINGS, "Jobs")
_NAMES = {"cores": "Cores", "gpus": "GPUs", "memory_bytes": "Memory"}
_METHOD = (
    "Use is that of the jobs that have been measured: cores between their last two samples, or else over the run; "
    "GPUs over the run; and memory at its peak."
)


class Now(Question):
    """Cores, GPUs and memory: allocated and really used now."""

    sections, has_period = (_RESOURCES, _QUEUE), False
    by: Keys = split_parameter()

    @property
    def is_pool_total(self) -> bool:
        return not (self.group or self.by or self.chooses_jobs)

    def answer(self, asked: Asked) -> Report:
        latest_time = max(QUEUE_TIME.by_name(asked.ledger).values(), default=1)
        present = structs.replace(asked, selection=structs.replace(asked.selection, since_time=latest_time - 1))
        return split_by(present if self.by else asked, self.by, _now)

    def notes(self, asked: Asked) -> list[Words]:
        ledger = asked.ledger
        silent = (
            name for name, health in HEALTH.by_name(ledger).items() if not health.up and QUEUE_TOTALS.get(ledger, name)
        )
        notes = [*freshness_notes(ledger), *map(gap_note, open_gaps(ledger)[-5:])]
        return [*notes, *(Caveat(CaveatKind.OUT_OF_DATE, f"{name} did not answer its latest poll.") for name in silent)]


def _now(asked: Asked) -> Report:
    ledger, selection, sums = asked.ledger, asked.selection, present_sums(asked)
    poll_time = last_poll_time(ledger)
    pools = latest_slots(ledger)
    rows = []
    for resource, name in _NAMES.items():
        allocated, measured, used, waiting = (
            sums[f"{kind}_{resource}"] for kind in ("running", "measured", "used", "waiting")
        )
        row: Row = {
            "resource": resource,
            "name": name,
            "held": allocated,
            "measured": measured,
            "used_share": ratio(used, measured),
        }
        row["total"] = sum(getattr(capacity, f"total_{resource}") for _, _, capacity in pools) if pools else None
        row |= {"used": used if measured or not allocated else None, "waiting": waiting}
        # A job's log may not give its cores or memory before it ends. Zero would be wrong.
        if not poll_time and resource != "gpus" and sums["running_jobs"] and not allocated:
            row["held"] = row["used"] = None
        if not poll_time and resource != "gpus" and sums["idle_jobs"] and not waiting:
            row["waiting"] = None
        for key in (key for key in _AMOUNTS if row[key] is not None):
            row[f"{key}_text"] = size(row[key]) if resource == "memory_bytes" else f"{round(row[key], 1):,.10g}"
        if not measured or row["measured_text"] == row.get("held_text"):
            row["measured_text"] = None  # The column is needed only while some jobs are measured and others are not.
        if resource != "gpus" or row["total"] or allocated or waiting:
            rows.append(row)
    queue: Row = {key: sums[key] for key in _JOB_HEADINGS}
    notes: list[Words] = (
        [f"Last polled at {selection.local(poll_time)} ({selection.zone}).", _METHOD] if poll_time else [_METHOD]
    )
    if not poll_time and (sums["running_jobs"] or sums["idle_jobs"]):
        notes.append("A job whose cores or memory the files do not give adds nothing to those sums.")
    sections = [_RESOURCES.of(rows), _QUEUE.of([queue | {"poll_time": poll_time}])]
    return Report("The pool now", sections, notes=notes, lead=lambda: running_words(sums) or "No job is running.")
