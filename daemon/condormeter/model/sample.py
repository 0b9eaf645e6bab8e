"""Decide whether the CPU figure in a running job's ad belongs to this run, and when it was taken."""

from msgspec import Struct

from condormeter.model.evidence import LOCAL, SCHEDULER, SUSPENDED, Observation

CLOCK_SLACK_SECONDS = 5
DEFAULT_UPDATE_SECONDS = 1200
"""With HTCondor's default timers, 300 s and 900 s, a CPU figure reaches the queue within this time."""


class Sample(Struct, array_like=True, frozen=True, gc=False):
    time: float
    elapsed_seconds: float
    """How long the job had executed, suspensions included."""
    active_seconds: float | None
    """The same without suspensions; None if those of this run cannot be told from earlier ones."""
    cpu_seconds: float
    system_cpu_seconds: float


def suspended_until(ad: Observation, time: float, suspended_before_seconds: float | None) -> float | None:
    """This run's suspensions. HTCondor's total covers all runs, and lacks a suspension that is still open."""
    if suspended_before_seconds is None:
        return None
    open_seconds = max(0.0, time - ad.suspend_time) if ad.status == SUSPENDED and ad.suspend_time else 0
    return max(0.0, (ad.total_suspended_seconds or 0) - suspended_before_seconds) + open_seconds


def read_sample(
    ad: Observation,
    suspended_before_seconds: float | None,
    update_seconds: float = DEFAULT_UPDATE_SECONDS,
    *,
    starter_clock_moved: bool = False,
) -> Sample | None:
    cpu_seconds = ad.cpu_seconds
    if cpu_seconds is None or not ad.start_time or not ad.seen_time or ad.awaits_execution:
        return None
    if ad.universe in (LOCAL, SCHEDULER):
        return None
    began = ad.execute_time or ad.start_time
    age_seconds = ad.seen_time - began
    elapsed_seconds = ad.starter_seconds
    if elapsed_seconds is None:
        # Docker, VM and grid jobs have no starter clock. Only in an old run is the figure's age a small error.
        if not cpu_seconds or age_seconds < update_seconds:
            return None
        elapsed_seconds = age_seconds
    elif not 0 < elapsed_seconds <= ad.seen_time - ad.start_time + CLOCK_SLACK_SECONDS:
        return None
    elif not cpu_seconds:
        # Every new shadow, after a restart or a reconnect, zeroes the CPU and leaves the old starter clock.
        if began + elapsed_seconds < (ad.shadow_start_time or 0):
            return None
        may_be_left_over = not ad.is_first_run and elapsed_seconds <= (ad.total_wall_seconds or elapsed_seconds) + 1
        if may_be_left_over and not starter_clock_moved and age_seconds < update_seconds:
            return None
    time = began + elapsed_seconds
    suspended_seconds = suspended_until(ad, time, suspended_before_seconds)
    active_seconds = None if suspended_seconds is None else max(0.0, elapsed_seconds - suspended_seconds)
    return Sample(time, elapsed_seconds, active_seconds, cpu_seconds, ad.system_cpu_seconds or 0.0)
