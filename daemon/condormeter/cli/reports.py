"""Make a command of each report's declaration."""

import inspect
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO, get_origin

import typer
from pydantic import ValidationError
from typer import Argument, Option
from typer.core import TyperGroup

from condormeter.cli.common import EXIT_INCOMPLETE, Pools, SourceFlags, say, with_option_groups
from condormeter.cli.unblocked import unblocked
from condormeter.errors import CondormeterError
from condormeter.ledger.directory import FILE_NAME
from condormeter.model.units import END_OF_TIME

if TYPE_CHECKING:
    from condormeter.model.facts import Job
    from condormeter.model.matching import Match
    from condormeter.reports.question import Question
    from condormeter.reports.report import Report
    from condormeter.reports.selection import Selection
    from condormeter.settings.sections import Settings

_OUTPUT_OPTIONS = {
    "format": (
        Annotated[
            StrEnum("Format", ["table", "csv", "json"]),
            Option(case_sensitive=False, help="table, csv or json. The last two have every key."),
        ],
        "table",
    ),
    "html": (
        Annotated[Path | None, Option(metavar="FILE", help="Also write a self-contained page with charts.")],
        None,
    ),
}


def group_with_reports(prefix: str, reports: Mapping[str, str]) -> type[TyperGroup]:
    """Return a group that has these reports too, by the names of their commands. Only the one in use is loaded."""

    class Group(TyperGroup):
        def list_commands(self, ctx: Any) -> list[str]:
            return [*reports, *super().list_commands(ctx)]

        def get_command(self, ctx: Any, cmd_name: str) -> Any:
            if cmd_name in reports:
                return _command(prefix, cmd_name, reports[cmd_name])
            return super().get_command(ctx, cmd_name)

    return Group


def _command(prefix: str, name: str, report_name: str) -> Any:
    from condormeter.reports.question import question_class

    kind = question_class(report_name)
    options: dict[str, tuple[Any, Any]] = {name: _option(kind, name) for name in kind.model_fields}
    for flag, (_, placeholder, meaning) in kind.setting_flags.items():
        options[flag] = Annotated[str | None, Option(metavar=placeholder, help=meaning)], None
    options |= _OUTPUT_OPTIONS | ({"pools": (Pools, None)} if kind.asks_pool_for else {})
    options["source"] = SourceFlags, inspect.Parameter.empty

    def run(**values: Any) -> None:
        _answer(kind, **values)

    run.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            for key, (annotation, default) in options.items()
        ]
    )
    sections = f"Sections: {', '.join(section.name for section in kind.sections)}." if kind.sections[1:] else ""
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(name, help=f"{kind.__doc__}\n\n{sections}", epilog=f"Example: {prefix} {name} {kind.example}")(
        with_option_groups(run)
    )
    return typer.main.get_command(app)


def _option(kind: "type[Question]", name: str) -> tuple[Any, Any]:
    """Return an annotation and a default. The values stay text here, since the question checks them."""
    field = kind.model_fields[name]
    if name == kind.argument:
        argument = Argument(metavar=field.title, help=field.description)
        return Annotated[str | None, argument], inspect.Parameter.empty if field.is_required() else None
    if field.annotation is bool:
        return Annotated[bool, Option(_flag(name), help=field.description)], False
    texts = list[str] | None if get_origin(field.annotation) is list else str | None
    return Annotated[texts, Option(_flag(name), metavar=field.title, help=field.description)], None


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _answer(
    kind: "type[Question]",
    source: SourceFlags,
    format: str,
    html: Path | None,
    pools: list[str] | None = None,
    **values: Any,
) -> None:
    from condormeter.reports.question import Asked
    from condormeter.reports.report import incomplete
    from condormeter.text import spell

    changed_settings: dict[str, dict[str, Any]] = {}
    for flag, (setting, *_) in kind.setting_flags.items():
        section, key = setting.split(".")
        changed_settings.setdefault(section, {})[key] = values.pop(flag)
    if changed_settings.get("dag", {}).get("job_type_attribute") and not source.sources:
        raise CondormeterError(
            "the ledger does not keep that attribute: set dag.job_type_attribute, or give --from history files"
        )
    try:
        question = kind(**{name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise typer.BadParameter(first["msg"], param_hint=_flag(str(first["loc"][0]))) from None
    settings = source.settings(pools=pools, **changed_settings)
    if kind.asks_pool_for in ("job", "running", "waiting", "daemons") and not (
        pools or source.sources or source.state_dirs
    ):
        pools = _pools_for_want_of_a_ledger(settings)
        settings = source.settings(pools=pools, **changed_settings) if pools else settings
    selection = question.selection(settings)
    period = (selection.since_time, selection.until_time) if kind.has_period else (0, END_OF_TIME)
    with unblocked(sys.stdout) as out, source.open(settings, period, is_scratch=bool(pools)) as (ledger, lost_records):
        losses = lost_records
        if pools:
            from condormeter.collect.direct import ask_pools

            losses += ask_pools(ledger, settings, selection, question.asks_pool_for, question.job_id, say)
        match: Callable[[Job], Match | None] | None = None
        if pools or source.sources:
            from condormeter.collect.waiting import matcher

            match = matcher(settings, source.sources or [], bool(pools), say)
        report = question.ask(Asked(ledger, settings, selection, question.order, bool(pools or source.sources), match))
        if losses:
            report.notes.append(incomplete(f"records, files or schedds left out: {losses}."))
        _write(report, selection, question.section, format, html, out)
    if format != "table":  # CSV and JSON have no place for sentences.
        for line in filter(None, map(spell, [*report.opening, *report.summary, *report.notes])):
            say(line)
    if losses or (report.is_statement and report.shortfalls):
        raise typer.Exit(EXIT_INCOMPLETE)


def _pools_for_want_of_a_ledger(settings: "Settings") -> list[str]:
    """On an access point, a user who cannot read a ledger means the pool that HTCondor's own tools would ask."""
    if os.access(settings.state_dir / FILE_NAME, os.R_OK):
        return []
    from condormeter.sources.pool.collector import local_pool

    return settings.pools or list(filter(None, [local_pool()]))


def _write(
    report: "Report", selection: "Selection", section: str | None, format: str, html: Path | None, out: TextIO
) -> None:
    if html:
        from condormeter.reports.render.html import render

        html.write_text(render(report, selection), encoding="utf-8")
    if format == "table":
        from condormeter.reports.render.terminal import Terminal

        width = max(40, shutil.get_terminal_size().columns) if sys.stdout.isatty() or "COLUMNS" in os.environ else None
        Terminal(selection, out, width).write(report, report.section(section) if section else None)
    else:
        from condormeter.reports.render.output import WRITERS, exported_section

        WRITERS[format](exported_section(report, report.section(section), format), out)
    out.flush()
