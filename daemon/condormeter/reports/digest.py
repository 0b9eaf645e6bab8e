"""What a period's digest says to each owner, and to the administrators."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator
from heapq import nlargest
from math import inf
from typing import NamedTuple

from msgspec import Struct, structs

from condormeter.ledger.database import Ledger
from condormeter.ledger.filters import Filter
from condormeter.ledger.profiles import allocations
from condormeter.ledger.rollups.reading import Query
from condormeter.ledger.usage import Failures, failures, sum_usage
from condormeter.model.diagnosis.finding import Context, ranked
from condormeter.model.diagnosis.findings.badput import BadHost, Badput, Removed
from condormeter.model.diagnosis.findings.slow_host import SlowHost
from condormeter.model.diagnosis.profile import Scarcity
from condormeter.model.facts import Cause, Usage
from condormeter.model.runs.causes import Party, typical_message
from condormeter.model.units import SECONDS_PER_HOUR, ratio
from condormeter.reports.diagnoses import context_of, describe_kind, diagnoses
from condormeter.reports.question import Asked
from condormeter.reports.questions.efficiency import Efficiency
from condormeter.reports.questions.hosts import Hosts
from condormeter.reports.report import Order
from condormeter.reports.selection import Selection
from condormeter.settings.sections import Settings
from condormeter.text import counted, iso_time, spell

_MOST_CHANGES, _MOST_LOSSES, _MOST_OWNERS = 3, 3, 10
_SAME_SHARE = 0.02
_MAX_MESSAGE_CHARACTERS = 400


class Change(Struct):
    batch: str
    evidence: str
    submit_lines: list[str]
    saving: str


class Digest(Struct):
    owner: str | None
    """None for the whole pool."""
    period: str
    used: str
    trend: str | None
    losses: list[str]
    changes: list[Change] = []
    lists: dict[str, list[str]] = {}
    link: str | None = None

    @property
    def title(self) -> str:
        return f"{'Your HTCondor jobs' if self.owner else 'The HTCondor pool'}, {self.period}"


class _Waste(NamedTuple):
    wasted_core_seconds: float = 0
    allocated_core_seconds: float = 0

    @property
    def share(self) -> float:
        return self.wasted_core_seconds / (self.allocated_core_seconds or 1)


def digests(ledger: Ledger, selection: Selection, settings: Settings) -> Iterator[Digest]:
    """Yield each owner's digest, if badput or changes come to `digest.min_core_hours`, and then the pool's."""
    ledger.policy = settings.reconciling
    (since_time, until_time), context = selection.period, context_of(ledger, selection)
    scarcity = context.scarcity
    earlier = structs.replace(selection, since_time=max(0, 2 * since_time - until_time), until_time=since_time)
    waste, earlier_waste = _waste(ledger, selection, scarcity), _waste(ledger, earlier, scarcity)
    period = selection.days(since_time, until_time)
    least_seconds, total = settings.digest.min_core_hours * SECONDS_PER_HOUR, Usage()
    edges = {"since": iso_time(since_time), "until": iso_time(until_time)}
    usage = sum_usage(ledger, Query(selection, ["owner"], has_open_runs=True))
    for (_, owner), used in usage.items():
        total.add(used)
        if owner is None:
            continue
        own = structs.replace(selection, owner=owner)
        changes, troubles = _advice(ledger, own, context, least_seconds)
        losses, lost_seconds = _losses(ledger, own, scarcity)
        if changes or troubles or lost_seconds >= least_seconds:
            trend, link = _trend(waste[owner], earlier_waste[owner]), settings.web.link("owner", owner=owner, **edges)
            lists = {"Also worth a look": troubles} if troubles else {}
            yield Digest(owner, period, _used("You", used), trend, losses, changes, lists, link)
    if total.runs or total.core_seconds:
        trend = _trend(
            *(_Waste(*map(sum, zip(*by_batch.values(), strict=True))) for by_batch in (waste, earlier_waste))
        )
        losses, lists = _losses(ledger, selection, scarcity)[0], _for_admins(ledger, selection, settings)
        yield Digest(None, period, _used("The pool", total), trend, losses, [], lists, settings.web.link("", **edges))


def _waste(ledger: Ledger, filter_: Filter, scarcity: Scarcity) -> defaultdict[str | None, _Waste]:
    found: defaultdict[str | None, _Waste] = defaultdict(_Waste)
    for (owner,), parts in allocations(ledger, filter_, ["owner"]).items() if filter_.until_time else ():
        found[owner] = _Waste(
            sum(map(scarcity.wasted_core_seconds, parts)),
            sum(map(scarcity.allocated_core_seconds, parts)),
        )
    return found


def _hours(seconds: float, unit: str) -> str:
    amount = seconds / SECONDS_PER_HOUR
    return f"{amount:,.{0 if amount >= 10 else 1 if amount >= 1 else 2}f} {unit}-hours"


def _used(who: str, usage: Usage) -> str:
    allocated = _hours(usage.core_seconds or 0, "core") + (
        f" and {_hours(usage.gpu_seconds, 'GPU')}" if usage.gpu_seconds else ""
    )
    text = f"{who} used {allocated}" + (f", and {counted(usage.jobs, 'job')} ended." if usage.jobs else ".")
    busy = {
        "cores": ratio(usage.measured_cpu_seconds, usage.measured_core_seconds),
        "GPUs": ratio(usage.used_gpu_seconds, usage.measured_gpu_seconds),
    }
    return text + "".join(f" The {name} were {share:.0%} busy." for name, share in busy.items() if share is not None)


def _trend(now: _Waste, before: _Waste) -> str | None:
    """Compare the shares of waste, since to run fewer jobs is no improvement."""
    if not now.allocated_core_seconds or not (now.wasted_core_seconds or before.wasted_core_seconds):
        return None
    text = f"Of what the jobs were allocated, {now.share:.0%} lay idle."
    if not before.allocated_core_seconds:
        return text
    if abs(now.share - before.share) < _SAME_SHARE:
        return f"{text} That is as in the period before."
    return (
        f"{text} That is {'down' if now.share < before.share else 'up'} from {before.share:.0%} in the period before."
    )


def _losses(ledger: Ledger, filter_: Filter, scarcity: Scarcity) -> tuple[list[str], float]:
    """Describe the badput, and return its time. An owner's own removals and holds are no news."""

    def weight(lost: Failures) -> float:
        return max(lost.core_seconds, lost.gpu_seconds * scarcity.cores_per_gpu)

    chosen = (Cause.REMOVED, Cause.USER_HOLD, Cause.SUBMITTED_ON_HOLD, Cause.CLAIM_REFUSED, Cause.OUTGREW_SIZE)
    causes = [lost for lost in failures(ledger, filter_, ["cause"]) if lost.names[0] not in chosen]
    lines = []
    for lost in nlargest(_MOST_LOSSES, causes, key=lambda lost: (weight(lost), lost.runs)):
        if lost.runs and (typical := lost.typical):
            message = textwrap.shorten(typical_message(typical) or "", _MAX_MESSAGE_CHARACTERS)
            cause = (typical.cause or "").replace("_", " ")
            text = f"{counted(lost.runs, 'run')}, {_hours(lost.core_seconds, 'core')}: {cause}."
            text += f" Job {typical.job_id}, for one: {message.rstrip('.')}." if message else ""
            if lost.costliest.is_on_black_hole:
                text += f" They failed on a black hole, such as {typical.host}: a host that failed nearly every job."
            if filter_.owner and lost.responsible_party is Party.SITE:
                text += " That was no fault of yours" + (
                    ": release them, or submit them again, unless you have." if lost.costliest.is_on_black_hole else "."
                )
            lines.append(text)
    # Jobs that a black hole failed must be submitted again, however little time they took.
    return lines, inf if any(lost.costliest.is_on_black_hole for lost in causes) else sum(map(weight, causes))


def _advice(ledger: Ledger, own: Filter, context: Context, least_seconds: float) -> tuple[list[Change], list[str]]:
    """Return changes to submit files, and weighty findings that no line there would fix."""
    kinds = diagnoses(ledger, own, context)[()]
    kinds_by_finding = {
        finding: found.kind
        for found in kinds
        for finding in found.findings
        if finding.is_fault and finding.weight >= least_seconds
    }
    changes, troubles = [], []
    for finding in ranked(kinds_by_finding):
        batch = describe_kind(kinds_by_finding[finding], [found.kind for found in kinds])
        if finding.submit_lines:
            seconds, unit, verb, of_what = finding.saving
            changes.append(
                Change(batch, spell(finding), finding.submit_lines, f"{verb} {_hours(seconds, unit)}{of_what}")
            )
        # Badput has a list of its own.
        elif not isinstance(finding, Badput | Removed) and not finding.is_last_resort:
            troubles.append(f"{batch}: {spell(finding)}")
    return changes[:_MOST_CHANGES], troubles[:2]


def _for_admins(ledger: Ledger, selection: Selection, settings: Settings) -> dict[str, list[str]]:
    asked = Asked(ledger, settings, selection, Order(limit=_MOST_OWNERS))
    wasters, hosts = Efficiency().ask(asked), Hosts().ask(asked)
    lists = {
        "Who wasted most": [
            spell([f"{row['owner']}, the worth of {row['savable_core_hours']:,.0f} core-hours.", row["advice"]])
            for row in wasters.sections[0].rows
            if row["is_waste"]
            and row["finding"] not in (BadHost.name, SlowHost.name)
            and row["savable_core_hours"] > settings.digest.min_core_hours
        ],
        "Bad hosts": [spell([f"{row['host']}:", row["text"]]) for row in hosts.sections[0].rows if row["text"]],
        "Incomplete": list(map(spell, wasters.shortfalls)),
    }
    return {title: lines for title, lines in lists.items() if lines}
