"""A real SMTP server on loopback that keeps what it gets."""

from contextlib import contextmanager
from email import message_from_bytes, policy

from aiosmtpd.controller import Controller

from dev.servers import free_port


@contextmanager
def mailserver(port=None, refused=(), on_mail=lambda: None, **options):
    """Yields the settings for [mail], and a list of each mail's recipients and message. `options` are aiosmtpd's."""
    mails = []

    class Handler:
        async def handle_RCPT(self, server, session, envelope, address, options):  # noqa: N802 - aiosmtpd's name
            if address in refused:
                return "550 no such user"
            envelope.rcpt_tos.append(address)
            return "250 OK"

        async def handle_DATA(self, server, session, envelope):  # noqa: N802
            mails.append((envelope.rcpt_tos, message_from_bytes(envelope.content, policy=policy.default)))
            on_mail()
            return "250 queued"

    server = Controller(Handler(), hostname="127.0.0.1", port=port or free_port(), **options)
    server.start()
    try:
        yield {"host": "127.0.0.1", "port": server.port, "sender": "condormeter@example.org"}, mails
    finally:
        server.stop()


def mail_variables(settings):
    return {f"mail_{name}": value for name, value in settings.items()}
