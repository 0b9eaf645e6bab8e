"""`report running`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache

from msgspec import structs

from condormeter.ledger.running import running_now
from condormeter.ledger.schedds import schedds_with_running_jobs
from condormeter.model.facts import site_values
from condormeter.model.running.jobs import EXECUTION_BEGINS, Snapshot, snapshot
from condormeter.reports.columns import headings
from condormeter.reports.coverage import coverage_notes, stale_notes
from condormeter.reports.listings import Listing, record_columns
from condormeter.reports.present import present_sums, running_words
from condormeter.reports.question import Asked
from condormeter.reports.report import BarChart, Chart, Report, Row, Section
from condormeter.text import Words

_HEADINGS = headings("""job_id: Job, owner, batch, host, state, cores, wall_seconds: Wall, cpu_efficiency: Effic.,
        recent_cpu_efficiency: Recent, gpu_efficiency: GPU use, sample_age_seconds: Sample age,
        memory_bytes: Memory, requested_memory_bytes: Asked""")


class Running(Listing):
    """Jobs that run now, with their current run's efficiency."""

    tab = 20, "Running"
    example = "--pool cm.example.org --owner alice"
    sections = (Section("running", record_columns(Snapshot), _HEADINGS),)
    asks_pool_for, has_period, when_empty = "running", False, "No job is running."

    def answer(self, asked: Asked) -> Report:
        section = self.listing(asked, self.sections[0], Snapshot, lambda _: _rows(asked))
        sums, notes = cache(lambda: present_sums(asked)), stale_notes(schedds_with_running_jobs(asked.ledger))
        return Report("Running jobs", [section], [], notes, lambda: _charts(sums()), lambda: running_words(sums()))

    def notes(self, asked: Asked) -> list[Words]:
        return coverage_notes(asked.ledger, asked.selection, knows_finished_jobs=not asked.is_one_reading)


def _charts(sums: Counter[str]) -> list[Chart]:
    busy, measured = min(sums["used_cores"], sums["measured_cores"]), sums["measured_cores"]
    parts = {"busy": busy, "idle": measured - busy, "no sample yet": sums["running_cores"] - measured}
    series: dict[str, Sequence[float]] = {name: [cores] for name, cores in parts.items()}
    return [BarChart("Their cores", "cores", ["now"], series)] if sums["running_cores"] else []


def _rows(asked: Asked) -> Iterator[Row]:
    selection, policy, unknown = (
        asked.selection,
        asked.settings.reconciling,
        dict.fromkeys(asked.settings.attributes.types),
    )
    for sighting in running_now(asked.ledger, policy):
        job, origin = sighting.job, {"pool": sighting.pool, "schedd": sighting.schedd}
        if (
            job.start_time < selection.until_time
            and sighting.time >= selection.since_time
            and selection.admits(job, **origin)
        ):
            row = (
                origin
                | {"owner": job.owner, "group": job.group}
                | structs.asdict(snapshot(job, sighting.time, policy.energy))
            )
            if asked.is_one_reading and job.previous_sample == EXECUTION_BEGINS:
                row["recent_cpu_efficiency"] = None
            yield (
                row
                | {"start_time": job.start_time, "poll_time": sighting.time}
                | unknown
                | site_values(job.tags, job.fields)
            )
