"""The commands that report."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from condormeter.cli.common import (
    EXIT_INCOMPLETE,
    Pools,
    Since,
    Until,
    parse_period,
    say,
    with_option_groups,
)
from condormeter.cli.output import OutputFlags
from condormeter.cli.sources import SourceFlags
from condormeter.errors import CondormeterError
from condormeter.ledger.database import Ledger
from condormeter.model.facts import Outcome
from condormeter.model.units import END_OF_TIME

if TYPE_CHECKING:
    from condormeter.model.diagnosis.waiting import Match
    from condormeter.model.facts import Job
    from condormeter.reports.ordering import Order
    from condormeter.reports.report import Report
    from condormeter.reports.selection import Selection
    from condormeter.settings.sections import Settings

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Answer questions from the ledger, or from HTCondor's files.",
    epilog="Example: condormeter report usage --by group --since 30d",
)

_ENDED = [each for each in Outcome if each is not Outcome.RUNNING]
WasteGroup = StrEnum("WasteGroup", ["owner", "batch", "group"])
Account = StrEnum("Account", ["group", "owner"])
Unit = StrEnum("Unit", ["hour", "day", "month"])


@dataclass
class _Scope:
    since: Since = None
    until: Until = None
    timezone: Annotated[
        str | None, Option(metavar="ZONE", help="For dates, days and months; UTC unless configured.")
    ] = None
    owner: Annotated[str | None, Option(metavar="NAME", help="Only this owner's jobs.")] = None
    group: Annotated[str | None, Option(metavar="NAME", help="Only this accounting group's.")] = None
    subgroups: Annotated[bool, Option("--subgroups", help="With --group: also those of its subgroups.")] = False
    group_depth: Annotated[
        int | None, Option(min=1, max=100, metavar="N", help="Count deeper groups under their ancestor of this depth.")
    ] = None
    schedd: Annotated[str | None, Option(metavar="NAME", help="Only this schedd's.")] = None


@dataclass
class ReportFlags(SourceFlags, OutputFlags, _Scope):
    pass


@dataclass
class ListFlags(ReportFlags):
    host: Annotated[str | None, Option(metavar="NAME", help="Only on this execute node.")] = None
    batch: Annotated[str | None, Option(metavar="NAME", help="Only this batch's.")] = None
    sort: Annotated[
        str | None, Option(metavar="KEY", help="A JSON key: the largest first, or names from A. Add :asc or :desc.")
    ] = None
    top: Annotated[int | None, Option(min=1, max=2**31, metavar="N", help="Only the first N rows.")] = None

    @property
    def order(self) -> "Order":
        from condormeter.reports.ordering import Order

        return Order.parse(self.sort, self.top)


Outcomes = Annotated[Outcome | None, Option(case_sensitive=False, metavar="NAME", help=f"Only {', '.join(_ENDED)}.")]
_Build = Callable[[Ledger, "Selection", "Settings"], "Report"]


def _show(
    flags: ReportFlags,
    build: _Build,
    job: tuple[int, int | None] | None = None,
    *,
    with_history: bool = False,
    **overrides: Any,
) -> None:
    from condormeter.reports.selection import Selection, find_zone

    settings = flags.settings(**overrides)
    zone = find_zone(flags.timezone) if flags.timezone else settings.timezone
    since_time, until_time = parse_period(flags.since, flags.until, zone)
    keys = ("owner", "group", "schedd", "host", "batch", "subgroups", "group_depth")
    names: dict[str, Any] = {name: getattr(flags, name, None) for name in keys}
    selection = Selection(zone=zone, since_time=since_time, until_time=until_time, **names)
    # A workflow that touches the period is shown whole, and a job whenever it ran.
    period = (0, END_OF_TIME) if job or "dag" in overrides else (since_time, until_time)
    with flags.open(settings, period, is_scratch=bool(overrides.get("pools"))) as (ledger, losses):
        failed_schedds = 0
        if overrides.get("pools"):
            from condormeter.collect.direct import Question, ask_pools

            failed_schedds = ask_pools(
                ledger, settings, Question(flags.schedd, job, with_history, flags.owner, since_time), say
            )
        flags.write(build(ledger, selection, settings), selection)
    if losses + failed_schedds:
        say(f"Incomplete. Records, files or schedds left out: {losses + failed_schedds}.")
        raise typer.Exit(EXIT_INCOMPLETE)


def _keys(words: list[str] | None, default: str) -> list[str]:
    return list(dict.fromkeys(" ".join(words or []).lower().replace(",", " ").split())) or [default]


@app.command(epilog="Example: condormeter report now")
@with_option_groups
def now(flags: ReportFlags) -> None:
    """Cores, GPUs and memory: held and really used now. Sections: resources, queue."""
    from condormeter.reports.now import now_report

    _show(flags, now_report)


@app.command(epilog="Example: condormeter report running --pool cm.example.org --owner alice")
@with_option_groups
def running(flags: ListFlags, pools: Pools = None) -> None:
    """Jobs that run now, with their current run's efficiency. With --pool it needs no daemon."""
    from condormeter.reports.listings import running_report

    _show(flags, partial(running_report, order=flags.order, is_one_reading=bool(pools or flags.sources)), pools=pools)


@app.command(epilog="Example: condormeter report runs --since yesterday --outcome failed --sort wall_seconds --top 10")
@with_option_groups
def runs(flags: ListFlags, outcome: Outcomes = None, pools: Pools = None) -> None:
    """Every run that has ended, with its host and outcome."""
    from condormeter.reports.listings import runs_report

    _show(flags, partial(runs_report, order=flags.order, outcome=outcome), with_history=True, pools=pools)


@app.command(epilog="Example: condormeter report jobs --from /var/lib/condor/spool/history")
@with_option_groups
def jobs(
    flags: ListFlags,
    unfinished: Annotated[bool, Option("--unfinished", help="Also jobs on record that have not ended.")] = False,
    outcome: Annotated[
        Outcome | None, Option(case_sensitive=False, metavar="NAME", help="Only completed, failed, removed or held.")
    ] = None,
    pools: Pools = None,
) -> None:
    """One accounting line for each job that has ended."""
    from condormeter.reports.listings import jobs_report

    build = partial(jobs_report, order=flags.order, outcome=outcome, unfinished=unfinished)
    _show(flags, build, with_history=True, pools=pools)


@app.command(epilog="Example: condormeter report usage --by group,owner --since 2026-11 --until 2026-12")
@with_option_groups
def usage(
    flags: ReportFlags,
    by: Annotated[
        list[str] | None,
        Option(
            metavar="KEYS",
            help="Any of owner (the default), group, schedd, host, pool, batch, job_type, day, week, month, "
            "or a site tag.",
        ),
    ] = None,
) -> None:
    """Core-hours, CPU, GPUs, energy and cost. A run that crosses a period's edge is split. Sections: usage, charges."""
    from condormeter.reports.usage import usage_report

    _show(flags, partial(usage_report, by=_keys(by, "owner")))


@app.command(epilog="Example: condormeter report efficiency --by batch --since yesterday --until today")
@with_option_groups
def efficiency(
    flags: ListFlags,
    by: Annotated[WasteGroup, Option(case_sensitive=False, help="Whom to rank.")] = WasteGroup.owner,
    pools: Pools = None,
) -> None:
    """Who wastes cores, GPUs or memory, and what to change."""
    from condormeter.reports.efficiency import efficiency_report

    _show(flags, partial(efficiency_report, by=by.value, order=flags.order), with_history=True, pools=pools)


@app.command(epilog="Example: condormeter report failures --by cause,owner --since 7d")
@with_option_groups
def failures(
    flags: ListFlags,
    by: Annotated[
        list[str] | None, Option(metavar="KEYS", help="Any of cause (the default), owner, group, batch, host, schedd.")
    ] = None,
    pools: Pools = None,
) -> None:
    """Runs that did not complete, and holds, by cause. Each has its cost, a typical message, and whose move it is."""
    from condormeter.reports.failures import failures_report

    _show(flags, partial(failures_report, by=_keys(by, "cause"), order=flags.order), with_history=True, pools=pools)


@app.command(epilog="Example: condormeter report hosts --since 90d")
@with_option_groups
def hosts(
    flags: ListFlags,
    by: Annotated[str, Option(metavar="KEY", help="To group glideins: a tag or field of your own.")] = "host",
) -> None:
    """Black holes and slow hosts. Each host is compared with the others that ran the same batches."""
    from condormeter.reports.hosts import hosts_report

    _show(flags, partial(hosts_report, by=by.lower(), order=flags.order))


@app.command(epilog="Example: condormeter report dag --from my-workflow/ --html profile.html")
@with_option_groups
def dag(
    flags: ReportFlags,
    name: Annotated[str | None, Argument(help="The DAG's name, or the id of any of its DAGMan jobs.")] = None,
    apart: Annotated[bool, Option("--apart", help="Do not merge resubmissions.")] = False,
    type_pattern: Annotated[
        str | None, Option(metavar="REGEX", help="The job type is its first group in the node's name.")
    ] = None,
    type_attribute: Annotated[
        str | None, Option(metavar="NAME", help="The job type is this attribute; needs --from job ads.")
    ] = None,
) -> None:
    """A workflow's time by job type, and its critical path. Sections: types, critical_path, slowest."""
    from condormeter.reports.dag import DagChoice, dag_report

    if type_attribute and not flags.sources:
        raise CondormeterError(
            "the ledger does not keep that attribute: set dag.job_type_attribute, or give --from history files"
        )
    _show(
        flags,
        partial(dag_report, choice=DagChoice(name, apart)),
        dag={"job_type_pattern": type_pattern, "job_type_attribute": type_attribute},
    )


@app.command(epilog="Example: condormeter report capacity --since 180d --html capacity.html")
@with_option_groups
def capacity(
    flags: ReportFlags,
    by: Annotated[Unit | None, Option(case_sensitive=False, help="The length of a row's period.")] = None,
    cores: Annotated[
        float | None, Option(min=1, max=1e9, help="Plan against this capacity, and not the polled one.")
    ] = None,
) -> None:
    """Demand against capacity, queue waits, and the trend. Sections: periods, waits, slots, summary."""
    from condormeter.reports.capacity import capacity_report

    _show(flags, partial(capacity_report, unit=by.value if by else None, known_cores=cores))


@app.command(epilog="Example: condormeter report shares --since 7d")
@with_option_groups
def shares(
    flags: ReportFlags,
    by: Annotated[
        Account | None, Option(case_sensitive=False, help="By default group, if the pool has groups.")
    ] = None,
) -> None:
    """Each group's quota, use, demand and waits. It names those who waited while below quota."""
    from condormeter.reports.shares import shares_report

    _show(flags, partial(shares_report, by=by.value if by else None))


@app.command(epilog="Example: condormeter report whatif --since 30d --add 10x64:256 --target-wait 1h")
@with_option_groups
def whatif(
    flags: ReportFlags,
    machines: Annotated[
        list[str] | None, Option(metavar="SPEC", help="In place of the recorded ones: COUNTxCORES[:MEMORY_GIB[:GPUS]].")
    ] = None,
    add: Annotated[list[str] | None, Option(metavar="SPEC", help="Further machines. Both can be repeated.")] = None,
    right_size: Annotated[bool, Option("--right-size", help="As if every batch had followed the advice.")] = False,
    load: Annotated[float, Option(metavar="FACTOR", help="With so many times the jobs.")] = 1,
    target_wait: Annotated[
        str | None,
        Option(metavar="DURATION", help="Find how many of the added machines make 95% of runs start within it."),
    ] = None,
) -> None:
    """Replay the recorded jobs on other machines. Sections: scenarios, waits, unfit."""
    from condormeter.reports.whatif import Scenario, whatif_report

    scenario = Scenario.parse(machines or [], add or [], right_size, load, target_wait)
    _show(flags, partial(whatif_report, scenario=scenario))


@with_option_groups
def job(
    job_id: Annotated[str, Argument(metavar="ID", help="As in 1234.0, a whole cluster as in 1234, or a GlobalJobId.")],
    flags: ReportFlags,
    pools: Pools = None,
) -> None:
    """The verdict on a job, and what to change. With --pool it needs no daemon, and tells why a job is idle.

    Sections: runs, findings, resources, time_line, requirements, job.
    """
    from condormeter.reports.job import job_report
    from condormeter.reports.job_name import JobName

    name = JobName.parse(job_id)
    flags.schedd = name.schedd or flags.schedd

    def build(ledger: Ledger, selection: "Selection", settings: "Settings") -> "Report":
        def match(job: "Job") -> "Match | None":
            from condormeter.collect.idle_jobs import match_idle_job

            return match_idle_job(settings, flags.sources or [], bool(pools), say, job)

        return job_report(ledger, selection, settings, name, match)

    _show(flags, build, (name.cluster, name.proc), pools=pools)
