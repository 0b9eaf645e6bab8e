"""Each batch's sizes, for `report sizes` and for the policy."""

import time
from typing import NamedTuple

from condormeter.ledger.database import Ledger
from condormeter.ledger.filters import Filter
from condormeter.ledger.sizing import MOST_READ_RUNS, past_runs
from condormeter.model.sizing.batches import PastRun, SizedBatch, Sizes, by_batch, learn
from condormeter.model.units import SECONDS_PER_DAY
from condormeter.reports.diagnoses import context_of
from condormeter.reports.report import Caveat, CaveatKind
from condormeter.settings.sections import Settings
from condormeter.text import iso_time


class Learnt(NamedTuple):
    batch: SizedBatch
    runs: list[PastRun]
    sizes: Sizes
    obstacle: str | None
    """Why the policy leaves it out, although it has a size."""

    @property
    def is_in_policy(self) -> bool:
        return bool(self.sizes.memory or self.sizes.disk) and not self.obstacle


def learnt_sizes(ledger: Ledger, filter_: Filter, settings: Settings) -> tuple[list[Learnt], list[Caveat]]:
    runs, scarcity, policy = past_runs(ledger, filter_), context_of(ledger, filter_).scarcity, settings.policy
    since_time, found = min(time.time(), filter_.until_time) - policy.silent_days * SECONDS_PER_DAY, []
    for batch, own in by_batch(runs).items():
        obstacle = None
        if not policy.covers(batch.owner, own[-1].group):
            obstacle = "The settings under [policy] leave this owner or group out."
        elif own[-1].end_time < since_time:
            obstacle = f"It has been silent for over {policy.silent_days:g} days, so the policy leaves it out."
        found.append(Learnt(batch, own, learn(own, scarcity, sizes_disk=policy.sizes_disk), obstacle))
    return found, cut_notes(runs)


def cut_notes(runs: list[PastRun]) -> list[Caveat]:
    text = (
        f"runs that ended before {iso_time(runs[0].end_time) if runs else ''}, "
        f"as the latest {MOST_READ_RUNS:,} are read."
    )
    return [Caveat(CaveatKind.LEFT_OUT, text)] if len(runs) == MOST_READ_RUNS else []
