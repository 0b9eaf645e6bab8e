"""What follows from a run's times: its energy, its transfers and execution, and the wait before it."""

from bisect import bisect_right

from msgspec import Struct

from condormeter.model.facts import Job, Outcome, Run, Status
from condormeter.model.runs.events import Hold, LoggedJob
from condormeter.model.runs.evidence import CLOCK_SLACK_SECONDS, JobStatus, Machine, Observation
from condormeter.model.runs.outcomes import holds_before_run
from condormeter.model.units import SECONDS_PER_HOUR, product, ratio, total

_MAX_WATTS_PER_CORE = 10_000
_DIRECTIONS = ("input", "output")


class EnergyModel(Struct, frozen=True):
    default_watts_per_core: float | None = None
    pue: float = 1.0
    co2_grams_per_kwh: float | None = None

    def watts(self, cores: float | None, machine_watts_per_core: float | None) -> float | None:
        per_core = machine_watts_per_core or self.default_watts_per_core
        return None if per_core is None or cores is None else per_core * cores * self.pue

    def charge(self, run: Run) -> None:
        watts = self.watts(run.cores, run.watts_per_core)
        if watts is not None and run.wall_seconds is not None:
            run.energy_wh = watts * run.wall_seconds / SECONDS_PER_HOUR
            run.co2_grams = product(run.energy_wh / 1000, self.co2_grams_per_kwh)


def watts_per_core(machine: Machine) -> float | None:
    watts = machine.watts_per_core or ratio(machine.hs06_per_core or None, machine.hs06_per_watt)
    return watts if watts and watts <= _MAX_WATTS_PER_CORE else None


def place_on(run: Run, machine: Machine) -> None:
    run.hs06_per_core, run.hs06_per_watt = machine.hs06_per_core, machine.hs06_per_watt
    run.watts_per_core = watts_per_core(machine)


def read_transfer_times(run: Run, ad: Observation) -> None:
    """Give a run its transfer times. A transfer that has no end lasted until the run's."""
    if ad.input_start_time:
        input_end_time = ad.input_end_time or (None if ad.awaits_execution else ad.execute_time) or run.end_time
        run.input_seconds = float(max(0, min(input_end_time, run.end_time) - ad.input_start_time))
    if ad.output_start_time and run.outcome != Outcome.NOT_STARTED:
        run.output_seconds = float(max(0, min(ad.output_end_time or run.end_time, run.end_time) - ad.output_start_time))
    if ad.execute_time and not ad.awaits_execution:
        # A job that checkpoints itself is executed anew, and only its input tells when it first was.
        is_resumed = ad.input_end_time and (ad.job_starts or 0) > (ad.shadow_starts or 1)
        run.execute_time = min(run.end_time, (ad.input_end_time if is_resumed else None) or ad.execute_time)
    elif run.input_seconds is not None:
        run.execute_time = min(run.end_time, (ad.input_start_time or 0) + round(run.input_seconds))


def read_transfer_bytes(run: Run, ad: Observation, previous: Observation | None) -> None:
    """Give a run its share of the bytes of all runs. `previous` is the end record of the run before."""
    for direction in _DIRECTIONS:
        total_bytes = getattr(ad, f"total_{direction}_bytes")
        before_bytes = 0 if ad.is_first_run else previous and getattr(previous, f"total_{direction}_bytes")
        if total_bytes is not None and before_bytes is not None and total_bytes >= before_bytes:
            setattr(run, f"{direction}_bytes", round(total_bytes - before_bytes))
        elif getattr(ad, f"{direction}_start_time") and (last_bytes := getattr(ad, f"last_{direction}_bytes")):
            setattr(run, f"{direction}_bytes", round(last_bytes))


def derive_transfer_bytes(derived: Run, run: Run, ad: Observation) -> None:
    """Give the remaining bytes to a derived run that stands for all attempts before `run`."""
    for direction in _DIRECTIONS:
        total_bytes, own_bytes = getattr(ad, f"total_{direction}_bytes"), getattr(run, f"{direction}_bytes")
        if own_bytes is not None and total_bytes is not None:
            setattr(derived, f"{direction}_bytes", max(0, round(total_bytes) - own_bytes))


def measure_execution(run: Run) -> None:
    """Call it once the run's times are final."""
    if run.outcome == Outcome.NOT_STARTED:
        run.executing_seconds = 0.0
    elif run.execute_time is not None and run.wall_seconds is not None:
        other_seconds = (run.output_seconds or 0) + (run.suspended_seconds or 0)
        run.executing_seconds = max(0.0, run.end_time - max(run.execute_time, run.start_time) - other_seconds)
    if run.measured_core_seconds and run.executing_seconds and run.cores:
        # A sample from before the run's end already stands for execution alone.
        run.executing_core_seconds = min(run.measured_core_seconds, run.executing_seconds * run.cores)


def add_waits(job: Job, runs: list[Run], ads: list[Observation], logged: LoggedJob | None) -> None:
    """Give each run the time since the job was submitted or last ran and, if known, its held part."""
    holds = all_holds(ads, logged)
    hold_counts = {ad.start_time: holds_before_run(ad) for ad in reversed(ads)}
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
    """Add the wait of a job that was held after its last run, which belongs to no run."""
    since_time = runs[-1].end_time if runs else job.submit_time
    if job.status not in (Status.REMOVED, Status.HELD, Status.IDLE) or since_time is None:
        return
    if held_seconds := _held_seconds(all_holds(ads, logged), since_time, job.end_time):
        job.wait_seconds = total(job.wait_seconds, float(job.end_time - since_time))
        job.held_seconds = total(job.held_seconds, held_seconds)


def all_holds(ads: list[Observation], logged: LoggedJob | None) -> list[Hold]:
    """Return the holds in order of time. A log has them all, as far as it goes."""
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
    """Return the holds that polls saw. An unseen release is dated at the next start, less than a poll later."""
    changes = sorted({(ad.status_time, ad.status) for ad in ads if ad.status_time and ad.is_stopped})
    ends = [time for time, _ in changes[1:]]
    holds: list[Hold] = []
    for index, (time, status) in enumerate(changes):
        if status == JobStatus.HELD:
            later = bisect_right(ads, time, key=lambda ad: ad.start_time or 0)
            starts = [ad.start_time or 0 for ad in ads[later : later + 1]]
            holds.append((time, min(starts + ends[index : index + 1], default=None)))
    return holds
