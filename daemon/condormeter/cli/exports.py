"""The commands that export."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from condormeter.cli.common import EXIT_INCOMPLETE, SourceFlags, say, with_option_groups
from condormeter.errors import CondormeterError
from condormeter.text import spell

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Write runs and jobs for APEL or as Parquet, or a policy for a schedd.",
    epilog="Example: condormeter export parquet /data/condor",
)
MessageKind = StrEnum("MessageKind", ["job", "summary"])
Directory = Annotated[Path, Argument(metavar="DIR", help="It is made if need be.")]
_NOTES = {
    "unrun": "Jobs that never had a slot, and so are not reported",
    "short_of_cpu": "Jobs that are reported without the CPU time of some run, which is unknown",
    "left out": "Jobs that are left out",
}


@app.command(epilog="Example: condormeter export apel --site MY-SITE --month 2026-11 --kind summary outgoing/")
@with_option_groups
def apel(
    directory: Directory,
    site: Annotated[str, Option(metavar="NAME", help="The site's name on the grid.")],
    month: Annotated[str, Option(metavar="YYYY-MM", help="The jobs that ended in this month of UTC.")],
    source: SourceFlags,
    kind: Annotated[
        MessageKind, Option(case_sensitive=False, help="job, for a record of each; or summary.")
    ] = MessageKind.job,
    group: Annotated[str | None, Option(metavar="NAME", help="Only this accounting group's jobs.")] = None,
    subgroups: Annotated[bool, Option("--subgroups", help="With those of its subgroups.")] = False,
    schedd: Annotated[str | None, Option(metavar="NAME", help="Only this schedd's.")] = None,
    where: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Only with this project, site or other attribute.")
    ] = None,
) -> None:
    """Messages for the grid's accounting. Those of the same site, month and kind in DIR are replaced."""
    from condormeter.outputs.apel import ApelExport
    from condormeter.reports.coverage import coverage_notes, period_notes, without_other_pools
    from condormeter.reports.question import Asked, with_conditions
    from condormeter.reports.selection import Selection

    settings = source.settings()
    export = ApelExport(site, month, settings)
    since_time, until_time = export.period
    selection = Selection(since_time=since_time, until_time=until_time, group=group, subgroups=subgroups, schedd=schedd)
    with source.open(settings, export.period) as (ledger, losses):
        selection = with_conditions(Asked(ledger, settings, selection), where or []).selection
        selection, notes = without_other_pools(ledger, selection, of_visitors_only=False)
        messages = export.write(ledger, selection, kind.value, directory, say)
        notes += [*coverage_notes(ledger, selection)[1:], *period_notes(ledger, selection)]
    say(f"Jobs reported: {export.counts['jobs']:,}. Messages in {directory}: {messages:,}.")
    for note in [f"{text}: {export.counts[key]:,}." for key, text in _NOTES.items() if export.counts[key]] + notes:
        say(spell(note))
    if losses or export.counts["left out"]:
        raise typer.Exit(EXIT_INCOMPLETE)


@app.command(epilog="Example: condormeter export parquet /data/condor")
@with_option_groups
def parquet(directory: Directory, source: SourceFlags) -> None:
    """Runs and jobs that have ended, by month. A second export rewrites only the months that have changed."""
    from condormeter.outputs.parquet import export_parquet

    settings = source.settings()
    with source.open(settings) as (ledger, losses):
        result = export_parquet(ledger, directory, settings.attributes)
    kept = f" Kept as they were, since the ledger has pruned their months: {result.kept}." if result.kept else ""
    say(f"Files written: {result.written}. Unchanged: {result.unchanged}.{kept}")
    if losses:
        raise typer.Exit(EXIT_INCOMPLETE)


@app.command(epilog="Example: condormeter export policy --sizes /etc/condor/config.d/99-condormeter_policy.conf")
@with_option_groups
def policy(
    file: Annotated[Path, Argument(metavar="FILE", dir_okay=False, help="It is replaced as a whole.")],
    source: SourceFlags,
    sizes: Annotated[bool, Option("--sizes", help="Start jobs with the sizes of `report sizes`.")] = False,
    holds: Annotated[bool, Option("--holds", help="Hold runs that stall, or leave cores or GPUs idle.")] = False,
) -> None:
    """HTCondor configuration for a schedd. Try it first with `report policy`."""
    from condormeter.ledger.filters import Filter
    from condormeter.outputs.policy.file import write_policy
    from condormeter.outputs.policy.holds import hold_lines
    from condormeter.outputs.policy.sizes import size_lines
    from condormeter.reports.sizing import learnt_sizes

    if not (sizes or holds):
        raise CondormeterError("give --sizes, --holds or both")
    if not file.parent.is_dir():
        raise CondormeterError(f"there is no directory {file.parent}")
    settings, parts, losses = source.settings(), [], 0
    if sizes:
        with source.open(settings) as (ledger, losses):
            learnt, notes = learnt_sizes(ledger, Filter(), settings)
        chosen = [own for own in learnt if own.is_in_policy]
        parts.append(size_lines(chosen, settings.policy))
        say(spell([f"Requests with a size: {len(chosen):,}.", *notes]))
    has_changed = write_policy(file, [*parts, *([hold_lines(settings)] if holds else [])])
    say(
        f"Wrote {file}. It takes effect with condor_reconfig on the schedd."
        if has_changed
        else f"{file} is up to date."
    )
    if losses:
        raise typer.Exit(EXIT_INCOMPLETE)
