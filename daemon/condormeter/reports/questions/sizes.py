"""`report sizes`: the memory and disk with which each batch's next jobs would do."""

from functools import partial
from math import inf

from msgspec import structs

from condormeter.model.diagnosis.finding import suggestions
from condormeter.model.sizing.batches import peaks_of
from condormeter.model.sizing.method import LEAST_RUNS, MOST_RUNS, OUT_OF_ROOM_SHARE, Peak, saved_byte_seconds
from condormeter.model.units import GIB
from condormeter.reports.columns import columns, headings
from condormeter.reports.diagnoses import context_of, diagnoses
from condormeter.reports.large_pools import within_reach
from condormeter.reports.question import Asked, Keys, Question, split_by, split_parameter
from condormeter.reports.report import Caveat, Report, Row, Section, bars, hours
from condormeter.reports.sizing import Learnt, learnt_sizes
from condormeter.text import Hint, Words, counted, quantity, size

_MOST_ADVISED = 300
_SIZES = Section(
    "sizes",
    columns("""NAME owner batch NUMBER runs BYTES requested_memory_bytes sized_memory_bytes memory_bytes
        HOURS saved_memory_gib_hours RATIO rerun_share SENTENCE evidence BYTES requested_disk_bytes sized_disk_bytes
        NAME executable NUMBER cores gpus TIME last_time FLAG is_in_policy BYTES suggested_memory_bytes
        NUMBER suggested_cores suggested_gpus"""),
    headings("""owner, batch, executable, cores, runs, requested_memory_bytes: Asked for, memory_bytes: Peak,
        sized_memory_bytes: Size, saved_memory_gib_hours: Saves GiB-h, rerun_share: Run again,
        sized_disk_bytes: Disk size, evidence:"""),
    spare="cores sized_disk_bytes rerun_share memory_bytes runs",
    is_for_tables=lambda row: bool(row["sized_memory_bytes"] or row["sized_disk_bytes"]),
    is_optional=True,
)
_METHOD = (
    "A size is for a first try: a job that outgrows it runs again with its own request. The saving is what these runs "
    "would have freed, less such reruns. Advice for a submit file has no second try to count on, and so gives more. "
    "The policy leaves jobs alone that have expressions of their own, and the ledger cannot tell which those are."
)


class BatchSizes(Question):
    """The memory and disk that each batch's jobs could start with, and what that would free."""

    tab = 15, "Sizes"
    example, sections, asks_pool_for, when_empty = "--owner alice", (_SIZES,), "history", ""
    by: Keys = split_parameter()

    def answer(self, asked: Asked) -> Report:
        return split_by(asked, self.by, partial(_sizes, *within_reach(asked, "runs")))


def _sizes(owners: list[str | None], notes: list[Caveat], asked: Asked) -> Report:
    learnt: list[Learnt] = []
    for owner in owners:
        own, cut_notes = learnt_sizes(asked.ledger, structs.replace(asked.selection, owner=owner), asked.settings)
        learnt, notes = learnt + own, notes + cut_notes
    rows = sorted(map(_row, learnt), key=lambda row: (-(row["saved_memory_gib_hours"] or 0), row["owner"], row["name"]))
    if not asked.is_for_a_page:  # Its table has no advice.
        _add_advice(asked, rows[:_MOST_ADVISED])
    sized = [row for row in rows if row["sized_memory_bytes"] or row["sized_disk_bytes"]]
    saved = sum(row["saved_memory_gib_hours"] or 0 for row in sized)
    summary: list[Words] = [f"Requests that could be smaller: {len(sized):,} of {len(rows):,}."]
    if sized:
        summary.append(f"Their sizes would have freed {quantity(saved)} GiB-hours of memory.")
        summary.append(
            Hint("`condormeter report policy --sizes` tries them on the past, and `export policy` writes them.")
        )
    if len(sized) < len(rows):
        summary.append(
            Hint("--format csv tells why the others have no size.", "The CSV tells why the others have none.")
        )
    freed = [(f"{row['owner']}, {row['name']}", row["saved_memory_gib_hours"]) for row in sized]
    charts = partial(bars, "What a size would free", "GiB-hours", freed)
    return Report("Sizes", [_SIZES.of(rows)], summary, [_METHOD, *notes], charts)


def _row(learnt: Learnt) -> Row:
    batch, runs, (memory, disk, disk_bytes), _ = learnt
    peaks = peaks_of(runs[-MOST_RUNS:], "memory")
    known = [peak.size_bytes for peak in peaks if peak.size_bytes < inf]
    row: Row = dict.fromkeys(_SIZES.columns) | batch._asdict() | {"name": batch.batch or batch.executable}
    row |= {"runs": len(peaks), "requested_memory_bytes": batch.memory_bytes, "last_time": runs[-1].end_time}
    row |= {"memory_bytes": max(filter(None, (run.memory_bytes for run in runs)), default=None)}
    row |= {"requested_disk_bytes": disk_bytes, "sized_disk_bytes": disk and disk.size_bytes}
    row |= {
        "is_in_policy": learnt.is_in_policy,
        "evidence": [
            _why_none(peaks, known, sum(not run.cause and bool(run.memory_bytes) for run in runs[-MOST_RUNS:])),
            learnt.obstacle if disk else None,
        ],
    }
    if memory is None:
        return row
    saved = sum(
        saved_byte_seconds(seconds, batch.memory_bytes, memory.size_bytes, has_outgrown=peak_bytes > memory.size_bytes)
        for peak_bytes, seconds in peaks_of(runs, "memory")
    )
    fitting = f"{sum(peak <= memory.size_bytes for peak in known):,} of {counted(len(peaks), 'job')}"
    return row | {
        "sized_memory_bytes": memory.size_bytes,
        "rerun_share": memory.rerun_share,
        "saved_memory_gib_hours": hours(saved / GIB),
        "evidence": [
            f"{fitting} used at most {size(max(peak for peak in known if peak <= memory.size_bytes))}.",
            learnt.obstacle,
        ],
    }


def _why_none(peaks: list[Peak], known: list[float], completed: int) -> str:
    if len(peaks) - len(known) >= OUT_OF_ROOM_SHARE * len(peaks) > 0:
        return f"{len(peaks) - len(known):,} of {counted(len(peaks), 'job')} ran out of the memory that they asked for."
    if completed < LEAST_RUNS:
        return f"A size of memory needs the peaks of {LEAST_RUNS} completed jobs, and it has {completed}."
    return "A smaller size of memory would free too little."


def _add_advice(asked: Asked, rows: list[Row]) -> None:
    """Cores and GPUs are only advised, since a job would be slower with too few, and would not fail."""
    batches = list({(row["owner"], row["batch"]) for row in rows})
    found = (
        diagnoses(asked.ledger, asked.selection, context_of(asked.ledger, asked.selection), batches=batches)[()]
        if rows
        else []
    )
    advice = {
        (*own.kind[:2], own.kind.executable, own.kind.cores, own.kind.gpus): suggestions(own.findings)
        for own in found
        if own.kind.job_type is None
    }
    for row in rows:
        own = advice.get(tuple(row[name] for name in ("owner", "batch", "executable", "cores", "gpus")), {})
        row |= {name: value for name, value in own.items() if name in row}
