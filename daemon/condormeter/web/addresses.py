"""The pages' addresses. They are relative, so that a proxy can serve the pages under any path."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode

from condormeter.reports.report import Row

PageQuery = dict[str, Any]
PERIOD = ("since", "until", "timezone")
_CARRIED = (*PERIOD, "schedd")
_FILTERS = ("owner", "group", "subgroups", "batch", "host", "where")
LABELS = {
    "since": "From",
    "until": "Before",
    "add": "Add machines",
    "machines": "Replace all by",
    "right_size": "Right-sized",
    "timezone": "Time zone",
    "id": "Job id",
}


def label(parameter: str) -> str:
    """Return what a form calls a parameter."""
    return LABELS.get(parameter) or parameter.replace("_", " ").capitalize()


def url(page: str, query: Mapping[str, Any], **changes: Any) -> str:
    values = {key: value for key, value in {**query, **changes}.items() if value not in (None, "", False, [])}
    return f"./{page}?{urlencode(values, doseq=True)}" if values else f"./{page}"


def only(query: Mapping[str, Any], *keys: str) -> PageQuery:
    return {key: query[key] for key in keys if key in query}


def period_of(query: Mapping[str, Any]) -> PageQuery:
    return only(query, *PERIOD)


def narrowing(query: Mapping[str, Any]) -> PageQuery:
    """Return all that chooses jobs."""
    return only(query, *_CARRIED, *_FILTERS)


def download(name: str, query: PageQuery, **changes: Any) -> str:
    path = f"jobs/{quote(query['id'], safe='')}" if name == "job" else f"reports/{name}"
    return url(f"api/v1/{path}", query, id=None, **changes)


def link(page: str, query: PageQuery, key: str, row: Row) -> str | None:
    """Return where a cell of a page's table leads. The period stays."""
    value, owner = row[key], row.get("owner") or query.get("owner")
    period = only(query, *(PERIOD if page == "job" else _CARRIED))
    if key in ("owner", "host"):
        return url(key, period, **{key: value})
    if key == "group":
        return url(key, period, group=value, subgroups=page == "shares" or "group_depth" in query)
    if key in ("project", "site"):
        return url(key, period, where=f"{key}={value}")
    if key == "batch":
        return url(key, period, owner=owner, batch=value)
    if key in ("job_id", "example_job_id"):
        return url("job", period, id=value, schedd=row.get(key.replace("job_id", "schedd")) or query.get("schedd"))
    if key in ("dag", "dagman_id"):
        apart = key == "dagman_id" and query.get("apart")
        return url(
            "dag", period, name=row.get("dagman_id") or value, owner=owner, schedd=row.get("schedd"), apart=apart
        )
    if key == "cause" and page == "failures":
        kind, outcome = ("runs", None) if row["runs"] else ("jobs", "held")
        chosen = _of_row(query, row)
        return url(kind, chosen, cause=value, outcome=outcome, host=row.get("black_hole") or chosen.get("host"))
    if page == "months" and (month := re.fullmatch(r"(\d{4})-(\d\d)", key)):
        year, before = divmod(int(month[1]) * 12 + int(month[2]), 12)
        return url("usage", _of_row(query, row), since=key, until=f"{year}-{before + 1:02}")
    return None


def _of_row(query: PageQuery, row: Row) -> PageQuery:
    """Narrow a query to what one of its rows stands for."""
    names = [name for name in (*query.get("by", ()), "owner", "group") if name in row and name != "cause"]
    named = {name: row[name] for name in names if name in _FILTERS and row[name]}
    conditions = [f"{name}={row[name] or ''}" for name in dict.fromkeys(names) if name not in named]
    own: PageQuery = {"where": [*query.get("where", ()), *conditions]}
    if "group" in named:
        own["subgroups"] = named["group"].count(".") + 1 == query.get("group_depth")
    return narrowing(query) | named | own
