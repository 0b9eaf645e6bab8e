"""Decide whether a CPU time can be believed, whether it belongs to this run, and when it was taken."""

from msgspec import Struct

from condormeter.model.runs.evidence import AD_FACTS, CLOCK_SLACK_SECONDS, JobStatus, Observation, Universe

DEFAULT_UPDATE_SECONDS = 1200
"""With HTCondor's default timers, 300 s and 900 s, a CPU sample reaches the queue within this time."""
MOST_CORES_OF_A_MACHINE = 2048
_BUSY_SECONDS = 60


class Sample(Struct, array_like=True, frozen=True, gc=False):
    time: float
    elapsed_seconds: float
    """How long the job had executed, suspensions included."""
    active_seconds: float | None
    """The same without suspensions; None if those of this run cannot be told from earlier ones."""
    cpu_seconds: float
    system_cpu_seconds: float


def is_possible_cpu(cpu_seconds: float, wall_seconds: float, cores: float | None) -> bool:
    """Tell whether any machine could deliver so much. A job can take more cores than it is allocated."""
    return cpu_seconds <= (wall_seconds + CLOCK_SLACK_SECONDS) * (MOST_CORES_OF_A_MACHINE + (cores or 0))


def is_false_zero(cpu_seconds: float | None, used_cores: float | None, wall_seconds: float | None) -> bool:
    """Tell whether HTCondor gives no CPU time, and yet saw the job keep its cores busy."""
    return cpu_seconds == 0 and (used_cores or 0) >= 0.1 and (used_cores or 0) * (wall_seconds or 0) >= _BUSY_SECONDS


def suspended_until(ad: Observation, time: float, suspended_before_seconds: float | None) -> float | None:
    """Return this run's suspensions. HTCondor's total covers all runs, and lacks one that is still open."""
    if suspended_before_seconds is None:
        return None
    open_seconds = max(0.0, time - ad.suspend_time) if ad.suspend_time and ad.status == JobStatus.SUSPENDED else 0
    return max(0.0, (ad.total_suspended_seconds or 0) - suspended_before_seconds) + open_seconds


def starter_clock(ad: Observation) -> float | None:
    """Return the run's age at its latest report. Docker jobs have none, whatever an earlier run has left."""
    return None if ad.is_docker else ad.starter_seconds


def reports_cpu_without_clock(ad: Observation) -> bool:
    """Tell whether a starter reports. Only then does a CPU time that stands still mean that no CPU is used."""
    has_reported = ad.is_docker or bool(ad.cpu_seconds) or AD_FACTS["memory_bytes"].read(ad) is not None
    return starter_clock(ad) is None and ad.universe == Universe.VANILLA and has_reported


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
    if ad.universe in (Universe.LOCAL, Universe.SCHEDULER):
        return None
    began = ad.execute_time or ad.start_time
    age_seconds = ad.seen_time - began
    elapsed_seconds = starter_clock(ad)
    if elapsed_seconds is None:
        # Docker, VM and grid jobs have no starter clock. Only in an old run is the sample's age a small error.
        if age_seconds < update_seconds:
            return None
        # A new shadow zeroes the CPU, and it stays 0 until the next report has come through.
        shadow_seconds = ad.seen_time - max(began, ad.shadow_start_time or 0)
        if not cpu_seconds and not (reports_cpu_without_clock(ad) and shadow_seconds >= 2 * update_seconds):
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
    if not is_possible_cpu(cpu_seconds, elapsed_seconds, ad.cores):
        return None
    time = began + elapsed_seconds
    suspended_seconds = suspended_until(ad, time, suspended_before_seconds)
    active_seconds = None if suspended_seconds is None else max(0.0, elapsed_seconds - suspended_seconds)
    return Sample(time, elapsed_seconds, active_seconds, cpu_seconds, ad.system_cpu_seconds or 0.0)
