"""Run the queries of the shipped Grafana dashboards and alert rules, as Grafana would expand them."""

import re
import time
from collections.abc import Iterator, Mapping
from importlib.resources import files

import msgspec
from msgspec import Struct

from condormeter.outputs.influx.lines import Influx
from condormeter.sources.influx.connection import InfluxQueryError, InfluxUnreadableError

_MOST_INTERVALS = 500


class DashboardQuery(Struct):
    place: str
    """The dashboard, and the panel or variable in it."""
    query: str
    range_seconds: int
    least_interval_seconds: int = 0
    reads_samples: bool = False


def shipped_queries() -> list[DashboardQuery]:
    """Load the queries that `make generated` writes along with the dashboards."""
    return msgspec.json.decode(
        files(__package__).joinpath("dashboard_queries.json").read_bytes(), type=list[DashboardQuery]
    )


def expand(
    query: str, first_time: float, last_time: float, interval_seconds: int, variables: Mapping[str, str] = {}
) -> str:
    """Fill in Grafana's variables. A drop-down that is not among `variables` stands at All."""
    patterns = {"job": ""} | {name: re.escape(value) for name, value in variables.items()}
    query = re.sub(r"\$\{(\w+):regex\}", lambda found: patterns.get(found[1], ".*"), query)
    query = query.replace("${rollup}", variables.get("rollup", "daily"))
    query = query.replace("$timeFilter", f"time >= {first_time * 1000:.0f}ms and time <= {last_time * 1000:.0f}ms")
    return query.replace("$__interval_ms", str(interval_seconds * 1000)).replace("$__interval", f"{interval_seconds}s")


def try_queries(influx: Influx) -> Iterator[tuple[str, str | None]]:
    """Yield the place of each query, and its error if it fails over its dashboard's default range."""
    settings, now = influx.settings, time.time()
    for shipped in shipped_queries():
        interval_seconds = max(1, shipped.least_interval_seconds, shipped.range_seconds // _MOST_INTERVALS)
        bucket = (settings.samples_bucket if shipped.reads_samples else None) or settings.bucket
        try:
            influx.query(bucket, expand(shipped.query, now - shipped.range_seconds, now, interval_seconds))
        except (InfluxQueryError, InfluxUnreadableError) as error:
            yield shipped.place, str(error)
        else:
            yield shipped.place, None
