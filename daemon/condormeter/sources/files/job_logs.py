"""Gather a stream of events into one log for each job."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

from condormeter.model.runs.evidence import Event, EventKind, JobLog
from condormeter.sources.files.input_file import Assumption, LogOptions

_MAX_JOBS_IN_MEMORY = 50_000
_ON_A_SLOT = (EventKind.EXECUTE, EventKind.SUSPEND, EventKind.RESUME)
_FINAL_KINDS = (EventKind.TERMINATE, EventKind.ABORT)

JobId = tuple[int, int]


class JobLogs:
    def __init__(self, options: LogOptions) -> None:
        self.options = options
        self.open: OrderedDict[JobId, JobLog] = OrderedDict()
        self._ended: OrderedDict[JobId, None] = OrderedDict()
        self._done: list[JobLog] = []
        self._unknown: set[str] = set()

    def add(self, job_id: JobId, event: Event) -> JobLog | None:
        """Returns the job's log, unless the event only repeats an end."""
        log = self.open.get(job_id)
        if log is not None and event.kind is EventKind.SUBMIT and log.submit_time not in (None, event.time):
            self._done.append(self.open.pop(job_id))  # The id has come round again.
            log = None
        if log is None:
            if job_id in self._ended and event.kind not in (EventKind.SUBMIT, EventKind.EXECUTE):
                return None
            log = self.open[job_id] = JobLog(*job_id, [], schedd=self.options.schedd, owner=self.options.owner)
        log.events.append(event)
        if event.kind in _FINAL_KINDS:
            self._done.append(self.open.pop(job_id))
            self._ended[job_id] = None
            if len(self._ended) > _MAX_JOBS_IN_MEMORY:
                self._ended.popitem(last=False)
        elif len(self.open) > _MAX_JOBS_IN_MEMORY:
            self._done.append(self.open.popitem(last=False)[1])  # The ledger joins it with the rest.
        return log

    def take_ended(self) -> list[JobLog]:
        if done := self._done:
            self._done = []
            self._note_unknown(done)
        return done

    def _note_unknown(self, logs: Iterable[JobLog]) -> None:
        for log in logs:
            for name in ("schedd", "owner"):
                if getattr(log, name) is None:
                    self._unknown.add(name)

    def finish(self, last_time: int, dagman_id: int | None = None) -> Iterator[JobLog | Assumption]:
        """`last_time` is the log's last sign of life. A dagman.out speaks only for its latest DAGMan's jobs."""
        yield from self.take_ended()
        for log in self.open.values():
            last = next(event for event in reversed(log.events) if not event.kind.is_transfer)
            if last.kind in _ON_A_SLOT and last.time < last_time and log.dagman_id == dagman_id:
                log.events.append(Event(last_time, EventKind.STILL_RUNS))
        yield from self.open.values()
        self._note_unknown(self.open.values())
        unknown = [name for name in ("schedd", "owner") if name in self._unknown]
        if unknown:
            options = " and ".join(f"--log-{name}" for name in unknown)
            yield Assumption(
                f"Logs name no {' or '.join(unknown)}; unless another record does, it is unknown. See {options}."
            )
