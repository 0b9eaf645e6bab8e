"""The commands that mail a period's digests and statements."""

import time
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated
from zoneinfo import ZoneInfo

import typer
from typer import Option

from condormeter.cli.common import (
    EXIT_INCOMPLETE,
    Place,
    Since,
    SourceFlags,
    Until,
    say,
    show_upgrade_progress,
    with_option_groups,
)
from condormeter.errors import CondormeterError
from condormeter.ledger.opening import open_ledger, read_ledger
from condormeter.reports.selection import parse_period
from condormeter.text import counted


@with_option_groups
def digest(
    source: SourceFlags,
    since: Since = None,
    until: Until = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write OWNER.eml files there, and send nothing.")] = None,
) -> None:
    """Mail each owner what to change, once for a period. By default that is last week, from Monday to Monday."""
    from condormeter.reports.digest import digests
    from condormeter.reports.selection import Selection
    from condormeter.service.digest import send_digests, write_digests

    settings, sources = source.settings(), source.sources
    mail, period = settings.mail, _digest_period(since, until, settings.timezone)
    if not out and (sources or not (mail.host and (mail.admins or mail.owner_address or mail.owner_addresses))):
        cause = "with --from, nothing would record what was sent" if sources else "[mail] has no host or no addresses"
        raise CondormeterError(f"{cause}; give --out DIR to write the mails to files")
    with source.open(settings) as (ledger, losses):
        selection = Selection(zone=settings.timezone, since_time=period[0], until_time=period[1])
        found = list(digests(ledger, selection, settings))
    if not found:
        say(f"Nothing ran from {selection.local(period[0])} to {selection.local(period[1])}, so there is no digest.")
    elif out:
        write_digests(found, settings, out)
        say(f"Wrote {counted(len(found) - 1, 'mail')} for owners to {out}, and the pool's to {out / 'admins'}.")
    else:
        with open_ledger(settings.state_dir, show_upgrade_progress()) as ledger:
            sent = send_digests(found, settings, ledger, period)
        say(str(sent))
        for fault in sent.faults:
            say(f"Left out: {fault}.")
        losses = len(sent.faults)
    if losses:
        raise typer.Exit(EXIT_INCOMPLETE)


def _digest_period(since: str | None, until: str | None, zone: ZoneInfo) -> tuple[int, int]:
    since_time, until_time = parse_period(since, until, zone)
    if since:
        return since_time, until_time if until else max(since_time + 1, int(time.time()))
    end = datetime.fromtimestamp(until_time if until else time.time(), zone)
    if not until:
        end = end.replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(days=end.weekday())
    return max(0, int((end - timedelta(weeks=1)).timestamp())), int(end.timestamp())


@with_option_groups
def statements(
    place: Place,
    month: Annotated[str | None, Option(metavar="YYYY-MM", help="By default, the last one.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write .eml files there, and send nothing.")] = None,
) -> None:
    """Mail each group's contact the month's statement: once, and only when it is complete."""
    from condormeter.alerts.mail import Mailer
    from condormeter.reports.billing import unknown_groups
    from condormeter.service.letters import Sent
    from condormeter.service.statements import due_months, send_statements, statements

    settings, sent = place.settings(), Sent()
    if not (settings.prices and settings.mail.group_contacts and (out or settings.mail.host)):
        raise CondormeterError("statements need [[prices]], mail.group_contacts and mail.host")
    chosen = month and datetime.fromtimestamp(parse_period(month, None, settings.timezone)[0], settings.timezone).date()
    with read_ledger(settings.state_dir, say) as ledger:
        found = [
            own
            for first in ([chosen] if chosen else due_months(ledger, settings))
            for own in statements(ledger, settings, first)
        ]
        for name in unknown_groups(ledger, settings.mail.group_contacts):
            say(f"mail.group_contacts: no group on record matches {name}. Check its spelling.")
        if out:
            out.mkdir(parents=True, exist_ok=True)
            for own in found:
                (out / f"{own.file_name}.eml").write_bytes(own.mail(Mailer(settings.mail), own.contacts).as_bytes())
            say(f"Wrote {counted(len(found), 'statement')} to {out}.")
            return
        with open_ledger(settings.state_dir, show_upgrade_progress()) as writer:
            send_statements(found, Mailer(settings.mail), writer, sent)
    say(str(sent) if found else "No group that has a contact used the pool in that month.")
    for fault in sent.faults:
        say(f"Left out: {fault.rstrip('.')}.")
    if sent.faults:
        raise typer.Exit(EXIT_INCOMPLETE)
