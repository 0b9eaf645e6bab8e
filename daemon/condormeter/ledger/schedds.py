"""What polls have found out about each schedd, and under which pool and spelling of its group a record is booked."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import structs

from condormeter.ledger.database import Ledger, StateColumn
from condormeter.model.accounts import Flocking
from condormeter.model.facts import Job, Run
from condormeter.model.readings import ScheddHealth
from condormeter.model.running.totals import Account, QueueTotals
from condormeter.model.runs.doubts import LONGEST_POLL_PAUSE_SECONDS
from condormeter.model.runs.evidence import Observation, Source, split_job_key
from condormeter.model.runs.gaps import Gap
from condormeter.model.units import SECONDS_PER_HOUR

QUEUE_TIME = StateColumn("schedds", "queue_time", int, 0)
FIRST_POLL_TIME = StateColumn("schedds", "first_poll_time", int, 0)
HEALTH = StateColumn("schedds", "health", ScheddHealth, ScheddHealth())
QUEUE_TOTALS = StateColumn("schedds", "totals", list[tuple[Account, QueueTotals]], [])
FLOCKING = StateColumn("schedds", "flocking", Flocking, Flocking())
SCHEDD_VERSION = StateColumn("schedds", "version", str, "")
HAS_HAD_SIZES = StateColumn("schedds", "has_had_sizes", int, 0)
FORMER_NAMES = StateColumn("schedds", "former_names", list[str], [])
_POLLED_SPAN = StateColumn("schedds", "polled_span", tuple[int, int], (0, 0))
_MOST_FORMER_NAMES = 10
_MARK_SECONDS = SECONDS_PER_HOUR
_MOST_LEVELS = 16
"""Of a group's parents, which bounds the cost of one made-up name."""


class Origin(NamedTuple):
    pool: str | None
    schedd: str | None

    @property
    def stored(self) -> tuple[str, str]:
        """As the tables of sums have it, with an empty text for unknown."""
        return self.pool or "", self.schedd or ""


def note_schedd(ledger: Ledger, name: str, pool: str | None) -> str | None:
    """Return the name of the schedd's pool. It stays as first given, since outputs know their records by it."""
    with ledger.transaction() as sql:
        sql.execute(
            "INSERT INTO schedds (name, pool) VALUES (?1, ?2) "
            "ON CONFLICT (name) DO UPDATE SET pool = ?2 WHERE pool ISNULL",
            (name, pool),
        )
        return pools_by_schedd(ledger)[name]


def pools_by_schedd(ledger: Ledger) -> dict[str, str | None]:
    return dict(ledger.rows("SELECT name, pool FROM schedds ORDER BY name"))


def schedds_with_running_jobs(ledger: Ledger) -> dict[str, int | None]:
    """Return each schedd that has running jobs, with its clock at its latest poll."""
    return dict(
        ledger.rows("SELECT name, queue_time FROM schedds WHERE EXISTS (SELECT 1 FROM running WHERE schedd = name)")
    )


def is_listed(ledger: Ledger, schedd: str) -> bool:
    """Tell whether a daemon still looks for this schedd."""
    return bool(ledger.value("SELECT 1 FROM collectors, json_each(listings) WHERE key = ?", schedd))


def note_former_names(ledger: Ledger, schedd: str, names: set[str]) -> None:
    if not names.issubset(known := FORMER_NAMES.get(ledger, schedd)):
        FORMER_NAMES.put(ledger, list(dict.fromkeys([*known, *sorted(names)]))[:_MOST_FORMER_NAMES], schedd)


class Arrivals:
    """A mark is a time, and the highest cluster that the schedd had by then. Any higher cluster came later."""

    def __init__(self, ledger: Ledger, schedd: str) -> None:
        self.ledger, self.schedd = ledger, schedd
        self._marks = ledger.rows("SELECT cluster, time FROM arrivals WHERE schedd = ? ORDER BY cluster", schedd)
        on_record = ledger.value("SELECT job_key FROM evidence WHERE +schedd = ? ORDER BY job_key DESC LIMIT 1", schedd)
        self.highest_cluster = max([split_job_key(on_record or 0)[0], *(cluster for cluster, _ in self._marks[-1:])])
        self._polled_span = _POLLED_SPAN.get(ledger, schedd)

    def note_poll(self, schedd_time: int) -> None:
        """Lengthen the time in which polls have followed each other closely, or begin it anew."""
        since_time, until_time = self._polled_span
        is_unbroken = 0 <= schedd_time - until_time <= LONGEST_POLL_PAUSE_SECONDS
        self._polled_span = since_time if is_unbroken else schedd_time, schedd_time
        _POLLED_SPAN.put(self.ledger, self._polled_span, self.schedd)

    def stamp(self, ads: Sequence[Observation]) -> None:
        self.highest_cluster = max([self.highest_cluster, *(ad.cluster for ad in ads)])
        for ad in ads if self._marks or self._polled_span[0] else ():
            # An administrator may add another system's old records to a history. They were never submitted here.
            was_submitted = ad.source is Source.QUEUE or ad.submitted_procs is not None
            if was_submitted and (place := bisect_left(self._marks, (ad.cluster,))):
                ad.arrived_after_time = self._marks[place - 1][1]
            if was_submitted and ad.is_stopped and self._polled_span[0]:
                ad.polled_since_time, ad.polled_until_time = self._polled_span

    def is_mark_due(self, schedd_time: int) -> bool:
        return not self._marks or not 0 <= schedd_time - self._marks[-1][1] < _MARK_SECONDS

    def mark(self, schedd_time: int, highest_in_queue: int) -> None:
        """Note the highest cluster. The queue was asked after that time, and the whole history after the queue."""
        self.highest_cluster = cluster = max(self.highest_cluster, highest_in_queue)
        # Marks from the future are those of a clock that has since been set back.
        self._marks = [mark for mark in self._marks if mark[0] < cluster and mark[1] <= schedd_time]
        self._marks.append((cluster, schedd_time))
        with self.ledger.transaction() as sql:
            sql.execute("DELETE FROM arrivals WHERE schedd = ? AND time > ?", (self.schedd, schedd_time))
            sql.execute("REPLACE INTO arrivals VALUES (?, ?, ?)", (self.schedd, cluster, schedd_time))


def add_gap(ledger: Ledger, gap: Gap) -> None:
    with ledger.transaction() as sql:
        sql.execute(
            "INSERT INTO gaps (schedd, kind, after_time, before_time, cause) VALUES (?, ?, ?, ?, ?)",
            structs.astuple(gap),
        )


def open_gaps(ledger: Ledger) -> list[Gap]:
    rows = ledger.rows("SELECT schedd, kind, after_time, before_time, cause FROM gaps WHERE NOT filled ORDER BY id")
    return [Gap(*row) for row in rows]


def count_gaps(ledger: Ledger, schedd: str) -> tuple[int, int]:
    """Count all gaps that were ever found, and those that no import has filled."""
    found, unfilled = ledger.rows("SELECT count(*), total(NOT filled) FROM gaps WHERE schedd = ?", schedd)[0]
    return found, int(unfilled)


def close_gaps(ledger: Ledger, gaps: list[Gap]) -> None:
    with ledger.transaction() as sql:
        sql.executemany(
            "UPDATE gaps SET filled = true WHERE schedd = ? AND kind = ? AND after_time IS ? AND before_time IS ?",
            [(gap.schedd, gap.kind, gap.after_time, gap.before_time) for gap in gaps],
        )


class GroupSpellings:
    """To HTCondor, the case of a group's name makes no difference. The ledger keeps the first that it meets."""

    def __init__(self, ledger: Ledger, *, learns: bool = True) -> None:
        self.ledger, self.learns = ledger, learns
        self._known: dict[str, str] = {}
        """Keep this object for one transaction at most, as a rollback would undo what it has learnt."""

    def of(self, group: str | None) -> str | None:
        if not group:
            return group
        if group not in self._known:
            known = self.ledger.value("SELECT spelling FROM group_spellings WHERE name = ?", group.lower())
            self._known[group] = known or self._learn(group)
        return self._known[group]

    def _learn(self, group: str) -> str:
        # A subgroup takes its parents' spelling, so that it counts under them.
        parts = group.split(".")
        parents = [".".join(parts[:depth]).lower() for depth in range(1, min(len(parts), _MOST_LEVELS))]
        for name in reversed(parents):
            if parent := self.ledger.value("SELECT spelling FROM group_spellings WHERE name = ?", name):
                parts[: parent.count(".") + 1] = parent.split(".")
                break
        if self.learns:
            depths = {*range(1, min(len(parts), _MOST_LEVELS)), len(parts)}
            spellings = [".".join(parts[:depth]) for depth in depths]
            with self.ledger.transaction() as sql:
                sql.executemany(
                    "INSERT OR IGNORE INTO group_spellings VALUES (?, ?)",
                    [(spelling.lower(), spelling) for spelling in spellings],
                )
        return ".".join(parts)


def origins_elsewhere(ledger: Ledger, *, of_visitors_only: bool) -> tuple[Origin, ...]:
    """Return each schedd with each pool that it uses and that is not polled."""
    return tuple(
        Origin(pool, schedd)
        for schedd, flocking in FLOCKING.by_name(ledger).items()
        if flocking.is_visitor or not of_visitors_only
        for pool in flocking.unpolled
    )


class Books:
    def __init__(self, ledger: Ledger, *, learns: bool = True) -> None:
        self.pools, self.spellings = pools_by_schedd(ledger), GroupSpellings(ledger, learns=learns)
        self._flocking = FLOCKING.by_name(ledger)

    def pool_of(self, schedd: str | None, remote_pool: str | None) -> str | None:
        return self._flocking.get(schedd or "", FLOCKING.default).pool_of(remote_pool, self.pools.get(schedd or ""))

    def enter(self, job: Job, runs: Iterable[Run], pool_without_schedd: str | None) -> None:
        """Give a job and its runs their pools and group spellings. A job belongs to the pool of its last run."""
        for record in (job, *runs):
            record.group = self.spellings.of(record.group)
            # A record that was read back from an output has its pool already.
            record.pool = record.pool or self.pool_of(job.schedd, record.remote_pool) or pool_without_schedd
