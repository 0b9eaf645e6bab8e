"""The state of each alert. It lives in the ledger, so a restart repeats nothing."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import structlog

from condormeter.alerts.evaluator import AlertEvaluator
from condormeter.alerts.messages import Notice, ending_notice, escalation_notice, firing_notice
from condormeter.alerts.notify import Notifier
from condormeter.alerts.scene import Scene
from condormeter.ledger.alerts import active_silences, load_alerts, save_alerts
from condormeter.ledger.database import Ledger
from condormeter.ledger.schedds import Origin
from condormeter.model.alerts import DAEMON_ADS, WHOLE_LEDGER, WORST_JOBS, Alert, Breach, Escalation, Silence, Subject
from condormeter.model.readings import AlertStatus, Reading
from condormeter.model.units import NS_PER_SECOND, SECONDS_PER_HOUR

log = structlog.get_logger()
Explain = Callable[[Breach], tuple[bool, str]]
"""Why a breach is no longer found, and whether that means that all is well."""


class Alerts:
    def __init__(self, ledger: Ledger, evaluator: AlertEvaluator, notifier: Notifier) -> None:
        self.ledger, self.evaluator, self.notifier = ledger, evaluator, notifier
        self.settings = evaluator.settings

    def schedds(self) -> set[str]:
        """Return those on which an alert has a breach."""
        return {name for alert in load_alerts(self.ledger) for name in alert.breaches} - {WHOLE_LEDGER, DAEMON_ADS}

    def update(self, origin: Origin, scene: Scene, breaches: list[Breach], time_ns: int) -> list[Reading]:
        """Take in one successful poll. A schedd that does not answer resolves nothing."""
        return self._update(
            origin, scene.schedd, breaches, partial(self.evaluator.ending, scene), time_ns, is_last=False
        )

    def close(self, origin: Origin, time_ns: int) -> list[Reading]:
        """End the alerts of a schedd that is given up."""
        ending = False, f"{origin.schedd} is no longer polled, so nothing more is known of these jobs."
        return self._update(origin, origin.schedd or "", [], lambda _: ending, time_ns, is_last=True)

    def _update(
        self, origin: Origin, schedd: str, breaches: list[Breach], explain: Explain, time_ns: int, *, is_last: bool
    ) -> list[Reading]:
        now = time_ns // NS_PER_SECOND
        readings: list[Reading] = []
        notices: list[Notice] = []
        with self.ledger.transaction():
            alerts = {alert.subject: alert for alert in load_alerts(self.ledger)}
            if not alerts and not breaches:
                return readings
            silences, by_subject = active_silences(self.ledger, now), defaultdict(list)
            for breach in breaches:
                by_subject[breach.subject].append(breach)
                alerts.setdefault(breach.subject, Alert(breach.subject))
            for subject, alert in alerts.items():
                was_firing, is_silenced = alert.is_firing, not alert.unsilenced_rules(silences)
                latest = self._absorb(alert, schedd, by_subject[subject], now, is_last)
                if latest is None:
                    continue
                self._advance(alert, now)
                if alert.is_firing:
                    rules = alert.unsilenced_rules(silences)
                    _forget_silenced(alert, rules)
                    notices += self._announce(alert, rules, now) or self._escalate(alert, rules, now)
                elif was_firing:
                    is_well, text = explain(latest[0])
                    log.info("alert.resolved", **_names(subject), reason=text)
                    is_news = alert.announced_rules and not is_silenced
                    notices += [ending_notice(alert, text, is_well=is_well)] if is_news else []
                    alert.announced_rules, alert.groups = [], []
                if was_firing or alert.is_firing:
                    status = _status(alert, latest, silences, is_firing=schedd in alert.breaches)
                    readings.append(Reading((status,), time_ns, *origin, subject.owner, latest[0].group))
            self.notifier.enqueue(notices, now)
            save_alerts(
                self.ledger, [alert for alert in alerts.values() if alert.breaches or self._cooling(alert, now)]
            )
        return readings

    def _absorb(self, alert: Alert, schedd: str, found: list[Breach], now: int, is_last: bool) -> list[Breach] | None:
        """Return the schedd's latest breaches, also at the poll that drops them."""
        if found:
            alert.breaches[schedd] = found
            alert.clear_times.pop(schedd, None)
        elif (latest := alert.breaches.get(schedd)) is not None:
            has_waited = abs(now - alert.clear_times.setdefault(schedd, now)) >= self.settings.resolve_seconds
            if is_last or has_waited or not alert.is_firing or all(map(self.evaluator.exemption, latest)):
                del alert.breaches[schedd], alert.clear_times[schedd]
            return latest
        return found or None

    def _advance(self, alert: Alert, now: int) -> None:
        breaches = [breach for of_schedd in alert.breaches.values() for breach in of_schedd]
        wasted = sum(breach.wasted_core_seconds for breach in breaches)
        is_worth_it = any(wasted >= breach.min_wasted_core_seconds for breach in breaches)
        alert.is_firing = bool(breaches) and (alert.is_firing or is_worth_it)
        alert.since_time = (alert.since_time or now) if alert.is_firing else None

    def _announce(self, alert: Alert, rules: list[str], now: int) -> list[Notice]:
        """Return the notices that are due. A newly broken rule is news, even if the alert fires already."""
        cooling = self._cooling(alert, now)
        if not (new := [rule for rule in rules if rule not in alert.announced_rules and rule not in cooling]):
            return []
        if not alert.announced_rules:
            alert.told_time, alert.escalation = now, Escalation.NONE
        alert.announced_rules += new
        alert.announced_times |= dict.fromkeys(new, now)
        notice = firing_notice(alert, new)
        alert.groups = sorted({*alert.groups, *notice.groups})
        log.warning(
            "alert.fired", **_names(alert.subject), rules=new, jobs=sum(breach.jobs for _, breach in notice.breaches)
        )
        return [notice]

    def _escalate(self, alert: Alert, rules: list[str], now: int) -> list[Notice]:
        """Take the last step that is due. An alert that may be about to resolve waits."""
        rules = [rule for rule in rules if rule in alert.announced_rules]
        if not rules or alert.breaches.keys() <= alert.clear_times.keys():
            return []
        alert.told_time = min(alert.told_time or now, now)
        due = [
            step
            for step, hours in self.notifier.settings.escalation.steps_hours.items()
            if step > alert.escalation and now - alert.told_time >= hours * SECONDS_PER_HOUR
            if step != Escalation.CONTACT or self.notifier.contacts(alert.groups)
        ]
        if not due:
            return []
        alert.escalation = due[-1]
        log.warning("alert.escalated", **_names(alert.subject), rules=rules, step=due[-1].name.lower())
        return [escalation_notice(alert, rules, now)]

    def _cooling(self, alert: Alert, now: int) -> list[str]:
        return [
            rule for rule, time in alert.announced_times.items() if abs(now - time) < self.settings.cooldown_seconds
        ]


def _forget_silenced(alert: Alert, unsilenced_rules: list[str]) -> None:
    """Make a silenced rule news again, for when its silence ends."""
    for rule in set(alert.rules).difference(unsilenced_rules).intersection(alert.announced_times):
        alert.announced_rules = [other for other in alert.announced_rules if other != rule]
        del alert.announced_times[rule]


def _names(subject: Subject) -> dict[str, str | None]:
    return {"owner": subject.owner, str(subject.kind): subject.name}


def _status(alert: Alert, breaches: list[Breach], silences: list[Silence], *, is_firing: bool) -> AlertStatus:
    subject = alert.subject
    return AlertStatus(
        firing=int(is_firing),
        subject=subject.kind,
        batch=subject.names["batch"],
        host=subject.names["host"],
        rules=" ".join(sorted({breach.rule for breach in breaches})),
        jobs=sum(breach.jobs for breach in breaches) if is_firing else 0,
        wasted_core_seconds=sum(breach.wasted_core_seconds for breach in breaches),
        worst_job_ids=" ".join(
            [id_.partition(" ")[0] for breach in breaches for id_ in breach.worst_job_ids][:WORST_JOBS]
        ),
        advice=" ".join(dict.fromkeys(breach.advice for breach in breaches)),
        summary=" ".join(breach.summary for breach in breaches),
        silenced=int(is_firing and not alert.unsilenced_rules(silences)),
    )
