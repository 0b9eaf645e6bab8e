"""Test an idle job against a pool's slots, both ways, and against each machine as if it were empty."""

import re
import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import classad2

from condormeter.model.matching import Clause, Match
from condormeter.model.runs.evidence import LAST_TIME, JobStatus, Universe
from condormeter.model.units import KIB, MIB
from condormeter.sources.ad_values import amount, evaluate, text
from condormeter.text import size

_TOKENS = re.compile(r'"(?:[^"\\]|\\.)*"|&&|\|\||\?|[()\[\]{}]')
_NAMES = re.compile(r'"(?:[^"\\]|\\.)*"|(?:(TARGET|MY)\.)?([A-Za-z_]\w*)(?![\w(])', re.IGNORECASE)
_PASSING = re.compile(r"(?i)KeyboardIdle|ConsoleIdle|LoadAvg|Clock(Min|Day)|time\(\)|CurrentTime|\b(State|Activity)\b")
_REALS = re.compile(r'"(?:[^"\\]|\\.)*"|\b(\d\.\d{15}E[+-]\d+)')
_UNITS = {"memory": MIB, "requestmemory": MIB, "disk": KIB, "requestdisk": KIB}
_MOST_CLAUSES, _MOST_SHOWN_VALUES, _MOST_CHARACTERS = 100, 3, 2000
_MOST_NESTING, REJECTION_SECONDS = 5, 3600
_DEFERRAL = re.compile(r"(?i)\bDeferralTime\b")
_CLOCK = re.compile(r"(?i)\btime\(\)|\b(CurrentTime|ServerTime)\b")
_parsed = lru_cache(maxsize=1000)(classad2.ExprTree)
_WITHOUT_SLOTS = (Universe.SCHEDULER, Universe.LOCAL, Universe.GRID)


def awaits_a_slot(job: classad2.ClassAd) -> bool:
    return _value("JobStatus", job) == JobStatus.IDLE and _value("JobUniverse", job) not in _WITHOUT_SLOTS


class _Slot:
    """A slot that jobs are matched to, with what is the same for every job."""

    def __init__(self, ad: classad2.ClassAd) -> None:
        self.ad, self.whole = ad, _emptied(ad)
        self.machine = _value("Machine", ad) or id(ad)
        self.policy = list(_policy_clauses(self.whole, "Requirements" if "Requirements" in ad else "Start"))
        self.totals, self.left = (
            {name: amount(_value(name, own)) for name in _resources(ad)} for own in (self.whole, ad)
        )
        self.is_closed = True in (_value("Offline", ad), _value("Draining", ad)) or _value("State", ad) in (
            "Owner",
            "Drained",
        )
        self.is_free = _value("State", ad) in ("Unclaimed", "Backfill", None)

    def shortages(self, job: classad2.ClassAd, *, now: bool = False) -> list[str]:
        return [
            name
            for name, offered in (self.left if now else self.totals).items()
            if offered is not None and (amount(_value(f"Request{name}", job, self.whole)) or 0) > offered
        ]

    def nodes(self, job: classad2.ClassAd, *, now: bool = False) -> float:
        """Count how many of a parallel job's nodes it has room for."""
        offers = (self.left if now else self.totals).items() if self.whole is not self.ad else ()
        asked = ((offered, amount(_value(f"Request{name}", job, self.whole))) for name, offered in offers)
        return min((offered // request for offered, request in asked if offered is not None and request), default=1)

    def takes_now(self, job: classad2.ClassAd) -> bool:
        return self.is_free and all(_holds(_parsed(clause), self.ad, job) for _, clause in self.policy)

    def refusals(self, job: classad2.ClassAd) -> list[tuple[str, bool]]:
        """Return the clauses of its policy that are false, now and when it is empty, each with whether that will last.

        One that looks at no job, or at the clock, the keyboard or a flag of the node's, refuses it only for now.
        """
        found = []
        for source, clause in self.policy:
            if not _holds(tree := _parsed(clause), self.whole, job) and not _holds(tree, self.ad, job):
                names, own_names = self.whole.externalRefs(tree), self.whole.internalRefs(tree)
                is_about_jobs = any(name.upper().startswith("TARGET") or name in job for name in names)
                has_flag_down = any(self.whole.get(name) is False for name in own_names)
                is_passing = has_flag_down or _PASSING.search(" ".join([clause, *own_names]))
                found.append((f"{source} = {_shown(clause)}", is_about_jobs and not is_passing))
        return found


class Slots:
    def __init__(self, ads: Iterable[classad2.ClassAd]) -> None:
        parents = (ad for ad in ads if _value("DynamicSlot", ad) is not True and _value("SlotType", ad) != "Dynamic")
        self.slots = list(map(_Slot, parents))

    def match(self, job: classad2.ClassAd, *, with_clauses: bool = True) -> Match | None:
        """Test a job. Return None if its ad lacks its Requirements, as after a projection."""
        if "Requirements" not in job:
            return None
        match, slots = _what_the_ad_says(job, _machines(self.slots)), self.slots
        if _value("JobUniverse", job) == Universe.PARALLEL and slots:
            scheduler = text(_value("Scheduler", job))
            dedicated = ((slot, _value("DedicatedScheduler", slot.ad)) for slot in slots)
            if not (slots := [slot for slot, name in dedicated if name and scheduler in (None, name)]):
                match.dedicated_scheduler = scheduler or "DedicatedScheduler@SCHEDD"
                return match
        # The clause for a deferred start is false on every machine until then.
        texts = [clause for clause in _clauses(str(job.lookup("Requirements"))) if not _DEFERRAL.search(clause)]
        for clause in [clause for clause in texts if _CLOCK.search(clause)]:
            if slots and not any(_holds(_parsed(clause), job, slot.whole) for slot in slots):
                match.clock_clause = _shown(clause)
                texts.remove(clause)
        requirements = classad2.ExprTree(" && ".join(f"({clause})" for clause in texts) or "true")
        suitable = [slot for slot in slots if _holds(requirements, job, slot.whole)]
        large = {slot: slot.refusals(job) for slot in suitable if not slot.shortages(job)}
        willing = [slot for slot, refusals in large.items() if not any(is_for_good for _, is_for_good in refusals)]
        open_now = [slot for slot in willing if not large[slot] and not slot.is_closed]
        free = [slot for slot in open_now if not slot.shortages(job, now=True) and slot.takes_now(job)]
        nodes = amount(_value("MinHosts", job)) if _value("JobUniverse", job) == Universe.PARALLEL else None
        if nodes and willing and (room := sum(slot.nodes(job) for slot in willing)) < nodes:
            match.suitable = _machines(suitable)
            match.shortage = f"It has machine_count = {nodes:g}, and the machines that suit it have room for {room:g}."
            return match
        if nodes and sum(slot.nodes(job, now=True) for slot in free) < nodes:
            free = []
        match.suitable, match.large_enough, match.willing = map(_machines, (suitable, large, willing))
        match.open_now = _machines(open_now)
        match.with_room = _machines(slot for slot in free if _holds(requirements, job, slot.ad))
        if not open_now:
            refusals = (own for slot in willing or large for own in large[slot])
            match.start_policy = next(
                (clause for clause, is_for_good in refusals if is_for_good != bool(willing)), None
            )
        if suitable and not large:
            match.shortage = _describe_shortage(job, suitable)
        if with_clauses or not suitable:
            match.clauses = list(_test_clauses(texts[:_MOST_CLAUSES], job, slots))
        return match


def _what_the_ad_says(job: classad2.ClassAd, machines: int) -> Match:
    def time_of(name: str) -> int:
        return int(amount(_value(name, job)) or 0)

    now, match = time_of("ServerTime") or time.time(), Match(machines, [])
    match.submitter = (text(_value("AccountingGroup", job)) or text(_value("Owner", job)) or "").lower()
    if not 0 < time_of("LastRejMatchTime") < max(time_of("LastMatchTime"), now - REJECTION_SECONDS):
        match.rejection = text(_value("LastRejMatchReason", job))
    start_time = time_of("DeferralTime")
    is_cron = any(f"Cron{unit}" in job for unit in ("Minute", "Hour", "DayOfMonth", "Month", "DayOfWeek"))
    if start_time - time_of("DeferralPrepTime") > now or (is_cron and not start_time):
        match.deferred_until_time = min(start_time, LAST_TIME)
    if time_of("JobCoolDownExpiration") > now:
        match.cool_down_until_time = min(time_of("JobCoolDownExpiration"), LAST_TIME)
    return match


def _machines(slots: Iterable[_Slot]) -> int:
    return len({slot.machine for slot in slots})


def _test_clauses(texts: list[str], job: classad2.ClassAd, slots: list[_Slot]) -> Iterator[Clause]:
    met = [{slot for slot in slots if _holds(_parsed(clause), job, slot.whole)} for clause in texts]
    for place, clause in enumerate(texts):
        others = set(slots).intersection(*met[:place], *met[place + 1 :])
        among = [slot.whole for slot in slots if slot in others or not met[place]]
        described = _describe(clause, job, among) if not others & met[place] else ()
        yield Clause(_shown(clause), _machines(met[place]), _machines(others), *described)


def _policy_clauses(slot: classad2.ClassAd, name: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yield the clauses of a slot's attribute, each with the attribute that has it. A bare name is looked up."""
    for clause in _clauses(str(slot.lookup(name))) if name in slot else ():
        inner = clause.removeprefix("MY.")
        if inner.lower() == "withinresourcelimits":  # `shortages` tells more.
            continue
        if inner.isidentifier() and inner in slot and depth < _MOST_NESTING:
            yield from _policy_clauses(slot, inner, depth + 1)
        elif clause.lower() != "true":
            yield ("START" if name.lower() == "start" else name), {"True": "true", "False": "false"}.get(clause, clause)


def _shown(clause: str) -> str:
    """A part of an expression can say the opposite of the whole, so one that is too long is marked as a part."""
    clause = _REALS.sub(lambda found: str(float(found[1])) if found[1] else found[0], clause)
    if len(clause) <= _MOST_CHARACTERS:
        return clause
    return f"a clause of {len(clause):,} characters that begins “{clause[:100].rpartition(' ')[0]} …”"


def _value(name: str, ad: classad2.ClassAd, target: classad2.ClassAd | None = None) -> Any:
    return evaluate(ad, _parsed(name), target) if name in ad else None


def _holds(expression: classad2.ExprTree, ad: classad2.ClassAd, target: classad2.ClassAd) -> bool:
    value = evaluate(ad, expression, target)
    return type(value) in (bool, int, float) and bool(value)


def _resources(slot: classad2.ClassAd) -> list[str]:
    return [
        name
        for name in re.findall(r"\w+", str(_value("MachineResources", slot) or "Cpus Memory Disk GPUs"))
        if name != "Swap"
    ]


def _emptied(slot: classad2.ClassAd) -> classad2.ClassAd:
    """Return a partitionable slot as if it were empty. It advertises only what its jobs have left."""
    if _value("PartitionableSlot", slot) is not True:
        return slot
    whole = classad2.ClassAd(repr(slot))
    for name in _resources(slot):
        if (total := amount(_value(f"TotalSlot{name}", slot)) or amount(_value(f"Total{name}", slot))) is not None:
            whole[name] = round(total)
        if devices := [
            key
            for key in slot
            if key.lower().startswith(f"{name.lower()}_") and isinstance(slot.get(key), classad2.ClassAd)
        ]:
            whole[f"Available{name}"] = classad2.ExprTree(f"{{{', '.join(devices)}}}")
    return whole


def _describe_shortage(job: classad2.ClassAd, slots: list[_Slot]) -> str | None:
    for name in sorted(set.intersection(*(set(slot.shortages(job)) for slot in slots))):
        asked, offered = _describe(f"Request{name} <= TARGET.{name}", job, [slot.whole for slot in slots])
        return f"No machine that suits it is large enough: it has {asked}, and {offered}."
    return None


def _describe_gpus(job: classad2.ClassAd, slots: list[classad2.ClassAd]) -> tuple[str, str]:
    """RequireGPUs is tested against each GPU's own ad, which is nested in the slot's."""
    clause = str(job.lookup("RequireGPUs"))
    gpus = [
        own
        for slot in slots
        for name in slot
        if name.lower().startswith("gpus_") and isinstance(own := slot.get(name), classad2.ClassAd)
    ]
    # Newer releases name the job's own attributes in it, such as GPUsMinCapability.
    asked, offered = _describe(clause, job, gpus) if gpus else (None, "no machine describes a GPU")
    requested = _value("RequestGPUs", job)
    own = ", ".join(filter(None, (f"RequireGPUs = {_shown(clause)}", asked, f"RequestGPUs = {requested}")))
    return own, offered or "no machine has enough such GPUs"


def _clauses(expression: str) -> Iterator[str]:
    """Cut an expression's text at each && outside all brackets, since an ExprTree cannot be walked."""
    expression, depth, cuts, first_close = expression.strip(), 0, [], None
    for token in _TOKENS.finditer(expression):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth == 0 and token[0] == ")" and first_close is None:
            first_close = token.end()
        elif depth == 0 and token[0] == "&&":
            cuts.append(token.span())
        elif depth == 0 and token[0] in ("||", "?") and expression[token.start() - 1 : token.end() + 1] != "=?=":
            yield expression  # These bind less tightly than &&.
            return
    if cuts:
        for first, stop in zip([0, *(end for _, end in cuts)], [*(start for start, _ in cuts), None], strict=True):
            yield from _clauses(expression[first:stop])
    elif expression.startswith("(") and first_close == len(expression):
        yield from _clauses(expression[1:-1])
    else:
        yield expression


def _describe(clause: str, job: classad2.ClassAd, slots: list[classad2.ClassAd]) -> tuple[str | None, str | None]:
    """Return the job's values in a clause, and the machines'."""
    if (
        "countmatches" in clause.lower()
        and "requiregpus" in clause.lower()
        and "RequireGPUs" in job
        and slots
        and "Cpus" in slots[0]
    ):
        return _describe_gpus(job, slots)
    asked, offered = {}, {}
    for scope, name in _NAMES.findall(clause):
        if not name or name.lower() in ("true", "false", "undefined", "error", "is", "isnt"):
            continue
        if scope.upper() == "MY" or (not scope and name in job):
            if (value := _value(name, job, next(iter(slots), None))) is not None:
                asked[name] = f"{name} = {_spelt(name, value)}"
            continue
        values = {value for slot in slots if (value := _value(name, slot)) is not None}
        if values and all(type(value) in (int, float) for value in values):
            offered[name] = f"the most {name} on offer is {_spelt(name, max(values))}"
        elif values:
            listed = sorted(_spelt(name, value) for value in values)
            others = " and others" if listed[_MOST_SHOWN_VALUES:] else ""
            offered[name] = f"machines have {name} = {' or '.join(listed[:_MOST_SHOWN_VALUES])}{others}"
        elif not any(name in slot for slot in slots):
            offered[name] = f"no machine has {name}"
    return ", ".join(asked.values()) or None, ", ".join(offered.values()) or None


def _spelt(name: str, value: Any) -> str:
    if isinstance(value, str | bool):
        return f'"{value[:60]}"' if isinstance(value, str) else str(value).lower()
    unit = _UNITS.get(name.lower())
    return f"{value:.10g}" + (f" ({size(value * unit)})" if unit and amount(value) else "")
