"""A colour for each name, which it has in every chart."""

from condormeter.ledger.database import Ledger
from condormeter.ledger.filters import Filter
from condormeter.ledger.names import find_names
from condormeter.model.accounts import lineage


def colours(ledger: Ledger, dimension: str) -> dict[str, int]:
    """Number all names on record. Hosts and batches are too many to list, so their colours go by their letters."""
    names = [] if dimension in ("host", "batch") else [found.name for found in find_names(ledger, Filter(), dimension)]
    if dimension == "group":
        names = [parent for name in names for parent in lineage(name) if parent]
    return {
        name: place for place, name in enumerate(sorted({*names, "none"}, key=lambda name: (name.count("."), name)))
    }
