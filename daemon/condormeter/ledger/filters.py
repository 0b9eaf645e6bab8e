"""Which records a query covers, what it groups them by, and in which order it lists them.

A dimension is a column such as `owner`, or a site's attribute as `texts.NAME` or `numbers.NAME`.
"""

from collections.abc import Callable
from itertools import count
from math import inf

from msgspec import Struct

from condormeter.model.accounts import is_within, lineage
from condormeter.model.facts import site_values
from condormeter.model.units import END_OF_TIME

DIMENSIONS = ("owner", "group", "schedd", "host", "pool", "batch", "job_type")
TEXTS = "iif(fields ISNULL, NULL, (SELECT json_group_object(key, value) FROM json_each(fields) WHERE type = 'text'))"
"""A record's text fields, without its numbers."""
ColumnSql = Callable[[str], str]
Choices = tuple[tuple[str, str], ...]
"""Dimensions, each with a value."""


def record_column(name: str) -> str:
    return TEXTS if name == "texts" else f'"{name}"'


def dimension_sql(dimension: str, column_sql: ColumnSql = record_column, group_depth: int | None = None) -> str:
    column, _, name = dimension.partition(".")
    if column == "numbers":
        return f"CAST(json_extract(fields, '$.{name}') AS TEXT)"
    if name:
        return (
            f"coalesce(json_extract({column_sql('tags')}, '$.{name}'), json_extract({column_sql(column)}, '$.{name}'))"
        )
    return (
        f"at_depth({column_sql(column)}, {group_depth:d})" if column == "group" and group_depth else column_sql(column)
    )


def dimension_name(dimension: str) -> str:
    """Return the name by which users know it."""
    return dimension.rpartition(".")[2]


class Filter(Struct, frozen=True, kw_only=True):
    since_time: int = 0
    until_time: int = END_OF_TIME
    """The first second that is left out."""
    owner: str | None = None
    group: str | None = None
    schedd: str | None = None
    host: str | None = None
    batch: str | None = None
    where: Choices = ()
    """Further dimensions, each with the value that it must have. An empty value stands for none."""
    subgroups: bool = False
    group_depth: int | None = None
    """Deeper groups count under their ancestor of this depth."""
    elsewhere: tuple[tuple[str | None, str | None], ...] = ()
    """Pairs of pool and schedd. What that schedd ran in that pool is left out."""
    scope: Choices = ()
    """What its reader may see: a record must have one of these too. A group stands for its subgroups as well."""

    @property
    def has_subgroups(self) -> bool:
        return self.subgroups or (self.group_depth or inf) <= len(lineage(self.group))

    @property
    def period(self) -> list[int]:
        return [self.since_time, self.until_time]

    @property
    def names(self) -> list[tuple[str, str]]:
        """Each dimension that is chosen, with its value."""
        own = ((name, getattr(self, name)) for name in ("owner", "group", "schedd", "host", "batch"))
        return [*((name, value) for name, value in own if value is not None), *self.where]

    @property
    def is_narrowed(self) -> bool:
        return bool(self.names or self.scope)

    @property
    def dimensions(self) -> set[str]:
        chosen = {dimension for dimension, _ in (*self.names, *self.scope)}
        return chosen | ({"pool", "schedd"} if self.elsewhere else set())

    @property
    def parameters(self) -> dict[str, object]:
        """What `condition` needs, and the period as :since and :until."""
        texts = [value or None for _, value in (*self.names, *self.scope)]
        texts += (name for pair in self.elsewhere for name in pair)
        return {f"name{place}": text for place, text in enumerate(texts)} | {
            "since": self.since_time,
            "until": self.until_time,
        }

    def condition(self, column_sql: ColumnSql = record_column) -> str:
        """Return SQL that tests a row's names, whatever its times."""
        places = count()

        def test(dimension: str, *, has_subgroups: bool) -> str:
            name, chosen = dimension_sql(dimension, column_sql), f":name{next(places)}"
            if dimension == "group" and has_subgroups:
                return f"substr({name} || '.', 1, length({chosen}) + 1) = {chosen} || '.' COLLATE NOCASE"
            if dimension == "group":
                return f"+{name} IS {chosen} COLLATE NOCASE"
            # Only owners have an index. Without the plus, SQLite may read all rows to build one for another name.
            return f"{'' if dimension == 'owner' else '+'}{name} IS {chosen}"

        tests = [test(dimension, has_subgroups=self.has_subgroups and bool(value)) for dimension, value in self.names]
        if self.scope:
            tests.append(f"({' OR '.join(test(dimension, has_subgroups=True) for dimension, _ in self.scope)})")
        tests += (
            f"NOT ({test('pool', has_subgroups=False)} AND {test('schedd', has_subgroups=False)})"
            for _ in self.elsewhere
        )
        return " AND ".join(tests) or "true"

    def admits(self, record: object = None, **names: str | None) -> bool:
        """Test a record's names, whatever its times. `names` are those that it does not have itself."""

        def has(dimension: str, chosen: str, *, has_subgroups: bool) -> bool:
            value = names[dimension] if dimension in names else value_of(record, dimension)
            if dimension != "group":
                return (value or "") == chosen
            return is_within(value, chosen) if has_subgroups and chosen else (value or "").lower() == chosen.lower()

        is_chosen = all(has(*pair, has_subgroups=self.has_subgroups) for pair in self.names)
        return is_chosen and (not self.scope or any(has(*pair, has_subgroups=True) for pair in self.scope))


def value_of(record: object, dimension: str) -> str | None:
    if "." not in dimension:
        return getattr(record, dimension, None)
    value = site_values(getattr(record, "tags", None), getattr(record, "fields", None)).get(dimension_name(dimension))
    return None if value is None else str(value)


class Page(Struct, frozen=True):
    sort: str = "end_time"
    """A stored fact."""
    is_descending: bool = False
    limit: int | None = None
    offset: int = 0


WHOLE = Page()
