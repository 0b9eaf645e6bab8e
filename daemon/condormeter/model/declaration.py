"""How a fact is declared: as a `Fact` in the annotation of a record's field or property."""

from enum import Enum, auto
from functools import cache
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints


class Scope(Enum):
    """What the value of a job ad's attribute stands for."""

    THIS_RUN = auto()
    """HTCondor does not clear it, so it is an earlier run's until this one executes."""
    ALL_RUNS = auto()
    """This run and all before it."""
    JOB = auto()
    """A request, which holds whether or not the job executes."""


class Total(Enum):
    """How a job's value follows from those of its runs."""

    SUM = auto()
    PEAK = auto()
    LAST = auto()


class Attribute(NamedTuple):
    """Where HTCondor gives a number that needs no other interpretation than a change of unit."""

    name: str
    factor: int = 1
    is_rounded: bool = False
    """The schedd rounds it up, and keeps the exact value as NAME_RAW."""
    zero_is_unknown: bool = False


class Metric(NamedTuple):
    """A fact's place in Prometheus. Facts that share a metric differ in one label."""

    name: str
    """After `condormeter_`."""
    meaning: str = ""
    """By default the fact's."""
    label: str = ""
    value: str = ""

    def of(self, value: str) -> "Metric":
        return self._replace(value=value)

    @property
    def is_exposed(self) -> bool:
        """A fact with no value for the label is the total of the others, which only a query should work out."""
        return bool(self.value or not self.label)


class Fact(NamedTuple):
    unit: str
    meaning: str
    ad: Attribute | None = None
    event: Attribute | None = None
    """As the event that ends a run names it."""
    scope: Scope = Scope.THIS_RUN
    total: Total | None = None
    product: tuple[str, ...] = ()
    """For a sum over runs: the facts that are multiplied to give each run's part."""
    given: str | None = None
    """Only runs for which this fact is known, and not zero, have a part in the sum."""
    known: str | None = None
    """The same, for a fact that may rightly be zero."""
    metric: Metric | None = None


class Field(NamedTuple):
    name: str
    type: type
    """bool, int, float or str"""
    fact: Fact | None
    """None for a field that is not published."""


@cache
def fields_of(record: type) -> dict[str, Field]:
    """Return a struct's fields, and those of its properties that declare a fact."""
    hints = get_type_hints(record, include_extras=True)
    for name in dir(record):
        if isinstance(member := getattr(record, name), property):
            hint = get_type_hints(member.fget, include_extras=True)["return"]
            if _fact_in(hint):
                hints[name] = hint
    return {
        name: Field(name, _plain_type(hint), _fact_in(hint)) for name, hint in hints.items() if not name.startswith("_")
    }


def facts_of(record: type) -> dict[str, Fact]:
    return {name: field.fact for name, field in fields_of(record).items() if field.fact}


@cache
def metrics_of(record: type) -> dict[str, Metric]:
    """Return the metric of each field that Prometheus gets."""
    declared = ((name, fact.metric, fact.meaning) for name, fact in facts_of(record).items())
    return {
        name: metric._replace(meaning=metric.meaning or meaning)
        for name, metric, meaning in declared
        if metric and metric.is_exposed
    }


def _fact_in(hint: Any) -> Fact | None:
    return next((mark for mark in get_args(hint) if isinstance(mark, Fact)), None)


def _plain_type(hint: Any) -> type:
    while get_origin(hint) is Annotated or type(None) in get_args(hint):
        hint = get_args(hint)[0]
    return next((kind for kind in (bool, int, float, str) if isinstance(hint, type) and issubclass(hint, kind)), object)
