"""Why an idle job is not running."""

from typing import Self

from condormeter.model.diagnosis.finding import Case, Finding
from condormeter.model.facts import Status
from condormeter.model.matching import Match, WaitCause, why_unmatchable
from condormeter.text import Hint, Words, duration, iso_time


class Unmatchable(Finding):
    name = "unmatchable"

    @classmethod
    def find(cls, case: Case) -> Self | None:
        match = case.context.match
        return cls(case=case, run_share=1) if match and match.cause is WaitCause.UNMATCHABLE else None

    def words(self) -> Words:
        match = self.case.context.match
        return why_unmatchable(match) if match else None


class Waiting(Finding):
    name = "waiting"

    @classmethod
    def find(cls, case: Case) -> Self | None:
        is_idle = case.job is not None and case.job.status == Status.IDLE
        return cls(case=case, run_share=1) if is_idle and not Unmatchable.find(case) else None

    def words(self) -> Words:
        job, context = self.case.job, self.case.context
        idle = f"It has been idle for {duration(context.idle_seconds)}." if context.idle_seconds else "It is idle."
        if job and job.universe in ("scheduler", "local", "grid"):
            return [
                idle,
                f"A job of the {job.universe} universe waits for no slot here, but for its schedd to start it.",
            ]
        cause, usual = context.match and context.match.cause, None
        if (waits := context.usual_wait) and cause in (None, WaitCause.BUSY, WaitCause.PRIORITY, WaitCause.NEXT_CYCLE):
            usual = (
                f"In the past week, half of the jobs of its size ({waits.size}) started within "
                f"{duration(waits.median_seconds)}, and nine in ten within {duration(waits.p90_seconds)}."
            )
        return [idle, _why(context.match), usual]


def _why(match: Match | None) -> Words:
    if match is None:
        return ["It has not been tested against the pool's machines.", Hint("--pool does that.")]
    could = f"Machines that could run it: {match.willing:,} of {match.machines:,}." if match.machines else None
    said = f"The negotiator last said: {match.rejection.strip()}." if match.rejection else None
    match match.cause:
        case WaitCause.DEFERRED if match.deferred_until_time:
            return (
                f"Its own start time is {iso_time(match.deferred_until_time)}, and it takes a slot only shortly before."
            )
        case WaitCause.DEFERRED if match.clock_clause:
            return f"Its Requirements depend on the time, and no machine meets {match.clock_clause} now."
        case WaitCause.DEFERRED:
            return "It is a cron job, and takes a slot only shortly before its next start time."
        case WaitCause.COOL_DOWN:
            return (
                f"After its last attempt, the schedd lets it cool down until "
                f"{iso_time(match.cool_down_until_time or 0)}."
            )
        case WaitCause.MAX_JOBS_RUNNING:
            return (
                f"Its schedd runs as many jobs as it may, MAX_JOBS_RUNNING = {match.max_jobs_running}. "
                f"Only the site can raise that."
            )
        case WaitCause.CONCURRENCY_LIMIT:
            return [
                "It waits for a concurrency limit: until other jobs end, or for ever if it needs more than the limit.",
                said,
            ]
        case WaitCause.GROUP_QUOTA:
            return [
                "It does not fit into its group's quota until other jobs of the group end.",
                match.full_quota and f"{match.full_quota}, and takes no surplus.",
                None if match.full_quota else said,
            ]
        case WaitCause.UNAVAILABLE:
            why = f"as by {match.start_policy}" if match.start_policy else "as when draining or hibernating"
            return [could, f"None takes new jobs now, {why}. That is the site's to change."]
        case WaitCause.PRIORITY:
            ahead = len(match.submitters_ahead)
            rivals = f"Submitters with a better priority who wait too, and go first: {ahead:,}." if ahead else said
            return [
                "It waits its turn.",
                could,
                None if match.with_room else "None has room for it now.",
                rivals,
                "condor_userprio shows the priorities.",
            ]
        case WaitCause.BUSY:
            return ["It waits its turn.", could, "None has room for it now."]
        case WaitCause.NEXT_CYCLE:
            room = f"With room for it now: {match.with_room:,}."
            return [
                "It waits its turn.",
                could,
                room,
                "If it stays idle after a negotiation cycle, see condor_q -better-analyze.",
            ]
    return "The pool has no machines now."
