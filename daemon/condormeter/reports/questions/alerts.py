"""`alerts list`: what fires, what is silenced, and which messages have not got through."""

import time
from functools import partial

from msgspec import structs

from condormeter.ledger.alerts import active_silences, failed_messages, load_alerts
from condormeter.model.alerts import WORST_JOBS, Alert, Breach, Silence, SubjectKind, summary_of
from condormeter.reports.columns import columns, headings
from condormeter.reports.coverage import freshness_notes, is_watched, last_poll_time
from condormeter.reports.question import Asked, Question
from condormeter.reports.report import Report, Row, Section, bars, hours
from condormeter.text import Words, counted

_ALERTS = Section(
    "alerts",
    columns("""NAME subject owner group batch host rule TIME since_time NUMBER jobs HOURS wasted_core_hours
        FLAG silenced
        ID silence_id NAME worst_job_ids SENTENCE summary advice"""),
    headings("rule, owner, batch, host, since_time: Since, jobs, silence_id: Silence, text:"),
    spare="jobs",
    for_tables=columns("SENTENCE text"),
    is_optional=True,
)
_SILENCES = Section(
    "silences",
    columns("ID silence_id TIME since_time until_time SENTENCE comment NAME author owner batch host rule"),
    headings("silence_id: Id, rule, owner, batch, host, until_time: Until, author: By, comment:"),
    "Silences",
    is_optional=True,
)
_UNDELIVERED = Section(
    "undelivered",
    columns("TIME created_time NAME title recipient NUMBER tries SENTENCE reason"),
    headings("created_time: From, title, recipient: To, tries, reason:"),
    "Not yet delivered",
    is_optional=True,
)


class FiringAlerts(Question):
    """What fires and since when, and what is silenced."""

    tab = 100, "Alerts"
    example, sections, has_period, when_empty = "--format json", (_ALERTS, _SILENCES, _UNDELIVERED), False, ""

    def answer(self, asked: Asked) -> Report:
        ledger, selection, silences = asked.ledger, asked.selection, active_silences(asked.ledger, time.time())
        rows = []
        for alert in (alert for alert in load_alerts(ledger) if alert.is_firing):
            # A batch's jobs can be of several groups, and a reader may see only some of those.
            chosen = [
                own for own in alert.all_breaches if selection.admits(own[1], schedd=own[0], **alert.subject.names)
            ]
            for rule in sorted({breach.rule for _, breach in chosen}):
                rows.append(_row(alert, [own for own in chosen if own[1].rule == rule], silences))
        rows.sort(key=lambda row: (row["silenced"], row["subject"] == SubjectKind.BATCH, -row["wasted_core_hours"]))
        # These are about everybody's alerts, so they are no part of one owner's list.
        shown_silences, failed = ([], []) if selection.is_narrowed else (silences, failed_messages(ledger))
        sections = [
            _ALERTS.of(rows),
            _SILENCES.of([structs.asdict(silence) | {"silence_id": silence.id} for silence in shown_silences]),
            _UNDELIVERED.of([structs.asdict(message) | {"reason": message.error} for message in failed]),
        ]
        charts = partial(bars, "By rule", "alerts", [(row["rule"], 1) for row in rows])
        return Report("Alerts", sections, charts=charts, opening=[_state(asked, rows)])

    def notes(self, asked: Asked) -> list[Words]:
        return freshness_notes(asked.ledger)


def _state(asked: Asked, rows: list[Row]) -> str:
    silenced = sum(row["silenced"] for row in rows)
    count = counted(len(rows), "alert") + (f", of which {silenced:,} silenced" if silenced else "")
    if is_watched(asked.ledger):
        return f"Firing: {count}." if rows else "No alert is firing."
    if (poll_time := last_poll_time(asked.ledger)) is None:
        return "No daemon has checked for alerts."
    then = f"At the last poll, on {asked.selection.local(poll_time)}"
    return f"Nothing is being checked. {then}, there {'were' if rows[1:] else 'was'} {count if rows else 'no alert'}."


def _row(alert: Alert, breaches: list[tuple[str, Breach]], silences: list[Silence]) -> Row:
    subject, rule = alert.subject, breaches[0][1].rule
    silence_id = next((silence.id for silence in silences if silence.covers(subject, rule)), None)
    job_ids = [f"{id_} on {schedd}" if schedd else id_ for schedd, breach in breaches for id_ in breach.worst_job_ids]
    summary, worst = summary_of(breaches), breaches[0][1]
    return subject.names | {
        "subject": subject.kind,
        "group": worst.group,
        "rule": rule,
        "since_time": alert.since_time,
        "jobs": sum(breach.jobs for _, breach in breaches),
        "wasted_core_hours": hours(sum(breach.wasted_core_seconds for _, breach in breaches)),
        "silenced": silence_id is not None,
        "silence_id": silence_id,
        "worst_job_ids": ", ".join(job_ids[:WORST_JOBS]),
        "summary": summary,
        "advice": worst.advice,
        "text": f"{summary} {worst.advice}",
    }
