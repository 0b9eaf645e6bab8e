"""Put a job's known runs in a row, and account by subtraction for what lies between them."""

from collections.abc import Callable
from itertools import groupby

from condormeter.model.facts import Basis, Outcome, Run
from condormeter.model.runs.attempts import Attempt
from condormeter.model.runs.evidence import CLOCK_SLACK_SECONDS, JobStatus, Observation, Source, Universe
from condormeter.model.runs.measures import derive_transfer_bytes, place_on
from condormeter.model.runs.outcomes import hold_between, inferred_outcome, last_hold

_HOLDS_OF_RUNNING_JOBS = (12, 13, 21, 32, 33, 34, 46, 47)
"""The codes of holds that only a job on a slot can get."""


def in_time_order(ads: list[Observation]) -> list[Observation]:
    if len(ads) < 2:
        return ads
    attempt_key = _attempt_keys(ads)
    return sorted(
        ads,
        key=lambda ad: (
            attempt_key(ad),
            ad.is_stopped,
            ad.seen_time or 0,
            ad.source,
            ad.status,
            ad.shadow_start_time or 0,
        ),
    )


def group_attempts(ads_in_order: list[Observation]) -> list[Attempt]:
    if len(ads_in_order) == 1:
        return [Attempt(ad.start_time, [ad]) for ad in ads_in_order if ad.start_time]
    groups = groupby(ads_in_order, _attempt_keys(ads_in_order))
    return [Attempt(start_time, list(ads)) for (start_time, _), ads in groups if start_time]


def _attempt_keys(ads: list[Observation]) -> Callable[[Observation], tuple[int, int]]:
    """Give an ad's start date, and how many attempts ended before its own within that second.

    Dates are whole seconds. So an attempt that fails at once can share its start date with the next one, and only
    NumShadowStarts tells them apart.
    """
    ended_at_once: dict[int | None, set[int]] = {}
    for ad in ads:
        if ad.seen_time == ad.start_time and ad.shadow_starts and (ad.is_stopped or ad.source is Source.EPOCH):
            ended_at_once.setdefault(ad.start_time, set()).add(ad.shadow_starts)

    def attempt_key(ad: Observation) -> tuple[int, int]:
        earlier = ended_at_once.get(ad.start_time)
        return ad.start_time or 0, sum(starts < (ad.shadow_starts or 0) for starts in earlier) if earlier else 0

    return attempt_key


def suspended_before_latest_run(ads: list[Observation]) -> float | None:
    *earlier, latest = group_attempts(in_time_order(ads))
    previous = earlier[-1] if earlier and not _count_between(earlier[-1], latest) else None
    return latest.suspended_before_seconds(previous)


def runs_from_ads(ads_in_order: list[Observation]) -> list[Run]:
    attempts = group_attempts(ads_in_order)
    runs: list[Run] = []
    previous: Attempt | None = None
    for index, attempt in enumerate(attempts):
        missing = _count_between(previous, attempt)
        suspended_before_seconds = attempt.suspended_before_seconds(None if missing else previous)
        if previous is not None:
            _close(runs[-1], previous, attempt, missing)
        if missing:
            runs.append(_derive(runs[-1] if runs else None, previous, attempt, missing, suspended_before_seconds))
        following = attempts[index + 1] if index + 1 < len(attempts) else None
        runs.append(attempt.to_run(suspended_before_seconds, None if missing else previous, following))
        if missing and previous is None:
            derive_transfer_bytes(runs[-2], runs[-1], attempt.best)
        previous = attempt
    for run in runs:
        # The shadow and the schedd read the same clock a moment apart. Agreeing with the schedd keeps its totals.
        if run.booked_end_time and abs(run.booked_end_time - run.end_time) == 1 and run.basis == Basis.MEASURED:
            run.end_time = run.booked_end_time
            run.wall_seconds = float(run.end_time - run.start_time)
            if run.outcome != Outcome.LOST:
                run.measure_over(run.wall_seconds)
    return runs


def _count_between(previous: Attempt | None, attempt: Attempt) -> int:
    """Return how many attempts left no ad of their own."""
    ad = attempt.best
    if previous is None:
        if ad.is_first_run:
            return 0
        only_one = ad.previous_start_time is not None and ad.previous_start_time == ad.first_start_time
        return 1 if only_one else max(1, attempt.ordinal - 1)
    counted = attempt.ordinal - previous.ordinal - 1
    if ad.previous_start_time is None:
        return max(0, counted)
    return max(1, counted) if ad.previous_start_time > previous.start_time else 0


def _close(run: Run, attempt: Attempt, following: Attempt, missing: int) -> None:
    """Complete a run from the totals with which the next known run began."""
    if attempt.stopped is not None:
        return
    if run.outcome == Outcome.RUNNING:
        run.outcome = Outcome.UNKNOWN
    between_seconds = 0.0 if not missing else following.previous_wall_seconds if missing == 1 else None
    if between_seconds is None:
        run.booked_end_time = run.end_time
        return
    booked_seconds = following.wall_before_seconds - attempt.wall_before_seconds - between_seconds
    booked_end_time = min(following.start_time, run.start_time + round(booked_seconds))
    # The totals fall short after a reconnect; then what was seen wins.
    run.booked_end_time = booked_end_time if booked_end_time >= run.end_time - 1 else run.end_time
    if attempt.epoch is not None:
        return
    run.end_time = run.booked_end_time
    run.wall_seconds = float(run.end_time - run.start_time)
    if missing:
        return
    run.outcome = inferred_outcome(attempt.best, following.ads[0])
    if attempt.best.status == JobStatus.HELD:  # A poll came while the held job was still on its slot.
        last_hold(attempt.best).give_to(run)
    elif run.outcome in (Outcome.HELD, Outcome.NOT_STARTED) and (hold := hold_between(attempt.best, following.ads[0])):
        hold.give_to(run)
    cpu_seconds = _difference(following.cpu_before_seconds, attempt.cpu_before_seconds)
    if run.outcome == Outcome.NOT_STARTED:
        run.cpu_seconds = run.system_cpu_seconds = 0.0
        run.measure_over(run.wall_seconds)
    elif cpu_seconds and (run.outcome != Outcome.UNKNOWN or cpu_seconds > (run.cpu_seconds or 0)):
        run.cpu_seconds, run.system_cpu_seconds = cpu_seconds, None
        run.measure_over(run.wall_seconds)


def _derive(
    previous_run: Run | None,
    previous: Attempt | None,
    following: Attempt,
    missing: int,
    suspended_before_seconds: float | None,
) -> Run:
    ad = following.best
    wall_seconds, cpu_seconds = following.wall_before_seconds, following.cpu_before_seconds
    suspended_seconds, start_time = suspended_before_seconds, ad.first_start_time
    if previous is not None and previous_run is not None:
        if previous.stopped is not None:
            wall_seconds -= previous.stopped.total_wall_seconds or 0
        else:
            own_seconds = (previous_run.booked_end_time or previous_run.end_time) - previous_run.start_time
            wall_seconds -= previous.wall_before_seconds + own_seconds
        cpu_seconds = _difference(cpu_seconds, previous.best.total_cpu_seconds)
        suspended_seconds = _difference(suspended_seconds, previous.best.total_suspended_seconds or 0)
        start_time = (ad.previous_start_time if missing == 1 else None) or previous_run.end_time
    wall_seconds = max(0.0, wall_seconds)
    if start_time is None:
        start_time = following.start_time - round(wall_seconds)
    elif ad.reconnects:
        wall_seconds = min(wall_seconds, max(0.0, following.start_time - start_time))
    end_time = start_time + round(wall_seconds)
    run = Run(
        start_time=start_time,
        end_time=end_time,
        booked_end_time=end_time,
        wall_seconds=wall_seconds,
        suspended_seconds=suspended_seconds,
        # A run that is lost before its first report adds no CPU, so a zero says nothing.
        cpu_seconds=(cpu_seconds or None) if wall_seconds > CLOCK_SLACK_SECONDS or previous is None else None,
        cores=ad.cores,
        gpus=ad.gpus,
        remote_pool=ad.remote_pool,
        basis=Basis.DERIVED,
        attempts=missing,
    )
    hold = hold_between(previous.best if previous else None, following.ads[0])
    if hold and hold.code in _HOLDS_OF_RUNNING_JOBS and not (previous_run and previous_run.outcome == Outcome.HELD):
        hold.give_to(run)
    if machine := following.earlier_machine(missing):
        place_on(run, machine)
        follows_slot = [machine.cores for machine in ad.machines[:1]] == [ad.cores] and ad.universe not in (
            Universe.PARALLEL,
            Universe.SCHEDULER,
        )
        run.cores = machine.cores if machine.cores and follows_slot else ad.cores
    run.measure_over(wall_seconds)
    return run


def _difference(total: float | None, part: float | None) -> float | None:
    return None if total is None or part is None else max(0.0, total - part)
