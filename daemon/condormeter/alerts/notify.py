"""Who is told of an alert. Each message waits in the ledger until its service has taken it."""

import logging
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from hashlib import sha256
from urllib.parse import unquote, urlsplit

import structlog

from condormeter.alerts.mail import DeliveryError, Mailer, RefusedMailError, UnconfirmedError
from condormeter.alerts.messages import Notice, compose, inert, one_line
from condormeter.errors import CondormeterError
from condormeter.ledger.alerts import (
    Message,
    add_messages,
    forget_other_routes,
    next_message,
    remove_message,
    update_message,
)
from condormeter.ledger.database import Ledger
from condormeter.model.alerts import Escalation, Subject, SubjectKind
from condormeter.model.units import SECONDS_PER_DAY
from condormeter.settings.alerts import AlertSettings
from condormeter.settings.sections import Settings

log = structlog.get_logger()
_TRIES_BEFORE_PASSING = 3
_LEAST_DELAY_SECONDS, _PATIENCE_SECONDS = 300, 7 * SECONDS_PER_DAY
_ANSWER_SECONDS = 60
_LEAST_SECRET_CHARACTERS = 4
_MAX_REASON_CHARACTERS = 400
_DETAILS = ("Socket Exception", "Response Details")
_ONE_AT_A_TIME = threading.Lock()
"""All services share Apprise's log, and its lines do not say whose they are."""


class Service:
    def __init__(self, number: int, url: str) -> None:
        try:
            import apprise
        except ImportError:
            raise CondormeterError("notifications need Apprise: pip install 'condormeter[notify]'") from None
        self._logger = logging.getLogger("apprise")
        self._logger.propagate = False
        self._logger.setLevel(logging.DEBUG)
        self._apprise = apprise.Apprise()
        if not self._apprise.add(url):
            raise CondormeterError(
                f"notification URL number {number} is not one that Apprise knows, such as json://host/path"
            )
        if "rto=" not in url:  # Apprise waits 4 s. A slower service would get each message again and again.
            for server in self._apprise:
                server.socket_read_timeout = _ANSWER_SECONDS
        self.key = f"notifications:{sha256(url.encode()).hexdigest()[:12]}"
        self.name = f"notification URL number {number}"
        # Any part of a URL may be its secret, even the host.
        rest = url.partition("://")[2]
        parts = {part for spelling in (rest, unquote(rest)) for part in re.split(r"[/:@?&=,#]", spelling)}
        self._secrets = sorted((part for part in parts if len(part) >= _LEAST_SECRET_CHARACTERS), key=len, reverse=True)
        self._secrets += filter(None, [urlsplit(url).password])

    def send(self, message: Message) -> str:
        with _ONE_AT_A_TIME:
            return self._send(message)

    def _send(self, message: Message) -> str:
        self._logger.addHandler(listener := _Listener())
        try:
            kind = "warning" if message.is_firing else "success"
            if self._apprise.notify(title=message.title, body=message.body, notify_type=kind, body_format="text"):
                return "the service took it"
        finally:
            self._logger.removeHandler(listener)
        reason = " ".join(" ".join(listener.lines).split()) or "Apprise gave no reason"
        for secret in self._secrets:
            reason = re.sub(re.escape(secret), "***", reason, flags=re.IGNORECASE)
        raise DeliveryError(reason[:_MAX_REASON_CHARACTERS])


Route = Service | Mailer


class Notifier:
    """Every route has its own queue, so that one failing service neither blocks the others nor makes them repeat."""

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self.ledger, self.settings = ledger, settings
        self.services = open_services(settings.alerts)
        self.routes: list[Route] = [*self.services, *([Mailer(settings.mail)] if settings.mail.host else [])]
        forget_other_routes(ledger, [route.key for route in self.routes], time.time() - _PATIENCE_SECONDS)

    def enqueue(self, notices: list[Notice], now: int) -> None:
        by_reader: defaultdict[tuple[str, str | None], list[Notice]] = defaultdict(list)
        for notice in notices:
            for reader in self._readers(notice):
                by_reader[reader].append(notice)
        messages = [
            Message(route, recipient, *words, now)
            for (route, recipient), own in by_reader.items()
            for words in compose(own, one_line if recipient else inert, self._link)
        ]
        if messages and (dropped := add_messages(self.ledger, messages)):
            log.warning("notification.dropped", messages=dropped, reason="too many are waiting")

    def contacts(self, groups: Sequence[str]) -> set[str]:
        return {address for group in groups for address in self.settings.mail.contacts_of(group)}

    def _readers(self, notice: Notice) -> set[tuple[str, str | None]]:
        """Return the routes that a notice takes, with the address for mail."""
        alerts, mail = self.settings.alerts, self.settings.mail
        addresses, services = {mail.address_of(notice.subject.owner) if alerts.mail_owners else None} - {None}, []
        if alerts.copy_contacts or not addresses or notice.escalation >= Escalation.CONTACT:
            addresses.update(self.contacts(notice.groups))
        if alerts.copy_admins or not addresses or notice.escalation == Escalation.ADMINS:
            addresses, services = addresses.union(mail.admins), self.services
        return {
            *((service.key, None) for service in services),
            *((Mailer.key, address) for address in addresses if mail.host),
        }

    def _link(self, subject: Subject) -> str | None:
        if subject.kind == SubjectKind.HOST:
            return self.settings.web.link("host", host=subject.name)
        return self.settings.web.link("batch" if subject.name else "owner", owner=subject.owner, batch=subject.name)

    def send_next(self, route: Route) -> bool:
        """Return whether there was anything to send."""
        if (oldest := next_message(self.ledger, route.key, time.time())) is None:
            return False
        if self._try(route, oldest):
            return True
        # Either the service is down or it will never take this message. Another message tells which.
        other = next_message(self.ledger, route.key, time.time(), other_than=oldest)
        if oldest.tries < _TRIES_BEFORE_PASSING or other is None or not self._try(route, other):
            raise CondormeterError(f"{route.name} did not take a message, which is kept: {oldest.error}")
        if not self._try(route, oldest):
            self._put_off(route, oldest)
        return True

    def _try(self, route: Route, message: Message) -> bool:
        """Return whether the message is out of the way."""
        try:
            route.send(message)
        except UnconfirmedError as error:
            log.warning("notification.unconfirmed", route=route.name, title=message.title, reason=str(error))
        except DeliveryError as error:
            message.tries, message.error = message.tries + 1, str(error)
            update_message(self.ledger, message)
            if isinstance(error, RefusedMailError):
                self._put_off(route, message)
            return isinstance(error, RefusedMailError)
        remove_message(self.ledger, message)
        return True

    def _put_off(self, route: Route, message: Message) -> None:
        age_seconds = int(time.time()) - message.created_time
        if message.due_time and age_seconds > _PATIENCE_SECONDS:
            log.error("notification.dropped", route=route.name, title=message.title, reason=message.error)
            remove_message(self.ledger, message)
            return
        if not message.due_time:
            log.error("notification.refused", route=route.name, title=message.title, reason=message.error)
        message.due_time = int(time.time()) + max(_LEAST_DELAY_SECONDS, age_seconds)
        update_message(self.ledger, message)


def try_routes(settings: Settings, owners: Sequence[str]) -> Iterator[tuple[bool, str, str]]:
    """Send a test message through each route. Yield whether it was taken, the route, and the answer."""
    mail, mailer = settings.mail, Mailer(settings.mail)
    tests: list[tuple[Route, str | None, str]] = [
        (service, None, service.name) for service in open_services(settings.alerts)
    ]
    tests += [(mailer, admin, f"administrator {admin}") for admin in mail.admins]
    tests += [
        (mailer, address, f"contact of {group}, {address}")
        for group, all_ in mail.group_contacts.items()
        for address in all_
    ]
    for owner in owners:
        if (address := mail.address_of(owner)) is None:
            raise CondormeterError(f"--owner {owner}: no address; see mail.owner_address and mail.owner_addresses")
        tests.append((mailer, address, f"owner {owner}, {address}"))
    if not tests:
        raise CondormeterError("no route is configured; see alerts.notify_urls_file and [mail]")
    for route, recipient, name in tests:
        body = f"This is a test by `condormeter alerts test`. Alerts reach you as: {name}. There is nothing to do."
        try:
            yield True, name, route.send(Message(route.key, recipient, "TEST: condormeter", body, False, 0))
        except DeliveryError as error:
            yield False, name, str(error)


class _Listener(logging.Handler):
    """Apprise gives the reason for a failure only to its log."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING or str(record.msg).startswith(_DETAILS):
            self.lines.append(record.getMessage())


def open_services(settings: AlertSettings) -> list[Service]:
    return [Service(number, url) for number, url in enumerate(dict.fromkeys(settings.read_notify_urls()), 1)]
