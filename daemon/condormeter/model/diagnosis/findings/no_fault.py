"""What a diagnosis says when it has found nothing else. The first of these that applies is given."""

from typing import Self

from condormeter.model.diagnosis.finding import SHORT_SECONDS, Case, Finding
from condormeter.model.diagnosis.profile import WELL_USED
from condormeter.text import Hint, Words, duration


class Dagman(Finding):
    name, is_last_resort, is_fault = "dagman", True, False

    @classmethod
    def find(cls, case: Case) -> Self | None:
        return cls(case=case) if case.job and case.job.universe == "scheduler" else None

    def words(self) -> Words:
        cluster = self.case.job.cluster if self.case.job else "ID"
        return [
            "It runs on the access point, as DAGMan does, and takes no slot.",
            Hint(
                f"If it runs a DAG, `condormeter report dag {cluster}` tells where the time of that went.",
                f"If it runs a DAG, search for {cluster} to see where the time of that went.",
            ),
        ]


class TooShort(Finding):
    name, is_last_resort = "too_short", True

    @classmethod
    def find(cls, case: Case) -> Self | None:
        is_short = (
            case.completed.timed_runs and case.sound.run_seconds < SHORT_SECONDS and case.sound.gpu_efficiency is None
        )
        return cls(case=case) if is_short else None

    def words(self) -> Words:
        return [
            f"A run executes for {duration(self.case.sound.run_seconds)}, which is too short to judge its use.",
            "If there are many such jobs, let each do the work of several: starting them takes time too.",
        ]

    @property
    def weight(self) -> float:
        return self.case.allocated_core_seconds(self.case.total)


class NoEvidence(Finding):
    name, is_last_resort, is_fault = "no_evidence", True, False

    @classmethod
    def find(cls, case: Case) -> Self | None:
        if (efficiency := _efficiency(case)) is None:
            return cls(case=case)
        may_be_setting_up = not case.is_settled and (efficiency < WELL_USED or case.sound.run_seconds < SHORT_SECONDS)
        return cls(case=case) if may_be_setting_up else None

    def words(self) -> Words:
        if self.case.sound.is_incomplete:
            return "These runs were recorded without their set-up and transfers, so their use is not judged."
        if _efficiency(self.case) is None:
            return f"HTCondor has no {'GPU' if self.case.gpus else 'CPU'} usage to judge by, so there is no advice."
        return f"{_busy(self.case)}. The job may still be setting up, so there is no advice yet."


class Efficient(Finding):
    name, is_last_resort, is_fault = "efficient", True, False

    @classmethod
    def find(cls, case: Case) -> Self:
        return cls(case=case)

    def words(self) -> Words:
        case, sentences = self.case, [f"{_busy(self.case)}."]
        if case.gpus and case.cores > 1 and (case.sound.cpu_efficiency or 1) < WELL_USED:
            sentences.append("The cores are partly idle, but they keep the GPU fed.")
        return [*sentences, "There is nothing to change in the request."]


def _efficiency(case: Case) -> float | None:
    return case.sound.gpu_efficiency if case.gpus else case.sound.cpu_efficiency


def _busy(case: Case) -> str:
    return case.gpus_busy if case.gpus else case.cores_busy
