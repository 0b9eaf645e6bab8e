"""What all commands share: options, messages, and reading files with a progress bar."""

import inspect
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from typer import Option

from condormeter.ledger.database import Ledger
from condormeter.ledger.opening import read_ledger, scratch_ledger
from condormeter.model.units import END_OF_TIME
from condormeter.service import systemd
from condormeter.text import printable

if TYPE_CHECKING:
    from condormeter.collect.importer import ImportSummary
    from condormeter.settings.sections import Settings

EXIT_INCOMPLETE = 3
_PROGRESS_SECONDS, _PLAIN_PROGRESS_SECONDS = 3, 10
_STEP_ALLOWANCE_SECONDS = 1800

Pools = Annotated[
    list[str] | None, Option("--pool", metavar="HOST[:PORT]", help="A pool's collector. Repeat it for several pools.")
]
Since = Annotated[str | None, Option(metavar="T", help="From this time: 2026-11-03, 2026-11, yesterday, 12h, 30d.")]
Until = Annotated[str | None, Option(metavar="T", help="Up to this time, and not including it.")]


@dataclass
class Place:
    config: Annotated[Path | None, Option(metavar="FILE", help="The TOML configuration.")] = None
    state_dir: Annotated[Path | None, Option(metavar="DIR", help="Where the ledger is.")] = None
    chosen_state_dir: ClassVar[Path | None] = None
    """To explain an error of SQLite's, which names no file."""

    def settings(self, **flags: Any) -> "Settings":
        from condormeter.settings.loading import load_settings, unknown_variables

        for name in unknown_variables():
            say(f"condormeter: {name}: no such setting, so it is passed over")
        settings = load_settings(self.config, state_dir=self.state_dir, **flags)
        Place.chosen_state_dir = settings.state_dir
        return settings


@dataclass
class InfluxFlags:
    influx_url: Annotated[str | None, Option(metavar="URL", help="InfluxDB 1.x, 2.x or 3.x.")] = None
    influx_bucket: Annotated[str | None, Option(metavar="NAME", help="The bucket; on 1.x, the database.")] = None

    @property
    def section(self) -> dict[str, str | None]:
        return {"url": self.influx_url, "bucket": self.influx_bucket}


@dataclass
class LogFlags:
    log_timezone: Annotated[str | None, Option(metavar="ZONE", help="Of event logs; by default, this machine's.")] = (
        None
    )
    log_year: Annotated[
        int | None,
        Option(
            min=1971,
            max=2199,
            metavar="YEAR",
            help="Of a log's first event; by default, from the file's date.",
        ),
    ] = None
    log_schedd: Annotated[str | None, Option(metavar="NAME", help="The schedd that wrote the event logs.")] = None
    log_owner: Annotated[str | None, Option(metavar="NAME", help="The owner of the logs' jobs.")] = None


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Spread each parameter that is a dataclass into its options."""
    own = inspect.signature(command).parameters
    groups = {
        name: parameter.annotation
        for name, parameter in own.items()
        if hasattr(parameter.annotation, "__dataclass_fields__")
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command)
    def spread(**values: Any) -> None:
        grouped = {
            name: group(**{member: values.pop(member) for member in members[name]}) for name, group in groups.items()
        }
        command(**values, **grouped)

    parameters = [parameter for name, parameter in own.items() if name not in groups]
    parameters += [parameter for group in members.values() for parameter in group.values()]
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def import_files(ledger: Ledger, settings: "Settings", paths: list[Path], flags: LogFlags) -> "ImportSummary":
    from condormeter.collect.importer import Importer
    from condormeter.reports.selection import find_zone
    from condormeter.sources.files.input_file import LogOptions

    zone = find_zone(flags.log_timezone) if flags.log_timezone else None
    importer = Importer(ledger, settings, LogOptions(zone, flags.log_year, flags.log_schedd, flags.log_owner), say)
    if not sys.stderr.isatty():
        is_due = _every(_PLAIN_PROGRESS_SECONDS, _PLAIN_PROGRESS_SECONDS)
        return importer.run(
            paths, lambda done, total: say(f"Reading: {done / max(1, total):.0%}.") if is_due() else None
        )
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Reading", total=None)
        return importer.run(paths, lambda done, total: progress.update(task, completed=done, total=total))


def _every(seconds: float, first_seconds: float) -> Callable[[], bool]:
    next_time = time.monotonic() + first_seconds

    def is_due() -> bool:
        nonlocal next_time
        if has_come := time.monotonic() >= next_time:
            next_time = time.monotonic() + seconds
        return has_come

    return is_due


def show_upgrade_progress() -> Callable[[str, int, int], None]:
    """Return a function that prints a line every few seconds, for a terminal and the journal alike."""
    is_due = _every(_PROGRESS_SECONDS, 1)

    def show(step: str, done: int, total: int) -> None:
        if is_due():
            say(f"Upgrading the ledger: {step}, {done / total:.0%}.")
            systemd.notify(
                f"EXTEND_TIMEOUT_USEC={_STEP_ALLOWANCE_SECONDS * 10**6}\nSTATUS=Upgrading the ledger: {step}"
            )

    return show


def start_logging(level: str) -> None:
    import logging

    import structlog

    # APScheduler would repeat the daemon's own warning of a skipped poll.
    logging.getLogger("apscheduler").setLevel(logging.ERROR)
    shared: list[Any] = [structlog.processors.add_log_level, structlog.processors.TimeStamper("iso")]
    if sys.stderr.isatty():
        # Rich's tracebacks would show local variables, and so tokens.
        shared.append(
            structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback, repr_native_str=True)
        )
    else:
        shared += [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    structlog.configure(
        shared,
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )


@dataclass
class _Places:
    config: Annotated[Path | None, Option(metavar="FILE", help="The TOML configuration.")] = None
    state_dirs: Annotated[
        list[Path] | None,
        Option("--state-dir", metavar="DIR", help="Where the ledger is. Repeat it to read several ledgers as one."),
    ] = None
    sources: Annotated[
        list[Path] | None,
        Option(
            "--from",
            metavar="PATH",
            help="Read this file or directory, or - for standard input, and not the ledger. Repeatable.",
        ),
    ] = None


@dataclass
class SourceFlags(LogFlags, _Places):
    def settings(self, **flags: Any) -> "Settings":
        return Place(self.config, next(iter(self.state_dirs or ()), None)).settings(**flags)

    @contextmanager
    def open(
        self, settings: "Settings", period: tuple[int, int] = (0, END_OF_TIME), *, is_scratch: bool = False
    ) -> Iterator[tuple[Ledger, int]]:
        """Yield a ledger, and how many records or files could not be read."""
        state_dirs = list(dict.fromkeys(path.resolve() for path in self.state_dirs or ()))
        if self.sources or is_scratch:
            opened = scratch_ledger()
        elif len(state_dirs) > 1:
            from condormeter.ledger.merging import merged_ledgers

            opened = merged_ledgers(state_dirs, settings.reconciling, period, say)
        else:
            opened = read_ledger(settings.state_dir, say)
        with opened as ledger:
            ledger.policy = settings.reconciling
            yield ledger, import_files(ledger, settings, self.sources, self).lost_records if self.sources else 0
