"""A page that works batch by batch shows only the largest owners of a large pool. Its download has them all."""

from collections import Counter
from itertools import accumulate
from typing import Literal

from condormeter.ledger.rollups.reading import Query, read_totals
from condormeter.ledger.rollups.subjects import USAGE
from condormeter.reports.question import Asked
from condormeter.reports.report import Caveat, CaveatKind

MOST_ON_A_PAGE = {"runs": 20_000, "batches": 600}
MOST_IN_A_WHOLE_POOL = {"runs": 30_000, "batches": 2400}
"""One query for all owners is quicker than one for each."""


def within_reach(asked: Asked, unit: Literal["runs", "batches"]) -> tuple[list[str | None], list[Caveat]]:
    """Return the owners to ask for in turn: the selection's own choice, unless it has too many of these for a page."""
    if not asked.is_for_a_page:
        return [asked.selection.owner], []
    groups = ["owner", "batch"] if unit == "batches" else ["owner"]
    work, memory = Counter[str](), Counter[str]()
    for _, owner, *_, runs, byte_seconds in read_totals(
        asked.ledger,
        USAGE,
        Query(asked.selection, groups, measures=["runs", "memory_byte_seconds"], has_open_runs=unit == "batches"),
    ):
        if owner:
            work[owner] += 1 if unit == "batches" else runs or 0
            memory[owner] += byte_seconds or 0
    owners = [owner for owner, _ in memory.most_common()]
    totals = list(accumulate(work[owner] for owner in owners))
    count = sum(total <= max(MOST_ON_A_PAGE[unit], 1.1 * totals[0]) for total in totals)
    if count >= len(owners) or totals[-1] <= MOST_IN_A_WHOLE_POOL[unit]:
        return [asked.selection.owner], []
    text = (
        f"all but the {count:,} of {len(owners):,} owners who were allocated most memory, also from the totals. "
        "The CSV has all. Or choose an owner, a group or a shorter period."
    )
    return [*owners[:count]], [Caveat(CaveatKind.LEFT_OUT, text)]
