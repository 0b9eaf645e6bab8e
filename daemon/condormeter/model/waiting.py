"""Jobs that have no slot: how a poll counts them together, and what a closer look at one of each kind has found."""

from collections.abc import Iterable, Sequence
from hashlib import blake2s
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct, structs

from condormeter.model.facts import Cause, Job, Status
from condormeter.model.matching import Match, WaitCause
from condormeter.model.runs.evidence import split_job_key


class IdRange(Struct, array_like=True):
    """Jobs that have had their status since the same second. There may be others between the first and the last."""

    first_key: int
    last_key: int
    jobs: int
    since_time: int | None

    @property
    def is_dense(self) -> bool:
        return self.last_key - self.first_key + 1 == self.jobs


class WaitingJobs(Struct, omit_defaults=True):
    """Jobs of one batch that ask for the same, and are alike to the negotiator or held for one cause."""

    owner: str | None
    group: str | None
    status: Status | None
    """None for jobs that the schedd has not materialized yet."""
    jobs: int
    cores: float | None
    """Of each job, as are the next two."""
    gpus: float | None = None
    memory_bytes: int | None = None
    batch: str | None = None
    tags: str | None = None
    fields: str | None = None
    cause: Cause | None = None
    """Of a hold."""
    likeness: str = ""
    """What else sets them apart from the batch's other jobs."""
    ids: list[IdRange] = []
    """The oldest first."""

    @property
    def name(self) -> str:
        """The same at every poll, however many of them there are."""
        return blake2s(repr(structs.astuple(structs.replace(self, jobs=0, ids=[]))).encode(), digest_size=8).hexdigest()

    @property
    def example_key(self) -> int:
        return self.ids[0].first_key


class Examination(Struct, omit_defaults=True):
    """A closer look at one of some waiting jobs."""

    time: int
    job: Job
    match: Match | None = None
    unmatchable_since_time: int | None = None


class ExaminedJobs(NamedTuple):
    schedd: str | None
    time: int
    """When they were counted."""
    waiting: WaitingJobs
    examination: Examination | None

    @property
    def since_time(self) -> int | None:
        """When the oldest got its status. Of very many jobs, polls know only that of the one which was examined."""
        known = self.waiting.ids[0].since_time if self.waiting.ids else None
        return known or (self.examination.job.end_time if self.examination else None)

    @property
    def match(self) -> Match | None:
        return self.examination.match if self.examination else None

    def as_job(self, key: int, since_time: int | None) -> Job:
        """Make a job of one of them. What only a whole ad tells is known if it is of the examined job's cluster."""
        own, (cluster, proc) = self.waiting, split_job_key(key)
        job = structs.replace(self.examination.job) if self.examination else Job()
        if (job.cluster, job.proc) != (cluster, proc):
            submit_time = job.submit_time if job.cluster == cluster else None
            reason = job.reason and f"{job.reason.rstrip('. ')} (as job {job.job_id} has it)"
            job = Job(
                universe=job.universe,
                cause=job.cause,
                reason=reason,
                reason_code=job.reason_code,
                submit_time=submit_time,
            )
        names = {name: getattr(own, name) for name in ("owner", "group", "batch", "tags", "fields", "cores", "gpus")}
        job = structs.replace(
            job, schedd=self.schedd, cluster=cluster, proc=proc, status=own.status or Status.IDLE, **names
        )
        job.requested_memory_bytes, job.end_time = own.memory_bytes, since_time or self.since_time or self.time
        return job


_likeness = attrgetter(*(name for name in WaitingJobs.__struct_fields__ if name not in ("jobs", "ids")))


def gathered(parts: Iterable[WaitingJobs]) -> list[WaitingJobs]:
    """Join those that are alike, and their neighbouring ids."""
    found: dict[tuple[object, ...], WaitingJobs] = {}
    for part in parts:
        if (known := found.setdefault(_likeness(part), part)) is not part:
            known.jobs += part.jobs
            known.ids += part.ids
    for own in found.values():
        joined: list[IdRange] = []
        for ids in sorted(own.ids, key=lambda ids: (ids.since_time or 0, ids.first_key)):
            if joined and (joined[-1].last_key + 1, joined[-1].since_time) == (ids.first_key, ids.since_time):
                joined[-1].last_key, joined[-1].jobs = ids.last_key, joined[-1].jobs + ids.jobs
            else:
                joined.append(ids)
        own.ids = joined
    return sorted(found.values(), key=lambda own: own.example_key if own.ids else 0)


def drop_harmless_rivals(matches: Sequence[Match]) -> None:
    """A submitter whose idle jobs all wait for something other than a slot is ahead of nobody."""
    competing = (WaitCause.BUSY, WaitCause.PRIORITY, WaitCause.NEXT_CYCLE)
    harmless = {match.submitter for match in matches} - {
        match.submitter for match in matches if match.cause in competing
    }
    for match in matches:
        match.submitters_ahead = [name for name in match.submitters_ahead if name not in harmless]
