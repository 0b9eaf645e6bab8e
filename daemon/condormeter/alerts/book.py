"""The state of each alert. It lives in the ledger, so a restart repeats nothing."""

from collections.abc import Callable
from heapq import nlargest

import structlog
from msgspec import Struct

from condormeter.alerts.notify import Notifier
from condormeter.alerts.rules import WORST_JOBS, AlertKey, Finding
from condormeter.config import AlertSettings
from condormeter.influx import schema
from condormeter.influx.points import point
from condormeter.ledger.database import Ledger
from condormeter.ledger.tables import NS_PER_SECOND
from condormeter.model.records import MIB, SECONDS_PER_HOUR
from condormeter.model.sizing import cores_to_request, memory_to_request_bytes

log = structlog.get_logger()
_KEY = "alerts"
_MAX_NAME_CHARACTERS = 100
# Chat services make mentions, links and formatting of these. Their full-width twins read the same and do nothing.
_INERT = {code: code + 0xFEE0 for code in b"<>@&[]`*:"}


class Alert(Struct):
    owner: str | None
    batch: str | None
    findings: dict[str, Finding] = {}
    """The latest, by schedd, while the alert fires."""
    clear_times: dict[str, int] = {}
    """Since when a schedd has had no finding."""
    is_firing: bool = False
    is_announced: bool = False
    announced_time: int | None = None


class AlertBook:
    def __init__(self, ledger: Ledger, settings: AlertSettings, notifier: Notifier) -> None:
        self.ledger, self.settings, self.notifier = ledger, settings, notifier

    def update(
        self, pool: str | None, schedd: str, findings: dict[AlertKey, Finding], stamp_ns: int, *, is_last: bool = False
    ) -> list[str]:
        """Take in one successful poll, and return its points. A schedd that does not answer resolves nothing."""
        now = stamp_ns // NS_PER_SECOND
        lines: list[str] = []
        with self.ledger.transaction():
            alerts = {(alert.owner, alert.batch): alert for alert in self.ledger.get(_KEY, list[Alert], [])}
            if not alerts and not findings:
                return lines
            for key in findings:
                alerts.setdefault(key, Alert(*key))
            for key, alert in alerts.items():
                was_firing = alert.is_firing
                finding = self._absorb(alert, schedd, findings.get(key), now, is_last)
                self._advance(alert, now)
                if finding is not None and (was_firing or alert.is_firing):
                    fields = _fields(alert, finding, is_firing=schedd in alert.findings)
                    tags = pool, schedd, alert.owner, finding.group
                    lines.append(point(schema.ALERT, tags, fields, stamp_ns + len(lines)))
            self.ledger.put(
                _KEY, [alert for alert in alerts.values() if alert.findings or self._is_cooling(alert, now)]
            )
        return lines

    def keep_only(self, is_polled: Callable[[str], bool], stamp_ns: int) -> None:
        """No poll would ever resolve the findings of a schedd that the settings now leave out."""
        for schedd in {name for alert in self.ledger.get(_KEY, list[Alert], []) for name in alert.findings}:
            if not is_polled(schedd):
                self.update(None, schedd, {}, stamp_ns, is_last=True)

    def _absorb(self, alert: Alert, schedd: str, finding: Finding | None, now: int, is_last: bool) -> Finding | None:
        """Returns the schedd's latest finding, also at the poll that drops it."""
        if finding is not None:
            alert.findings[schedd] = finding
            alert.clear_times.pop(schedd, None)
        elif (finding := alert.findings.get(schedd)) is not None:
            clear_seconds = abs(now - alert.clear_times.setdefault(schedd, now))
            if is_last or not alert.is_firing or clear_seconds >= self.settings.resolve_seconds:
                del alert.findings[schedd], alert.clear_times[schedd]
        return finding

    def _advance(self, alert: Alert, now: int) -> None:
        findings = alert.findings.values()
        wasted_core_seconds = sum(finding.wasted_core_seconds for finding in findings)
        is_worth_it = any(wasted_core_seconds >= finding.min_wasted_core_seconds for finding in findings)
        alert.is_firing = bool(findings) and (alert.is_firing or is_worth_it)
        subject = (
            f"{_inert(alert.owner)}, {f'batch {_inert(alert.batch)}' if alert.batch else 'jobs without a batch name'}"
        )
        if alert.is_firing and not alert.is_announced and not self._is_cooling(alert, now):
            alert.is_announced, alert.announced_time = True, now
            total = _merged(alert)
            log.warning("alert.fired", owner=alert.owner, batch=alert.batch, rules=total.rules, jobs=total.jobs)
            self.notifier.enqueue(f"FIRING {', '.join(total.rules)}: {subject}", _describe(total), is_firing=True)
        elif alert.is_announced and not alert.is_firing:
            alert.is_announced = False
            log.info("alert.resolved", owner=alert.owner, batch=alert.batch)
            self.notifier.enqueue(f"RESOLVED: {subject}", "These jobs have ended or recovered.", is_firing=False)

    def _is_cooling(self, alert: Alert, now: int) -> bool:
        return alert.announced_time is not None and abs(now - alert.announced_time) < self.settings.cooldown_seconds


def _inert(name: str | None) -> str:
    return "".join(each if each.isprintable() else " " for each in (name or "none")[:_MAX_NAME_CHARACTERS]).translate(
        _INERT
    )


def _merged(alert: Alert) -> Finding:
    findings = alert.findings.values()
    worst = [(wasted, f"{job_id} on {name}") for name, each in alert.findings.items() for wasted, job_id in each.worst]
    total = Finding(
        None, 0, sorted({rule for each in findings for rule in each.rules}), worst=nlargest(WORST_JOBS, worst)
    )
    for name in ("jobs", "wasted_core_seconds"):
        setattr(total, name, sum(getattr(each, name) for each in findings))
    for name in ("cores", "peak_used_cores", "requested_memory_bytes", "peak_memory_bytes"):
        setattr(total, name, max(getattr(each, name) for each in findings))
    return total


def _advice(finding: Finding) -> str:
    if finding.rules == ["stalled"]:
        return "They use no CPU at all. Check whether they hang, and remove them if so."
    cores = cores_to_request(finding.peak_used_cores)
    advice = f"They hold up to {finding.cores:g} cores and use up to {finding.peak_used_cores:.2f}. "
    if cores == finding.cores:
        advice += "Fewer cores would not help: look for waits on disks or the network."
    else:
        advice += f"Set request_cpus = {cores}."
    if finding.peak_memory_bytes:
        memory_bytes = memory_to_request_bytes(finding.peak_memory_bytes)
        if memory_bytes < finding.requested_memory_bytes / 2:
            advice += f" So far, request_memory = {memory_bytes // MIB} would do."
    return advice


def _describe(total: Finding) -> str:
    verb = "taken in excess" if total.rules == ["overuse"] else "wasted"
    return (
        f"Running jobs affected: {total.jobs}. "
        f"Core-hours {verb} so far: {total.wasted_core_seconds / SECONDS_PER_HOUR:.2f}.\n"
        f"Worst: {', '.join(name for _, name in total.worst)}.\n{_advice(total)}"
    )


def _fields(alert: Alert, finding: Finding, *, is_firing: bool) -> dict[str, object]:
    return {
        "firing": int(is_firing),
        "batch": alert.batch,
        "rules": " ".join(sorted(finding.rules)),
        "jobs": finding.jobs if is_firing else 0,
        "wasted_core_seconds": finding.wasted_core_seconds,
        "worst_job_ids": " ".join(job_id for _, job_id in finding.worst),
        "advice": _advice(finding),
    }
