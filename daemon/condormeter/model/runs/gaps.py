"""Stretches of a schedd's history that were gone before they could be read."""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct

from condormeter.model.runs.evidence import Observation, Source
from condormeter.text import iso_time


class HistoryKind(StrEnum):
    HISTORY = "history"
    EPOCHS = "epochs"


HISTORY_KINDS = {Source.HISTORY: HistoryKind.HISTORY, Source.EPOCH: HistoryKind.EPOCHS}


class GapCause(StrEnum):
    ROTATION = "rotation"
    SCAN_LIMIT = "scan_limit"


_CURES = {
    GapCause.ROTATION: "Raise {size_setting} and its number of rotations on the schedd (config/99-condormeter.conf). "
    "If the rotated files or a PER_JOB_HISTORY_DIR survive, `condormeter import` them with the current file",
    GapCause.SCAN_LIMIT: "Raise HISTORY_HELPER_MAX_HISTORY on the schedd (config/99-condormeter.conf), "
    "and `condormeter import` the schedd's history files to fill the gap",
}


class Gap(Struct, frozen=True):
    schedd: str
    kind: HistoryKind
    after_time: int | None
    before_time: int | None
    cause: GapCause

    @property
    def span(self) -> str:
        before = iso_time(self.before_time or 0)
        return f"{iso_time(self.after_time)} to {before}" if self.after_time else f"everything before {before}"

    @property
    def fix(self) -> str:
        size_setting = "MAX_HISTORY_LOG" if self.kind == HistoryKind.HISTORY else "MAX_EPOCH_HISTORY_LOG"
        return _CURES[self.cause].format(size_setting=size_setting)


class GapCoverage:
    """A gap is filled once an import has brought records from before it, from within it and from after it."""

    def __init__(self, gaps: Iterable[Gap]) -> None:
        self._sides_seen: dict[Gap, set[str]] = {gap: set() for gap in gaps}

    def note(self, ads: list[Observation]) -> None:
        for gap, sides in self._sides_seen.items():
            for ad in ads:
                if (gap.schedd, gap.kind) == (ad.schedd, HISTORY_KINDS.get(ad.source)) and (time := ad.seen_time):
                    is_before, is_after = time <= (gap.after_time or 0), time >= (gap.before_time or 0)
                    sides.add("before" if is_before else "after" if is_after else "within")

    def filled(self) -> list[Gap]:
        return [
            gap
            for gap, sides in self._sides_seen.items()
            if "after" in sides
            and ("before" in sides or not gap.after_time)
            and ("within" in sides or (gap.before_time or 0) - (gap.after_time or 0) <= 1)
        ]
