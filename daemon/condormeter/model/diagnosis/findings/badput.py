"""Runs that did not complete, and a job that is held or has failed."""

import signal
from typing import ClassVar, Self

from msgspec import structs

from condormeter.model.diagnosis.finding import Case, Finding, Saving
from condormeter.model.diagnosis.hosts import HostFault, HostVerdict
from condormeter.model.diagnosis.profile import ENDINGS_BY_CAUSE, OUT_OF_RESOURCES_CODE, Ending, Totals
from condormeter.model.diagnosis.requests import Request, can_retry, submit_size
from condormeter.model.facts import Cause, Job, Run, Status
from condormeter.model.runs.causes import Party, responsible_party
from condormeter.model.sizing.method import bytes_to_request
from condormeter.text import Hint, Words, duration, size

_WORTH_A_CHECKPOINT_SECONDS = 1800
_HUNG_SHARE, _NEAR_THE_LIMIT = 0.05, 0.9
_NEARLY_ALL, _WORTH_A_RETRY = 0.9, 2
"""The second is how many times its limit a few runs must need, for the rest not to get as much."""
_SPOOLING_CODE, _BAD_CRON_CODE = 16, 25
_FEW_RUNS_SHARE, _MOST_NAMED_HOSTS = 0.1, 3
_HOLD_HINTS: dict[Cause | None, str] = {
    Cause.MISSED_START_TIME: "It got no slot in time: widen deferral_window or cron_window, and submit it again.",
    Cause.CHECKPOINT_FAILED: "It did not exit with its checkpoint_exit_code when it was told to checkpoint.",
}
_EXIT_HINTS = {
    126: "A shell gives that code when a program may not be executed: check its permissions.",
    127: "A shell gives that code when a program or library is not found: check its path on the execute node.",
}
_SEE_FAILURES = Hint(
    "`condormeter report failures` has the messages, and so has each job's own report.",
    "The page of failures has the messages, and so has each job's own page.",
)


class Badput(Finding):
    """Its name is that of the `Ending` that it is about."""

    fate: ClassVar[str]
    notable_share: ClassVar[float] = 0.2
    counts_one_jobs_runs: ClassVar[bool] = False
    """One job's runs are mostly too few to count, so only their time does."""

    @classmethod
    def find(cls, case: Case) -> Self | None:
        ending, job, total = Ending(cls.name), case.job, case.total
        is_standing = ending is _standing_ending(job)
        if not is_standing and ending not in case.profile.by_ending:
            return None
        lost = case.profile.only(ending)
        # To be evicted in the first seconds does no harm.
        counts_runs = ending is not Ending.EVICTED and (job is None or cls.counts_one_jobs_runs)
        run_share = lost.runs / (total.runs or 1) if counts_runs else 0
        if not is_standing and max(lost.wall_seconds / (total.wall_seconds or 1), run_share) < cls.notable_share:
            return None
        return cls.of(case, 1 if is_standing else 0 if job else run_share)

    @classmethod
    def of(cls, case: Case, run_share: float) -> Self:
        finding = cls(case=case, run_share=run_share)
        finding.wasted_core_seconds = case.allocated_core_seconds(finding.lost)
        if limit := finding.exceeded_limit:
            setattr(finding, f"suggested_{limit[0]}_bytes", _larger_request(case, *limit)[0])
        return finding

    @property
    def lost(self) -> Totals:
        return self.case.profile.only(Ending(self.name))

    @property
    def exceeded_limit(self) -> tuple[str, int] | None:
        """`memory` or `disk`, and the limit. That is 0 where only the job's totals are left of those runs."""
        return None

    @property
    def are_few(self) -> bool:
        return self.case.job is None and self.lost.runs <= _FEW_RUNS_SHARE * self.case.completed.runs

    @property
    def example(self) -> Run | Job | None:
        job = self.case.job
        return job if _standing_ending(job) == self.name else self.case.profile.examples.get(Ending(self.name))

    def words(self) -> Words:
        return [self.evidence(), self.advice()]

    def is_mended_by(self, request: Request) -> bool:
        # A job that is held or has failed still needs its own request raised.
        limit = None if self.case.job is self.example is not None else self.exceeded_limit
        is_raised = limit is not None and limit[0] == "memory" and 0 < limit[1] < request.memory_bytes
        return is_raised and request.has_room_for(self.lost.memory_bytes)

    def evidence(self) -> Words:
        job, lost, total, example = self.case.job, self.lost, self.case.total, self.example
        if job is not None and example is job:
            return _standing_text(job, self.case.profile.examples.get(Ending(self.name)))
        count, all_count = max(1, round(lost.runs)), max(1, round(total.runs))
        runs = (
            f"{count:,} of {all_count:,} runs"
            if count < all_count
            else f"All {count:,} runs"
            if count > 1
            else "The one run"
        )
        time_share = lost.wall_seconds / (total.wall_seconds or 1)
        cost = (
            f", which took {min(0.99, time_share):.0%} of the time" if time_share >= 0.01 and count < all_count else ""
        )
        reason = last_reason(example, count) if example and self.name != Ending.EVICTED else None
        return [f"{runs} {self.fate}{cost}.", reason]

    def advice(self) -> Words:
        if limit := self.exceeded_limit:
            case, (wanted_bytes, advice) = self.case, _larger_request(self.case, *limit)
            if wanted_bytes and self.are_few and can_retry(limit[0], case.context.history.version):
                retry = f"retry_request_{limit[0]} = {submit_size(wanted_bytes)}"
                return [advice, f"Or, since most runs fit, keep the request and add {retry}."]
            return advice
        return _SEE_FAILURES if self.example is None else self.advice_on(self.example)

    def advice_on(self, example: Run | Job) -> Words:
        return None

    @property
    def saving(self) -> Saving:
        return Saving(self.lost.wall_seconds * self.case.cores, "core", "could have saved", " of badput")


class OutOfMemory(Badput):
    name, fate, notable_share, counts_one_jobs_runs = "out_of_memory", "ran out of memory", 0.02, True

    @property
    def exceeded_limit(self) -> tuple[str, int]:
        return "memory", max(self.lost.allocated_memory_bytes, self.lost.requested_memory_bytes)

    @classmethod
    def find(cls, case: Case) -> Self | None:
        if (finding := super().find(case)) is None or not (wanted_bytes := finding.suggested_memory_bytes):
            return finding
        history, limit_bytes = case.context.history, finding.exceeded_limit[1]
        if finding._has_had_its_second_try:
            finding.suggested_memory_bytes = None
        elif finding.are_few and 0 < _WORTH_A_RETRY * limit_bytes <= wanted_bytes:
            if sum(peak > limit_bytes for peak, _ in history.memory_peaks) >= _NEARLY_ALL * finding.lost.runs:
                return None  # They have completed on a second try, which is what a small request is meant to do.
            finding.suggested_memory_bytes, finding.suggested_retry_memory_bytes = limit_bytes, wanted_bytes
        return finding

    @property
    def _has_had_its_second_try(self) -> bool:
        job, whole = self.case.job, self.case.context.history.whole
        has_completed = job is not None and job.status == Status.COMPLETED
        return bool(has_completed and whole and whole.mean_peak_bytes < whole.memory_bytes / _WORTH_A_RETRY**2)

    def advice(self) -> Words:
        if self._has_had_its_second_try:
            return "It completed with more. Most jobs like it need far less, so keep the request as it is."
        if retry_bytes := self.suggested_retry_memory_bytes:
            lines = " and ".join(self.submit_lines)
            return f"Most runs fit, so give only the others {size(retry_bytes)}, on a second try: set {lines}."
        return super().advice()


class OutOfDisk(Badput):
    name, fate, notable_share, counts_one_jobs_runs = "out_of_disk", "ran out of disk", 0.02, True

    @property
    def exceeded_limit(self) -> tuple[str, int]:
        return "disk", self.lost.requested_disk_bytes

    @property
    def mending(self) -> Words:
        raised_bytes = 0 if self.case.job is self.example is not None else self.case.context.history.raised_disk_bytes
        is_enough = raised_bytes > max(self.exceeded_limit[1], self.lost.disk_bytes) > 0
        return f"later jobs ask for {size(raised_bytes)} of disk." if is_enough else None


class TransferFailed(Badput):
    name, fate = "transfer_failed", "failed in file transfer"

    def advice_on(self, example: Run | Job) -> Words:
        if responsible_party(example) is Party.SITE:
            return "That looks like a fault of storage or the network: try again, and tell the site if it recurs."
        if "quota" in (example.reason or "").lower():
            return "Free some space where the files go."
        if example.cause == Cause.INPUT_TRANSFER:
            return "Check transfer_input_files, and that the files can be read."
        return "Check transfer_output_files. A job that fails early often leaves its output unwritten."


class Held(Badput):
    name, fate = "held", "ended in a hold or by a policy"

    def advice_on(self, example: Run | Job) -> Words:
        if example.cause == Cause.TIME_LIMIT:
            if sum(run.cause == Cause.TIME_LIMIT for run, _ in self.case.slowed) > self.lost.runs / 2:
                return "That was on a slow host, and no fault of the job. Release it, or submit it again."
            if (efficiency := self.lost.cpu_efficiency) is not None and efficiency < _HUNG_SHARE:
                return f"The cores were {efficiency:.0%} busy: check for a hang first."
            return "Make the job shorter, or ask for more time."
        if responsible_party(example) is Party.SITE:
            return "That is the site's to fix: tell its administrators."
        if example.cause in _HOLD_HINTS or example.reason_code == _BAD_CRON_CODE:
            return _HOLD_HINTS.get(example.cause, "Correct its cron_ lines, and submit it again.")
        is_by_hand = (
            example.cause in (Cause.USER_HOLD, Cause.SUBMITTED_ON_HOLD) and example.reason_code != _SPOOLING_CODE
        )
        return (
            "condor_release lets it run."
            if is_by_hand and isinstance(example, Job) and example.status == Status.HELD
            else None
        )


class Failed(Badput):
    name, fate = "failed", "failed"

    @property
    def exceeded_limit(self) -> tuple[str, int] | None:
        lost, limit_bytes = self.lost, self.lost.allocated_memory_bytes
        was_killed = lost.cut_off_runs >= lost.runs / 2 and lost.memory_bytes >= _NEAR_THE_LIMIT * limit_bytes > 0
        return ("memory", limit_bytes) if was_killed else None

    def advice(self) -> Words:
        return [
            "A kill so near its memory limit is likely the kernel's." if self.exceeded_limit else None,
            super().advice(),
        ]

    def advice_on(self, example: Run | Job) -> Words:
        return _EXIT_HINTS.get(example.exit_code or 0, "The job's error file may say why.")


class BadHost(Badput):
    name, fate, notable_share = "bad_host", "failed on a black hole", 0

    def evidence(self) -> Words:
        context = self.case.context
        runs = {run.host: run for run in context.runs if run.cause == Cause.BAD_HOST and run.host}
        faults: list[tuple[str, HostFault]] = [
            (f"{host} was a black hole then.", fault)
            for host, run in list(runs.items())[-_MOST_NAMED_HOSTS:]
            for fault in context.host_faults.get(host, ())
            if fault.verdict is HostVerdict.BLACK_HOLE and fault.is_during(run.start_time, run.end_time + 1)
        ]
        general = None if faults else "That is a host which fails jobs that do well elsewhere."
        return [super().evidence(), faults, general]

    def advice(self) -> Words:
        job = self.case.job
        if job is None:
            what_now = "Release those that are held and submit the others again, unless that has been done."
        elif job is not self.example:
            what_now = "There is nothing for you to do."
        else:
            what_now = "Release the job, or submit it again." if job.status == Status.HELD else "Submit the job again."
        return ["That is the site's to fix, and no fault of the job.", what_now]


class Evicted(Badput):
    name, fate = "evicted", "had to leave the slot early"

    def advice(self) -> Words:
        if 2 * self.lost.node_fault_seconds > self.lost.wall_seconds:
            return (
                "An execute node or the network failed. That is the site's to fix, and no change to the job would help."
            )
        if self.lost.wall_seconds >= _WORTH_A_CHECKPOINT_SECONDS * self.lost.runs > 0:
            return "Unless the job checkpoints, that work was lost: use checkpoint_exit_code, or make the jobs shorter."
        return None


class Removed(Finding):
    name = "removed"

    @classmethod
    def find(cls, case: Case) -> Self | None:
        if (job := case.job) is not None:
            return (
                cls(case=case, run_share=1) if job.status == Status.REMOVED and _standing_ending(job) is None else None
            )
        removed = case.profile.by_ending.get(Ending.REMOVED)
        if removed is None or removed.wall_seconds <= case.total.wall_seconds / 2:
            return None
        return cls(case=case, wasted_core_seconds=case.allocated_core_seconds(removed))

    def words(self) -> Words:
        job, total = self.case.job, self.case.total
        if job is not None:
            return f"It was removed{'' if total.wall_seconds else ' before it ran'}{_because(job)}"
        share = self.case.profile.only(Ending.REMOVED).wall_seconds / total.wall_seconds
        return f"{share:.0%} of the time went to jobs that were then removed."


def explain_loss(example: Run | Job, batch: Case) -> Words:
    """Tell what ended one run or holds one job, and what to do."""
    ending = ENDINGS_BY_CAUSE.get(example.cause or Cause.UNKNOWN, Ending.HELD)
    if ending is Ending.OUTGREW_SIZE:
        return "It outgrew the size that the site had given it, and runs again with its own request."
    (kind,) = (kind for kind in Badput.__subclasses__() if kind.name == ending)
    finding = kind.of(Case(structs.replace(batch.profile, examples={ending: example}), batch.context), 0)
    advice: Words = ("That has been mended:", finding.mending) if finding.mending else finding.advice()
    return [last_reason(example, 1) or "No reason is on record.", advice]


def last_reason(run: Run | Job, count: int) -> str | None:
    if run.cause in (Cause.EXIT_CODE, Cause.SIGNAL):
        which = "The last one that failed" if count > 1 else "It"
        return f"{which} {'ended' if run.exit_signal is None else 'died'} {_exit(run)}."
    return run.reason and f"The {'last reason' if count > 1 else 'reason'} was{_because(run)}"


def _standing_ending(job: Job | None) -> Ending | None:
    """Return what keeps a job from completing."""
    if job is None or job.cause is None:
        return None
    ending = ENDINGS_BY_CAUSE.get(job.cause)
    if job.status == Status.HELD and ending in (None, Ending.EVICTED):
        return Ending.HELD
    return Ending.HELD if ending is None and job.reason_code else None if ending is Ending.EVICTED else ending


def _because(record: Run | Job) -> str:
    return f": {record.reason.rstrip('. ')}." if record.reason else "."


def _exit(record: Run | Job) -> str:
    if record.exit_signal is None:
        return f"with exit code {record.exit_code}"
    is_named = record.exit_signal in {known.value for known in signal.Signals}
    return f"of signal {record.exit_signal}" + (f" ({signal.Signals(record.exit_signal).name})" if is_named else "")


def _standing_text(job: Job, last_run: Run | Job | None) -> str:
    if job.status == Status.COMPLETED:
        after = f" after {duration(last_run.wall_seconds)}" if last_run and last_run.wall_seconds is not None else ""
        return f"It {'failed' if job.exit_signal is None else 'died'} {_exit(job)}{after}."
    if job.status == Status.HELD:
        exited = f"It exited {_exit(last_run)}. " if last_run and last_run.exit_code is not None else ""
        return f"{exited}It is held{'' if job.runs else ', and has not run'}{_because(job)}"
    return f"It was {'held, and then ' if job.reason_code else ''}removed{_because(job)}"


def _larger_request(case: Case, resource: str, limit_bytes: int) -> tuple[int | None, str]:
    """Return the size to ask for, and the advice."""
    job, has_completed = case.job, Ending.COMPLETED in case.profile.by_ending
    asked_bytes = getattr(job, f"requested_{resource}_bytes", 0) or 0
    peak_bytes, whole = getattr(case.total, f"{resource}_bytes"), case.context.history.whole
    if resource == "memory" and whole and whole.mean_peak_bytes > limit_bytes > 0 and not has_completed:
        peak_bytes = max(peak_bytes, whole.memory_bytes)  # Others like it have shown what it needs.
    is_on_its_way = job is not None and job.status in (Status.IDLE, Status.RUNNING, Status.SUSPENDED)
    if job is not None and job.cause in (Cause.OUT_OF_MEMORY, Cause.OUT_OF_DISK):
        limit_bytes = limit_bytes or asked_bytes
    # A policy holds a job for the usage that it has seen, whereas the kernel may kill it long after its last sample.
    stopped = case.profile.examples.get(Ending.OUT_OF_MEMORY) if resource == "memory" else None
    is_seen = stopped is not None and stopped.reason_code not in (None, OUT_OF_RESOURCES_CODE)
    if not limit_bytes and not ((has_completed or is_seen) and peak_bytes):
        return None, f"The limit at that time is not on record. Raise request_{resource}, if that has not been done."
    wanted_bytes = bytes_to_request(peak_bytes, limit_bytes)
    if asked_bytes > limit_bytes and (is_on_its_way or (asked_bytes > wanted_bytes and not has_completed)):
        return None, f"{size(limit_bytes)} was not enough. The request has since been raised to {size(asked_bytes)}."
    evidence = f"{size(limit_bytes)} was not enough" if limit_bytes else f"The peak was {size(peak_bytes)}"
    advice = f"{evidence}: set request_{resource} = {submit_size(wanted_bytes)}"
    if has_completed and (job is not None or not limit_bytes):
        return wanted_bytes, f"{advice} from the start."
    if has_completed:  # The totals do not tell whether the jobs that were stopped are among those that completed.
        return wanted_bytes, f"{advice}. Raise it further if jobs are still stopped."
    return wanted_bytes, f"{advice}. A run that is stopped does not show its peak, so it may need more still."
