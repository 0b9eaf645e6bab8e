"""The entry point, and the commands that collect and deliver."""

import atexit
import gc
import io
import os
import signal
import sqlite3
import sys
import tempfile
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from condormeter import __version__
from condormeter.cli import alerts, exports, install, letters
from condormeter.cli.common import (
    EXIT_INCOMPLETE,
    InfluxFlags,
    LogFlags,
    Place,
    Pools,
    Since,
    SourceFlags,
    Until,
    import_files,
    say,
    show_upgrade_progress,
    start_logging,
    with_option_groups,
)
from condormeter.cli.reports import group_with_reports
from condormeter.errors import CondormeterError
from condormeter.ledger.database import Ledger
from condormeter.ledger.directory import explain, running_daemon, sole_daemon
from condormeter.ledger.opening import open_ledger, require_ledger
from condormeter.ledger.rollups.refreshing import refresh_rollups
from condormeter.ledger.upgrade import UpgradeProgress
from condormeter.outputs.influx.backlog import OUTPUT, Withheld, trust_the_ledger
from condormeter.reports.questions import NAMES
from condormeter.reports.selection import parse_period
from condormeter.text import printable

if TYPE_CHECKING:
    from condormeter.outputs.influx.sums import SumDelivery
    from condormeter.settings.sections import Settings

app = typer.Typer(
    cls=group_with_reports("condormeter", {"job": "job"}),
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    help="Wall time, CPU efficiency, accounting and alerts for HTCondor, run by run.",
    epilog="Example: condormeter report running --pool cm.example.org",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"condormeter {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command(epilog="Example: condormeter run --pool cm.example.org --influx-url http://localhost:8086")
@with_option_groups
def run(
    place: Place,
    influx: InfluxFlags,
    once: Annotated[bool, Option("--once", help="Poll once, deliver everything, and exit.")] = False,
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
    from condormeter.sources.pool.workers import Workers

    with ExitStack() as stack:
        stack.enter_context(sole_daemon(settings.state_dir, [OUTPUT] if settings.influx.url else []))
        ledger = stack.enter_context(
            open_ledger(settings.state_dir, partial(_upgrade_unless, stop, show_upgrade_progress()))
        )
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


def _upgrade_unless(stop: threading.Event, show: UpgradeProgress, step: str, done: int, total: int) -> None:
    if stop.is_set():
        raise CondormeterError("stopped while upgrading the ledger; the next start goes on from there")
    show(step, done, total)


@app.command("import", epilog="Example: condormeter import /var/lib/condor/spool/*history*")
@with_option_groups
def import_(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Files, directories, or - for standard input.")],
    place: Place,
    influx: InfluxFlags,
    logs: LogFlags,
) -> None:
    """Add files to the ledger. They may be histories, saved condor_q output or event logs. Nothing counts twice."""
    settings = place.settings(influx=influx.section)
    start_logging(settings.log_level)
    with open_ledger(settings.state_dir, show_upgrade_progress()) as ledger:
        summary = import_files(ledger, settings, paths, logs)
        gaps = f" Gaps filled: {summary.filled_gaps}." if summary.filled_gaps else ""
        lost = f" Left out: {summary.lost_records}." if summary.lost_records else ""
        say(f"Files: {summary.files}. Records: {summary.records}. Jobs changed: {summary.changed_jobs}.{gaps}{lost}")
        _deliver(ledger, settings)
    if summary.lost_records:
        raise typer.Exit(EXIT_INCOMPLETE)


def _deliver(ledger: Ledger, settings: "Settings") -> None:
    if not settings.influx.url:
        return
    if (daemon := running_daemon(settings.state_dir)) and OUTPUT in daemon.outputs:
        say("The running daemon will send the changes to InfluxDB.")
        return
    from condormeter.outputs.influx.delivery import Delivery
    from condormeter.outputs.influx.sums import SumDelivery
    from condormeter.sources.influx.connection import InfluxQueryError, InfluxUnavailableError

    sums = SumDelivery(delivery := Delivery(ledger, settings))
    try:
        while delivery.send_records() or delivery.send_spooled(is_sample=True):
            pass
        withheld = sums.send_changed()
    except InfluxUnavailableError as error:
        raise CondormeterError(
            f"{error}. The records are in the ledger, and the next run or import sends them"
        ) from None
    except InfluxQueryError as error:
        raise CondormeterError(f"runs and jobs were sent, but {error}") from None
    _report_delivery(sums, withheld, "Nothing new to send. To fill another bucket, use `condormeter resend`.")


def _report_delivery(sums: "SumDelivery", withheld: Withheld, if_nothing: str) -> None:
    counts = sums.delivery.counts
    if sums.restored_points:
        say(f"Runs and jobs that only InfluxDB had, and the ledger has again: {sums.restored_points}.")
    expired = (
        f" Older than the bucket's retention, and so dropped there: {counts['expired']}." if counts["expired"] else ""
    )
    say(f"Points sent: {counts['sent']}.{expired}" if counts["sent"] else if_nothing)
    if withheld.sums:
        say(f"Incomplete: {withheld.message}.")


app.add_typer(
    typer.Typer(no_args_is_help=True, rich_markup_mode=None),
    name="report",
    cls=group_with_reports("condormeter report", {name: name for name in NAMES if name not in ("job", "alerts")}),
    help="Answer questions from the ledger, or from HTCondor's files.",
    epilog="Example: condormeter report usage --by group --since 30d",
)
app.command(epilog="Example: sudo condormeter setup --pool cm.example.org")(install.setup)
app.command(epilog="Example: condormeter check --config /etc/condormeter/condormeter.toml")(install.check)
app.add_typer(exports.app, name="export")
app.add_typer(alerts.app, name="alerts")
app.command(epilog="Example: condormeter digest --since 7d --out mails")(letters.digest)
app.command(epilog="Example: condormeter statements --month 2026-11 --out mails")(letters.statements)


@app.command(epilog="Example: condormeter serve --from /var/lib/condor/spool/history")
@with_option_groups
def serve(
    source: SourceFlags, port: Annotated[int | None, Option(metavar="N", help="On loopback; 9811 by default.")] = None
) -> None:
    """Show the ledger in a browser, and as a JSON API. With --from it needs no daemon."""
    from condormeter.settings.loading import find_config_file
    from condormeter.web import app as web
    from condormeter.web.live_settings import LiveSettings

    if len(source.state_dirs or ()) > 1:
        raise CondormeterError("serve shows one ledger, so give --state-dir once")
    # uvicorn passes the signal on once it has stopped, and the files' ledger must then be removed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as stack:
        if source.sources:
            source.state_dirs = [Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="condormeter-")))]
        live = LiveSettings(partial(source.settings, web={"port": port}), find_config_file(source.config))
        if source.sources:
            import_files(stack.enter_context(open_ledger(live.get().state_dir)), live.get(), source.sources, source)
        require_ledger(live.get().state_dir)
        web.serve(live, say)


@app.command(epilog="Example: condormeter resend --since 2026-11-01 --influx-url http://localhost:8086")
@with_option_groups
def resend(
    place: Place,
    influx: InfluxFlags,
    since: Since = None,
    until: Until = None,
    refused: Annotated[bool, Option("--refused", help="Only the points that InfluxDB has refused.")] = False,
    trust_ledger: Annotated[
        bool,
        Option("--trust-ledger", help="If InfluxDB cannot be read: send sums even so. They may lower its own."),
    ] = False,
) -> None:
    """Refill a new or restored InfluxDB. It sends runs, jobs and sums from the ledger again."""
    from condormeter.outputs.influx.delivery import Delivery
    from condormeter.outputs.influx.sums import SumDelivery

    settings = place.settings(influx=influx.section)
    start_logging(settings.log_level)
    period = parse_period(since, until, settings.timezone)
    if not settings.influx.url:
        raise CondormeterError("no InfluxDB is configured; give --influx-url")
    require_ledger(settings.state_dir)
    with open_ledger(settings.state_dir, show_upgrade_progress()) as ledger:
        sums, withheld = SumDelivery(delivery := Delivery(ledger, settings)), Withheld()
        if trust_ledger:
            trust_the_ledger(ledger)
        if refused:
            delivery.resend_refused()
        else:
            withheld = sums.resend(*period)
    _report_delivery(sums, withheld, "Points sent: 0.")
    if delivery.counts["refused"]:
        raise CondormeterError(f"InfluxDB refused {delivery.counts['refused']} of them, which stay in the ledger")
    if withheld.sums:
        raise typer.Exit(EXIT_INCOMPLETE)


@app.command(epilog="Example: condormeter upgrade --state-dir /var/lib/condormeter")
@with_option_groups
def upgrade(place: Place) -> None:
    """Bring the ledger's format and rollups up to date. The daemon does so too. It is safe to interrupt."""
    state_dir = place.settings().state_dir
    require_ledger(state_dir)
    with open_ledger(state_dir, on_progress := show_upgrade_progress()) as ledger:
        refresh_rollups(ledger, on_progress)
        say("The ledger is up to date.")


@app.command(epilog="Example: condormeter recompute --config /etc/condormeter/condormeter.toml")
@with_option_groups
def recompute(place: Place, influx: InfluxFlags) -> None:
    """Work out past jobs again: after an upgrade, or for new default watts, PUE, CO2 intensity or job types."""
    from condormeter.ledger.recorder import Recorder

    settings = place.settings(influx=influx.section)
    start_logging(settings.log_level)
    require_ledger(settings.state_dir)
    with open_ledger(settings.state_dir, show_upgrade_progress()) as ledger:
        Recorder(ledger, settings.reconciling).recompute()
        say("All jobs have been worked out again.")
        _deliver(ledger, settings)


def tune_interpreter() -> None:
    # influxdb-client imports numpy, whose threads would spin for nothing.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Records form no cycles, and the default threshold makes the collector walk them over and over.
    gc.set_threshold(200_000, 20, 100)
    atexit.register(gc.freeze)  # Otherwise Python would search all objects for cycles, just before it exits.


def main() -> None:
    tune_interpreter()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except CondormeterError as error:
        sys.exit(f"condormeter: {printable(str(error))}")
    except sqlite3.Error as error:
        sys.exit(f"condormeter: {explain(error, Place.chosen_state_dir)}")
    except OSError as error:
        sys.exit(
            printable(f"condormeter: {error.filename}: {error.strerror}" if error.filename else f"condormeter: {error}")
        )
