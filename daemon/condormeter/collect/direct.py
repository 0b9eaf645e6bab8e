"""Ask a pool directly, for users who cannot read the daemon's ledger."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from msgspec import structs

from condormeter.collect.daemons import note_daemons
from condormeter.collect.poll import Poll, ScheddState, learn_about_schedd
from condormeter.collect.waiting import examine_waiting_jobs
from condormeter.errors import CondormeterError
from condormeter.ledger.database import Ledger
from condormeter.ledger.filters import Filter
from condormeter.ledger.recorder import Recorder
from condormeter.ledger.schedds import QUEUE_TIME, note_schedd
from condormeter.ledger.waiting import WAITING_JOBS
from condormeter.settings.ad_options import AdOptions
from condormeter.settings.sections import Settings
from condormeter.sources.pool import collector, history, queue
from condormeter.sources.pool.waiting import count_waiting
from condormeter.sources.pool.workers import QueryError, Workers

_THREADS = 32
_DISORDER_SECONDS = 86_400
"""History is in order of time only roughly, as a finished job can linger in the queue."""
_PLENTY_OF_RECORDS = 1_000_000


def ask_pools(
    ledger: Ledger,
    settings: Settings,
    filter_: Filter,
    wanted: str | None,
    job: tuple[int, int | None] | None,
    warn: Callable[[str], None],
) -> int:
    """Record what a question's `asks_pool_for` names. Return how many schedds failed."""
    recorder = Recorder(ledger, settings.reconciling)
    with ThreadPoolExecutor(_THREADS) as threads, Workers(settings.condor) as workers:
        schedds: dict[str, collector.ScheddAddress] = {}
        for pool in settings.pools:
            try:
                schedds |= {schedd.name: schedd for schedd in workers.call(collector.find_schedds, pool)}
                for listed in workers.call(collector.read_daemons, pool) if wanted == "daemons" else ():
                    note_daemons(ledger, pool, listed, int(time.time()), settings.alerts)
            except QueryError as error:
                raise CondormeterError(f"collector {pool}: {error}. {error.fix}") from None
        if wanted == "daemons":
            return 0
        options = structs.replace(
            settings.ad_options, known_schedds=frozenset(schedds), listed_schedds=frozenset(schedds)
        )

        def ask(schedd: collector.ScheddAddress) -> bool:
            note_schedd(ledger, schedd.name, settings.pool_name or schedd.pool)
            try:
                learn_about_schedd(
                    ledger, workers, schedd, {pool: settings.pool_name or pool for pool in settings.pools}
                )
                if wanted == "running":
                    Poll(ScheddState(), schedd, options, recorder, workers).read_queue_alone()
                elif wanted == "waiting":
                    (count,), (waiting,) = (
                        workers.call(queue.count_jobs, schedd, "false"),
                        workers.call(count_waiting, schedd, options),
                    )
                    QUEUE_TIME.put(ledger, count.time, schedd.name)
                    WAITING_JOBS.put(
                        ledger, [own for own in waiting if filter_.owner in (None, own.owner)], schedd.name
                    )
                else:
                    _read_records(schedd, options, filter_, job, recorder, workers, warn)
            except QueryError as error:
                warn(f"schedd {schedd.name} is left out: {error}. {error.fix}")
                return False
            return True

        chosen = [
            schedd
            for name, schedd in schedds.items()
            if settings.condor.covers(name) and filter_.schedd in (None, name)
        ]
        if not chosen:
            raise CondormeterError(f"no schedd to ask; the pool lists {', '.join(schedds) or 'none'}")
        failures = list(threads.map(ask, chosen)).count(False)
        if wanted == "waiting":
            examine_waiting_jobs(ledger, workers, chosen, settings.pools, options, 0)
        return failures


def _read_records(
    schedd: collector.ScheddAddress,
    options: AdOptions,
    filter_: Filter,
    job: tuple[int, int | None] | None,
    recorder: Recorder,
    workers: Workers,
    warn: Callable[[str], None],
) -> None:
    if job is not None:
        in_queue = in_history = queue.job_constraint(*job)
    else:
        in_history = queue.owner_constraint(filter_.owner)
        in_queue = f"{in_history} && ({queue.ON_A_SLOT} || {queue.stopped_since(0)})"
    since_time = 0 if job else max(0, filter_.since_time - _DISORDER_SECONDS)
    for batch in workers.call(queue.read_jobs, schedd, options, in_queue):
        recorder.record(batch.observations())
    for batch in workers.call(history.read_job_records, schedd, options, in_history, since_time):
        recorder.record(batch.observations())
    if job is None:
        (limit,) = workers.call(history.read_scan_limit, schedd)
        most = f", and at most its newest {limit:,} records" if limit and limit < _PLENTY_OF_RECORDS else ""
        warn(f"{schedd.name} serves only the history that it still has{most}. Older jobs are missing here.")
