"""GPUs that were allocated and not used."""

from typing import Self

from condormeter.model.diagnosis.finding import Case, Finding, Saving
from condormeter.model.diagnosis.profile import WELL_USED_GPU
from condormeter.model.diagnosis.requests import Request
from condormeter.model.units import GIB
from condormeter.text import Words

_UNUSED_GPU = 0.3
_SMALL_GPU_BYTES = 16 * GIB


class IdleGpus(Finding):
    name = "idle_gpus"

    @classmethod
    def find(cls, case: Case) -> Self | None:
        if not case.gpus or case.hangs or not case.is_settled:
            return None
        if (efficiency := case.sound.gpu_efficiency) is None or efficiency >= WELL_USED_GPU:
            return None
        idle_seconds = case.sound.measured_gpu_seconds * (1 - efficiency)
        # The means do not tell one busy GPU from several that are partly busy, nor how much memory each has in use.
        fits_one = (
            case.total.needed_gpus == 1 < case.gpus and case.total.gpu_memory_bytes * case.gpus <= _SMALL_GPU_BYTES
        )
        return cls(
            case=case,
            wasted_core_seconds=idle_seconds * case.scarcity.cores_per_gpu,
            suggested_gpus=1 if fits_one else None,
        )

    def words(self) -> Words:
        case, needed, sentences = self.case, self.case.total.needed_gpus, [f"{self.case.gpus_busy}."]
        if self.suggested_gpus:
            sentences.append(f"Set request_gpus = {needed}, unless the job needs the memory of more.")
        elif needed < case.gpus:
            sentences.append("Check that the program uses them all. Fewer may do, if they have enough memory.")
        if (case.sound.gpu_efficiency or 0) * case.gpus < _UNUSED_GPU:
            sentences.append("Check that the program uses a GPU at all, and that it gets its data fast enough.")
        elif needed >= case.gpus:
            sentences.append("Check that the program gets its data fast enough.")
        return sentences

    def evidence(self) -> Words:
        return f"{self.case.gpus_busy}."

    def is_mended_by(self, request: Request) -> bool:
        return request.gpus < self.case.gpus and request.gpus <= max(1, self.case.total.needed_gpus)

    @property
    def saving(self) -> Saving:
        return Saving((self.case.gpus - (self.suggested_gpus or self.case.gpus)) * self.case.total.wall_seconds, "GPU")
