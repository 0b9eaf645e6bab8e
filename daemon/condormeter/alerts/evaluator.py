"""Apply the rules, with each job's own thresholds."""

from zlib import crc32

from condormeter.alerts.rules import RULES, RUNNING_RULES
from condormeter.alerts.scene import Scene
from condormeter.errors import CondormeterError
from condormeter.model.alerts import DAEMON_ADS, WHOLE_LEDGER, Breach, SubjectKind
from condormeter.model.running.jobs import EXECUTION_BEGINS, RunningJob, RunState
from condormeter.settings.alerts import Thresholds
from condormeter.settings.sections import Settings
from condormeter.settings.types import matches_any


class AlertEvaluator:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.thresholds = settings.alerts, settings.thresholds.of
        for name in (name for limits in self.settings.all_limits for name in limits.rules or ()):
            require_rule(name, "alerts.rules")

    def is_in_use(self, name: str) -> bool:
        return self.settings.has_rule(name) or any(
            name in (override.rules or ()) for override in self.settings.overrides
        )

    def review(self, job: RunningJob) -> None:
        """Bring `job.broken_rules` up to date with the job's two latest samples."""
        if job.state == RunState.TRANSFERRING:
            job.broken_rules = None
        if job.state != RunState.RUNNING or job.sample is None or not job.cores:
            return
        limits = self.thresholds(job)
        before = job.broken_rules or {}
        has_two_samples = job.recent_used_cores is not None
        job.broken_rules = {
            rule.name: before.get(rule.name) or job.previous_sample or EXECUTION_BEGINS
            for rule in RUNNING_RULES
            if (has_two_samples or rule.judges_whole_run) and rule.is_past_threshold(job, limits, rule.name in before)
        } or None

    def breaches(self, scene: Scene) -> list[Breach]:
        found, scope = [], scene.schedd if scene.schedd in (WHOLE_LEDGER, DAEMON_ADS) else None
        for name, rule in RULES.items():
            if rule.scope == scope and self.is_in_use(name):
                for breach in rule.breaches(scene):
                    breach.rule, breach.limits_checksum = name, self._checksum(breach)
                    found += [] if self.exemption(breach) else [breach]
        return found

    def exemption(self, breach: Breach) -> str | None:
        """Tell why the settings now keep a rule from a subject."""
        subject = breach.subject
        if subject.kind != SubjectKind.BATCH and matches_any(subject.name, self.settings.exempt_hosts):
            return "This host is now exempt from alerts."
        if self.settings.is_exempt(subject.owner, breach.group):
            return "This owner or group is now exempt from alerts."
        return None if self.thresholds(breach).has_rule(breach.rule) else f"The rule {breach.rule} has been turned off."

    def ending(self, scene: Scene, breach: Breach) -> tuple[bool, str]:
        """Tell whether all is well, and why a breach is no longer found."""
        if exemption := self.exemption(breach):
            return False, f"{exemption} The fault was not looked at again, and may well go on."
        if breach.limits_checksum not in (0, self._checksum(breach)):
            return False, "The thresholds have changed, and the new ones are not broken. The jobs may be as they were."
        return RULES[breach.rule].ending(scene, breach)

    def _checksum(self, breach: Breach) -> int:
        limits = self.thresholds(breach)
        return crc32(repr([getattr(limits, name) for name in Thresholds.model_fields if name != "rules"]).encode())


def require_rule(name: str, place: str) -> None:
    if name not in RULES:
        raise CondormeterError(f"{place}: there is no rule {name!r}; choose from {', '.join(sorted(RULES))}")
