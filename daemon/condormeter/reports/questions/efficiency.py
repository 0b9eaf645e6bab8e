"""`report efficiency`."""

from collections.abc import Sequence
from functools import partial
from math import ceil, isclose
from operator import itemgetter

from msgspec import structs

from condormeter.ledger.profiles import allocations, least_used_batches, runs_beyond
from condormeter.ledger.rollups.reading import Query
from condormeter.ledger.rollups.subjects import PROFILES
from condormeter.model.diagnosis.finding import SUGGESTIONS, Finding, Mended, suggestions
from condormeter.model.diagnosis.findings.no_fault import Efficient, NoEvidence
from condormeter.model.diagnosis.profile import WELL_USED, Allocation, BatchName, Ending, Scarcity, Totals
from condormeter.model.sizing.method import bytes_to_request
from condormeter.model.units import GIB, SECONDS_PER_HOUR, ratio
from condormeter.reports.billing import money, worth
from condormeter.reports.columns import columns, headings
from condormeter.reports.diagnoses import Diagnosis, context_of, describe_kind, diagnoses
from condormeter.reports.question import Asked, Keys, Question, parameter, with_owner_of_batch
from condormeter.reports.report import Chart, Report, Row, Section, bars, hours
from condormeter.text import Hint, Words, counted, quantity, size

_NOTABLE_SHARE, _NOTABLE_CORE_SECONDS = 0.03, 100 * SECONDS_PER_HOUR
"""A batch's finding speaks for its owner or group only if it concerns this share of their time, or this much."""
_DIAGNOSED_BATCHES, _LEAST_FOR_A_ROW = 1000, 5
"""So many batches are diagnosed in all, and at least so many for each row: those that used least of their slots."""
_RANKED_ROWS = 500
"""Among so many, the rows with a fault come before those whose small losses only add up to much."""
_NOTHING_NOTABLE = "No batch wastes enough to be worth a change."
_NO_GPU_USAGE = "The waste of some GPU jobs is unknown: their nodes report no GPU use. See `use feature : GPUsMonitor`."
_IDLE_MEASURES = ("idle_core_seconds", "measured_gpu_seconds", "used_gpu_seconds", "idle_memory_byte_seconds")
_ADVICE_KEYS = (*SUGGESTIONS, "finding", "advice", "advised_batch")
_EFFICIENCY = Section(
    "efficiency",
    columns("""NUMBER runs HOURS idle_core_hours measured_core_hours measured_cpu_hours RATIO cpu_efficiency
        NUMBER cores
        suggested_cores BYTES requested_memory_bytes memory_bytes suggested_memory_bytes HOURS waste_core_hours
        idle_gpu_hours measured_gpu_hours RATIO gpu_efficiency NUMBER gpus suggested_gpus
        HOURS idle_memory_gib_hours BYTES suggested_disk_bytes WORD finding SENTENCE advice NAME advised_batch
        MONEY idle_cost HOURS savable_core_hours badput_core_hours BYTES suggested_retry_memory_bytes"""),
    headings("""finding, runs, savable_core_hours: Core-h to save, badput_core_hours: Badput core-h,
        idle_core_hours: Idle core-h, cpu_efficiency: Effic., idle_gpu_hours: Idle GPU-h, gpu_efficiency: GPU use,
        idle_memory_gib_hours: Idle GiB-h, idle_cost, advice:"""),
    spare="runs gpu_efficiency idle_memory_gib_hours idle_core_hours idle_gpu_hours badput_core_hours",
    # A terminal has no room for a sentence that asks for nothing.
    brief=lambda rows: [row | {"advice": None} if row["finding"] in (None, Efficient.name) else row for row in rows],
)


class Efficiency(Question):
    """Who wastes cores, GPUs or memory, and what to change."""

    tab = 10, "Waste"
    example, sections, asks_pool_for = "--by batch --since yesterday --until today", (_EFFICIENCY,), "history"
    choices_of_by, when_empty = ("owner", "batch", "group"), "No run in this period has a CPU or GPU sample."
    by: Keys = parameter(["owner"], "KEYS", "Whom to rank: owner, batch, group, project, site, or any other attribute.")

    def answer(self, asked: Asked) -> Report:
        ledger, selection, names = asked.ledger, asked.selection, with_owner_of_batch(self.by or ["owner"])
        groups = list(map(asked.dimension, names))
        context = context_of(ledger, selection)
        section = _EFFICIENCY.by(names)
        idle_query = Query(selection, groups, measures=_IDLE_MEASURES, has_open_runs=True)
        costs = worth(
            asked, PROFILES, idle_query, lambda cores, gpus, used, memory: (cores, max(0, gpus - used), memory)
        )
        beyond, by_names = runs_beyond(ledger, selection, groups), allocations(ledger, selection, groups)
        rows: list[Row] = []
        for key, parts in by_names.items():
            total = sum((part.totals for part in parts[1:]), parts[0].totals)
            if total.measured_core_seconds or total.measured_gpu_seconds or total.badput_seconds:
                row: Row = dict(zip(names, key, strict=True)) | _amounts(parts, total, context.scarcity)
                rows.append(row | {"runs": total.ended_measured_runs + beyond.get(key, 0), "idle_cost": costs.get(key)})
        rows.sort(key=lambda row: (-round(row["savable_core_hours"], 6), -round(row["idle_core_hours"] or 0, 6)))
        cost, notes = sum(row["idle_cost"] or 0 for row in rows), self._method(rows, context.scarcity)
        most_batches = max(_LEAST_FOR_A_ROW, _DIAGNOSED_BATCHES // max(1, len(rows)))
        # Advice takes longest, so only the rows that may be shown get it.
        order, all_rows = asked.order, len(rows)
        if is_ordered := order.key not in (None, "savable_core_hours", *_ADVICE_KEYS):
            rows = list(order.apply(section, rows))
        elif order.key is None and order.limit is not None:
            del rows[max(_RANKED_ROWS, order.offset + order.limit) :]
        batches: Sequence[BatchName] | None = None
        if "batch" not in names:
            batches = least_used_batches(ledger, selection, groups, context.scarcity, most_batches)
        elif len(rows) <= _DIAGNOSED_BATCHES:
            batches = list({(row["owner"], row["batch"]) for row in rows})
        found = diagnoses(ledger, selection, context, groups, batches)
        for row in rows:
            key = tuple(row[name] for name in names)
            row.update(_advice(found[key], by_names[key], context.scarcity, names))
            row["savable_core_hours"] = max(0, row["savable_core_hours"] - hours(_mended_core_seconds(found[key])))
        if not is_ordered:
            rows[:_RANKED_ROWS] = sorted(
                rows[:_RANKED_ROWS], key=lambda row: (not row["is_waste"], -round(row["savable_core_hours"], 6))
            )
        # A list of waste has no place for those who waste nothing, unless they were asked about.
        if any(row["is_waste"] for row in rows) and not (
            selection.owner or selection.batch or order.key or self.section
        ):
            section = structs.replace(section, is_for_tables=itemgetter("is_waste"))
            if others := all_rows - sum(row["is_waste"] for row in rows) if all_rows == len(rows) else 0:
                see = Hint("--section efficiency shows all.", "The CSV has all.")
                notes.append([f"The table leaves out {counted(others, 'row')} with nothing to change.", see])
        summary: list[Words] = (
            [f"Idle cores, GPUs and memory together cost {money(cost, asked.settings)}."] if cost else []
        )
        return Report(
            "Efficiency",
            [section.of(rows, is_ordered=is_ordered)],
            summary,
            notes,
            partial(_charts, rows, names),
            partial(_lead, rows, names),
        )

    def _method(self, rows: list[Row], scarcity: Scarcity) -> list[Words]:
        if not rows:
            return [self.when_empty]
        gpus = f"a GPU counts as {scarcity.cores_per_gpu:.0f} cores, and " if any(row["gpus"] for row in rows) else ""
        method = (
            "What there is to save is the badput, and the idle time of runs that were not well used, unless their "
            "request has been mended since. It is counted in "
            f"core-hours of the scarcest thing allocated: {gpus}{size(scarcity.bytes_per_core)} of memory counts as "
            "one core."
        )
        return [method, _NO_GPU_USAGE] if any(row["idle_gpu_hours"] is None for row in rows) else [method]


def _amounts(parts: list[Allocation], total: Totals, scarcity: Scarcity) -> Row:
    has_gpu_use, gpus = total.measured_gpu_seconds > 0, max(part.gpus for part in parts)
    wasted = sum(map(scarcity.wasted_core_seconds, parts))
    return {
        "waste_core_hours": hours(wasted)
        if has_gpu_use or (total.measured_core_seconds and not all(part.gpus for part in parts))
        else None,
        "savable_core_hours": hours(sum(map(scarcity.savable_core_seconds, parts))),
        "badput_core_hours": hours(sum(part.cores * part.totals.badput_seconds for part in parts)),
        "idle_core_hours": hours(total.idle_core_seconds) if total.measured_core_seconds or has_gpu_use else None,
        "measured_core_hours": hours(total.measured_core_seconds),
        "measured_cpu_hours": hours(total.cpu_seconds),
        "cpu_efficiency": ratio(total.cpu_seconds, total.measured_core_seconds),
        "cores": max(part.cores for part in parts),
        "gpus": gpus,
        "idle_gpu_hours": hours(max(0, total.measured_gpu_seconds - total.used_gpu_seconds))
        if has_gpu_use or not gpus
        else None,
        "measured_gpu_hours": hours(total.measured_gpu_seconds),
        "gpu_efficiency": ratio(total.used_gpu_seconds, total.measured_gpu_seconds),
        "requested_memory_bytes": total.requested_memory_bytes or None,
        "memory_bytes": total.memory_bytes or None,
        "idle_memory_gib_hours": hours(total.idle_memory_byte_seconds / GIB)
        if total.measured_memory_byte_seconds
        else None,
    }


def _advice(kinds: list[Diagnosis], parts: list[Allocation], scarcity: Scarcity, names: Sequence[str]) -> Row:
    """Give a row the weightiest finding of its batches. A size is suggested only if it is right for all of them."""
    row: Row = dict.fromkeys(_ADVICE_KEYS) | {"is_waste": False}
    if not kinds:
        return row
    wall_seconds = sum(part.totals.wall_seconds for part in parts)
    if is_whole := isclose(sum(kind.case.total.wall_seconds for kind in kinds), wall_seconds, abs_tol=1e-3):
        first, *others = map(_sizes, kinds)
        row |= {name: value for name, value in first.items() if all(other[name] == value for other in others)}
        if any(other["suggested_retry_memory_bytes"] != first["suggested_retry_memory_bytes"] for other in others):
            row["suggested_memory_bytes"] = None

    def named(kind: Diagnosis, findings: Sequence[Finding]) -> Words:
        is_plain = is_whole and len(kinds) == 1 and ("batch" in names or not kind.kind.batch)
        return [None if is_plain else f"{describe_kind(kind.kind, [kind.kind for kind in kinds], names)}:", findings]

    worst = max(kinds, key=lambda kind: (round(kind.findings[0].weight, 3), isinstance(kind.findings[0], Efficient)))
    mended = max(kinds, key=lambda kind: sum(own.unmended.weight for own in kind.findings if isinstance(own, Mended)))
    mending = [finding for finding in mended.findings if isinstance(finding, Mended)]
    finding, since = worst.findings[0], named(mended, mending) if mending else None
    if not is_whole or len(kinds) > 1:
        allocated = sum(map(scarcity.allocated_core_seconds, parts))
        # Many small batches can waste much together, and a hundred core-hours matter to anybody.
        least_weight = min(_NOTABLE_SHARE * allocated, _NOTABLE_CORE_SECONDS)
        is_idle = not mending and sum(map(scarcity.wasted_core_seconds, parts)) > (1 - WELL_USED) * allocated
        if not (finding.is_fault and (finding.weight >= least_weight or is_idle)):
            is_sound = any(isinstance(kind.findings[0], Efficient) for kind in kinds) or not is_whole
            if mending:
                return row | {"finding": Mended.name, "advice": since, "advised_batch": mended.kind.batch}
            return row | {"finding": Efficient.name, "advice": _NOTHING_NOTABLE} if is_sound else row
    return row | {
        "finding": None if isinstance(finding, NoEvidence) else finding.name,
        "advice": [named(worst, worst.findings), None if mended is worst else since],
        "advised_batch": worst.kind.batch,
        "is_waste": finding.is_fault,
    }


def _mended_core_seconds(kinds: list[Diagnosis]) -> float:
    """What a new request has put an end to is no longer there to save."""
    cases = (kind.case for kind in kinds if all(isinstance(finding, Mended) for finding in kind.findings))
    return sum(case.scarcity.savable_core_seconds(Allocation(case.cores, case.gpus, case.total)) for case in cases)


def _sizes(diagnosis: Diagnosis) -> Row:
    """Return the suggested sizes. Where nothing is to change, that is a size which was seen to work."""
    row, case, endings = suggestions(diagnosis.findings), diagnosis.case, diagnosis.case.profile.by_ending
    request = case.context.history.new_request if any(isinstance(own, Mended) for own in diagnosis.findings) else None
    row["suggested_cores"] = row["suggested_cores"] or max(ceil((request or case).cores), case.total.needed_cores)
    has_shown_its_peak = (
        Ending.COMPLETED in endings and Ending.OUT_OF_MEMORY not in endings and not case.total.cut_off_runs
    )
    if case.total.memory_bytes and has_shown_its_peak and not row["suggested_memory_bytes"]:
        row["suggested_memory_bytes"] = bytes_to_request(case.total.memory_bytes)
    return row


def _label(row: Row, dimensions: list[str]) -> str:
    return ", ".join(row[name] or "none" for name in dimensions)


def _lead(rows: list[Row], dimensions: list[str]) -> Words:
    if not (worst := max(filter(itemgetter("is_waste"), rows), key=itemgetter("savable_core_hours"), default=None)):
        return _NOTHING_NOTABLE if any(row["finding"] for row in rows) else None
    most = f"Most to save: {quantity(worst['savable_core_hours'])} core-hours' worth, for {_label(worst, dimensions)}."
    return [most, worst["advice"]]


def _charts(rows: list[Row], dimensions: list[str]) -> list[Chart]:
    rows = [row for row in rows if row["is_waste"]]
    return [
        *bars("Most to save", "core-hours", ((_label(row, dimensions), row["savable_core_hours"]) for row in rows)),
        *bars("By the weightiest finding", "core-hours", map(itemgetter("finding", "savable_core_hours"), rows)),
    ]
