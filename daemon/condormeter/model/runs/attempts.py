"""One run, read from the ads that carry its JobCurrentStartDate."""

from collections.abc import Iterator

from condormeter.model.declaration import Scope
from condormeter.model.facts import Basis, Outcome, Run, as_json
from condormeter.model.runs.evidence import (
    ACTIVE_STATUSES,
    AD_FACTS,
    CLOCK_SLACK_SECONDS,
    JobStatus,
    Machine,
    Observation,
    Source,
    Universe,
    copy_facts,
    first_doubt,
)
from condormeter.model.runs.measures import place_on, read_transfer_bytes, read_transfer_times
from condormeter.model.runs.outcomes import never_executed, recorded_outcome, recorded_reason, was_held_on_exit
from condormeter.model.runs.sample import is_false_zero, read_sample, suspended_until
from condormeter.model.runs.series import Point, packed, point_at, unpacked

_JUST_STARTED_SECONDS = 120
_OF_THE_JOB = [fact for fact in AD_FACTS.values() if fact.scope is Scope.JOB]
GPU_REPORT_SECONDS = 600
"""HTCondor's GPU monitor reports every 300 s, and an average takes two reports."""


class Attempt:
    """The ads of one run, oldest first, and what they say about the job's totals as that run began."""

    __slots__ = ("active", "ads", "epoch", "start_time", "stopped")

    def __init__(self, start_time: int, ads: list[Observation]) -> None:
        self.start_time = start_time
        self.ads = ads
        self.active: list[Observation] = []
        self.epoch: Observation | None = None
        self.stopped: Observation | None = None
        for ad in ads:
            if ad.source is Source.EPOCH:
                self.epoch = ad
            elif not ad.is_stopped:
                self.active.append(ad)
            elif self.stopped is None:
                self.stopped = ad

    @property
    def best(self) -> Observation:
        return self.epoch or self.stopped or self.active[-1]

    @property
    def has_end_record(self) -> bool:
        return self.epoch is not None or self.stopped is not None

    @property
    def ordinal(self) -> int:
        """A reconnect starts a shadow, but no attempt."""
        return max(1, (self.best.shadow_starts or 1) - (self.best.reconnects or 0))

    @property
    def previous_wall_seconds(self) -> float | None:
        """LastRemoteWallClockTime names the previous run until this one has stopped, or has reconnected."""
        ad = self.active[0] if self.active else self.epoch
        was_reconnected = ad is not None and (ad.shadow_start_time or 0) > self.start_time + CLOCK_SLACK_SECONDS
        return None if ad is None or was_reconnected else ad.last_wall_seconds

    @property
    def wall_before_seconds(self) -> float:
        ad = self.active[0] if self.active else self.best
        if ad.is_first_run:
            return 0.0
        if not ad.is_stopped:
            return ad.total_wall_seconds or 0.0
        own_seconds = booked_end_time(ad) - self.start_time if ad.last_wall_seconds is None else ad.last_wall_seconds
        return max(0.0, (ad.total_wall_seconds or 0) - own_seconds)

    @property
    def cpu_before_seconds(self) -> float | None:
        if self.best.is_first_run:
            return 0.0
        # The oldest ad is the least likely to have been through a reconnect.
        for ad in self.ads:
            if (total_seconds := ad.total_cpu_seconds) is not None:
                return max(0.0, total_seconds - (0 if ad.awaits_execution else ad.cpu_seconds or 0))
        return None

    def suspended_before_seconds(self, previous: "Attempt | None") -> float | None:
        """Return the suspensions of earlier runs. `previous` is the attempt just before, if it is known."""
        first = self.ads[0]
        total_seconds = first.total_suspended_seconds
        if not total_seconds or first.is_first_run:
            return 0.0
        if previous is not None and previous.has_end_record:
            return previous.best.total_suspended_seconds or 0.0
        if self.epoch is not None and not self.epoch.reconnects:
            return (self.epoch.total_suspended_seconds or 0) - (self.epoch.uncommitted_suspended_seconds or 0)
        if (done := self.stopped) is not None and done.status == JobStatus.COMPLETED and not done.reconnects:
            return (done.total_suspended_seconds or 0) - (done.committed_suspended_seconds or 0)
        just_started = (first.seen_time or 0) - self.start_time <= _JUST_STARTED_SECONDS
        if first.awaits_execution or (previous is not None and just_started):
            return total_seconds
        return None

    def earlier_machine(self, attempts: int) -> Machine | None:
        """Return the machine of the attempts just before this one, if HTCondor kept them all and they are alike."""
        for ad in self.ads:
            # The list shifts, and repeats its first entry, when a job goes back to the queue.
            requeued = ad.is_stopped and (
                ad.status in (JobStatus.IDLE, JobStatus.HELD) or ad.last_status in (JobStatus.IDLE, JobStatus.HELD)
            )
            first = 2 if requeued and ad.status != JobStatus.COMPLETED else 1
            machines = ad.machines[first : first + attempts]
            if len(machines) == attempts and len(set(machines)) == 1:
                return machines[0]
        return None

    def to_run(
        self, suspended_before_seconds: float | None, previous: "Attempt | None", following: "Attempt | None"
    ) -> Run:
        """Make the run. `previous` is the attempt just before this one, and `following` the next that is known."""
        ad = self.best
        run = Run(
            schedd=ad.schedd,
            group=ad.group,
            tags=as_json(ad.tags),
            fields=as_json(ad.fields),
            start_time=self.start_time,
            host=ad.host,
            cores=ad.cores,
            gpus=ad.gpus,
            remote_pool=ad.remote_pool,
            doubt=first_doubt(self.ads),
        )
        has_executed = not never_executed(ad) if self.has_end_record else not ad.awaits_execution
        copy_facts(AD_FACTS.values() if has_executed else _OF_THE_JOB, ad, run)
        if ad.machines:
            place_on(run, ad.machines[0])
        if self.has_end_record:
            self._read_end(run, suspended_before_seconds, following)
        else:
            still_runs = ad.source is Source.QUEUE and ad.status in ACTIVE_STATUSES
            run.outcome = Outcome.RUNNING if still_runs else Outcome.UNKNOWN
            run.end_time = max(self.start_time, ad.seen_time or 0)
            run.wall_seconds = float(run.end_time - self.start_time)
            run.suspended_seconds = suspended_until(ad, run.end_time, suspended_before_seconds)
            self._read_last_sample(run, suspended_before_seconds)
        if self.active[1:] or (self.active and self.active[0].series):
            run.series = packed(self._points(suspended_before_seconds))
        read_transfer_times(run, ad)
        if self.has_end_record:
            read_transfer_bytes(run, ad, previous.best if previous and previous.has_end_record else None)
        self._drop_left_overs(run, previous)
        return run

    def _points(self, suspended_before_seconds: float | None) -> Iterator[Point]:
        for ad in self.active:
            yield from unpacked(ad.series)
            if (sample := read_sample(ad, suspended_before_seconds)) and sample.active_seconds:
                yield point_at(sample.active_seconds, sample.cpu_seconds, AD_FACTS["memory_bytes"].read(ad))

    def _drop_left_overs(self, run: Run, previous: "Attempt | None") -> None:
        """Drop an earlier run's usage, or condor_submit's estimate. The ad has it until the first report."""
        if run.cpu_seconds is None and (run.basis != Basis.MEASURED or run.outcome == Outcome.LOST):
            run.disk_bytes = None
        if self.best.is_first_run or (run.gpu_usage is None and run.gpu_memory_bytes is None):
            return
        early = [ad for ad in self.ads if ad.awaits_execution] + ([previous.best] if previous else [])
        usages, peaks = ([AD_FACTS[name].read(ad) for ad in early] for name in ("gpu_usage", "gpu_memory_bytes"))
        is_too_short = run.end_time - (run.execute_time or run.start_time) < GPU_REPORT_SECONDS
        # The monitor's last report of the earlier run can arrive after that run's record was written.
        is_near = any(usage is not None and abs(usage - (run.gpu_usage or 0)) < 0.01 for usage in usages)
        if (
            run.gpu_usage in usages
            or (is_too_short and is_near)
            or (is_too_short and not (previous and previous.has_end_record))
        ):
            run.gpu_usage = None
            if run.gpu_memory_bytes in peaks or not peaks:
                run.gpu_memory_bytes = None

    def _read_end(self, run: Run, suspended_before_seconds: float | None, following: "Attempt | None") -> None:
        ad, stopped, following_ad = self.best, self.stopped, following.ads[0] if following else None
        if stopped is not None:
            run.booked_end_time = run.end_time = booked_end_time(stopped)
        if self.epoch is not None:
            run.end_time = max(self.start_time, self.epoch.seen_time or 0)
        run.wall_seconds = float(run.end_time - self.start_time)
        run.basis = Basis.MEASURED
        run.outcome = recorded_outcome(self.epoch, stopped, following_ad)
        run.suspended_seconds = suspended_until(ad, run.end_time, suspended_before_seconds)
        has_exited = run.outcome in (Outcome.COMPLETED, Outcome.FAILED)
        if has_exited or (run.outcome == Outcome.HELD and self.epoch and was_held_on_exit(self.epoch)):
            run.exit_code, run.exit_signal = ad.exit_code, ad.exit_signal
        if not has_exited:
            recorded_reason(run.outcome, self.epoch, stopped, following_ad).give_to(run)
        if run.outcome == Outcome.LOST:
            self._read_last_sample(run, suspended_before_seconds)
            return
        if never_executed(ad):
            run.cpu_seconds = run.system_cpu_seconds = 0.0
        elif _reports_final_cpu(ad, run.wall_seconds):
            run.cpu_seconds, run.system_cpu_seconds = ad.cpu_seconds, ad.system_cpu_seconds
        run.measure_over(run.wall_seconds)

    def _read_last_sample(self, run: Run, suspended_before_seconds: float | None) -> None:
        samples = [sample for ad in self.ads if (sample := read_sample(ad, suspended_before_seconds))]
        if samples:
            sample = max(samples, key=lambda sample: (sample.cpu_seconds, sample.elapsed_seconds))
            run.cpu_seconds, run.system_cpu_seconds = sample.cpu_seconds, sample.system_cpu_seconds
            if sample.active_seconds is not None and run.cores is not None:
                run.measured_core_seconds = sample.active_seconds * run.cores


def _reports_final_cpu(ad: Observation, wall_seconds: float) -> bool:
    """Tell whether the CPU time is real. Where nothing reports it, it stays at the submitted zero."""
    if ad.universe == Universe.SCHEDULER or (
        ad.is_first_run and is_false_zero(ad.cpu_seconds, ad.used_cores, wall_seconds)
    ):
        return False
    is_unmeasured_container = ad.is_docker and AD_FACTS["memory_bytes"].read(ad) is None
    return bool(ad.cpu_seconds) or not (
        is_unmeasured_container
        or ad.universe == Universe.GRID
        or (ad.universe == Universe.LOCAL and ad.status != JobStatus.COMPLETED)
    )


def booked_end_time(ad: Observation) -> int:
    """Return when a stopped job's last run ended."""
    start_time = ad.start_time or 0
    if ad.status == JobStatus.COMPLETED:
        dated_end = ad.completion_time or ad.status_time
    elif ad.status_ended_the_run or (ad.last_status is None and ad.status == JobStatus.REMOVED):
        dated_end = ad.status_time
    else:
        dated_end = ad.vacate_time
    wall_seconds = ad.last_wall_seconds
    if wall_seconds is None and ad.is_first_run and (ad.shadow_starts or 1) == 1:
        wall_seconds = ad.total_wall_seconds or None
    if wall_seconds is None:
        return max(start_time, dated_end or ad.status_time or 0)
    end_time = start_time + round(wall_seconds)
    # After a reconnect, HTCondor's wall time covers the last shadow only.
    may_have_reconnected = ad.reconnects or (ad.shadow_starts or 0) > 1
    if may_have_reconnected and dated_end and dated_end > end_time + CLOCK_SLACK_SECONDS:
        return dated_end
    return end_time
