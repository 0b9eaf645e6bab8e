"""What the reports with a row for each run or job have in common."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

from msgspec import structs

from condormeter.ledger.filters import DIMENSIONS, WHOLE, Page, dimension_name
from condormeter.ledger.schedds import pools_by_schedd
from condormeter.model.accounts import at_depth
from condormeter.model.declaration import facts_of
from condormeter.model.facts import SIZING_FACTS, Job, Run, site_values
from condormeter.model.running.jobs import Snapshot
from condormeter.reports.columns import Columns, Unit, columns, declared_columns, headings, site_columns
from condormeter.reports.question import Asked, Keys, Question, parameter
from condormeter.reports.report import Row, Section
from condormeter.settings.sections import AttributeSettings

_SHARED_KEYS = """host batch universe dag dag_node dagman_id job_type end_time wall_seconds suspended_seconds
    wait_seconds held_seconds cpu_seconds cores core_seconds measured_cpu_seconds measured_core_seconds cpu_efficiency
    requested_memory_bytes memory_bytes gpus energy_wh co2_grams exit_code exit_signal"""
_FIRST_KEYS: dict[type, str] = {
    Run: f"""job_id pool schedd owner group outcome {_SHARED_KEYS} start_time system_cpu_seconds overuse gpu_usage
        hs06_per_core hs06_per_watt reason basis attempts""",
    Job: f"""job_id pool schedd owner group status {_SHARED_KEYS} submit_time runs energy_core_seconds
        virtual_memory_bytes energy_coverage""",
    Snapshot: """job_id pool schedd owner group host batch state cores wall_seconds suspended_seconds cpu_seconds
        cpu_efficiency recent_cpu_efficiency user_cpu_efficiency system_cpu_efficiency sample_age_seconds
        idle_core_seconds requested_memory_bytes memory_bytes gpus requested_gpus gpu_usage gpu_memory_bytes
        total_wall_seconds total_cpu_seconds energy_wh start_time poll_time""",
}
_LAST_KEYS = {"doubt", *SIZING_FACTS}
_OWN_UNITS = columns("TIME start_time poll_time RATIO energy_coverage SENTENCE verdict")
SPARE_IN_LISTINGS = """basis virtual_memory_bytes energy_wh cpu_seconds sample_age_seconds group schedd batch
        requested_memory_bytes runs memory_bytes exit_signal gpu_efficiency cause host cores state"""


def record_columns(kind: type, attributes: AttributeSettings | None = None, early_keys: Iterable[str] = ()) -> Columns:
    """Return the first keys, the site's own, the other facts, and the default attributes. So no column of CSV moves.

    `early_keys` take the place of the site's own, which then come last.
    """
    site, own_names = (attributes.types, attributes.own_names) if attributes else ({}, [])
    facts = sorted(Snapshot.__struct_fields__ if kind is Snapshot else facts_of(kind), key=_LAST_KEYS.__contains__)
    keys = [*_FIRST_KEYS[kind].split(), *(early_keys or (name for name in own_names if name in site)), *facts]
    return (
        declared_columns(kind, keys)
        | {key: unit for key, unit in _OWN_UNITS.items() if key in keys}
        | site_columns(site)
        | ({"outcome": Unit.WORD} if kind is Job else {})
    )


def record_rows(kind: type[Run | Job], records: Iterable[Run | Job], attributes: AttributeSettings) -> Iterator[Row]:
    keys = [key for key in record_columns(kind) if key not in attributes.types]
    values = attrgetter(*keys)
    for record in records:
        row = dict(zip(keys, values(record), strict=True)) | site_values(record.tags, record.fields)
        if not record.has_ended:
            row["end_time"] = None
        yield row


class Listing(Question):
    lists_records = True
    by: Keys = parameter([], "KEYS", "Show these attributes, and sort by the first.")

    def listing(self, asked: Asked, section: Section, kind: type, find: Callable[[Page], Iterable[Row]]) -> Section:
        """Fill the section. The ledger sorts by what it stores."""
        section = structs.replace(section, columns=record_columns(kind, asked.settings.attributes))
        built_in = [name for name in DIMENSIONS if name in section.columns]
        names, order = [dimension_name(asked.dimension(name, built_in)) for name in self.by], asked.order
        order = structs.replace(order, key=order.key or next(iter(names), None))
        if kind is not Snapshot and order.key is None and order.limit is not None:
            order = structs.replace(order, key="end_time")  # --top alone gives the latest.
        key, is_descending = order.key or "end_time", order.is_descending(section)
        if kind is not Snapshot and key in kind.__struct_fields__ and key not in asked.settings.attributes.types:  # type: ignore[attr-defined]
            rows = find(Page(key, is_descending, order.limit, order.offset))
        else:
            rows = order.apply(section, find(WHOLE))
        if depth := asked.selection.group_depth:
            rows = (row | {"group": at_depth(row["group"], depth)} for row in rows)
        # The column by which it is sorted must be seen.
        needed = [
            *(["schedd"] if len(pools_by_schedd(asked.ledger)) > 1 else []),
            *names,
            *filter(None, [asked.order.key]),
        ]
        shown = section.shown | headings(",".join(name for name in needed if name not in section.shown))
        spare = " ".join(name for name in SPARE_IN_LISTINGS.split() if name != order.key)
        return section.of(rows, shown=shown, spare=spare, is_ordered=True)
