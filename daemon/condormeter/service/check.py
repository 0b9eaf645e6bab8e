"""`condormeter check`: try everything that the daemon needs, and name the fix for what fails."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import quote

from condormeter.alerts.evaluator import AlertEvaluator
from condormeter.alerts.mail import Mailer
from condormeter.alerts.notify import open_services
from condormeter.errors import CondormeterError
from condormeter.ledger.directory import FILE_NAME, explain
from condormeter.ledger.filters import Filter
from condormeter.ledger.opening import read_as_it_is
from condormeter.ledger.outbox import count_refused
from condormeter.ledger.queries import count_job_rows, unreadable_job_ids
from condormeter.ledger.schedds import open_gaps
from condormeter.ledger.upgrade import is_current
from condormeter.model.runs.evidence import Source
from condormeter.outputs.influx.backlog import WITHHELD, backlog
from condormeter.outputs.influx.dashboards import try_queries
from condormeter.outputs.influx.lines import Influx
from condormeter.service.account import ServiceAccount
from condormeter.service.safeguards import DROP_IN, Step, memory_limits, safeguards
from condormeter.settings.sections import SYSTEM_STATE_DIR, Settings
from condormeter.sources.ads import AdReader
from condormeter.sources.influx.connection import InfluxUnreadableError
from condormeter.sources.pool import collector, history, queue
from condormeter.sources.pool.workers import QueryError, Workers
from condormeter.text import counted, duration

_TOO_MANY_FILES = "InfluxDB 3 Core reads too few files for its range. Start it with --query-file-limit 20000"
_MOST_RECORDS = 200_000
_THREADS = 32


class Result(NamedTuple):
    level: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


def check(
    settings: Settings, account: ServiceAccount | None, config_file: Path | None, *, asks_pool: bool
) -> Iterator[Result]:
    if account:
        yield from _attempt("service", partial(_service, settings, account, config_file))
    yield from _attempt("configuration", partial(_configuration, settings))
    yield from _attempt("ledger", partial(_ledger, settings))
    yield from _attempt("InfluxDB", partial(_influx, settings))
    if not asks_pool:
        yield Result("note", "HTCondor", "no pool was tried")
        return
    try:
        pools = collector.chosen_pools(settings.pools)
        user, variables = (account.name, account.worker_variables()) if account else (None, {})
        with (
            ThreadPoolExecutor(_THREADS) as threads,
            Workers(settings.condor, user=user, variables=variables) as workers,
        ):
            schedds: list[collector.ScheddAddress] = []
            for pool in pools:
                yield from _attempt(f"collector {pool}", partial(_collector, settings, workers, pool, schedds))
                yield from _attempt(f"nodes of {pool}", partial(memory_limits, workers, pool)) if schedds else ()
            for results in threads.map(
                lambda schedd: _attempt(f"schedd {schedd.name}", partial(_schedd, workers, schedd)), schedds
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
        results.append(Result("FAIL", subject, f"{str(error).rstrip('.')}. {error.fix}"))
    except CondormeterError as error:
        results.append(Result("FAIL", subject, str(error)))
    except sqlite3.Error as error:
        results.append(Result("FAIL", subject, explain(error, None)))
    return results


def _service(settings: Settings, account: ServiceAccount, config_file: Path | None) -> Step:
    yield "note", f"trying as the unit would run, with the user {account.name} and no FS authentication. See --user"
    influx, state_dir = settings.influx, settings.state_dir
    read = [
        config_file,
        settings.condor.token_file,
        influx.token_file,
        influx.ca_file,
        settings.alerts.notify_urls_file,
        settings.mail.password_file,
        settings.mail.ca_file,
        settings.mail.template_file,
        settings.health.token_file,
    ]
    obstacles = [
        account.obstacle(path) for path in (*read, *settings.condor.per_job_history_dirs) if path and path.exists()
    ]
    # systemd makes its own state directory, and gives it to the user.
    written = [*state_dir.glob(f"{FILE_NAME}*"), *([] if state_dir == SYSTEM_STATE_DIR else [state_dir])]
    obstacles += [account.obstacle(path, writes=True) for path in written if path.exists()]
    for obstacle in filter(None, obstacles):
        yield "FAIL", obstacle
    if state_dir != SYSTEM_STATE_DIR:
        yield "note", f"the unit needs ReadWritePaths={state_dir}, and that directory must exist"


def _configuration(settings: Settings) -> Step:
    AdReader(settings.ad_options)
    AlertEvaluator(settings)
    Mailer(settings.mail)
    yield "ok", f"valid, with {len(open_services(settings.alerts))} notification URLs"
    for directory in settings.condor.per_job_history_dirs:
        if not os.access(directory, os.R_OK | os.X_OK):
            yield "FAIL", f"cannot read {directory}. Correct condor.per_job_history_dirs, or its permissions"


def _ledger(settings: Settings) -> Step:
    directory = settings.state_dir.absolute()
    if not os.access(next(path for path in (directory, *directory.parents) if path.exists()), os.W_OK):
        yield "FAIL", f"this user cannot write to {directory}. Run as the daemon's user, or give --state-dir"
    if not (directory / FILE_NAME).exists():
        yield "ok", f"will be made in {directory}"
        return
    with read_as_it_is(directory) as ledger:
        ledger.check_integrity()
        if not is_current(ledger):
            yield "note", f"{directory} is sound, and has an older format. The daemon upgrades it as it starts"
            return
        waiting = f", {backlog(ledger).backlog_points} points await delivery" if settings.influx.url else ""
        yield "ok", f"{directory} is sound: {counted(count_job_rows(ledger), 'job')}{waiting}"
        points, reason = count_refused(ledger, is_expired=False)
        if points:
            yield (
                "FAIL",
                f"InfluxDB refused {points} points: {reason}. Mend that, then run `condormeter resend --refused`",
            )
        if points := count_refused(ledger, is_expired=True)[0]:
            yield (
                "note",
                f"{points} points were older than InfluxDB's bucket keeps any. The ledger has their runs and jobs",
            )
        if (withheld := WITHHELD.get(ledger)).sums:
            yield "note", withheld.message
        if ids := unreadable_job_ids(ledger, Filter()):
            yield "FAIL", f"{counted(len(ids), 'job')}, such as {ids[0]}, could not be worked out. Please report this"
        for gap in open_gaps(ledger):
            yield "note", f"{gap.schedd} had forgotten its {gap.kind} for {gap.span}. {gap.fix}"


def _influx(settings: Settings) -> Step:
    if not settings.influx.url:
        yield "note", "none is configured, so runs and jobs stay in the ledger until influx.url is set"
        return
    influx, is_readable = Influx(settings.influx), True
    for bucket in filter(None, dict.fromkeys((settings.influx.bucket, settings.influx.samples_bucket))):
        stamp_ns = influx.probe(bucket)
        took = f"{settings.influx.url} (version {influx.server_version or influx.version}) took a write to {bucket}"
        try:
            has_probe = influx.has_probe(bucket, stamp_ns)
        except InfluxUnreadableError as error:
            is_readable = False
            yield "ok", took
            yield (
                "note",
                f"{bucket} cannot be read ({error}). So no dashboard was tried, and a lost ledger cannot be refilled",
            )
        else:
            yield (
                ("ok", f"{took}, and gave it back") if has_probe else ("FAIL", f"{took}, but a query does not find it")
            )
    if "/" in f"{settings.influx.bucket}{settings.influx.samples_bucket}":
        yield "note", f"Grafana takes the retention policy apart from the database: {_grafana_variables(settings)}"
    if is_readable:
        results = list(try_queries(influx))
        failures = {place: error for place, error in results if error}
        for place, reason in failures.items():
            yield "FAIL", f"{place}: {_TOO_MANY_FILES if 'Parquet files' in reason else reason}"
        if not failures:
            yield "ok", f"answered all {len(results)} queries of the dashboards and alert rules"


def _grafana_variables(settings: Settings) -> str:
    influx, assignments = settings.influx, []
    for prefix, bucket in (("INFLUX", influx.bucket), ("INFLUX_SAMPLES", influx.samples_bucket or influx.bucket)):
        database, _, policy = bucket.partition("/")
        assignments.append(f"{prefix}_BUCKET={database}")
        if policy:
            assignments.append(f"{prefix}_URL_OPTIONS=?rp={quote(policy)}")
    return " ".join(assignments)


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
    (count,) = workers.call(queue.count_jobs, schedd, "true")
    yield "ok", f"HTCondor {schedd.version.split()[1:2][0]}, {count.jobs} jobs in the queue"
    (limit,) = workers.call(history.read_scan_limit, schedd)
    for source, name in ((Source.HISTORY, "history"), (Source.EPOCH, "epoch history")):
        (reach,) = workers.call(history.measure_reach, schedd, source, _MOST_RECORDS)
        if reach is None and source is Source.HISTORY:
            yield "FAIL", "keeps no history, so finished jobs are lost. Set HISTORY on the schedd"
        elif reach is None:
            yield "note", f"keeps no epoch history, so earlier runs come from polls and subtraction. {DROP_IN}"
        elif reach[1] is None:
            yield "ok", f"{name} is on, and empty"
        else:
            at_least = "at least " if reach[0] == _MOST_RECORDS else ""
            age = duration(max(0, time.time() - reach[1]))
            yield "ok", f"{name} has {at_least}{counted(reach[0], 'record')}, and reaches back {at_least}{age}"
            if reach[0] == limit:
                yield "note", f"serves only the newest {limit} records of its {name}. {DROP_IN}"
    yield from safeguards(workers, schedd)
