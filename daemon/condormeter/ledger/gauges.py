"""Hourly means of what only a poll can see: a pool's slots and a schedd's waiting jobs."""

from condormeter.ledger.database import Ledger
from condormeter.model.records import SECONDS_PER_HOUR

CAPACITY_GAUGES = ("total_cores", "claimed_cores", "free_cores", "draining_cores", "stranded_cores")
WAITING_GAUGE = "waiting_cores"


def add_readings(ledger: Ledger, source: str, time: float, readings: dict[str, float]) -> None:
    hour_time = int(time) // SECONDS_PER_HOUR * SECONDS_PER_HOUR
    with ledger.transaction() as sql:
        sql.executemany(
            "INSERT INTO gauges VALUES (?, ?, ?, ?, 1) ON CONFLICT (name, hour_time, source) "
            "DO UPDATE SET total = total + excluded.total, readings = readings + 1",
            [(name, hour_time, source, value) for name, value in readings.items()],
        )


def hourly_means(ledger: Ledger, name: str) -> dict[int, float]:
    """Summed over pools or schedds."""
    return dict(ledger.rows("SELECT hour_time, sum(total / readings) FROM gauges WHERE name = ? GROUP BY hour_time", name))
