"""The words of a notification."""

import re
from collections.abc import Callable, Iterator

from msgspec import Struct, structs

from condormeter.model.alerts import Alert, Breach, Escalation, Subject
from condormeter.text import duration

_MAX_NAME_CHARACTERS, _MAX_TEXT_CHARACTERS = 100, 1000
_MOST_BREACHES, _MOST_APART, _MOST_LISTED = 5, 5, 10
# Chat services make mentions, links and formatting of these. Their full-width twins read the same and do nothing.
_INERT = {code: code + 0xFEE0 for code in b"<>@&[]`*:"}
_PLAIN_SIGNS = re.compile(r"(: | [<>]=? )")
Quote = Callable[[str], str]


def inert(text: str) -> str:
    """Make a job owner's text harmless for a chat service."""
    parts = _PLAIN_SIGNS.split(one_line(text))
    return "".join(part if place % 2 else part.translate(_INERT) for place, part in enumerate(parts))


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


class Notice(Struct):
    """A change of one alert."""

    subject: Subject
    state: str
    groups: list[str]
    breaches: list[tuple[str, Breach]] = []
    ending: str = ""
    escalation: Escalation = Escalation.NONE

    def title(self, quote: Quote) -> str:
        rules = ", ".join(sorted({breach.rule for _, breach in self.breaches}))
        return (
            f"{self.state} {rules}".rstrip()
            + f": {self.subject.describe(lambda name: quote(name[:_MAX_NAME_CHARACTERS]))}"
        )

    def body(self, quote: Quote, link: Callable[[Subject], str | None]) -> str:
        paragraphs = []
        for schedd, breach in self.breaches[:_MOST_BREACHES]:
            job_ids = ", ".join(f"{job_id} on {schedd}" if schedd else job_id for job_id in breach.worst_job_ids)
            lines = [
                breach.summary,
                f"Worst: {job_ids}." if job_ids else "",
                quote(breach.advice[:_MAX_TEXT_CHARACTERS]),
            ]
            paragraphs.append("\n".join(filter(None, lines)))
            paragraphs.append("\n".join(breach.commands) if self.escalation == Escalation.ADMINS else "")
        others = len(self.breaches) - _MOST_BREACHES
        more = f"`condormeter alerts list` has {others:,} more like these." if others > 0 else None
        return "\n\n".join(filter(None, [*paragraphs, more, self.ending, link(self.subject)]))


def firing_notice(alert: Alert, rules: list[str]) -> Notice:
    breaches = [(schedd, breach) for schedd, breach in alert.all_breaches if breach.rule in rules]
    groups = sorted({breach.group for _, breach in breaches if breach.group})
    return Notice(alert.subject, "FIRING", groups, breaches, escalation=alert.escalation)


def ending_notice(alert: Alert, text: str, *, is_well: bool) -> Notice:
    state = "RESOLVED" if is_well else "CLOSED"
    return Notice(alert.subject, state, alert.groups, ending=text, escalation=alert.escalation)


def escalation_notice(alert: Alert, rules: list[str], now: int) -> Notice:
    state = "REMINDER" if alert.escalation == Escalation.REMINDER else "ESCALATED"
    text = f"This alert was first sent {duration(now - (alert.told_time or now))} ago, and still fires."
    return structs.replace(firing_notice(alert, rules), state=state, ending=text, escalation=alert.escalation)


def compose(
    notices: list[Notice], quote: Quote, link: Callable[[Subject], str | None]
) -> Iterator[tuple[str, str, bool]]:
    """Yield a title, a body and whether it fires, for each message to one reader. A flood becomes one."""
    for state in ("FIRING", "REMINDER", "ESCALATED", "RESOLVED", "CLOSED"):
        alike, is_firing = [notice for notice in notices if notice.state == state], state not in ("RESOLVED", "CLOSED")
        if len(alike) <= _MOST_APART:
            yield from ((notice.title(quote), notice.body(quote, link), is_firing) for notice in alike)
            continue
        alike.sort(
            key=lambda notice: (
                notice.subject.owner is not None,
                -sum(b.wasted_core_seconds for _, b in notice.breaches),
            )
        )
        listed = [f"{notice.title(quote)}\n{notice.body(quote, link)}" for notice in alike[:_MOST_LISTED]]
        more = [f"There are {len(alike) - _MOST_LISTED:,} more."] if len(alike) > _MOST_LISTED else []
        yield f"{state}: {len(alike):,} alerts", "\n\n".join(listed + more), is_firing
