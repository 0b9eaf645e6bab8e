"""What every report has in common: its parameters, and the steps from those to an answer."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from heapq import nlargest
from importlib import import_module
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Struct, structs
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from condormeter.errors import CondormeterError, ParameterError
from condormeter.ledger.database import Ledger
from condormeter.ledger.filters import DIMENSIONS, dimension_name
from condormeter.ledger.queries import newest_site_values
from condormeter.ledger.usage import core_seconds_by
from condormeter.model.facts import Job
from condormeter.model.matching import Match
from condormeter.model.units import END_OF_TIME
from condormeter.reports import questions
from condormeter.reports.coverage import coverage_notes
from condormeter.reports.report import Caveat, CaveatKind, Order, Report, Section
from condormeter.reports.selection import Selection, find_zone, parse_period
from condormeter.settings.sections import ATTRIBUTE_NAME, Settings
from condormeter.text import Words

Text = Annotated[str | None, Field(max_length=1024)]
_MOST_SPLITS = 50


def _split(values: list[str] | str) -> list[str]:
    return list(
        dict.fromkeys((values if isinstance(values, str) else " ".join(values)).lower().replace(",", " ").split())
    )


Keys = Annotated[list[str], BeforeValidator(_split)]
"""Words, separated by commas or given one by one."""


def parameter(default: Any, placeholder: str, meaning: str, **limits: Any) -> Any:
    return Field(default, title=placeholder or None, description=meaning, **limits)


class Asked(Struct, frozen=True):
    """What a question is answered from."""

    ledger: Ledger
    settings: Settings
    selection: Selection
    order: Order = Order()
    is_one_reading: bool = False
    """No daemon has followed the running jobs, so none has two samples to compare."""
    match: Callable[[Job], Match | None] | None = None
    """Tests an idle job against the pool's machines, for a ledger that no daemon has done so for."""
    most_replayed_runs: int = 5_000_000
    is_for_a_page: bool = False
    """Its reader will not wait for long, and can download the whole."""

    def dimension(self, name: str, built_in: Sequence[str] = DIMENSIONS, parameter: str = "by") -> str:
        """Return what the ledger calls a name that a user has given. A site's own meaning of it comes first."""
        stored = {name: type(value) for name, value in newest_site_values(self.ledger).items()}
        attributes = {
            name: kind
            for name, kind in (stored | self.settings.attributes.types).items()
            if ATTRIBUTE_NAME.fullmatch(name)
        }
        if name in attributes:
            return f"{'texts' if attributes[name] is str else 'numbers'}.{name}"
        if name not in built_in:
            raise ParameterError(
                parameter, f"choose from {', '.join([*built_in, *attributes])}, or add it to [attributes]", name
            )
        return name


class Question(BaseModel):
    """A subclass's docstring is its help, and its fields are its flags and its parameters on the web."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    example: ClassVar[str] = ""
    sections: ClassVar[tuple[Section, ...]]
    argument: ClassVar[str | None] = None
    """The field that the command takes without a flag."""
    asks_pool_for: ClassVar[Literal["running", "waiting", "history", "job", "daemons"] | None] = None
    """With --pool, it needs no ledger."""
    setting_flags: ClassVar[dict[str, tuple[str, str, str]]] = {}
    """Flags of the command alone. Each has the setting that it replaces, a placeholder and its help."""
    has_period: ClassVar[bool] = True
    """Otherwise it is about the present, or about one thing whenever that was."""
    default_days: ClassVar[int] = 30
    """Of its page."""
    when_empty: ClassVar[str] = "There is nothing in this period. Try a longer one."
    choices_of_by: ClassVar[Sequence[str]] = ()
    """For its page's form, beside the site's attributes."""
    is_for_admins: ClassVar[bool] = False
    is_replay: ClassVar[bool] = False
    lists_records: ClassVar[bool] = False
    tab: ClassVar[tuple[int, str] | None] = None
    """Its page's place and name in the navigation."""

    since: Text = parameter(None, "T", "From this time: 2026-11-03, 2026-11, yesterday, 12h, 30d.")
    until: Text = parameter(None, "T", "Up to this time, and not including it.")
    timezone: Text = parameter(None, "ZONE", "For dates, days and months; UTC unless configured.")
    owner: Text = parameter(None, "NAME", "Only this owner's jobs.")
    group: Text = parameter(None, "NAME", "Only this accounting group's.")
    subgroups: bool = parameter(False, "", "With a group: also those of its subgroups.")
    group_depth: int | None = parameter(
        None, "N", "Count deeper groups under their ancestor of this depth.", ge=1, le=100
    )
    schedd: Text = parameter(None, "NAME", "Only this schedd's.")
    host: Text = parameter(None, "NAME", "Only on this execute node.")
    batch: Text = parameter(None, "NAME", "Only this batch's.")
    where: list[str] = parameter(
        [], "KEY=VALUE", "Only with this project, site or other attribute. Repeatable.", max_length=20
    )
    section: Text = parameter(None, "NAME", "One of the report's tables, in full.")
    sort: Text = parameter(None, "KEY", "A JSON key: the largest first, or names from A. Add :asc or :desc.")
    top: int | None = parameter(None, "N", "Only the first N rows.", ge=1, le=2**31)
    offset: int = parameter(0, "N", "Skip so many rows.", ge=0, le=2**31)

    @abstractmethod
    def answer(self, asked: Asked) -> Report: ...

    def notes(self, asked: Asked) -> list[Words]:
        """Tell what its reader must know to trust it."""
        return coverage_notes(asked.ledger, asked.selection)

    @property
    def is_pool_total(self) -> bool:
        """It names no job and no owner, so everybody may see it whole."""
        return False

    @property
    def job_id(self) -> tuple[int, int | None] | None:
        """The one cluster, and perhaps process, that it is about."""
        return None

    @property
    def chooses_jobs(self) -> bool:
        return bool(self.batch or self.where)

    @property
    def order(self) -> Order:
        key, _, direction = (self.sort or "").strip().lower().partition(":")
        if direction not in ("", "asc", "desc"):
            raise ParameterError("sort", "after the colon, write asc or desc", self.sort)
        return Order(
            key.removeprefix("-") or None, direction or ("desc" if key.startswith("-") else ""), self.top, self.offset
        )

    def selection(self, settings: Settings) -> Selection:
        """Return all that it chooses, but for `where`, which takes a ledger."""
        try:
            zone = find_zone(self.timezone) if self.timezone else settings.timezone
        except CondormeterError as error:
            raise ParameterError("timezone", error.words) from None
        since_time, until_time = parse_period(self.since, self.until, zone)
        names = self.model_dump(include={"owner", "group", "subgroups", "group_depth", "schedd", "host", "batch"})
        return Selection(zone=zone, since_time=since_time, until_time=until_time, **names)

    def ask(self, asked: Asked) -> Report:
        """Return the answer with its notes, and with the chosen section in order."""
        asked.ledger.policy = asked.settings.reconciling
        asked = with_conditions(asked, self.where)
        report = self.answer(asked)
        report.notes += self.notes(asked)
        report.covers = _covered(asked) if self.has_period and not self.lists_records else {}
        if not (chosen := report.section(self.section)).is_ordered and asked.order != Order():
            report.sections[report.sections.index(chosen)] = chosen.of(list(asked.order.apply(chosen, chosen.rows)))
        return report


def _covered(asked: Asked) -> dict[str, str]:
    selection = asked.selection
    since, until = (
        selection.local(time, "%Y-%m-%dT%H:%M:%S%z") if 0 < time < END_OF_TIME else "" for time in selection.period
    )
    found = {"selection": selection.chosen, "period_start": since, "period_end": until}
    return {key: text for key, text in (found | {"currency": asked.settings.billing.currency}).items() if text}


def with_conditions(asked: Asked, conditions: Sequence[str]) -> Asked:
    """Narrow the selection by texts of the form KEY=VALUE."""
    selection = asked.selection
    for condition in conditions:
        name, has_value, value = condition.partition("=")
        if not has_value:
            raise ParameterError("where", "write it as KEY=VALUE, as in project=atlas", condition)
        dimension = asked.dimension(name.strip().lower(), parameter="where")
        if not value and dimension_name(dimension) in asked.settings.attributes.tags:
            value = "none"  # A tag is never absent.
        elif value and dimension.startswith("numbers."):
            try:
                value = str(float(value))
            except ValueError:
                raise ParameterError("where", f"{name} is a number", condition) from None
        if value and getattr(selection, dimension, "") is None:
            selection = structs.replace(selection, **{dimension: value})
        else:
            selection = structs.replace(selection, where=(*selection.where, (dimension, value)))
    return structs.replace(asked, selection=selection)


def split_parameter() -> Any:
    return parameter([], "KEY", "Rows for each project, site or other value.", max_length=1)


def split_by(asked: Asked, names: Sequence[str], answer: Callable[[Asked], Report]) -> Report:
    """Answer once for each value of a dimension, if one is named, for a report whose rows are not made of jobs."""
    if not names:
        return answer(asked)
    name = names[0]
    dimension = asked.dimension(name)
    amounts = core_seconds_by(asked.ledger, asked.selection, dimension, has_open_runs=True)
    values = nlargest(_MOST_SPLITS, amounts, key=amounts.__getitem__)
    whole = answer(asked)
    selections = (
        structs.replace(asked.selection, where=(*asked.selection.where, (dimension, value or ""))) for value in values
    )
    parts = [answer(structs.replace(asked, selection=selection)) for selection in selections]
    for place, section in enumerate(whole.sections):
        rows = [
            {name: value} | row for value, part in zip(values, parts, strict=True) for row in part.sections[place].rows
        ]
        whole.sections[place] = section.by([name]).of(rows)
    whole.notes += [note for part in parts for note in part.notes if note not in whole.notes][:1]
    if len(amounts) > len(values):
        whole.notes.append(
            Caveat(CaveatKind.LEFT_OUT, f"all but the {_MOST_SPLITS} largest of {len(amounts):,} values of {name}.")
        )
    return whole


def question_class(name: str) -> type[Question]:
    """Import one report. A command needs no other, and to import all would slow its start."""
    module = import_module(f"{questions.__name__}.{name}")
    own = (member for member in vars(module).values() if getattr(member, "__module__", "") == module.__name__)
    return next(member for member in own if isinstance(member, type) and issubclass(member, Question))


def with_owner_of_batch(names: Sequence[str]) -> list[str]:
    """Put the owner before the batch, since two owners can give their batches one name."""
    return list(dict.fromkeys(part for name in names for part in (["owner", name] if name == "batch" else [name])))
