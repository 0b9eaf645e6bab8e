"""`condormeter check`: try everything that the daemon needs, and name the cure for what fails."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from sqlite3 import DatabaseError, Error
from typing import Literal, NamedTuple

from condormeter.alerts.notify import open_services
from condormeter.config import Settings
from condormeter.errors import CondormeterError
from condormeter.influx.client import Influx
from condormeter.ledger import gaps, outbox
from condormeter.ledger.database import FILE_NAME, Ledger, explain
from condormeter.model.evidence import Source
from condormeter.service.faults import access_cure
from condormeter.service.workers import QueryError, Workers
from condormeter.sources import collector, history, queue
from condormeter.sources.ads import AdReader
from condormeter.text import duration

_DROP_IN = "Install config/99-condormeter.conf on the schedd"
_MOST_RECORDS = 200_000
_THREADS = 32


class Result(NamedTuple):
    level: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


Step = Iterator[tuple[Literal["ok", "note", "FAIL"], str]]


def check(settings: Settings) -> Iterator[Result]:
    yield from _attempt("configuration", partial(_configuration, settings))
    yield from _attempt("ledger", partial(_ledger, settings))
    yield from _attempt("InfluxDB", partial(_influx, settings))
    try:
        pools = collector.chosen_pools(settings.pools)
        with ThreadPoolExecutor(_THREADS) as threads, Workers(settings.condor) as workers:
            schedds: list[collector.ScheddAddress] = []
            for pool in pools:
                yield from _attempt(f"collector {pool}", partial(_collector, settings, workers, pool, schedds))
            for results in threads.map(
                lambda each: _attempt(f"schedd {each.name}", partial(_schedd, workers, each)), schedds
            ):
                yield from results
    except CondormeterError as error:
        yield Result("FAIL", "HTCondor", str(error))


def _attempt(subject: str, step: Callable[[], Step]) -> list[Result]:
    results = []
    try:
        for level, text in step():
            results.append(Result(level, subject, text))
    except QueryError as error:
        results.append(Result("FAIL", subject, f"{str(error).rstrip('.')}. {access_cure(str(error))}"))
    except CondormeterError as error:
        results.append(Result("FAIL", subject, str(error)))
    except Error as error:
        results.append(Result("FAIL", subject, explain(error)))
    return results


def _configuration(settings: Settings) -> Step:
    AdReader(settings.ad_options)
    yield "ok", f"valid, with {len(open_services(settings.alerts))} notification URLs"
    for directory in settings.condor.per_job_history_dirs:
        if not os.access(directory, os.R_OK | os.X_OK):
            yield "FAIL", f"cannot read {directory}. Correct condor.per_job_history_dirs, or its permissions"


def _ledger(settings: Settings) -> Step:
    directory = settings.state_dir.absolute()
    if not os.access(next(each for each in (directory, *directory.parents) if each.exists()), os.W_OK):
        yield "FAIL", f"this user cannot write to {directory}. Run as the daemon's user, or give --state-dir"
    if not (directory / FILE_NAME).exists():
        yield "ok", f"will be made in {directory}"
        return
    with Ledger(directory, read_only=True) as ledger:
        if (verdict := ledger.value("PRAGMA quick_check(1)")) != "ok":
            raise CondormeterError(explain(DatabaseError(verdict), is_damaged=True))
        waiting = outbox.backlog(ledger)
        backlog = f", {waiting.backlog_points} points await delivery" if settings.influx.url else ""
        yield (
            "ok",
            f"{directory} is sound: {ledger.value('SELECT count(*) FROM jobs WHERE NOT superseded')} jobs{backlog}",
        )
        for reason, count in ledger.rows("SELECT min(reason), count(*) FROM refused HAVING count(*)"):
            yield (
                "FAIL",
                f"InfluxDB refused {count} points: {reason}. Mend that, then run `condormeter resend --refused`",
            )
        for gap in gaps.open_gaps(ledger):
            yield "note", f"{gap.schedd} had forgotten its {gap.kind} for {gap.span}. {gap.cure}"


def _influx(settings: Settings) -> Step:
    if not settings.influx.url:
        yield "note", "none is configured, so runs and jobs stay in the ledger until influx.url is set"
        return
    influx = Influx(settings.influx)
    for bucket in filter(None, dict.fromkeys((settings.influx.bucket, settings.influx.samples_bucket))):
        influx.probe(bucket)
        yield (
            "ok",
            f"{settings.influx.url} (version {influx.server_version or influx.version}) took a write to {bucket}",
        )


def _collector(settings: Settings, workers: Workers, pool: str, schedds: list[collector.ScheddAddress]) -> Step:
    listed = list(workers.call(collector.find_schedds, pool))
    covered = [schedd for schedd in listed if settings.condor.covers(schedd.name)]
    schedds += covered
    if covered:
        yield "ok", f"lists {len(listed)} schedds, of which {len(covered)} are polled"
    else:
        yield (
            "FAIL",
            f"none of its {len(listed)} schedds is polled. Check --pool, condor.include_schedds and exclude_schedds",
        )


def _schedd(workers: Workers, schedd: collector.ScheddAddress) -> Step:
    (jobs,) = workers.call(queue.count_jobs, schedd, "true")
    yield "ok", f"HTCondor {schedd.version.split()[1:2][0]}, {jobs} jobs in the queue"
    (limit,) = workers.call(history.read_scan_limit, schedd)
    for source, name in ((Source.HISTORY, "history"), (Source.EPOCH, "epoch history")):
        (reach,) = workers.call(history.measure_reach, schedd, source, _MOST_RECORDS)
        if reach is None and source is Source.HISTORY:
            yield "FAIL", "keeps no history, so finished jobs are lost. Set HISTORY on the schedd"
        elif reach is None:
            yield "note", f"keeps no epoch history, so earlier runs come from polls and subtraction. {_DROP_IN}"
        elif reach[1] is None:
            yield "ok", f"{name} is on, and empty"
        else:
            at_least = "at least " if reach[0] == _MOST_RECORDS else ""
            age = duration(max(0, time.time() - reach[1]))
            yield "ok", f"{name} has {at_least}{reach[0]} records, and reaches back {at_least}{age}"
            if reach[0] == limit:
                yield "note", f"serves only the newest {limit} records of its {name}. {_DROP_IN}"
