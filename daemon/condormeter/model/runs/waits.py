"""The time that a job spent off its slots, and the held part of it."""

from bisect import bisect_right

from condormeter.model.facts import Job, Run, Status
from condormeter.model.runs.events import Hold, LoggedJob
from condormeter.model.runs.evidence import CLOCK_SLACK_SECONDS, JobStatus, Observation
from condormeter.model.units import total


def add_waits(job: Job, runs: list[Run], ads: list[Observation], logged: LoggedJob | None) -> None:
    """A run's wait is all the time since the job was submitted or last ran. Its held part is not always known."""
    holds = all_holds(ads, logged)
    hold_counts = {ad.start_time: ad.holds or 0 for ad in reversed(ads)}
    since_time, holds_before = job.submit_time, 0
    for index, run in enumerate(runs):
        holds_now = hold_counts.get(run.start_time, holds_before)
        if since_time is not None:
            run.wait_seconds = float(max(0, run.start_time - since_time))
            held_seconds = _held_seconds(holds, since_time, run.start_time) if holds else 0.0
            if held_seconds or (logged and run.start_time <= logged.last_time + CLOCK_SLACK_SECONDS):
                run.held_seconds = held_seconds
            elif run.start_time in hold_counts:
                run.held_seconds = 0.0 if holds_now == holds_before else run.held_seconds
            elif ads:
                # It has no ad of its own. If the next ad counts no hold at all, none came before this run.
                next_time = runs[index + 1].start_time if index + 1 < len(runs) else None
                run.held_seconds = run.held_seconds if hold_counts.get(next_time, ads[-1].holds) else 0.0
        since_time, holds_before = run.end_time, holds_now


def add_last_hold(job: Job, runs: list[Run], ads: list[Observation], logged: LoggedJob | None) -> None:
    """A job that was held and then removed has a wait that belongs to no run."""
    since_time = runs[-1].end_time if runs else job.submit_time
    if job.status != Status.REMOVED or since_time is None:
        return
    if held_seconds := _held_seconds(all_holds(ads, logged), since_time, job.end_time):
        job.wait_seconds = total(job.wait_seconds, float(job.end_time - since_time))
        job.held_seconds = total(job.held_seconds, held_seconds)


def all_holds(ads: list[Observation], logged: LoggedJob | None) -> list[Hold]:
    """In order of time. A log has them all, as far as it goes."""
    if logged is None:
        return _holds_seen(ads) if len(ads) > 1 or (ads and ads[0].status == JobStatus.HELD) else []
    if logged.final is not None or not ads:
        return logged.holds
    # A job that is submitted on hold logs no hold.
    since_time = logged.last_time + (CLOCK_SLACK_SECONDS if logged.holds or logged.runs else -CLOCK_SLACK_SECONDS)
    later = [hold for hold in _holds_seen(ads) if hold[0] > since_time]
    next_time = min((ad.start_time for ad in ads if (ad.start_time or 0) > logged.last_time), default=None)  # type: ignore[type-var]
    return [(begin, end or next_time) for begin, end in logged.holds] + later


def _held_seconds(holds: list[Hold], since_time: int, until_time: int) -> float:
    seconds = 0.0
    for index in range(max(0, bisect_right(holds, since_time, key=lambda hold: hold[0]) - 1), len(holds)):
        begin, end = holds[index]
        if begin >= until_time:
            break
        seconds += max(0, min(end or until_time, until_time) - max(begin, since_time))
    return seconds


def _holds_seen(ads: list[Observation]) -> list[Hold]:
    """A release that no poll saw is taken to be the next start, which is less than a poll later."""
    changes = sorted({(ad.status_time, ad.status) for ad in ads if ad.status_time and ad.is_stopped})
    ends = [time for time, _ in changes[1:]]
    holds: list[Hold] = []
    for index, (time, status) in enumerate(changes):
        if status == JobStatus.HELD:
            later = bisect_right(ads, time, key=lambda ad: ad.start_time or 0)
            starts = [ad.start_time or 0 for ad in ads[later : later + 1]]
            holds.append((time, min(starts + ends[index : index + 1], default=None)))
    return holds
