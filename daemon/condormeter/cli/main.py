"""The entry point, and the commands that collect and deliver."""

import gc
import io
import os
import signal
import sqlite3
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from condormeter import __version__
from condormeter.cli import reports
from condormeter.cli.common import (
    EXIT_INCOMPLETE,
    InfluxFlags,
    LogFlags,
    Place,
    Pools,
    Since,
    Until,
    import_files,
    parse_period,
    say,
    start_logging,
    with_option_groups,
)
from condormeter.errors import CondormeterError
from condormeter.ledger.database import Ledger, explain, sole_sender
from condormeter.text import printable

if TYPE_CHECKING:
    from condormeter.config import Settings

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    help="Wall time, CPU efficiency, accounting and alerts for HTCondor, run by run.",
    epilog="Example: condormeter report running --pool cm.example.org",
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"condormeter {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", metavar=" ", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command(epilog="Example: condormeter run --pool cm.example.org --influx-url http://localhost:8086")
@with_option_groups
def run(
    place: Place,
    influx: InfluxFlags,
    once: Annotated[bool, Option("--once", metavar=" ", help="Poll once, deliver everything, and exit.")] = False,
    interval: Annotated[float | None, Option(metavar="SECONDS", help="Between polls; 60 by default.")] = None,
    pools: Pools = None,
) -> None:
    """Poll every schedd, keep the ledger, and write to InfluxDB."""
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # The main thread may hold the event's lock as the signal arrives.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    settings = place.settings(pools=pools, interval_seconds=interval, influx=influx.section)
    start_logging(settings.log_level)
    from condormeter.service.workers import Workers

    with ExitStack() as stack:
        if not stack.enter_context(sole_sender(settings.state_dir)):
            raise CondormeterError(f"another condormeter is using {settings.state_dir}; stop it, or give --state-dir")
        ledger = stack.enter_context(Ledger(settings.state_dir))
        workers = stack.enter_context(Workers(settings.condor, stop))
        workers.warm_up()
        from condormeter.service.daemon import Daemon

        daemon = Daemon(settings, ledger, workers, stop)
        if once:
            daemon.run_once()
            return
        if settings.health.port:
            from condormeter.service.listener import listening

            stack.enter_context(listening(daemon, settings.health.address, settings.health.port))
        daemon.run()


@app.command("import", epilog="Example: condormeter import /var/lib/condor/spool/*history*")
@with_option_groups
def import_(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Files, directories, or - for standard input.")],
    place: Place,
    influx: InfluxFlags,
    logs: LogFlags,
) -> None:
    """Add history files, saved condor_q output or event logs to the ledger. Nothing is counted twice."""
    settings = place.settings(influx=influx.section)
    start_logging(settings.log_level)
    with Ledger(settings.state_dir) as ledger:
        summary = import_files(ledger, settings, paths, logs)
        gaps = f" Gaps filled: {summary.filled_gaps}." if summary.filled_gaps else ""
        lost = f" Left out: {summary.lost_records}." if summary.lost_records else ""
        say(f"Files: {summary.files}. Records: {summary.records}. Jobs changed: {summary.changed_jobs}.{gaps}{lost}")
        _deliver(ledger, settings)
    if summary.lost_records:
        raise typer.Exit(EXIT_INCOMPLETE)


def _deliver(ledger: Ledger, settings: "Settings") -> None:
    if settings.influx.url:
        from condormeter.influx.delivery import deliver_everything

        with sole_sender(settings.state_dir) as is_ours:
            if not is_ours:
                say("The running daemon will send the changes to InfluxDB.")
            elif points := deliver_everything(ledger, settings):
                say(f"Points sent: {points}.")
            else:
                say("Nothing new to send. To fill another bucket, use `condormeter resend`.")


app.add_typer(reports.app, name="report")
app.command(epilog="Example: condormeter job 1234.0 --pool cm.example.org")(reports.job)


@app.command(epilog="Example: condormeter check --config /etc/condormeter/condormeter.toml")
@with_option_groups
def check(place: Place, influx: InfluxFlags, pools: Pools = None) -> None:
    """Try the configuration, the pool, each schedd and InfluxDB, and name the cure for what fails."""
    from condormeter.service.check import check as try_everything

    has_failed = False
    for result in try_everything(place.settings(pools=pools, influx=influx.section)):
        print(printable(f"{result.level:<4}  {result.subject}: {result.text}"), flush=True)
        has_failed |= result.level == "FAIL"
    raise typer.Exit(int(has_failed))


@app.command(epilog="Example: condormeter resend --since 2026-11-01 --influx-url http://localhost:8086")
@with_option_groups
def resend(
    place: Place,
    influx: InfluxFlags,
    since: Since = None,
    until: Until = None,
    refused: Annotated[
        bool, Option("--refused", metavar=" ", help="Only the points that InfluxDB has refused.")
    ] = False,
) -> None:
    """Send runs, jobs and roll-ups from the ledger again, to refill a new or restored InfluxDB."""
    from condormeter.influx.client import Influx
    from condormeter.influx.delivery import Delivery
    from condormeter.influx.rollups import update_rollups

    settings = place.settings(influx=influx.section)
    start_logging(settings.log_level)
    period = parse_period(since, until, settings.timezone)
    if not settings.influx.url:
        raise CondormeterError("no InfluxDB is configured; give --influx-url")
    with Ledger(settings.state_dir, read_only=True), Ledger(settings.state_dir) as ledger:
        delivery = Delivery(ledger, Influx(settings.influx))
        update_rollups(ledger, delivery.influx, settings.dag.max_job_types)
        say(f"Points sent: {sum(delivery.resend_refused() if refused else delivery.resend(*period))}.")
        if delivery.refused_points:
            raise CondormeterError(f"InfluxDB refused {delivery.refused_points} of them, which stay in the ledger")


@app.command(epilog="Example: condormeter recompute --config /etc/condormeter/condormeter.toml")
@with_option_groups
def recompute(place: Place, influx: InfluxFlags) -> None:
    """Apply the present default watts, PUE, CO2 figure and job type pattern to all jobs in the ledger."""
    from condormeter.ledger.recorder import Recorder

    settings = place.settings(influx=influx.section)
    start_logging(settings.log_level)
    with Ledger(settings.state_dir, read_only=True), Ledger(settings.state_dir) as ledger:
        Recorder(ledger, settings.rules).recompute()
        _deliver(ledger, settings)


def tune_interpreter() -> None:
    # influxdb-client imports numpy, whose threads would spin for nothing.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Records form no cycles, and the default threshold makes the collector walk them over and over.
    gc.set_threshold(200_000, 20, 100)


def main() -> None:
    tune_interpreter()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except CondormeterError as error:
        sys.exit(f"condormeter: {printable(str(error))}")
    except sqlite3.Error as error:
        sys.exit(f"condormeter: {explain(error)}")
    except OSError as error:
        sys.exit(
            printable(f"condormeter: {error.filename}: {error.strerror}" if error.filename else f"condormeter: {error}")
        )
