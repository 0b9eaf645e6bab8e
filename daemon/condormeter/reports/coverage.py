"""What the reader of any report must know to trust its numbers."""

import time
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Concatenate, ParamSpec

from msgspec import structs

from condormeter.ledger.database import Ledger
from condormeter.ledger.gaps import open_gaps
from condormeter.ledger.retention import pruned_until_time
from condormeter.ledger.running import running_groups
from condormeter.ledger.schedds import last_queue_time, pools_by_schedd, schedds_with_running_jobs
from condormeter.ledger.sums.usage import core_seconds_by_group, has_jobs_of
from condormeter.model.groups import is_within
from condormeter.model.units import END_OF_TIME
from condormeter.reports.report import Report
from condormeter.reports.selection import Selection
from condormeter.text import duration, iso_time

_MAX_NAMED_SCHEDDS = 12
_STALE_SECONDS = 900
P = ParamSpec("P")


def with_coverage_notes(
    build: Callable[Concatenate[Ledger, Selection, P], Report],
) -> Callable[Concatenate[Ledger, Selection, P], Report]:
    @wraps(build)
    def build_with_notes(ledger: Ledger, selection: Selection, /, *arguments: P.args, **options: P.kwargs) -> Report:
        report = build(ledger, selection, *arguments, **options)
        report.notes += coverage_notes(ledger, selection)
        return report

    return build_with_notes


def stale_notes(poll_times: Mapping[str, int | None]) -> list[str]:
    return [
        f"Out of date: {name} was last polled {duration(time.time() - poll_time)} ago."
        for name, poll_time in poll_times.items()
        if poll_time and time.time() - poll_time > _STALE_SECONDS
    ]


def freshness_notes(ledger: Ledger) -> list[str]:
    """For a report on the present."""
    times = [polled for name in pools_by_schedd(ledger) if (polled := last_queue_time(ledger, name))]
    if not times:
        return ["No daemon has polled into this ledger, so it knows nothing of the present."]
    if time.time() - max(times) > _STALE_SECONDS:
        return [f"Out of date: the last poll was {duration(time.time() - max(times))} ago. Has the daemon stopped?"]
    return stale_notes(schedds_with_running_jobs(ledger))


def _subgroup_notes(ledger: Ledger, selection: Selection) -> list[str]:
    if selection.group is None or selection.has_subgroups:
        return []
    # Hosts and batches have no sums by group, and to leave them out only makes the note more general.
    tree = structs.replace(selection, subgroups=True, group_depth=None, host=None, batch=None)
    others = core_seconds_by_group(ledger, tree)
    others |= {
        each: 0
        for each in running_groups(ledger, selection.owner)
        if is_within(each, selection.group) and each not in others
    }
    others.pop(selection.group, None)
    names = sorted(filter(None, others))
    listed = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
    used = f", which used {sum(others.values()) / 3600:,.0f} core-hours" * (
        sum(others.values()) > 3600 and tree.names == selection.names
    )
    return [f"Left out: the subgroups {listed}{used}. Add --subgroups."] * bool(names)


def _spelling_notes(ledger: Ledger, selection: Selection) -> list[str]:
    """To HTCondor the case of a group's name makes no difference, and owners type it as they like."""
    if selection.group is None:
        return []
    lower = structs.replace(selection, group=selection.group.lower(), owner=None, schedd=None, host=None, batch=None)
    groups = core_seconds_by_group(
        ledger, structs.replace(selection, group=None, group_depth=None, host=None, batch=None)
    )
    return [
        f"Left out: the group {each}, whose name differs only in case."
        for each in sorted(filter(None, groups))
        if lower.admits_names({"group": each.lower()}) and not is_within(each, selection.group)
    ][:5]


def coverage_notes(ledger: Ledger, selection: Selection, *, knows_finished_jobs: bool = True) -> list[str]:
    names = [name for name in pools_by_schedd(ledger) if selection.schedd in (None, name)]
    more = f" and {len(names) - _MAX_NAMED_SCHEDDS} more" if len(names) > _MAX_NAMED_SCHEDDS else ""
    period = f" From {selection.local(selection.since_time)}." if selection.since_time else ""
    period += f" Before {selection.local(selection.until_time)}." if selection.until_time < END_OF_TIME else ""
    notes = [
        f"Schedds: {', '.join(names[:_MAX_NAMED_SCHEDDS]) or 'none named'}{more}. Time zone: {selection.zone}.{period}"
    ]
    notes += [
        f"Incomplete: {gap.schedd} had forgotten its {gap.kind} for {gap.span}."
        for gap in open_gaps(ledger)
        if gap.schedd in names
        and (gap.before_time or 0) >= selection.since_time
        and (gap.after_time or 0) < selection.until_time
    ]
    notes += [
        f"No finished job on record has the {column} {name}. Names must match exactly."
        for column, name in selection.names.items()
        if knows_finished_jobs and column != "host" and not has_jobs_of(ledger, column, name, selection.owner)
    ]
    notes += _subgroup_notes(ledger, selection) + _spelling_notes(ledger, selection)
    if (pruned_time := pruned_until_time(ledger)) > selection.since_time:
        notes.append(f"Incomplete: the ledger has pruned jobs that ended by {iso_time(pruned_time)}.")
    return notes
