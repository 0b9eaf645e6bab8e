"""Mail, straight to the site's SMTP server."""

import re
import smtplib
import ssl
from base64 import b64encode
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import formatdate, make_msgid
from html import escape

from condormeter.alerts.messages import one_line
from condormeter.errors import CondormeterError
from condormeter.ledger.alerts import Message
from condormeter.settings.alerts import MailSettings
from condormeter.settings.types import read_secret

# RFC 5321 allows a server this long for a command, and for a whole mail.
_ANSWER_SECONDS, _ACCEPTANCE_SECONDS = 300, 600
_GO_ON_LOGGING_IN, _GO_ON_WITH_DATA = 334, 354


class DeliveryError(CondormeterError):
    pass


class RefusedMailError(DeliveryError):
    """The service works, and will not take this one message."""


class UnconfirmedError(DeliveryError):
    """The service has the whole message, and has not answered. To send it again would most likely repeat it."""


class Mailer:
    key = name = "mail"

    def __init__(self, settings: MailSettings) -> None:
        self.settings, path = settings, settings.template_file
        text, self._subject = read_secret(path) if path else "{text}", "{subject}"
        if found := re.match(r"(?i)subject:(.*)\s*", text):
            text, self._subject = text[found.end() :], found[1].strip()
        self._head, has_text, self._foot = text.partition("{text}")
        if not has_text or "{subject}" not in self._subject:
            raise CondormeterError(f"mail.template_file: {path} needs {{text}}, and a Subject line needs {{subject}}")

    def compose(self, recipients: Sequence[str], subject: str, text: str, html: str | None = None) -> EmailMessage:
        mail = EmailMessage(SMTP.clone(cte_type="7bit"))
        # The mail library would decode =?...?= in a subject, and that could hide a line break.
        mail["Subject"] = one_line(self._subject.replace("{subject}", subject)).replace("=?", "= ?")
        mail["From"], mail["Date"] = self.settings.sender or "condormeter@localhost", formatdate()
        if recipients:
            mail["To"] = ", ".join(recipients)
        if self.settings.reply_to:
            mail["Reply-To"] = self.settings.reply_to
        mail["Message-ID"] = make_msgid(domain=str(mail["From"]).rpartition("@")[2])
        mail["Auto-Submitted"] = "auto-generated"
        mail.set_content(self._head + text.rstrip() + self._foot)
        if html:
            head, foot = (
                own.strip() and f'<p style="white-space: pre-line">{escape(own.strip())}</p>'
                for own in (self._head, self._foot)
            )
            html = re.sub("<body[^>]*>", lambda tag: tag[0] + head, html).replace("</body>", f"{foot}</body>")
            mail.add_alternative(html, subtype="html")
        return mail

    def send(self, message: Message) -> str:
        recipient = message.recipient or ""
        return self.deliver(recipient, self.compose([recipient], message.title, message.body))

    def deliver(self, recipient: str, mail: EmailMessage, on_handing_over: Callable[[], None] = lambda: None) -> str:
        """Return the server's answer."""
        settings = self.settings
        try:
            with closing(self._connect()) as server:
                _expect(server.mail(settings.sender or ""), DeliveryError, f"the sender {settings.sender}")
                _expect(server.rcpt(recipient), RefusedMailError, recipient)
                on_handing_over()
                answer = _hand_over(server, mail, f"the mail to {recipient}")
                with suppress(OSError):
                    server.quit()
                return answer
        except OSError as error:  # So are smtplib's own.
            fix = ". Check mail.host, or set mail.ca_file to your site's CA" if "CERTIFICATE" in str(error) else ""
            raise DeliveryError(f"mail server {settings.host}, port {settings.port}: {error}{fix}") from None

    def _connect(self) -> smtplib.SMTP:
        settings = self.settings
        place = settings.host or "", settings.port
        if settings.security == "tls":
            server: smtplib.SMTP = smtplib.SMTP_SSL(*place, timeout=_ANSWER_SECONDS, context=self._tls())
        else:
            server = smtplib.SMTP(*place, timeout=_ANSWER_SECONDS)
        if settings.security == "starttls":
            server.starttls(context=self._tls())
        server.ehlo_or_helo_if_needed()
        if settings.user and settings.password_file:
            _log_in(server, settings.user, read_secret(settings.password_file))
        return server

    def _tls(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self.settings.ca_file)
        except OSError as error:
            raise DeliveryError(f"mail.ca_file: cannot use {self.settings.ca_file}: {error.strerror}") from None


def _log_in(server: smtplib.SMTP, user: str, password: str) -> None:
    if f"{user}{password}".isascii():
        server.login(user, password)
        return
    # smtplib sends only ASCII, and the standard asks for UTF-8.
    is_plain = "PLAIN" in server.esmtp_features.get("auth", "").upper().split()
    reply = server.docmd("AUTH", "PLAIN" if is_plain else "LOGIN")
    for answer in [f"\0{user}\0{password}"] if is_plain else [user, password]:
        if reply[0] == _GO_ON_LOGGING_IN:
            reply = server.docmd(b64encode(answer.encode()).decode())
    _expect(reply, DeliveryError, f"the login of {user}")


def _hand_over(server: smtplib.SMTP, mail: EmailMessage, what: str) -> str:
    """Send the mail. smtplib's `data` would not tell whether a server that fell silent had got it."""
    if (reply := server.docmd("DATA"))[0] != _GO_ON_WITH_DATA:
        return _expect(reply, RefusedMailError, what)
    server.send(re.sub(rb"(?m)^\.", b"..", mail.as_bytes()) + b".\r\n")
    assert server.sock is not None
    server.sock.settimeout(_ACCEPTANCE_SECONDS)
    try:
        return _expect(server.getreply(), RefusedMailError, what)
    except smtplib.SMTPServerDisconnected as error:
        if isinstance(error.__context__, TimeoutError):
            raise UnconfirmedError(f"the mail server has {what}, and did not confirm it in time") from None
        raise


def _expect(reply: tuple[int, bytes], error: type[DeliveryError], what: str) -> str:
    answer = f"{reply[0]} {reply[1].decode(errors='replace')}"
    if reply[0] >= 300:
        raise error(f"the mail server refused {what}: {answer}")
    return answer
