"""TLS, logins and slow answers, with a real SMTP server."""

import ssl
import time

import pytest
from aiosmtpd.smtp import AuthResult

from condormeter.alerts import mail
from condormeter.alerts.notify import Notifier
from condormeter.ledger.alerts import Message, add_messages, count_messages
from condormeter.ledger.opening import scratch_ledger
from condormeter.settings.sections import Settings
from dev.servers import make_certificate
from tests.helpers import cli
from tests.mailserver import mail_variables, mailserver

pytestmark = pytest.mark.filterwarnings("ignore:.*(Requiring AUTH|login_data)")


@pytest.mark.parametrize("password", ["plain", "pässwörd€"])
@pytest.mark.parametrize(("security", "excluded"), [("starttls", "LOGIN"), ("tls", "PLAIN")])
def test_a_login_over_tls_with_the_sites_own_ca(tmp_path, monkeypatch, security, excluded, password):
    make_certificate(ca_file := tmp_path / "crt", tmp_path / "key")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(ca_file, tmp_path / "key")

    def log_in(server, session, envelope, mechanism, login):
        return AuthResult(success=(login.login, login.password) == (b"meter", password.encode()), handled=False)

    options = {"ssl_context": context, "auth_require_tls": False} if security == "tls" else {"tls_context": context}
    with mailserver(authenticator=log_in, auth_required=True, auth_exclude_mechanism=[excluded], **options) as server:
        (settings, mails), password_file = server, tmp_path / "password"
        settings |= {"security": security, "user": "meter", "password_file": password_file, "admins": "a@example.org"}
        for name, value in mail_variables(settings).items():
            monkeypatch.setenv(f"CONDORMETER_{name.upper()}", str(value))
        password_file.write_text(f"{password}x\r\n")
        assert "set mail.ca_file" in cli("alerts", "test").out
        monkeypatch.setenv("CONDORMETER_MAIL_CA_FILE", str(ca_file))
        refused = cli("alerts", "test")
        assert (refused.code, "535" in refused.out, password in refused.out, mails) == (1, True, False, [])
        password_file.write_text(f"{password}\r\n", encoding="utf-8-sig")
        assert (cli("alerts", "test").code, len(mails)) == (0, 1)


def test_a_mail_that_is_not_confirmed_in_time_is_not_sent_again(monkeypatch):
    monkeypatch.setattr(mail, "_ACCEPTANCE_SECONDS", 0.1)
    with mailserver(on_mail=lambda: time.sleep(0.5)) as (settings, mails), scratch_ledger() as ledger:
        notifier = Notifier(ledger, Settings(mail=settings))
        add_messages(ledger, [Message("mail", "a@example.org", f"alert {n}", ".\n.. b", True, 0) for n in range(3)])
        while notifier.send_next(notifier.routes[0]):
            pass
        assert count_messages(ledger) == 0
    assert [(mail["Subject"], mail.get_content().split()) for _, mail in mails] == [
        (f"alert {n}", [".", "..", "b"]) for n in range(3)
    ]
