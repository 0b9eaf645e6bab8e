"""Cores that were allocated and not used, or used and not allocated."""

from typing import Self

from condormeter.model.diagnosis.finding import JUDGED_SECONDS, SHORT_SECONDS, SOUND_ENDINGS, Case, Finding, Saving
from condormeter.model.diagnosis.profile import WELL_USED, ending_of
from condormeter.model.diagnosis.requests import Request
from condormeter.model.facts import OVERUSE_RATIO
from condormeter.text import Words

_NOTABLE_QUIET_SHARE = 0.3


class IdlePhase(Finding):
    """Runs that are busy for a while, and nearly idle for long."""

    name = "idle_phase"

    @classmethod
    def find(cls, case: Case) -> Self | None:
        sound = case.sound
        if case.gpus or case.hangs or not case.is_settled or (sound.cpu_efficiency or 1) >= WELL_USED:
            return None
        quiet_core_seconds = sound.quiet_seconds * case.cores
        is_notable = quiet_core_seconds >= _NOTABLE_QUIET_SHARE * sound.executing_core_seconds
        return cls(case=case, wasted_core_seconds=quiet_core_seconds) if is_notable else None

    def words(self) -> Words:
        sound = self.case.sound
        share = min(1, self.wasted_core_seconds / sound.executing_core_seconds)
        return [
            f"At its busiest, a run kept {sound.peak_used_cores:.1f} cores busy. "
            f"For at least {share:.0%} of the time it used "
            "less than a fifth of that.",
            (
                "Find out what it does then: if it waits, end the wait, and if it is another step, "
                "make that a job of its own."
            ),
        ]


def _is_idle_only_on_slow_hosts(case: Case) -> bool:
    slowed = [run for run, _ in case.slowed if run.measured_core_seconds and ending_of(run) in SOUND_ENDINGS]
    cpu_seconds = case.sound.cpu_seconds - sum(run.cpu_seconds or 0 for run in slowed)
    core_seconds = sum(run.executing_core_seconds or run.measured_core_seconds or 0 for run in slowed)
    return bool(slowed) and cpu_seconds >= WELL_USED * (case.sound.executing_core_seconds - core_seconds) - 1


class IdleCores(Finding):
    name = "idle_cores"

    @classmethod
    def find(cls, case: Case) -> Self | None:
        sound, needed = case.sound, case.total.needed_cores
        # Cores feed a GPU in bursts. With fewer, the scarcer thing would wait.
        if case.gpus or case.hangs or not case.is_settled or sound.run_seconds < JUDGED_SECONDS:
            return None
        if (efficiency := sound.cpu_efficiency) is None or efficiency >= WELL_USED:
            return None
        finding = cls(case=case, wasted_core_seconds=sound.executing_core_seconds - sound.cpu_seconds)
        # A parallel job's request is for each node, and one node may do all the work.
        most = case.total.requested_cores if case.total.is_parallel else case.cores
        if needed < most and not (finding._has_too_large_slots or finding._is_too_early):
            finding.suggested_cores = needed
        elif IdlePhase.find(case) or _is_idle_only_on_slow_hosts(case):
            return None
        # A short run spends much of its time on starting up, so only spare cores are worth a word.
        measured_seconds = sound.executing_core_seconds / (sound.measured_runs * case.cores)
        return finding if finding.suggested_cores or measured_seconds >= SHORT_SECONDS else None

    @property
    def _has_too_large_slots(self) -> bool:
        total = self.case.total
        return 0 < total.requested_cores < self.case.cores and total.needed_cores >= total.requested_cores

    @property
    def _is_too_early(self) -> bool:
        return 2 * self.case.sound.measured_runs < self.case.sound.runs - 1

    def words(self) -> Words:
        case, needed = self.case, self.case.total.needed_cores
        if self.suggested_cores:
            advice = f"Set request_cpus = {needed}, unless the job has parallel phases that need more."
            if (whole := case.context.history.whole) and whole.needed_cores > needed:
                advice += f" Other jobs like it need {whole.needed_cores}, so keep that many for them."
        elif case.total.is_parallel:
            advice = "It is a parallel job: check that its program uses all its nodes, or lower machine_count."
        elif self._has_too_large_slots:
            advice = f"The request was for {case.total.requested_cores:g}, so it is the slot that was too large."
        elif needed < case.cores:
            advice = "Most runs have no CPU sample, so it is too early to change the request."
        elif (case.sound.cpu_efficiency or 0) * case.cores < needed - 1:
            is_at_times = case.total.peak_used_cores > needed - 1
            advice = "It needs them all at times." if is_at_times else "Some runs need them all."
            advice += " Only the other work could do with fewer."
        else:
            advice = "Fewer cores would not help. Look for waits on disks or the network."
        return [self.evidence(), advice]

    def evidence(self) -> Words:
        return f"{self.case.cores_busy}."

    def is_mended_by(self, request: Request) -> bool:
        used_cores = (self.case.sound.cpu_efficiency or 0) * self.case.cores
        most_cores = max(self.case.total.needed_cores, used_cores / WELL_USED)
        return request.cores < self.case.cores and request.cores <= most_cores

    @property
    def saving(self) -> Saving:
        return Saving(
            (self.case.cores - (self.suggested_cores or self.case.cores)) * self.case.total.wall_seconds, "core"
        )


class Overuse(Finding):
    name = "overuse"

    @classmethod
    def find(cls, case: Case) -> Self | None:
        sound, needed = case.sound, case.total.needed_cores
        if sound.run_seconds < JUDGED_SECONDS or (sound.cpu_efficiency or 0) <= OVERUSE_RATIO or needed <= case.cores:
            return None
        excess_seconds = sound.cpu_seconds - sound.executing_core_seconds
        return cls(case=case, wasted_core_seconds=excess_seconds, suggested_cores=None if sound.is_parallel else needed)

    def words(self) -> Words:
        more = f"Set request_cpus = {self.suggested_cores}" if self.suggested_cores else "Ask for more on each node"
        return [self.evidence(), f"That slows other jobs. {more}, or limit the threads."]

    def evidence(self) -> Words:
        cores = self.case.cores
        return f"{(self.case.sound.cpu_efficiency or 0) * cores:.1f} cores were busy, with only {cores:g} allocated."

    def is_mended_by(self, request: Request) -> bool:
        return OVERUSE_RATIO * request.cores >= (self.case.sound.cpu_efficiency or 0) * self.case.cores

    @property
    def saving(self) -> Saving:
        return Saving(self.wasted_core_seconds, "core", "would have spared other jobs")
