"""The runs that were going at each schedd's latest poll."""

from collections.abc import Iterable, Iterator

import msgspec

from condormeter.ledger.database import IN_LIST, Ledger, as_list
from condormeter.ledger.recorder import decode_evidence
from condormeter.ledger.tables import RUNS
from condormeter.model.chain import in_time_order, suspended_before_latest_run
from condormeter.model.evidence import Observation, job_key
from condormeter.model.live import LiveRun, follow
from condormeter.model.reconcile import Rules
from condormeter.model.records import Run
from condormeter.model.sample import DEFAULT_UPDATE_SECONDS

_encode = msgspec.msgpack.Encoder().encode
_decode_run = msgspec.msgpack.Decoder(LiveRun).decode
_decode_ad = msgspec.msgpack.Decoder(Observation).decode


class Going(msgspec.Struct, gc=False):
    pool: str | None
    schedd: str | None
    time: int
    """The schedd's clock when it was last asked."""
    live: LiveRun


def load_live(ledger: Ledger, schedd: str) -> dict[int, LiveRun]:
    return {key: _decode_run(run) for key, run in ledger.rows("SELECT job_key, run FROM live WHERE schedd = ?", schedd)}


def save_live(ledger: Ledger, schedd: str, runs: Iterable[tuple[int, LiveRun, Observation]]) -> None:
    ledger.insert(
        "INSERT INTO live VALUES {} ON CONFLICT (schedd, job_key) DO UPDATE SET run = excluded.run, ad = excluded.ad",
        [(schedd, key, _encode(live), _encode(ad)) for key, live, ad in runs],
    )


def take_live(ledger: Ledger, schedd: str, keys: list[int]) -> list[tuple[LiveRun, Observation]]:
    condition, listed = f"WHERE schedd = ? AND job_key {IN_LIST}", as_list(keys)
    rows = ledger.rows(f"SELECT run, ad FROM live {condition}", schedd, listed)
    ledger.sql.execute(f"DELETE FROM live {condition}", (schedd, listed))
    return [(_decode_run(run), _decode_ad(ad)) for run, ad in rows]


def _polled(ledger: Ledger) -> Iterator[Going]:
    # History is read after the queue, so it may already hold the end of a run that the queue still showed.
    query = """
        SELECT pool, name, queue_time, run,
            (SELECT max(runs.start_time) FROM evidence JOIN runs ON evidence_id = evidence.id
             WHERE evidence.job_key = live.job_key AND evidence.schedd = name AND basis = 'measured' AND NOT superseded)
        FROM live JOIN schedds ON name = live.schedd WHERE queue_time IS NOT NULL ORDER BY name, job_key
    """
    for pool, schedd, queue_time, body, last_ended_start in ledger.sql.execute(query):
        live = _decode_run(body)
        if live.start_time > (last_ended_start or 0):
            yield Going(pool, schedd, max(queue_time, live.start_time), live)


def _from_files(ledger: Ledger) -> list[tuple[int, Run]]:
    """Open runs of schedds that no poll covers. For the others, the latest poll knows better."""
    polled = "SELECT name FROM schedds WHERE queue_time IS NOT NULL"
    rows = RUNS.select(ledger, f"outcome = 'running' AND NOT superseded AND coalesce(schedd, '') NOT IN ({polled})")
    return [(row.evidence_id, row.record) for row in rows]


def going_now(ledger: Ledger) -> Iterator[Going]:
    yield from (going for going in _polled(ledger) if going.live.state != "stopping")
    for evidence_id, run in _from_files(ledger):
        evidence = decode_evidence(ledger.value("SELECT body FROM evidence WHERE id = ?", evidence_id))
        ads = in_time_order(evidence.observations)
        live = None
        for ad in (ad for ad in ads if ad.start_time == run.start_time):
            live = follow(live, ad, 0, suspended_before_latest_run(ads), DEFAULT_UPDATE_SECONDS)
        yield Going(run.pool, run.schedd, run.end_time, live or LiveRun.from_log(run))


def open_runs(ledger: Ledger, rules: Rules) -> Iterator[Run]:
    """Each as far as it has come."""
    for going in _polled(ledger):
        run = going.live.as_run(going.time, rules.energy)
        run.pool, run.schedd = going.pool, going.schedd
        yield run
    yield from (run for _, run in _from_files(ledger))


def live_ads(ledger: Ledger, job: tuple[int, int] | None = None) -> Iterator[Observation]:
    """The latest ads of running jobs, dated at the poll that last confirmed them."""
    query = "SELECT ad, queue_time FROM schedds CROSS JOIN live ON name = schedd"
    rows = ledger.sql.execute(f"{query} WHERE job_key = ?", (job_key(*job),)) if job else ledger.sql.execute(query)
    for body, queue_time in rows:
        ad = _decode_ad(body)
        ad.seen_time = max(ad.seen_time or 0, queue_time or 0)
        yield ad
