"""What the rules about a batch's lost runs have in common."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from condormeter.alerts.poll import Poll
from condormeter.alerts.rule import Rule
from condormeter.ledger.recent import RecentRun, count_completed_runs, whole_run
from condormeter.model.alerts import WORST_JOBS, Breach, Subject
from condormeter.model.diagnosis.losses import explain_loss
from condormeter.model.diagnosis.profile import ENDINGS_BY_CAUSE, Ending
from condormeter.model.facts import Job
from condormeter.text import counted, duration


class LossRule(Rule):
    """Many of a batch's jobs have lately ended in one of `endings`."""

    spans_schedds = True
    endings: tuple[Ending, ...]
    fate: str

    def lost_without_run(self, poll: Poll) -> list[Job]:
        return []

    def breaches(self, poll: Poll) -> Iterator[Breach]:
        lost: defaultdict[tuple[str | None, ...], list[RecentRun | Job]] = defaultdict(list)
        for run in poll.lost_runs(cause for cause, ending in ENDINGS_BY_CAUSE.items() if ending in self.endings):
            # What a black hole has eaten is no fault of the batch.
            if run.host not in poll.black_holes:
                lost[run.owner, run.group, run.batch].append(run)
        for job in self.lost_without_run(poll):
            lost[job.owner, job.group, job.batch].append(job)
        for (owner, group, batch), records in lost.items():
            limits, job_ids = poll.thresholds(owner, group), list({_job_id(each): None for each in reversed(records)})
            if not self.applies(limits) or len(job_ids) < limits.min_failed_jobs:
                continue
            # The first to end are those that fail, so the jobs that still run must count as well.
            others = count_completed_runs(poll.ledger, poll.window_time, owner, batch)
            others += len(poll.running_by_batch[owner, batch])
            if len(job_ids) >= limits.failure_share * (len(job_ids) + others):
                summary = (
                    f"In the last {duration(poll.settings.window_seconds)}, {counted(len(job_ids), 'job')} {self.fate}"
                )
                summary += f", beside {others:,} that succeeded or still run." if others else ", and none succeeded."
                runs = [each for each in records if isinstance(each, RecentRun)]
                yield Breach(
                    Subject.of_batch(owner, batch),
                    group,
                    len(job_ids),
                    job_ids[:WORST_JOBS],
                    summary,
                    advice_on_loss(poll, _typical(records)),
                    sum((run.end_time - run.start_time) * (run.cores or 0) for run in runs),
                )

    def ending(self, poll: Poll, breach: Breach) -> tuple[bool, str]:
        return True, f"Lately, few or none of its jobs {self.fate}. Those that did may still need you."


def _job_id(record: RecentRun | Job) -> str:
    return record.job_id if isinstance(record, RecentRun) else f"{record.job_id} on {record.schedd}"


def _typical(records: list[RecentRun | Job]) -> RecentRun | Job:
    counts = Counter((each.cause, each.reason_pattern) for each in records)
    return max(reversed(records), key=lambda each: counts[each.cause, each.reason_pattern])


def advice_on_loss(poll: Poll, record: RecentRun | Job) -> str:
    example = whole_run(poll.ledger, record) if isinstance(record, RecentRun) else record
    return f"Job {example.job_id}, for one: {explain_loss(example, poll.profiles([example])[0])}"
