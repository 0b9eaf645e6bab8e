"""`report runs`."""

from collections.abc import Iterable
from typing import Annotated

from condormeter.ledger.filters import Page
from condormeter.ledger.queries import find_runs
from condormeter.model.facts import OUTCOME_MEANINGS, Cause, Outcome, Run
from condormeter.reports.columns import headings
from condormeter.reports.endings import with_endings
from condormeter.reports.listings import Listing, record_columns, record_rows
from condormeter.reports.question import Asked, parameter
from condormeter.reports.report import Report, Row, Section
from condormeter.settings.types import CaseBlind

_HEADINGS = headings("""job_id: Job, owner, batch, host, start_time: Start, wall_seconds: Wall, cores, cpu_seconds: CPU,
        cpu_efficiency: Effic., gpu_efficiency: GPU use, energy_wh: Energy, outcome, cause, basis""")


class Runs(Listing):
    """Every run that has ended, with its host and outcome."""

    example = "--since yesterday --outcome failed --sort wall_seconds --top 10"
    sections = (Section("runs", record_columns(Run), _HEADINGS),)
    asks_pool_for = "history"
    outcome: Annotated[Outcome | None, CaseBlind] = parameter(None, "NAME", f"Only {', '.join(OUTCOME_MEANINGS)}.")
    cause: Annotated[Cause | None, CaseBlind] = parameter(None, "NAME", "Only with this cause of `report failures`.")

    def answer(self, asked: Asked) -> Report:
        def find(page: Page) -> Iterable[Row]:
            return record_rows(
                Run, find_runs(asked.ledger, asked.selection, page, self.outcome, self.cause), asked.settings.attributes
            )

        return with_endings(asked, self.listing(asked, self.sections[0], Run, find), "runs", self.cause)
