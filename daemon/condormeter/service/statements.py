"""A month's statement for each group's contact."""

import io
from collections.abc import Iterator
from datetime import date, datetime
from email.message import EmailMessage
from typing import NamedTuple

from dateutil.relativedelta import relativedelta

from condormeter.alerts.mail import Mailer
from condormeter.ledger.alerts import digests_of_period
from condormeter.ledger.database import Ledger
from condormeter.ledger.usage import core_seconds_by
from condormeter.model.accounts import lineage
from condormeter.reports.question import Asked
from condormeter.reports.questions.usage import UsageAndCost
from condormeter.reports.render.html import render
from condormeter.reports.render.output import exported_section, write_csv
from condormeter.reports.render.terminal import Terminal
from condormeter.reports.report import Report
from condormeter.reports.selection import Selection
from condormeter.service.letters import Letter, Sent, send_once
from condormeter.settings.sections import Settings
from condormeter.text import Medium, spell

_OPEN_MONTHS = 3
SUBJECT = "statement:"
"""In the ledger's list of what has been sent. No owner's name has a colon."""


class Statement(NamedTuple):
    report: Report
    selection: Selection
    contacts: list[str]

    @property
    def file_name(self) -> str:
        return self.selection.file_name(["statement"])

    def mail(self, mailer: Mailer, recipients: list[str]) -> EmailMessage:
        report, text, table = self.report, io.StringIO(), io.StringIO()
        Terminal(self.selection, text, None).write(report, None)
        write_csv(exported_section(report, report.section("charges"), "csv"), table)
        mail = mailer.compose(recipients, report.marked_title, text.getvalue())
        for kind, content in (("html", render(report, self.selection, Medium.PAGE)), ("csv", table.getvalue())):
            mail.add_attachment(content, subtype=kind, filename=f"{self.file_name}.{kind}")
        return mail


def of_month(month: date, group: str | None = None) -> UsageAndCost:
    since, until = (f"{own:%Y-%m}" for own in (month, month + relativedelta(months=1)))
    return UsageAndCost(since=since, until=until, group=group, subgroups=True, by=["group", "owner"])


def statements(ledger: Ledger, settings: Settings, month: date) -> Iterator[Statement]:
    """Yield one for each group that used the pool, with its subgroups. Who gets a group's gets none for its parts."""
    used = core_seconds_by(ledger, of_month(month).selection(settings), "group", has_open_runs=True)
    for group in sorted({name for own in used for name in lineage(own) if name}):
        above = {contact for name in lineage(group)[1:] if name for contact in settings.mail.contacts_of(name)}
        if contacts := sorted({*settings.mail.contacts_of(group)} - above):
            selection = (question := of_month(month, group)).selection(settings)
            yield Statement(question.ask(Asked(ledger, settings, selection)), selection, contacts)


def due_months(ledger: Ledger, settings: Settings) -> list[date]:
    """Return the last month. A long run can keep a month open for longer, so those just after a sent one count too."""
    today = datetime.now(settings.timezone).date()
    months = [today.replace(day=1) - relativedelta(months=count) for count in range(_OPEN_MONTHS + 1, 0, -1)]
    periods = (of_month(month).selection(settings).period for month in months)
    has_sent = [any(name.startswith(SUBJECT) for name in digests_of_period(ledger, *period)) for period in periods]
    return months[max(1, has_sent.index(True)) if any(has_sent) else -1 :]


def send_statements(found: list[Statement], mailer: Mailer, ledger: Ledger, sent: Sent) -> None:
    for own in found:
        subject, period = f"{SUBJECT}{own.selection.group}", (own.selection.since_time, own.selection.until_time)
        earlier = digests_of_period(ledger, *period)
        if own.report.shortfalls and any(f"{subject} {contact}" not in earlier for contact in own.contacts):
            sent.faults.append(f"{own.report.title}. {spell(own.report.shortfalls)}")
        else:
            send_once(
                (Letter(subject, to, own.mail(mailer, [to])) for to in own.contacts), mailer, ledger, period, sent
            )
