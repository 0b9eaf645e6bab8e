"""Send hourly and daily sums to InfluxDB, and never one that would lower a sum there for want of records."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

import structlog

from condormeter.collect.refill import Refill
from condormeter.errors import CondormeterError
from condormeter.ledger.database import StateColumn
from condormeter.ledger.opening import UNBROKEN_SINCE
from condormeter.ledger.outbox import earliest_ends
from condormeter.ledger.schedds import Origin
from condormeter.ledger.sums import (
    WHOLE_SINCE,
    SumKey,
    all_origins,
    changed_days,
    changed_origins,
    clear_changes,
    days_with_sums,
    hourly_sums,
    note_sent_sums,
    sent_sums,
)
from condormeter.model.facts import Usage
from condormeter.model.periods import Level
from condormeter.model.units import END_OF_TIME
from condormeter.outputs.influx.backlog import OUTPUT, WITHHELD, Withheld
from condormeter.outputs.influx.delivery import Delivery
from condormeter.outputs.influx.lines import BATCH_LINES
from condormeter.sources.influx.connection import InfluxQueryError, InfluxUnreadableError

log = structlog.get_logger()
_DAYS_AT_ONCE = 31
_STREAM, _OTHER_JOB_TYPES = "sums", "other"
_JOB_TYPES = StateColumn("influx_state", "job_types", list[str], [])
_TAKEN_OVER = StateColumn("influx_state", "taken_over", dict[str, list[Origin]], {})
_ALL_READ_BACK = StateColumn("influx_state", "read_back_mark", str, "")
_READ_BACK = StateColumn("influx_origins", "read_back_mark", str, "")
_RECHECKED_TIME = StateColumn("influx_state", "rechecked_time", int, 0)
_COMPACTED_AFTER_SECONDS = 8 * Level.DAY
"""InfluxDB keeps a week in one shard, and merges that shard's files until some hours after the last write."""


class SumDelivery:
    def __init__(self, delivery: Delivery) -> None:
        self.delivery, self.ledger = delivery, delivery.ledger
        self.restored_points = 0

    def send_changed(self) -> Withheld:
        """Send the changed sums. If a query failed that may succeed later, raise once all else is sent."""
        withheld, failure = Withheld(until_time=UNBROKEN_SINCE.get(self.ledger)), None
        done: set[Origin] = set()
        self._read_back_the_quiet()
        self._recheck_daily()
        # What is read back can move to another origin, if the ledger has since learnt the name of its pool.
        while origins := {origin: time for origin, time in changed_origins(self.ledger).items() if origin not in done}:
            self.delivery.catch_up()
            for origin, first_time in origins.items():
                safe_time, error = self._make_safe(origin, first_time)
                if sums := self._send_changes(origin, safe_time):
                    withheld.sums, withheld.reason = withheld.sums + sums, str(error)
                    withheld.may_pass = isinstance(error, InfluxQueryError)
                    failure = error if isinstance(error, InfluxQueryError) else failure
            done.update(origins)
        if withheld.sums or WITHHELD.get(self.ledger).sums:
            WITHHELD.put(self.ledger, withheld)
        if done:
            self.delivery.catch_up()  # What was read back may have superseded some points.
        if failure:
            raise InfluxQueryError(withheld.message)
        return withheld

    def resend(self, since_time: int, until_time: int) -> Withheld:
        """Send a period's runs, jobs and sums, whether or not they have changed."""
        withheld = Withheld(until_time=UNBROKEN_SINCE.get(self.ledger))
        safe_times = {origin: self._make_safe(origin, since_time) for origin in all_origins(self.ledger)}
        self.delivery.resend_records(since_time, until_time)
        for origin, (safe_time, error) in safe_times.items():
            for first_time, stop_time in _stretches(days_with_sums(self.ledger, origin, since_time, until_time)):
                with self.delivery.turn(_STREAM):
                    sums = self._sums(origin, first_time, stop_time)
                    chosen = {
                        place: usage for place, usage in sums.items() if since_time <= place[1].first_time < until_time
                    }
                    if unsafe := self._send(origin, chosen, safe_time):
                        withheld.sums, withheld.reason = withheld.sums + unsafe, str(error)
        return withheld

    def _read_back_the_quiet(self) -> None:
        """Refill the schedds without news too, as a restored ledger may lack their jobs."""
        if _ALL_READ_BACK.get(self.ledger) != self._mark:
            self.delivery.catch_up()
            quiet = all_origins(self.ledger) - changed_origins(self.ledger).keys()
            errors = [self._make_safe(origin, int(time.time()))[1] for origin in quiet]
            if not any(errors):
                _ALL_READ_BACK.put(self.ledger, self._mark)

    def _recheck_daily(self) -> None:
        """Compare recent writes again. When InfluxDB merges files, an overwritten value can come back."""
        now, last_time = int(time.time()), _RECHECKED_TIME.get(self.ledger)
        if abs(now - last_time) < Level.DAY:
            return
        ends = earliest_ends(self.ledger, last_time - _COMPACTED_AFTER_SECONDS) if last_time else {}
        errors = [self._make_safe(origin, Level.DAY.floor(end_time))[1] for origin, end_time in ends.items()]
        if not any(isinstance(error, InfluxQueryError) for error in errors):
            _RECHECKED_TIME.put(self.ledger, now)

    @property
    def _mark(self) -> str:
        """It changes when InfluxDB may have come to know more than the ledger."""
        influx = self.delivery.settings.influx
        return f"{influx.url} {influx.bucket} {UNBROKEN_SINCE.get(self.ledger)}"

    def _refill(self, origin: Origin) -> Refill:
        return Refill(self.ledger, self.delivery.settings, self.delivery.influx, OUTPUT, origin)

    def _follow_tags(self, refill: Refill) -> None:
        """Take over a lost ledger's choice of the job types that get a series."""
        known = refill.stored.job_types()
        tagged = [*_JOB_TYPES.get(self.ledger), *(job_type for job_type in known if job_type != _OTHER_JOB_TYPES)]
        _JOB_TYPES.put(self.ledger, list(dict.fromkeys(tagged)))

    def _take_over_twins(self, refill: Refill, since_time: int) -> None:
        """Read back our jobs that a lost ledger had under other tags, which zeroes those points."""
        known = _TAKEN_OVER.get(self.ledger).get(self._mark, [])
        for twin in refill.twins(since_time, {refill.origin, *known}):
            (other := self._refill(twin)).run(0)
            self.restored_points += other.restored_points
            known.append(twin)
            _TAKEN_OVER.put(self.ledger, {self._mark: known})

    def _make_safe(self, origin: Origin, first_time: int) -> tuple[float, CondormeterError | None]:
        """Return the time from which the ledger's sums may be sent, and why earlier ones may not."""
        unbroken_time = UNBROKEN_SINCE.get(self.ledger)
        name, mark = ":".join(origin.stored), self._mark
        refill = self._refill(origin)
        try:
            if _READ_BACK.get(self.ledger, name) == mark:
                refill.run(first_time)
                if not refill.restored_points:
                    self._take_over_twins(refill, first_time)
                    return first_time, None
                # The ledger has been set back unnoticed, as by a snapshot of the whole disk. It may lack more.
                _READ_BACK.put(self.ledger, "", name)
            refill.run(0)
            self._take_over_twins(refill, 0)
            self._follow_tags(refill)
            _READ_BACK.put(self.ledger, mark, name)
        except (InfluxQueryError, InfluxUnreadableError) as error:
            return unbroken_time, error
        finally:
            self.restored_points += refill.restored_points
            if refill.restored_points:
                log.info("influx.read_back", schedd=origin.schedd, points=refill.restored_points)
        return 0, None

    def _send_changes(self, origin: Origin, safe_time: float) -> int:
        """Send the sums of each owner's changed days. Return how many days begin too early to be sent whole."""
        changes = changed_days(self.ledger, origin, 0, END_OF_TIME)
        for first_time, stop_time in _stretches(
            sorted({day.first_time for day in changes if day.first_time + Level.DAY > safe_time})
        ):
            with self.delivery.turn(_STREAM):
                days = changed_days(self.ledger, origin, first_time, stop_time)
                changed, sums = {day[1:] for day in days}, self._sums(origin, first_time, stop_time)
                due = {
                    (level, key): usage
                    for (level, key), usage in sums.items()
                    if (Level.DAY.floor(key.first_time), key.owner) in changed
                }
                self._send(origin, due, safe_time)
                clear_changes(self.ledger, (day for day in days if day.first_time >= safe_time))
        return sum(day.first_time < safe_time for day in changes)

    def _sums(self, origin: Origin, first_time: int, stop_time: int) -> dict[tuple[Level, SumKey], Usage]:
        """Return these days' hourly and daily sums. One that InfluxDB may have is zero if its records have gone."""
        hourly = hourly_sums(self.ledger, origin, first_time, stop_time)
        tagged = self._tagged_job_types(key.job_type for key in hourly if key.job_type)
        parts = [(key, Usage()) for key in sent_sums(self.ledger, origin, first_time, stop_time)]
        for key, usage in hourly.items():
            job_type = key.job_type if not key.job_type or key.job_type in tagged else _OTHER_JOB_TYPES
            parts += [(own_key, usage) for own_key in key._replace(job_type=job_type).published]
        sums: defaultdict[tuple[Level, SumKey], Usage] = defaultdict(Usage)
        for key, usage in parts:
            sums[Level.HOUR, key].add(usage)
            if not key.job_type:
                sums[Level.DAY, key._replace(first_time=Level.DAY.floor(key.first_time))].add(usage)
        whole_time = WHOLE_SINCE.get(self.ledger)
        return {(level, key): usage for (level, key), usage in sums.items() if key.first_time >= whole_time}

    def _send(self, origin: Origin, sums: dict[tuple[Level, SumKey], Usage], safe_time: float) -> int:
        """Send the sums that begin at that time or later. Return how many others there were."""
        safe = {(level, key): usage for (level, key), usage in sums.items() if key.first_time >= safe_time}
        note_sent_sums(self.ledger, origin, (key for level, key in safe if level is Level.HOUR))
        lines = self.delivery.points.sum_lines(origin, safe)
        for first in range(0, len(lines), BATCH_LINES):
            self.delivery.send(_STREAM, lines[first : first + BATCH_LINES])
        return len(sums) - len(safe)

    def _tagged_job_types(self, job_types: Iterable[str]) -> set[str]:
        """Return the job types that have a series of their own, which are the first that were seen."""
        tagged = _JOB_TYPES.get(self.ledger)
        more = list(dict.fromkeys([*tagged, *job_types]))[: max(len(tagged), self.delivery.settings.dag.max_job_types)]
        if more != tagged:
            _JOB_TYPES.put(self.ledger, more)
        return set(more)


def _stretches(day_times: list[int]) -> Iterator[tuple[int, int]]:
    """Join ascending days into periods of about a month at most."""
    for _, group in groupby(day_times, lambda time: time // (_DAYS_AT_ONCE * Level.DAY)):
        own = list(group)
        yield own[0], own[-1] + Level.DAY
