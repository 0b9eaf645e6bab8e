"""Counters of the runs that end while the daemon polls. They never fall, and the past adds nothing to them."""

import time
from collections.abc import Container, Iterator
from itertools import groupby

from msgspec import Struct

from condormeter.ledger.database import Ledger
from condormeter.ledger.queries import changed_runs
from condormeter.ledger.schedds import Origin, origins_elsewhere
from condormeter.model.declaration import Metric, metrics_of
from condormeter.model.facts import OUTCOME_MEANINGS, Outcome, Run, Usage
from condormeter.model.units import SECONDS_PER_HOUR
from condormeter.outputs.prometheus.accounts import Account, Accounts

_MEASURES = metrics_of(Usage)
_BADPUT = Metric("badput_core_seconds_total", "Core time of runs that did not complete", "outcome")
_COLUMNS = [
    *(
        (outcome, name, metric._replace(label="outcome"))
        for name, metric in _MEASURES.items()
        for outcome in OUTCOME_MEANINGS
    ),
    *((outcome, "core_seconds", _BADPUT) for outcome in OUTCOME_MEANINGS if outcome != Outcome.COMPLETED),
]
COUNTERS = [metric.of(outcome) for outcome, _, metric in _COLUMNS]
_PLACES = {
    outcome: [
        (place, "attempts" if name == "runs" else name)
        for place, (own, name, _) in enumerate(_COLUMNS)
        if own == outcome
    ]
    for outcome in OUTCOME_MEANINGS
}
_ZEROS = [0.0] * len(_COLUMNS)
Key = tuple[str | None, ...]
"""A pool and an account."""


class _Counts(Struct):
    first_time: float
    present: list[float]
    highest: list[float]
    """When better evidence takes something back, a counter stands still until later runs have made up for it."""


class _CountedJob(Struct):
    since_time: float
    """Its runs that ended before then never count."""
    last_time: float = 0
    parts: list[tuple[Key, int, float]] = []


class RunCounters:
    def __init__(self, ledger: Ledger, accounts: Accounts, interval_seconds: float) -> None:
        self._accounts, self._interval_seconds = accounts, interval_seconds
        self._start_time, self._last_id = int(time.time()), ledger.last_id("runs")
        self._counts: dict[Key, _Counts] = {}
        self._jobs: dict[tuple[str | None, int, int], _CountedJob] = {}

    def open(self, key: Key) -> _Counts:
        if key not in self._counts:
            self._counts[key] = _Counts(time.time(), _ZEROS.copy(), _ZEROS.copy())
        return self._counts[key]

    def forget(self, idle: Container[Account]) -> None:
        self._counts = {key: counts for key, counts in self._counts.items() if key[1:] not in idle}
        since_time = self._since_time
        self._jobs = {name: job for name, job in self._jobs.items() if job.last_time >= since_time}

    @property
    def _since_time(self) -> float:
        """A run that is first heard of later than this after its end would make a rate leap."""
        return max(self._start_time, time.time() - max(SECONDS_PER_HOUR, 5 * self._interval_seconds))

    def count(self, ledger: Ledger, schedds: Container[str | None]) -> None:
        """Take in what has changed in the ledger, for the schedds that are polled."""
        last_id, since_time, changed = ledger.last_id("runs"), self._since_time, set[Key]()
        if last_id == self._last_id:
            return
        runs, self._last_id = changed_runs(ledger, self._last_id, self._start_time), last_id
        elsewhere = origins_elsewhere(ledger, of_visitors_only=True)
        for name, rows in groupby(runs, lambda row: (row[1].schedd, row[1].cluster, row[1].proc)):
            if name[0] not in schedds:
                continue
            job = self._jobs.setdefault(name, _CountedJob(since_time))
            counted = [
                run
                for counts, run in rows
                if counts and run.end_time >= job.since_time and Origin(run.pool, run.schedd) not in elsewhere
            ]
            earlier, job.parts = job.parts, [part for run in counted for part in self._parts(run)]
            job.last_time = max([job.last_time, *(run.end_time for run in counted)])
            for sign, parts in ((-1, earlier), (1, job.parts)):
                for key, place, amount in parts:
                    self.open(key).present[place] += sign * amount
                    changed.add(key)
        for counts in map(self.open, changed):
            counts.highest = list(map(max, counts.highest, counts.present))

    def _parts(self, run: Run) -> Iterator[tuple[Key, int, float]]:
        key = run.pool, *self._accounts.labels(run.schedd, run.owner, run.group)
        return ((key, place, amount) for place, name in _PLACES[run.outcome] if (amount := getattr(run, name)))

    def rows(self, schedds: Container[str | None]) -> dict[Key, list[float]]:
        """A new series shows 0 for one interval, since Prometheus misses a rise before its first scrape."""
        now = time.time()
        return {
            key: _ZEROS if 0 <= now - counts.first_time < self._interval_seconds else counts.highest
            for key, counts in self._counts.items()
            if key[1] in schedds
        }
