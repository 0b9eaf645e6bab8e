"""`report jobs`."""

from collections.abc import Iterable
from typing import Annotated

from condormeter.ledger.filters import Page
from condormeter.ledger.queries import find_jobs, has_unfinished_jobs
from condormeter.model.facts import Cause, Job, Outcome
from condormeter.reports.columns import headings
from condormeter.reports.endings import with_endings
from condormeter.reports.listings import Listing, record_columns, record_rows
from condormeter.reports.question import Asked, parameter
from condormeter.reports.report import Report, Row, Section
from condormeter.settings.types import CaseBlind
from condormeter.text import Hint

_HEADINGS = headings("""end_time: End, job_id: Job, owner, group, batch, runs, cpu_seconds: CPU,
    wall_seconds: Wall, cores,
        cpu_efficiency: Effic., memory_bytes: Resident, virtual_memory_bytes: Virtual, outcome, exit_code: Exit,
        exit_signal: Signal""")


class Jobs(Listing):
    """One accounting line for each job that has ended."""

    tab = 30, "Jobs"
    example = "--from /var/lib/condor/spool/history"
    sections = (Section("jobs", record_columns(Job), _HEADINGS),)
    asks_pool_for = "history"
    outcome: Annotated[Outcome | None, CaseBlind] = parameter(None, "NAME", "Only completed, failed, removed or held.")
    cause: Annotated[Cause | None, CaseBlind] = parameter(None, "NAME", "Only with this cause of `report failures`.")
    unfinished: bool = parameter(False, "", "Also jobs on record that have not ended.")

    def answer(self, asked: Asked) -> Report:
        def find(page: Page) -> Iterable[Row]:
            jobs = find_jobs(asked.ledger, asked.selection, page, self.outcome, self.cause, unfinished=self.unfinished)
            return record_rows(Job, jobs, asked.settings.attributes)

        report = with_endings(asked, self.listing(asked, self.sections[0], Job, find), "jobs")
        if not (self.unfinished or self.outcome) and has_unfinished_jobs(asked.ledger, asked.selection):
            report.notes.append(["Jobs that have not ended are left out.", Hint("See --unfinished.")])
        return report
