"""What the records cover: the stretch that a report shows, and what its reader must know to trust it."""

import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from msgspec import Struct, structs

from condormeter.ledger.database import Ledger
from condormeter.ledger.directory import running_daemon
from condormeter.ledger.filters import Filter, dimension_name
from condormeter.ledger.queries import (
    PRUNED_UNTIL,
    doubtful_jobs,
    first_time_after,
    has_first_cluster,
    last_time_until,
    recorded_span,
    span_of_ends,
    unreadable_job_ids,
)
from condormeter.ledger.rollups.reading import Query, read_totals
from condormeter.ledger.rollups.subjects import USAGE
from condormeter.ledger.running import doubtful_running_jobs
from condormeter.ledger.schedds import (
    FIRST_POLL_TIME,
    HEALTH,
    QUEUE_TIME,
    is_listed,
    open_gaps,
    origins_elsewhere,
    pools_by_schedd,
    schedds_with_running_jobs,
)
from condormeter.ledger.usage import core_seconds_by, count_ended
from condormeter.model.facts import Job, Run
from condormeter.model.runs.gaps import Gap
from condormeter.model.units import END_OF_TIME, SECONDS_PER_DAY, SECONDS_PER_HOUR
from condormeter.reports.report import Caveat, CaveatKind, incomplete
from condormeter.reports.selection import Selection
from condormeter.text import Hint, Words, counted, duration, iso_time, listed

_MOST_NAMED_SCHEDDS, _MOST_NAMED_GROUPS = 12, 5
STALE_SECONDS = 900
_LONGEST_PAUSE_SECONDS = 366 * SECONDS_PER_DAY
_FURTHEST_AHEAD_SECONDS = 31 * SECONDS_PER_DAY


def coverage_notes(
    ledger: Ledger, selection: Selection, *, knows_finished_jobs: bool = True, is_about_one_job: bool = False
) -> list[Words]:
    names = _schedds(ledger, selection)
    period = f" From {selection.local(selection.since_time)}." if selection.since_time else ""
    period += f" Before {selection.local(selection.until_time)}." if selection.until_time < END_OF_TIME else ""
    notes: list[Words] = [
        f"Schedds: {listed(names, _MOST_NAMED_SCHEDDS) or 'none named'}. Time zone: {selection.zone}.{period}"
    ]
    notes += [
        gap_note(gap)
        for gap in open_gaps(ledger)
        if gap.schedd in names
        and (gap.before_time or 0) >= selection.since_time
        and (gap.after_time or 0) < selection.until_time
    ]
    for dimension, value in selection.names if knows_finished_jobs else ():
        ever = Filter(owner=selection.owner, subgroups=True, where=((dimension, value),), scope=selection.reader)
        if value and dimension != "host" and not any(count_ended(ledger, ever, name) for name in ("jobs", "runs")):
            whose = f"of {selection.owner}" if selection.owner and dimension != "owner" else "on record"
            whose = "that you may see" if selection.reader[1:] else whose
            notes.append(f"No finished job {whose} has the {dimension_name(dimension)} {value}. Check its spelling.")
    notes += _subgroup_notes(ledger, selection)
    notes += [] if is_about_one_job else _trust_notes(ledger, selection)
    if (pruned_time := PRUNED_UNTIL.get(ledger)) > selection.since_time:
        notes.append(incomplete(f"the ledger has pruned jobs that ended by {iso_time(pruned_time)}."))
    return notes


def gap_note(gap: Gap) -> Caveat:
    return incomplete(f"{gap.schedd} had forgotten its {gap.kind} for {gap.span}.")


def _schedds(ledger: Ledger, selection: Selection) -> list[str]:
    return [name for name in pools_by_schedd(ledger) if selection.schedd in (None, name)]


def stale_notes(poll_times: Mapping[str, int | None]) -> list[Words]:
    return [
        Caveat(CaveatKind.OUT_OF_DATE, f"{name} was last polled {duration(time.time() - poll_time)} ago.")
        for name, poll_time in poll_times.items()
        if poll_time and time.time() - poll_time > STALE_SECONDS
    ]


def last_poll_time(ledger: Ledger) -> int | None:
    return max(QUEUE_TIME.by_name(ledger).values(), default=None)


def is_watched(ledger: Ledger) -> bool:
    """Tell whether a daemon runs, and has polled lately."""
    return time.time() - (last_poll_time(ledger) or 0) <= STALE_SECONDS and bool(running_daemon(ledger.state_dir))


def freshness_notes(ledger: Ledger) -> list[Words]:
    """Tell how old a report on the present is."""
    if (poll_time := last_poll_time(ledger)) is None:
        return ["No daemon has polled into this ledger, so it knows nothing of the present."]
    if (age_seconds := time.time() - poll_time) > STALE_SECONDS:
        return [
            Caveat(CaveatKind.OUT_OF_DATE, f"the last poll was {duration(age_seconds)} ago. Has the daemon stopped?")
        ]
    return stale_notes(schedds_with_running_jobs(ledger))


def _subgroup_notes(ledger: Ledger, selection: Selection) -> Iterator[Caveat]:
    if selection.group is None or selection.has_subgroups:
        return
    # Hosts have no rollup by group, and to leave them out only makes the note more general.
    tree = structs.replace(selection, subgroups=True, group_depth=None, host=None)
    amounts = core_seconds_by(ledger, tree, "group", has_open_runs=True)
    if others := {
        name: seconds for name, seconds in amounts.items() if name and name.lower() != selection.group.lower()
    }:
        core_hours = sum(others.values()) / SECONDS_PER_HOUR
        used = f", which used {core_hours:,.0f} core-hours" if core_hours > 1 and not selection.host else ""
        text = f"the subgroups {listed(sorted(others), _MOST_NAMED_GROUPS)}{used}."
        yield Caveat(CaveatKind.LEFT_OUT, text, Hint("Add --subgroups.", "Tick Subgroups."))


def without_other_pools(
    ledger: Ledger, selection: Selection, *, of_visitors_only: bool = False
) -> tuple[Selection, list[Words]]:
    """Leave out what ran in pools that are not polled. Return a note too, if there is any such run."""
    origins = origins_elsewhere(ledger, of_visitors_only=of_visitors_only)
    query = Query(selection, ["pool", "schedd"], measures=["runs"], has_open_runs=True)
    used = {row[1:3] for row in read_totals(ledger, USAGE, query)} if origins else set()
    if not (origins := tuple(origin for origin in origins if origin in used)):
        return selection, []
    text = f"what ran in other pools ({', '.join(sorted({origin.pool or '' for origin in origins}))})."
    hint = Hint("`condormeter report usage --by pool` has it.", "Usage by pool has it.")
    return structs.replace(selection, elsewhere=origins), [Caveat(CaveatKind.LEFT_OUT, text, hint)]


def doubt_notes(records: Sequence[Job | Run]) -> Iterator[Caveat]:
    others = len({(record.schedd, record.owner, record.job_id) for record in records}) - 1
    more = (
        "" if not others else " There is 1 more such job." if others == 1 else f" There are {others:,} more such jobs."
    )
    for job in records[:1]:
        text = f"job {job.job_id} of {job.owner or 'an unknown owner'}: {job.doubt}. That claim is not counted.{more}"
        yield Caveat(CaveatKind.FALSE_CLAIM, text)


def _trust_notes(ledger: Ledger, selection: Selection) -> Iterator[Caveat]:
    selection = structs.replace(selection, scope=selection.reader)
    going = (sighting.as_run(ledger.policy) for sighting in doubtful_running_jobs(ledger))
    during = (run for run in going if run.start_time < selection.until_time and run.end_time >= selection.since_time)
    yield from doubt_notes([*doubtful_jobs(ledger, selection), *filter(selection.admits, during)])
    if ids := unreadable_job_ids(ledger, selection):
        yield incomplete(
            f"{counted(len(ids), 'job')}, such as {ids[0]}, could not be worked out. "
            "This is a fault of condormeter's; please report it."
        )


def period_notes(ledger: Ledger, selection: Selection) -> list[Caveat]:
    """Tell where the records do not cover the whole period, as a bill or an export needs."""
    since_time, until_time = selection.period
    polls = {
        name: (FIRST_POLL_TIME.get(ledger, name), HEALTH.get(ledger, name).last_success_time or 0)
        for name in _schedds(ledger, selection)
    }
    first_time, last_time = span_of_ends(ledger)
    first_time = min([first_time, *(first for first, _ in polls.values() if first)])
    last_time = max([last_time, *(last for _, last in polls.values())])
    if first_time > last_time:
        return [incomplete("there are no records at all.")]
    is_over, texts = until_time <= time.time(), []
    if since_time and first_time > since_time:
        texts.append(f"the records begin on {selection.local(first_time)}.")
    if not is_over and until_time < END_OF_TIME:
        texts.append("the period is not over.")
    elif is_over and last_time < until_time:
        texts.append(f"the records end on {selection.local(last_time)}.")
    return list(map(incomplete, texts or _schedd_shortfalls(ledger, selection, polls, is_over=is_over)))


def _schedd_shortfalls(
    ledger: Ledger, selection: Selection, polls: dict[str, tuple[int, int]], *, is_over: bool
) -> Iterator[str]:
    """Name each schedd whose records begin later than the others', or end earlier."""
    since_time, until_time = selection.period
    query = Query(Filter(), ["schedd"], sorted({0, since_time, until_time, END_OF_TIME}), ["jobs"])
    periods = {(name, first_time) for first_time, name, jobs in read_totals(ledger, USAGE, query) if jobs}
    for name, (first_poll_time, last_poll_time) in polls.items():
        has_earlier, has_own, has_later = ((name, edge) in periods for edge in (0, since_time, until_time))
        began_late = since_time and not has_earlier and (first_poll_time or END_OF_TIME) > since_time
        if began_late and (has_own or has_later) and not has_first_cluster(ledger, name):
            yield f"the records of {name} begin after the period does."
        if not is_over or has_later:
            continue
        if not last_poll_time and has_own:
            yield f"the records of {name} end before the period does."
        elif 0 < last_poll_time < until_time and (last_poll_time >= since_time or is_listed(ledger, name)):
            yield f"{name} was last read on {selection.local(last_poll_time)}."


class Window(Struct):
    first_time: int
    stop_time: int
    """The second after the last record."""
    notes: list[Words] = []


def find_window(ledger: Ledger, selection: Selection) -> Window:
    first_time, stop_time = recorded_span(ledger, selection.since_time, selection.until_time)
    stretches = list(_stretches(ledger, first_time, stop_time))
    if len(stretches) < 2 or (selection.since_time and selection.until_time < END_OF_TIME):
        return Window(first_time, stop_time)

    def weight(stretch: tuple[int, int]) -> tuple[bool, int, int]:
        jobs = count_ended(ledger, Filter(since_time=stretch[0], until_time=stretch[1]), "jobs")
        return stretch[0] < time.time() + _FURTHEST_AHEAD_SECONDS, jobs, stretch[0]

    chosen = max(stretches, key=weight)
    day = partial(selection.local, pattern="%Y-%m-%d")
    others = (dict.fromkeys([day(first), day(stop - 1)]) for first, stop in stretches if (first, stop) != chosen)
    dates = ", ".join(" to ".join(days) for days in others)
    return Window(
        *chosen,
        [[f"Records dated {dates} lie far from the others and are left out.", Hint("See --since and --until.")]],
    )


def _stretches(ledger: Ledger, first_time: int, stop_time: int) -> Iterator[tuple[int, int]]:
    future_time, last_time = int(time.time()) + _FURTHEST_AHEAD_SECONDS, first_time
    while first_time < stop_time:
        limit_time = min(last_time + _LONGEST_PAUSE_SECONDS, future_time if first_time <= future_time else END_OF_TIME)
        reached_time = min(last_time_until(ledger, limit_time) or 0, stop_time - 1)
        if reached_time > last_time:
            last_time = reached_time
        else:
            yield first_time, last_time + 1
            first_time = last_time = first_time_after(ledger, last_time) or stop_time
