"""A job that the site's policy has started with less than its owner asked for."""

from typing import Self

from condormeter.model.diagnosis.finding import Case, Finding
from condormeter.model.facts import Cause, Record
from condormeter.model.runs.sized import OPT_OUT
from condormeter.text import Words, size


class Sized(Finding):
    name, is_fault = "sized", False
    example: Record

    @classmethod
    def find(cls, case: Case) -> Self | None:
        records = [case.job] if case.job else case.context.runs
        example = next((own for own in records if own.sized_memory_bytes or own.sized_disk_bytes), None)
        return cls(case=case, example=example) if example else None

    @property
    def is_aside(self) -> bool:  # type: ignore[override]
        return self.example.cause != Cause.OUTGREW_SIZE or self.example is not self.case.job

    def words(self) -> Words:
        own, job = self.example, self.case.job
        sizes = (
            ("memory", own.sized_memory_bytes, own.own_memory_bytes),
            ("disk", own.sized_disk_bytes, own.own_disk_bytes),
        )
        given = " and ".join(
            f"{size(sized)} of {name} in place of {size(asked or 0)}" for name, sized, asked in sizes if sized
        )
        lost = sum(run.cause == Cause.OUTGREW_SIZE for run in self.case.context.runs)
        if not lost:
            outcome = "A job that outgrows that runs again with its own request."
        else:
            which = "It" if job else f"Of the jobs, {lost:,}"
            is_held = job and job.cause == Cause.OUTGREW_SIZE
            outcome = (
                f"{which} outgrew that, and {'is to run' if is_held else 'went on to run'} again with your own "
                f"request. "
                "A lost first try is the site's doing, and is not billed."
                + (" The policy releases it within minutes. If it does not, run condor_release." if is_held else "")
            )
        return [
            f"The site started {'it' if job else 'such jobs'} with {given}, which was enough for earlier ones.",
            outcome,
            f"To opt out, put +{OPT_OUT} = false into the submit file.",
        ]
