"""Runs that spent much of their time on moving files."""

from typing import Self

from condormeter.model.diagnosis.finding import Case, Finding
from condormeter.model.diagnosis.profile import WELL_USED
from condormeter.model.units import ratio
from condormeter.text import Words

_NOTABLE_SHARE, _LEAST_SECONDS = 0.3, 5


class TransferBound(Finding):
    name = "transfer_bound"
    share: float = 0

    @classmethod
    def find(cls, case: Case) -> Self | None:
        sound = case.sound
        share = ratio(sound.transfer_seconds, sound.slot_seconds) or 0
        if share < _NOTABLE_SHARE or sound.transfer_seconds < _LEAST_SECONDS * sound.runs or not case.cores:
            return None
        return cls(case=case, wasted_core_seconds=share * case.allocated_core_seconds(sound), share=share)

    def words(self) -> Words:
        case, sentences = self.case, [f"File transfer took {self.share:.0%} of the time on a slot."]
        if (case.sound.cpu_efficiency or 0) >= WELL_USED:
            sentences.append(f"{case.cores_busy}, so keep {'it' if case.cores == 1 else 'the cores'}.")
        return [*sentences, "Transfer fewer or smaller files, or let each job do more work on them."]
