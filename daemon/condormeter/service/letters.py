"""Mails about a period, each of which is sent at most once."""

from collections.abc import Iterable
from email.message import EmailMessage
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from condormeter.alerts.mail import DeliveryError, Mailer, RefusedMailError
from condormeter.errors import CondormeterError
from condormeter.ledger.alerts import digests_of_period, note_digest
from condormeter.ledger.database import Ledger
from condormeter.ledger.directory import locked

_LOCK = "digest.lock"


class Letter(NamedTuple):
    subject: str
    """What tells it from the period's other letters to its recipient."""
    recipient: str
    mail: EmailMessage


class Sent(Struct):
    mails: int = 0
    earlier: int = 0
    faults: list[str] = []

    def __str__(self) -> str:
        return f"Mails sent: {self.mails}." + (
            f" Sent before, for this period: {self.earlier}." if self.earlier else ""
        )


def send_once(letters: Iterable[Letter], mailer: Mailer, ledger: Ledger, period: tuple[int, int], sent: Sent) -> None:
    with locked(ledger.state_dir / _LOCK):
        earlier = digests_of_period(ledger, *period)
        for subject, recipient, mail in letters:
            if (reader := f"{subject} {recipient}") in earlier:
                sent.earlier += 1
                if not earlier[reader]:
                    sent.faults.append(f"the mail to {recipient} was cut off unconfirmed, and is not sent twice")
                continue
            note = partial(note_digest, ledger, *period, reader)
            try:
                # It is noted before the server can have it, so a kill at any moment sends nothing twice.
                mailer.deliver(recipient, mail, partial(note, is_confirmed=False))
            except RefusedMailError as error:
                note(is_confirmed=None)
                sent.faults.append(str(error))
            except DeliveryError as error:
                raise CondormeterError(f"{error}. Mails sent: {sent.mails}. Run this again for the others") from None
            else:
                note(is_confirmed=True)
                sent.mails += 1
