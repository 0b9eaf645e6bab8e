"""Prometheus's text format. Its client library takes over a second for the series of a large pool."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from condormeter.model.declaration import Metric
from condormeter.model.measurements import stored_tag

PREFIX = "condormeter_"
Values = Sequence[float | None]


@lru_cache(maxsize=20_000)
def _quoted(value: str | None) -> str:
    return '"' + stored_tag(value).replace('"', '\\"') + '"'  # A tag has no backslash or line end.


class Exposition:
    def __init__(self) -> None:
        self._lines: dict[str, list[str]] = {}

    def add(
        self, metrics: Sequence[Metric], labels: Sequence[str], rows: Mapping[tuple[str | None, ...], Values]
    ) -> None:
        """Add series. Each row has a value for each label, and one for each metric. None is left out."""
        names = [[f"{label}={_quoted(value)}" for label, value in zip(labels, key, strict=True)] for key in rows]
        plain, opened = [",".join(own) for own in names], ["".join(f"{name}," for name in own) for own in names]
        columns: Iterable[Values] = zip(*rows.values(), strict=True) if rows else [()] * len(metrics)
        for metric, values in zip(metrics, columns, strict=True):
            name, kind = PREFIX + metric.name, "counter" if metric.name.endswith("_total") else "gauge"
            lines = self._lines.setdefault(name, [f"# HELP {name} {metric.meaning}\n# TYPE {name} {kind}\n"])
            last = f'{metric.label}="{metric.value}"' if metric.label else ""
            start, end = (f"{name}{{", f"{last}}} ") if labels or last else (name, " ")
            lines += [
                f"{start}{own}{end}{value}\n"
                for own, value in zip(opened if last else plain, values, strict=True)
                if value is not None
            ]

    def encode(self) -> bytes:
        return "".join(map("".join, self._lines.values())).encode(errors="replace")
