"""A period's digests as mails: sent at most once each, or written to files."""

import textwrap
from collections.abc import Sequence
from email.message import EmailMessage
from pathlib import Path
from urllib.parse import quote

from condormeter.alerts.mail import Mailer
from condormeter.ledger.database import Ledger
from condormeter.reports.digest import Digest
from condormeter.reports.render.html import templates
from condormeter.service.letters import Letter, Sent, send_once
from condormeter.settings.sections import Settings
from condormeter.text import printable

_WIDTH = 76


def _mail(digest: Digest, recipients: Sequence[str], mailer: Mailer) -> EmailMessage:
    return mailer.compose(recipients, digest.title, as_text(digest), as_html(digest))


def _recipients(digest: Digest, settings: Settings) -> list[str]:
    return list(filter(None, [settings.mail.address_of(digest.owner)])) if digest.owner else settings.mail.admins


def write_digests(digests: list[Digest], settings: Settings, directory: Path) -> None:
    """Write each digest to a file. The pool's has everybody's usage, so it lies apart from the owners'."""
    mailer = Mailer(settings.mail)
    for digest in digests:
        path = directory / (f"{quote(digest.owner, safe='@')[:200]}.eml" if digest.owner else "admins/pool.eml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_mail(digest, _recipients(digest, settings), mailer).as_bytes())


def send_digests(digests: list[Digest], settings: Settings, ledger: Ledger, period: tuple[int, int]) -> Sent:
    mailer, sent = Mailer(settings.mail), Sent()
    for digest in digests:
        if digest.owner and not _recipients(digest, settings) and settings.mail.owner_address:
            sent.faults.append(f"{digest.owner} has no address. Add one to mail.owner_addresses")
    letters = (
        Letter(digest.owner or "", recipient, _mail(digest, [recipient], mailer))
        for digest in digests
        for recipient in _recipients(digest, settings)
    )
    send_once(letters, mailer, ledger, period, sent)
    return sent


def as_text(digest: Digest) -> str:
    def wrapped(text: str, indent: str = "") -> str:
        return textwrap.fill(printable(text), _WIDTH, initial_indent=indent, subsequent_indent=" " * len(indent))

    parts = [wrapped(f"{digest.used} {digest.trend or ''}")]
    parts += ["What to change"] if digest.changes else []
    for number, change in enumerate(digest.changes, 1):
        parts.append(wrapped(f"{change.batch}: this {change.saving}. {change.evidence}", f"{number}. "))
        parts.append("\n".join(f"       {line}" for line in change.submit_lines))
    for title, lines in _lists(digest).items():
        parts += [title, "\n".join(wrapped(line, "- ") for line in lines)]
    return "\n\n".join([*parts, digest.link or "`condormeter job ID` explains any job."]) + "\n"


def as_html(digest: Digest) -> str:
    return templates().get_template("digest.html").render(digest=digest, lists=_lists(digest))


def _lists(digest: Digest) -> dict[str, list[str]]:
    return ({"Badput": digest.losses} if digest.losses else {}) | digest.lists
