"""The stored evidence of each job.

Structs are stored as compact arrays. Each value names its layout: the field names of its structs, in the order in which
they were written. So no stored value depends on today's order.
"""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, inspect, structs

from condormeter.ledger.database import IN_LIST, Ledger, as_list
from condormeter.model.running.jobs import RunningJob
from condormeter.model.runs.evidence import Evidence, Observation, merged, schedd_names

Layout = dict[str, list[str]]
T = TypeVar("T")

encode = msgspec.msgpack.Encoder().encode
_TYPES: dict[type, Any] = {kind: inspect.type_info(kind) for kind in (Evidence, Observation, RunningJob)}
_DECODERS: dict[type, Any] = {kind: msgspec.msgpack.Decoder(kind).decode for kind in _TYPES}


class StoredEvidence(Struct, eq=False):
    id: int
    key: int
    evidence: Evidence


class EvidenceStore:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._layouts = Layouts(ledger)

    def of_jobs(self, keys: Iterable[int], schedds: Iterable[str | None] | None = None) -> list[StoredEvidence]:
        """Return the evidence of these jobs. With `schedds`, the ads of other schedds are left out."""
        if schedds is None:
            return self._select(f"job_key {IN_LIST}", as_list(keys))
        return self._select(
            f"job_key {IN_LIST} AND (+schedd ISNULL OR +schedd {IN_LIST})", as_list(keys), as_list(schedds)
        )

    def between(self, first_key: int, last_key: int) -> list[StoredEvidence]:
        return self._select("job_key BETWEEN ? AND ?", first_key, last_key)

    def by_ids(self, ids: Iterable[int]) -> list[StoredEvidence]:
        return self._select(f"id {IN_LIST}", as_list(ids))

    def after(self, last_id: int, limit: int) -> list[StoredEvidence]:
        return self._select("id > ? ORDER BY id LIMIT ?", last_id, limit)

    def whole(self, stored: StoredEvidence) -> Evidence:
        """Return the evidence with the early ads that were set aside."""
        if stored.evidence.earlier is None:
            return stored.evidence
        parts = self.ledger.rows("SELECT layout, body FROM early_evidence WHERE evidence_id = ?", stored.id)
        early = [ad for part in parts for ad in self._layouts.decode(Evidence, *part).observations]
        return structs.replace(stored.evidence, observations=early + stored.evidence.observations, earlier=None)

    def save(self, entries: Iterable[StoredEvidence]) -> None:
        layout_id = self._layouts.present_id
        self.ledger.insert(
            "REPLACE INTO evidence (id, job_key, schedd, layout, body) VALUES {}",
            [
                (
                    stored.id,
                    stored.key,
                    _sole_schedd(stored.evidence.observations),
                    layout_id,
                    encode(stored.evidence),
                )
                for stored in entries
            ],
        )

    def add_early_ads(self, evidence_id: int, ads: list[Observation]) -> None:
        row = evidence_id, self._layouts.present_id, encode(Evidence(ads))
        self.ledger.sql.execute("INSERT INTO early_evidence (evidence_id, layout, body) VALUES (?, ?, ?)", row)

    def delete_early_ads(self, ids: list[int]) -> None:
        self.ledger.sql.execute(f"DELETE FROM early_evidence WHERE evidence_id {IN_LIST}", (as_list(ids),))

    def delete(self, ids: list[int]) -> None:
        self.delete_early_ads(ids)
        self.ledger.sql.execute(f"DELETE FROM evidence WHERE id {IN_LIST}", (as_list(ids),))

    def _select(self, condition: str, *parameters: object) -> list[StoredEvidence]:
        found = []
        query = f"SELECT id, job_key, layout, body FROM evidence WHERE {condition}"
        for id_, key, layout_id, body in self.ledger.rows(query, *parameters):
            evidence = self._layouts.decode(Evidence, layout_id, body)
            if layout_id != self._layouts.present_id:
                # Format 1 could hold two readings of one ad.
                evidence.observations, evidence.logs = merged(evidence.observations), merged(evidence.logs)
            found.append(StoredEvidence(id_, key, evidence))
        return found


def _sole_schedd(ads: list[Observation]) -> str | None:
    """Return the name to file a job under. With several it is None, where every look-up finds it."""
    names = schedd_names(ads)
    return names.pop() if len(names) == 1 else None


def _inner_types(info: Any) -> Iterable[Any]:
    if isinstance(info, inspect.StructType):
        return (field.type for field in info.fields)
    return getattr(info, "types", None) or [getattr(info, name) for name in _INNER if hasattr(info, name)]


_INNER = ("type", "item_type", "value_type")


def _arrays(info: Any) -> Iterator[inspect.StructType]:
    if isinstance(info, inspect.StructType) and info.array_like:
        yield info
    for inner in _inner_types(info):
        yield from _arrays(inner)


PRESENT_LAYOUT = msgspec.json.encode(
    {array.cls.__name__: array.cls.__struct_fields__ for info in _TYPES.values() for array in _arrays(info)},
    order="sorted",
).decode()


def has_present_layout(ledger: Ledger) -> bool:
    return bool(ledger.value("SELECT 1 FROM layouts WHERE names = ?", PRESENT_LAYOUT))


def add_present_layout(ledger: Ledger) -> None:
    if not has_present_layout(ledger):
        with ledger.transaction() as sql:
            sql.execute("INSERT OR IGNORE INTO layouts (names) VALUES (?)", (PRESENT_LAYOUT,))


class Layouts:
    def __init__(self, ledger: Ledger) -> None:
        stored = dict(ledger.rows("SELECT names, id FROM layouts"))
        self.present_id: int = stored.pop(PRESENT_LAYOUT)
        self._older = {id_: msgspec.json.decode(names, type=Layout) for names, id_ in stored.items()}

    def decode(self, kind: type[T], layout_id: int, body: bytes) -> T:
        if layout_id == self.present_id:
            return _DECODERS[kind](body)  # type: ignore[no-any-return]
        return msgspec.convert(_rearranged(msgspec.msgpack.decode(body), _TYPES[kind], self._older[layout_id]), kind)


def _rearranged(value: Any, info: Any, layout: Layout) -> Any:
    if not isinstance(value, list | dict):
        return value
    if isinstance(info, inspect.StructType):
        if not info.array_like:
            return value
        named = dict(zip(layout[info.cls.__name__], value, strict=False))
        return [
            _rearranged(named[field.name], field.type, layout) if field.name in named else _default(field)
            for field in info.fields
        ]
    inner = next(
        (inner_type for inner_type in _inner_types(info) if not isinstance(inner_type, inspect.NoneType)), None
    )
    if isinstance(info, inspect.CollectionType):
        return [_rearranged(part, inner, layout) for part in value]
    if isinstance(info, inspect.DictType) and isinstance(value, dict):
        return {key: _rearranged(part, inner, layout) for key, part in value.items()}
    return _rearranged(value, inner, layout)


def _default(field: inspect.Field) -> Any:
    return field.default_factory() if callable(field.default_factory) else field.default


def running_ads(ledger: Ledger, keys: tuple[int, int] | None = None) -> Iterator[Observation]:
    """Yield the ads of all running jobs, or of those between two keys, dated at their latest poll."""
    query, layouts = "SELECT layout, ad, queue_time FROM schedds CROSS JOIN running ON name = schedd", Layouts(ledger)
    rows = ledger.sql.execute(f"{query} WHERE job_key BETWEEN ? AND ?", keys) if keys else ledger.sql.execute(query)
    for layout_id, body, queue_time in rows:
        yield layouts.decode(Observation, layout_id, body).confirmed_at(queue_time)
