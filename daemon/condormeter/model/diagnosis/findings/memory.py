"""Memory that was asked for and not used."""

from collections.abc import Sequence
from typing import Self

from condormeter.model.diagnosis.finding import JUDGED_SECONDS, Case, Finding, Saving
from condormeter.model.diagnosis.profile import Ending, Profile, Scarcity
from condormeter.model.diagnosis.requests import Request, submit_size
from condormeter.model.sizing.method import OUT_OF_ROOM_SHARE, Peak, best_size, bytes_to_request
from condormeter.model.units import GIB
from condormeter.text import Words, size

_SAMPLED_SECONDS = 300
_LEAST_EXCESS_BYTES = 2 * GIB


_LEAST_PEAKS = 20
_WORTH_A_RETRY = 0.6
"""With second tries and all, the runs must tie up less than this share of what one size for all would."""


def has_uneven_peaks(profile: Profile) -> bool:
    """Tell whether a few runs may need much more memory than the rest. Only then are single peaks worth reading."""
    completed = profile.only(Ending.COMPLETED)
    is_large = completed.runs >= _LEAST_PEAKS and completed.memory_bytes > _LEAST_EXCESS_BYTES
    return is_large and 0 < 2 * completed.mean_peak_bytes < completed.memory_bytes


class ExcessMemory(Finding):
    name = "excess_memory"
    asked_bytes: int
    needed_byte_seconds: float = 0

    @classmethod
    def find(cls, case: Case) -> Self | None:
        # Only a run that has completed shows its peak.
        total, completed, request = case.total, case.completed, case.context.history.new_request
        if not case.cores or not case.has_shown_its_end or case.sound.run_seconds < JUDGED_SECONDS:
            return None
        if 2 * total.sized_runs > total.runs:  # The site's policy has lowered the request already.
            return None
        is_known = completed.measured_memory_byte_seconds >= 0.9 * completed.memory_byte_seconds > 0
        may_have_run_out = (
            Ending.OUT_OF_MEMORY in case.profile.by_ending or total.cut_off_runs > OUT_OF_ROOM_SHARE * total.runs
        )
        if not is_known or may_have_run_out or completed.run_seconds < _SAMPLED_SECONDS:
            return None
        asked_bytes = completed.requested_memory_bytes
        # A lower request may still be too high. If it is not, the finding is about the earlier one, and is mended.
        is_lowered = request and (request.cores, request.gpus) == (case.cores, case.gpus) and request.memory_bytes
        lowered = cls._of(case, min(asked_bytes, request.memory_bytes)) if request and is_lowered else None
        return lowered or cls._of(case, asked_bytes)

    @classmethod
    def _of(cls, case: Case, asked_bytes: int) -> Self | None:
        completed, history = case.completed, case.context.history
        share_bytes = Scarcity().memory_share_bytes(case.cores, case.gpus)
        finding, wanted = cls(case=case, asked_bytes=asked_bytes), bytes_to_request(case.total.memory_bytes)
        mean_bytes: float = max(wanted, share_bytes)
        if history.whole and history.whole.memory_bytes > wanted:  # Its submit file serves the others too.
            finding.suggested_retry_memory_bytes = min(asked_bytes, bytes_to_request(history.whole.memory_bytes))
        elif tries := _two_tries(history.memory_peaks, min(asked_bytes, wanted), share_bytes):
            finding.suggested_retry_memory_bytes, (wanted, mean_bytes) = min(asked_bytes, wanted), tries
        if asked_bytes <= share_bytes or asked_bytes < max(2 * wanted, wanted + _LEAST_EXCESS_BYTES):
            return None
        excess = completed.memory_byte_seconds - completed.wall_seconds * mean_bytes
        finding.suggested_memory_bytes, finding.wasted_core_seconds = (
            wanted,
            max(0, excess) / case.scarcity.bytes_per_core,
        )
        finding.needed_byte_seconds = (mean_bytes if history.memory_peaks else wanted) * case.total.wall_seconds
        return finding

    def evidence(self) -> Words:
        return (
            f"Of {size(self.asked_bytes)} of memory asked for, at most {size(self.case.total.memory_bytes)} was used."
        )

    def words(self) -> Words:
        history, lines = self.case.context.history, self.submit_lines
        if not (retry_bytes := self.suggested_retry_memory_bytes):
            return [self.evidence(), f"Set {lines[0]}."]
        if history.whole and history.whole.memory_bytes > self.case.total.memory_bytes:
            others = f"Other jobs like it used up to {size(history.whole.memory_bytes)}."
        else:
            fitting = [peak for peak, _ in history.memory_peaks if peak <= (self.suggested_memory_bytes or 0)]
            others = f"But {len(fitting):,} of {len(history.memory_peaks):,} runs used at most {size(max(fitting))}."
        newer = (
            f"From HTCondor 25.2.1, retry_request_memory = {submit_size(retry_bytes)} does that beside the "
            f"small request."
        )
        return [
            self.evidence(),
            f"{others} Set {lines[0]} and {lines[1]}.",
            "Then a job that outgrows the small size runs again with the large one, if the nodes stop it at its limit.",
            None if history.version else newer,
        ]

    def is_mended_by(self, request: Request) -> bool:
        return 0 < request.memory_bytes < self.asked_bytes and request.has_room_for(self.case.total.memory_bytes)

    @property
    def saving(self) -> Saving:
        return Saving(
            (self.case.total.memory_byte_seconds - self.needed_byte_seconds) / GIB, "GiB", of_what=" of memory"
        )


def _two_tries(peaks: Sequence[tuple[int, float]], second_bytes: int, share_bytes: float) -> tuple[int, float] | None:
    """Return a size that nearly all runs fit, and the mean size that they would tie up. None if that saves little."""
    best = best_size([Peak(*peak) for peak in reversed(peaks)], second_bytes, share_bytes)
    if len(peaks) < _LEAST_PEAKS or best is None:
        return None
    # A submit file is not renewed as the site's policy is, so it gets more room.
    first_bytes = bytes_to_request(max(peak_bytes for peak_bytes, _ in peaks if peak_bytes <= best.size_bytes))
    # At worst, a run outgrows its first size just before its end.
    retried_seconds = sum(seconds for peak_bytes, seconds in peaks if peak_bytes > first_bytes)
    retried_share = retried_seconds / (sum(seconds for _, seconds in peaks) or 1)
    mean_bytes = max(first_bytes, share_bytes) + retried_share * second_bytes
    return (first_bytes, mean_bytes) if mean_bytes < _WORTH_A_RETRY * second_bytes else None
