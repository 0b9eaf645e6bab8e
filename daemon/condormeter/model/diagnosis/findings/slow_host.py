"""Runs on a host that was slow at the time."""

from typing import Self

from condormeter.model.diagnosis.finding import Case, Finding
from condormeter.model.diagnosis.hosts import HostFault
from condormeter.text import Words, counted

_MOST_NAMED_HOSTS = 3


class SlowHost(Finding):
    name = "slow_host"
    faults: dict[str, HostFault]
    runs: int

    @classmethod
    def find(cls, case: Case) -> Self | None:
        if not (slowed := case.slowed):
            return None
        wasted = sum(
            (run.core_seconds or 0) * (1 - 1 / (fault.evidence.relative_run_time or 1)) for run, fault in slowed
        )
        faults = {run.host or "": fault for run, fault in slowed}
        return cls(case=case, wasted_core_seconds=wasted, faults=faults, runs=len(slowed))

    def words(self) -> Words:
        which = "It ran" if self.case.job else f"{counted(self.runs, 'run')} took place"
        named = list(self.faults.items())[:_MOST_NAMED_HOSTS]
        return [
            f"{which} on a slow host.",
            [[f"{host} was slow then.", fault] for host, fault in named],
            "That is the site's to fix, and no fault of the job.",
        ]
