"""What a batch has saved in a month, by following advice or under the site's policy. Only real runs count."""

from collections.abc import Iterator, Mapping
from copy import copy
from typing import NamedTuple

from condormeter.model.diagnosis.finding import Case, Context, Finding
from condormeter.model.diagnosis.findings.cores import IdleCores
from condormeter.model.diagnosis.findings.gpus import IdleGpus
from condormeter.model.diagnosis.findings.memory import ExcessMemory
from condormeter.model.diagnosis.profile import Ending, Profile, Totals
from condormeter.model.diagnosis.requests import Request
from condormeter.model.units import SECONDS_PER_DAY

CREDIT_SECONDS = 366 * SECONDS_PER_DAY
"""After that, nobody can say that the old request would still be in use."""
_LEAST_OLD_RUNS, _MOST_LONGER, _FEW = 3, 4, 0.1
Amounts = tuple[float, float, float]
"""Core, GPU and byte seconds."""


class Stint(NamedTuple):
    """A batch's runs with one request, up to some time."""

    request: Request
    profile: Profile

    def joined(self, other: "Stint") -> "Stint":
        request = copy(self.request)
        request.join(other.request)
        return Stint(request, Profile.joined(request.cores, request.gpus, [self.profile, other.profile], []))

    def advice(self, context: Context) -> list[Finding]:
        case = Case(self.profile, context)
        found = (kind.find(case) for kind in (IdleCores, IdleGpus, ExcessMemory))
        return [finding for finding in found if finding and (finding.submit_lines or type(finding) is IdleGpus)]


class Change(NamedTuple):
    """A lower request that has replaced one which the diagnosis found too high."""

    old: Stint
    new: Request
    advice: list[Finding]

    def saved(self, ending: Ending, totals: Totals) -> Amounts:
        """Only a run that has completed earns anything."""
        old, new, before = self.old.request, self.new, self.old.profile.only(Ending.COMPLETED)
        if ending != Ending.COMPLETED:
            cores, gpus, memory = (self.lost_share(ending, totals) * amount for amount in lost(new, totals))
            return cores, gpus, memory
        # Runs that take much longer are other work. If the cut is below the need, it may be why they take longer.
        is_too_few = new.cores < before.needed_cores or 0 < new.gpus < before.needed_gpus
        most_seconds = (1 if is_too_few else _MOST_LONGER) * totals.timed_runs * before.wall_seconds / before.timed_runs
        seconds, advised = min(totals.wall_seconds, most_seconds), {type(finding) for finding in self.advice}

        def saving(kind: type[Finding], old_size: float, new_size: float) -> float:
            if new_size >= old_size:  # What was raised counts against the rest.
                return (old_size - new_size) * totals.wall_seconds
            used_seconds = totals.wall_seconds if is_too_few else seconds
            return old_size * seconds - new_size * used_seconds if kind in advised else 0

        memory = (
            saving(ExcessMemory, old.memory_bytes, new.memory_bytes) if old.memory_bytes and new.memory_bytes else 0
        )
        return saving(IdleCores, old.cores, new.cores), saving(IdleGpus, old.gpus, new.gpus), memory

    def lost_share(self, ending: Ending, totals: Totals) -> float:
        """Return the share of these runs that a smaller request for memory has cost."""
        if self.new.memory_bytes >= self.old.request.memory_bytes:
            return 0
        return 1 if ending == Ending.OUT_OF_MEMORY else min(1, totals.cut_off_runs / (totals.runs or 1))


def lost(request: Request, totals: Totals) -> Amounts:
    return -request.cores * totals.wall_seconds, -request.gpus * totals.wall_seconds, -totals.memory_byte_seconds


def saved_by_policy(request: Request, ending: Ending, totals: Totals) -> Amounts:
    freed = totals.freed_memory_byte_seconds if ending == Ending.COMPLETED else 0
    return lost(request, totals) if ending == Ending.OUTGREW_SIZE else (0, 0, freed)


def changes(
    stints: Mapping[object, Stint], runs: Mapping[object, float], time: int, context: Context
) -> Iterator[tuple[object, Change]]:
    """Yield each request that follows advice. The earliest advised one is the measure. `runs` are the month's."""
    ordered = sorted(stints.items(), key=lambda item: item[1].request.first_ready_time)
    for place, (key, (new, _)) in enumerate(ordered):
        earlier = [item for item in ordered[:place] if item[1].request.last_ready_time > time - CREDIT_SECONDS]
        if key not in runs or new.is_one_of_many(old.request for _, old in earlier):
            continue
        for old_key, old in earlier:
            if _has_replaced(old, new, runs.get(old_key, 0) / (runs[key] or 1)) and (
                advice := [finding for finding in old.advice(context) if _is_followed(finding, old.request, new)]
            ):
                yield key, Change(old, new, advice)
                break


def _has_replaced(stint: Stint, new: Request, old_share: float) -> bool:
    """A straggler of an old cluster, or a few jobs with the old request, do not undo a change."""
    old = stint.request
    is_over = old.last_ready_time < new.first_ready_time or old.last_cluster < new.last_cluster or old_share <= _FEW
    return new.answers(old) and is_over and round(stint.profile.only(Ending.COMPLETED).timed_runs) >= _LEAST_OLD_RUNS


def _is_followed(finding: Finding, old: Request, new: Request) -> bool:
    name = {IdleCores: "cores", IdleGpus: "gpus"}.get(type(finding), "memory_bytes")
    return bool(getattr(new, name) < getattr(old, name) and (name == "gpus" or getattr(new, name)))
