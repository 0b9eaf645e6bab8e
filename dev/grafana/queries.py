"""Building blocks of queries: in the InfluxQL that 1.x, 2.x and 3.x share and, where there are metrics, in PromQL."""

import re

from condormeter.model.measurements import MEASUREMENTS, USAGE_DAILY, USAGE_HOURLY

ACCOUNT_TAGS = ("pool", "schedd", "owner", "group")
OVER_TIME = "time($__interval)"
_FACTS = {known.name: {field.name: field.fact for field in known.fields} for known in MEASUREMENTS}
_SUMS = ("condor_usage_${rollup}", USAGE_HOURLY.name, USAGE_DAILY.name)
_BADPUT = {f"{name}_core_seconds": name for name in ("evicted", "held", "failed", "removed")}
_BADPUT |= {"interrupted_core_seconds": "lost|not_started|unknown"}


class Query(str):
    """InfluxQL. `promql` has an expression for each of its columns, unless only InfluxDB has the figures."""

    def __new__(cls, influxql, promql=None, by=()):
        query = super().__new__(cls, influxql)
        query.promql = promql if promql and all(promql.values()) else None
        query.tags = [key for key in by if not key.startswith("time(")]
        return query


def where(tags=ACCOUNT_TAGS):
    return " AND ".join([*(f'"{tag}" =~ /^${{{tag}:regex}}$/' for tag in tags if tag in ACCOUNT_TAGS), "$timeFilter"])


def _tag_conditions(operator, pairs):
    return "".join(f"\"{tag}\" {operator} '{value}' AND " for tag, value in pairs)


def group_by(*keys):
    names = ", ".join(key if key.startswith("time(") else f'"{key}"' for key in keys)
    return f" GROUP BY {names}" if names else ""


def columns(function, fields):
    return ", ".join(f'{function}("{field}") AS "{field}"' for field in fields)


def _series(measurement, field, tags, equal=(), unequal=()):
    """A selector for the series of a field, or None if it has no metric."""
    if measurement in _SUMS and field in _BADPUT:
        name, matchers = "badput_core_seconds_total", [f'outcome=~"{_BADPUT[field]}"']
    elif metric := _FACTS[USAGE_DAILY.name if measurement in _SUMS else measurement][field].metric:
        name, matchers = metric.name, [f'{metric.label}="{metric.value}"'] if metric.value else []
    else:
        return None
    if measurement == "condormeter_health":  # Its metrics have had no more labels since the first release.
        tags = ["schedd"] if name.startswith("schedd_") else []
    matchers += [f'{tag}=~"${tag}"' for tag in tags if tag in ACCOUNT_TAGS] + [
        f'{tag}="{value}"' for tag, value in equal
    ]
    matchers += [f'{tag}!="{value}"' for tag, value in unequal]
    return f"condormeter_{name}" + (f"{{{', '.join(matchers)}}}" if matchers else "")


def _over(function, by, expression):
    tags = ", ".join(key for key in by if not key.startswith("time("))
    return expression and (f"{function} by ({tags}) ({expression})" if tags else f"{function}({expression})")


def gauges(fields, *by, measurement="condor_queue", tags=ACCOUNT_TAGS, equal=(), condition=None, over_time="last"):
    """Each series' last value, summed over series. A plain sum would count every poll in the interval."""
    time = [key for key in by if key.startswith("time(")]
    condition = _tag_conditions("=", equal) + (condition or where(tags))
    inner = f'SELECT {columns(over_time, fields)} FROM "{measurement}" WHERE {condition}{group_by(*time, *tags)}'
    series = {field: _series(measurement, field, tags, equal) for field in fields}
    if over_time == "mean":
        series = {field: own and f"avg_over_time({own}[$__interval])" for field, own in series.items()}
    influxql = f"SELECT {columns('sum', fields)} FROM ({inner}) WHERE $timeFilter{group_by(*by)}"
    return Query(influxql, {field: _over("sum", by, own) for field, own in series.items()}, by)


def readings(function, fields, *by, measurement, tags, equal=(), unequal=()):
    """The `last` or the `max` of fields whose series are not added up."""
    condition = _tag_conditions("=", equal) + _tag_conditions("!=", unequal) + where(tags)
    influxql = f'SELECT {columns(function, fields)} FROM "{measurement}" WHERE {condition}{group_by(*by)}'
    series = {field: _series(measurement, field, tags, equal, unequal) for field in fields}
    if function == "max":
        series = {field: own and f"max_over_time({own}[$__interval])" for field, own in series.items()}
    return Query(influxql, {field: _over("max", by, own) for field, own in series.items()}, by)


def sums(fields, *by, measurement=_SUMS[0], tags=ACCOUNT_TAGS):
    influxql = f'SELECT {columns("sum", fields)} FROM "{measurement}" WHERE {where(tags)}{group_by(*by)}'
    span = "$__interval" if OVER_TIME in by else "$__range"
    series = {field: measurement in _SUMS and _series(measurement, field, tags) for field in fields}
    return Query(
        influxql, {field: _over("sum", by, own and f"increase({own}[{span}])") for field, own in series.items()}, by
    )


def derive(expressions, source, *by, given=None):
    """`given` names a denominator. Rows without it are left out, since InfluxQL makes 0 of a division by zero."""
    selected = ", ".join(f'{expression} AS "{name}"' for name, expression in expressions.items())
    condition = f'"{given}" > 0 AND ' if given else ""
    tags = [key for key in by if not key.startswith("time(")]

    def in_promql(expression):
        known = f'{expression} and "{given}" > 0' if given else expression
        return source.promql and re.sub(r'"(\w+)"', lambda found: f"({source.promql[found[1]]})", known)

    influxql = f"SELECT {selected} FROM ({source}) WHERE {condition}$timeFilter{group_by(*tags)}"
    return Query(influxql, {name: in_promql(expression) for name, expression in expressions.items()}, by)


def ratio(name, numerator, denominator, *by, source=sums, **options):
    parts = source([numerator, denominator], *by, **options)
    return derive({name: f'"{numerator}" / "{denominator}"'}, parts, *by, given=denominator)


def in_hours(fields, *by, **options):
    return derive(
        {field.replace("seconds", "hours"): f'"{field}" / 3600' for field in fields}, sums(fields, *by, **options), *by
    )


def efficiency(*by, **options):
    return ratio("efficiency", "measured_cpu_seconds", "measured_core_seconds", *by, **options)


def recent_efficiency(*by):
    return ratio("efficiency", "recent_used_cores", "recent_measured_cores", *by, source=gauges)


def efficiency_now():
    """As `report now` has it: a job with only one sample counts with its whole run."""
    used, measured = '"recent_used_cores" + "once_read_used_cores"', '"recent_measured_cores" + "once_read_cores"'
    parts = derive({"used": used, "measured": measured}, gauges(re.findall(r"\w+", f"{used} {measured}")))
    return derive({"efficiency": '"used" / "measured"'}, parts, given="measured")
