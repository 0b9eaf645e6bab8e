"""The commands for alerts and the digest."""

import getpass
import os
import time
from datetime import datetime
from typing import Annotated

import typer
from typer import Argument, Option

from condormeter.cli.common import (
    Place,
    show_upgrade_progress,
    with_option_groups,
)
from condormeter.cli.reports import group_with_reports
from condormeter.errors import CondormeterError
from condormeter.ledger.opening import open_ledger, require_ledger
from condormeter.model.units import SECONDS_PER_DAY
from condormeter.text import printable

app = typer.Typer(
    cls=group_with_reports("condormeter alerts", {"list": "alerts"}),
    no_args_is_help=True,
    rich_markup_mode=None,
    help="List, silence and test alerts.",
    epilog="Example: condormeter alerts list",
)
_LONGEST_SILENCE_SECONDS = 10 * 366 * SECONDS_PER_DAY


@app.command(epilog='Example: condormeter alerts silence --host node17 --for 2d --comment "new disk is on order"')
@with_option_groups
def silence(
    place: Place,
    length: Annotated[str, Option("--for", metavar="DURATION", help="As in 90m, 12h, 3d or 2w.")],
    comment: Annotated[str, Option(metavar="TEXT", help="Why, for the other administrators.")],
    owner: Annotated[str | None, Option(metavar="NAME", help="Alerts about this owner's jobs.")] = None,
    batch: Annotated[str | None, Option(metavar="NAME", help="Alerts about batches of this name.")] = None,
    host: Annotated[str | None, Option(metavar="NAME", help="Alerts about this host.")] = None,
    rule: Annotated[str | None, Option(metavar="NAME", help="Alerts by this rule.")] = None,
) -> None:
    """Send no messages about some alerts for a while. They must have all the names given. No restart is needed."""
    from condormeter.alerts.evaluator import require_rule
    from condormeter.ledger.alerts import add_silence, load_alerts
    from condormeter.model.alerts import Silence
    from condormeter.reports.selection import parse_duration

    settings, seconds, now = place.settings(), parse_duration(length, "for"), int(time.time())
    if not (owner or batch or host or rule):
        raise CondormeterError("name what to silence: --owner, --batch, --host or --rule")
    if host and (owner or batch):
        raise CondormeterError("an alert is about a host or about a batch, so --host goes with --rule alone")
    if not 1 <= seconds <= _LONGEST_SILENCE_SECONDS:
        raise CondormeterError("--for must be between a second and ten years")
    if rule:
        require_rule(rule := rule.lower(), "--rule")
    require_ledger(settings.state_dir)
    author = os.environ.get("SUDO_USER") or getpass.getuser()
    new = Silence(0, now, now + round(seconds), comment, author, owner or None, batch or None, host or None, rule)
    with open_ledger(settings.state_dir, show_upgrade_progress()) as ledger:
        add_silence(ledger, new)
        firing = (alert for alert in load_alerts(ledger) if alert.is_firing)
        covered = sum(any(new.covers(alert.subject, rule) for rule in alert.rules) for alert in firing)
    until = datetime.fromtimestamp(new.until_time, settings.timezone).strftime("%Y-%m-%d %H:%M %Z")
    print(f"Silence {new.id} lasts until {until}. Alerts that fire now and that it covers: {covered}.")


@app.command(epilog="Example: condormeter alerts unsilence 3")
@with_option_groups
def unsilence(silence_id: Annotated[int, Argument(metavar="ID", help="From `alerts list`.")], place: Place) -> None:
    """Lift a silence. What still fires, and has not been announced, is announced at the next poll."""
    from condormeter.ledger.alerts import lift_silence

    state_dir = place.settings().state_dir
    require_ledger(state_dir)
    with open_ledger(state_dir, show_upgrade_progress()) as ledger:
        if not lift_silence(ledger, silence_id, time.time()):
            raise CondormeterError(f"there is no silence {silence_id}; see `condormeter alerts list`")
    print(f"Silence {silence_id} is lifted.")


@app.command("test", epilog="Example: condormeter alerts test --owner alice")
@with_option_groups
def try_out(
    place: Place,
    owners: Annotated[list[str] | None, Option("--owner", metavar="NAME", help="Also mail this owner.")] = None,
) -> None:
    """Send a message through every route. It prints each service's answer."""
    from condormeter.alerts.notify import try_routes
    from condormeter.service.account import choose_account

    if account := choose_account(None):
        account.adopt_environment()
    settings, has_failed = place.settings(), False
    for is_taken, route, answer in try_routes(settings, owners or []):
        print(printable(f"{'ok' if is_taken else 'FAIL':<4}  {route}: {answer}"), flush=True)
        has_failed |= not is_taken
    if settings.alerts.mail_owners and not owners:
        print("note  owners: none was mailed; name one with --owner")
    elif owners and not settings.alerts.mail_owners:
        print("note  owners: they get digests, but no alerts until alerts.mail_owners is true")
    raise typer.Exit(int(has_failed))
