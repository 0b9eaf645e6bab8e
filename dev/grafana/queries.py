"""Building blocks in the InfluxQL that 1.x, 2.x and 3.x share."""

ACCOUNT_TAGS = ("pool", "schedd", "owner", "group")
OVER_TIME = "time($__interval)"


def where(tags=ACCOUNT_TAGS):
    return " AND ".join([*(f'"{tag}" =~ /^${{{tag}:regex}}$/' for tag in tags), "$timeFilter"])


def group_by(*keys):
    names = ", ".join(key if key.startswith("time(") else f'"{key}"' for key in keys)
    return f" GROUP BY {names}" if names else ""


def columns(function, fields):
    return ", ".join(f'{function}("{field}") AS "{field}"' for field in fields)


def gauges(fields, *by, measurement="condor_queue", tags=ACCOUNT_TAGS, condition=None):
    """Each series' last value, summed over series. A plain sum would count every poll in the interval."""
    time = [key for key in by if key.startswith("time(")]
    inner = f'SELECT {columns("last", fields)} FROM "{measurement}" WHERE {condition or where(tags)}{group_by(*time, *tags)}'
    return f"SELECT {columns('sum', fields)} FROM ({inner}) WHERE $timeFilter{group_by(*by)}"


def sums(fields, *by, measurement="condor_usage_${rollup}", tags=ACCOUNT_TAGS):
    return f'SELECT {columns("sum", fields)} FROM "{measurement}" WHERE {where(tags)}{group_by(*by)}'


def derive(expressions, source, *by, given=None):
    """`given` names a denominator. Rows without it are left out, since InfluxQL makes 0 of a division by zero."""
    selected = ", ".join(f'{expression} AS "{name}"' for name, expression in expressions.items())
    condition = f'"{given}" > 0 AND ' if given else ""
    tags = [key for key in by if not key.startswith("time(")]
    return f"SELECT {selected} FROM ({source}) WHERE {condition}$timeFilter{group_by(*tags)}"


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
