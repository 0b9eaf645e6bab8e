"""Messages for APEL, the grid's accounting. A job falls wholly into the UTC month of its end."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import islice
from math import ceil
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from condormeter.errors import CondormeterError
from condormeter.ledger.database import Ledger
from condormeter.ledger.filters import Filter, dimension_name
from condormeter.ledger.queries import PRUNED_UNTIL
from condormeter.ledger.scans import JobTotals, jobs_with_totals
from condormeter.model.accounts import lineage
from condormeter.model.facts import Job
from condormeter.model.periods import Level
from condormeter.model.units import KIB
from condormeter.outputs.drafts import drafts_in, publish
from condormeter.settings.sections import Settings
from condormeter.settings.types import matches_any
from condormeter.text import iso_time, printable

_RECORDS_IN_A_MESSAGE, _MAX_VALUE_CHARACTERS = 1000, 255
_JOB_HEADER, _SYNC_HEADER = "APEL-individual-job-message: v0.3", "APEL-sync-message: v0.1"
_NORMALISED_HEADERS = {
    "hepspec": "APEL-summary-job-message: v0.3",
    "hepscore23": "APEL-normalised-summary-message: v0.4",
}
Record = dict[str, Any]


class ApelExport:
    def __init__(self, site: str, month: str, settings: Settings) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,99}", site, re.ASCII):
            raise CondormeterError(
                f"--site {site}: a site's name has only letters, digits, dots, hyphens and underscores"
            )
        try:
            self.month = datetime.strptime(month.strip().replace("/", "-"), "%Y-%m").replace(tzinfo=UTC)
        except ValueError:
            raise CondormeterError(f"--month {month}: write it as YYYY-MM, as in 2026-11") from None
        if not 0 <= self.month.timestamp() <= time.time():
            raise CondormeterError(f"--month {month}: APEL takes no month that has not begun, or that is before 1970")
        for name in filter(None, (settings.apel.user_field, settings.apel.fqan_field)):
            if name not in settings.attributes.all_text_fields:
                raise CondormeterError(f"[apel] names the field {name}, which is not among attributes.text_fields")
        self.site, self.settings = site, settings.apel
        self.period = int(self.month.timestamp()), Level.MONTH.ceiling(int(self.month.timestamp()) + 1)
        self.counts, self._jobs_by_submit_host = Counter[str](), Counter[str | None]()

    def write(self, ledger: Ledger, filter_: Filter, kind: str, directory: Path, warn: Callable[[str], None]) -> int:
        """Replace the month's earlier messages of this kind and filter. Return how many there are."""
        if (pruned_time := PRUNED_UNTIL.get(ledger)) >= self.period[0]:
            raise CondormeterError(
                f"the ledger has pruned jobs that ended by {iso_time(pruned_time)}, so an export of {self.month:%Y-%m} "
                "would replace APEL's totals with smaller ones. Export it from a backup, or --from history files"
            )
        chosen = "".join(f"{dimension_name(name)}={quote(value, safe='')}_" for name, value in filter_.names)
        jobs, stem = self._jobs(ledger, filter_, warn), f"{self.site}_{self.month:%Y-%m}_{kind}_{chosen}"
        has_own_keys = not filter_.where and not (filter_.group and not (self.settings.vos or self.settings.fqan_field))
        if kind == "summary" and (not has_own_keys or (filter_.schedd and self.settings.submit_host)):
            warn("Nothing in these summaries names what they were chosen by, so in APEL those of another replace them.")
        by_header: dict[str, Iterator[Record]]
        if kind == "job":
            by_header = {_JOB_HEADER: (record for record, _ in jobs)}
        else:
            by_header = {_NORMALISED_HEADERS[self.settings.benchmark_type]: self._summaries(jobs)}
        if filter_.group or filter_.where or (filter_.schedd and self.settings.submit_host):
            warn("No sync message is written, as its count would replace that of all the submit host's jobs.")
        else:
            by_header[_SYNC_HEADER] = self._sync_records()
        with drafts_in(directory) as folder:
            names: list[str] = []
            for header, records in by_header.items():
                while batch := list(islice(records, _RECORDS_IN_A_MESSAGE)):
                    names.append(f"{stem}{len(names) + 1:05}.txt")
                    (folder / names[-1]).write_text(f"{header}\n{''.join(map(_spell, batch))}", encoding="ascii")
            for name in names:
                publish(folder / name, directory / name)
            for path in directory.glob(f"{stem}[0-9]*.txt"):
                if names and path.name not in names:
                    path.unlink()
        return len(names)

    def _jobs(self, ledger: Ledger, filter_: Filter, warn: Callable[[str], None]) -> Iterator[tuple[Record, float]]:
        """Yield each job's record with its normalised CPU time."""
        for job, totals in jobs_with_totals(ledger, filter_, self.settings.default_benchmark):
            if (
                not job.runs
                or job.universe == "scheduler"
                or (not job.executing_seconds and job.cpu_seconds == job.wall_seconds == 0)
            ):
                self.counts["unrun"] += 1
                continue
            record = self._record(job, totals)
            required = {
                "wall time": None if totals.runs_without_wall else job.wall_seconds,
                "CPU time": job.cpu_seconds,
                "start time": totals.start_time,
                "number of cores": record["Processors"],
                # APEL reads a record without one, and then refuses the whole message as it stores it.
                "benchmark (see apel.default_benchmark)": record.get("ServiceLevel"),
            }
            if lacking := [name for name, value in required.items() if value is None]:
                self.counts["left out"] += 1
                name = f"{job.job_id} on {job.schedd}" if job.schedd else job.job_id
                warn(f"Job {name} is left out: its {lacking[0]} is unknown.")
                continue
            self.counts.update(jobs=1, short_of_cpu=bool(totals.runs_without_cpu))
            self._jobs_by_submit_host[record["SubmitHost"]] += 1
            yield record, totals.benchmark_cpu_seconds

    def _record(self, job: Job, totals: JobTotals) -> Record:
        settings, fields = self.settings, msgspec.json.decode(job.fields or "{}")
        vo = next(
            (vo for name in lineage(job.group) for pattern, vo in settings.vos.items() if matches_any(name, [pattern])),
            None,
        )
        fqan, cores = fields.get(settings.fqan_field), job.cores and ceil(job.cores)
        record: Record = {
            "Site": self.site,
            "SubmitHost": settings.submit_host or job.schedd,
            "MachineName": job.schedd,
            "LocalJobId": "#".join(str(part) for part in (job.schedd, job.job_id, job.submit_time) if part),
            "LocalUserId": job.owner,
            "GlobalUserName": fields.get(settings.user_field),
            **({"FQAN": fqan} if fqan else {"VO": vo}),
            "WallDuration": round(job.wall_seconds or 0),
            "CpuDuration": round(job.cpu_seconds or 0),
            "Processors": cores,
            "NodeCount": 0 if job.universe == "parallel" else 1,  # To APEL, 0 means unknown.
            "StartTime": min(totals.start_time or 0, job.end_time),
            "EndTime": job.end_time,
            "InfrastructureDescription": "APEL-condormeter-HTCondor",
            "InfrastructureType": settings.infrastructure,
            "MemoryReal": job.memory_bytes and job.memory_bytes // KIB,
            "MemoryVirtual": job.virtual_memory_bytes and job.virtual_memory_bytes // KIB,
        }
        if cores and job.wall_seconds and not totals.runs_without_benchmark:
            # APEL has one score for a job. This mean, times wall time and cores, is right for all its runs.
            level = totals.benchmark_core_seconds / (job.wall_seconds * cores)
            record |= {"ServiceLevelType": settings.benchmark_type, "ServiceLevel": round(level, 6)}
        elif job.wall_seconds == 0:  # With no time, any score gives the same sums.
            record |= {"ServiceLevelType": settings.benchmark_type, "ServiceLevel": settings.default_benchmark or 1}
        return record

    def _summaries(self, jobs: Iterable[tuple[Record, float]]) -> Iterator[Record]:
        """Yield normalised summaries. Their key has no score, so each replaces the last even if that changes."""
        benchmark, totals = self.settings.benchmark_type, dict[tuple[str, ...], Record]()
        for job, normalised_cpu_seconds in jobs:
            names = self._month_of_site | {"Infrastructure": job["InfrastructureType"]}
            names |= {key: job.get(key) for key in ("GlobalUserName", "VO", "SubmitHost", "NodeCount", "Processors")}
            names |= _split(job.get("FQAN"))
            amounts = {"WallDuration": job["WallDuration"], "CpuDuration": job["CpuDuration"], "NumberOfJobs": 1}
            amounts["NormalisedWallDuration"] = job["WallDuration"] * job["ServiceLevel"]
            amounts["NormalisedCpuDuration"] = normalised_cpu_seconds
            # APEL's database ignores case, so two spellings of one name would replace each other.
            key = tuple(str(name).lower() for name in names.values())
            total = totals.setdefault(key, names | {"EarliestEndTime": job["EndTime"]})
            total |= {name: total.get(name, 0) + amount for name, amount in amounts.items()}
            total["LatestEndTime"] = job["EndTime"]
        for total in totals.values():
            for name in ("NormalisedWallDuration", "NormalisedCpuDuration"):
                total[name] = round(total[name]) if benchmark == "hepspec" else f"{{{benchmark}: {round(total[name])}}}"
            yield total

    def _sync_records(self) -> Iterator[Record]:
        """Yield the counts that APEL holds against what it has received. Call it after the jobs are read."""
        for submit_host, jobs in self._jobs_by_submit_host.items():
            yield self._month_of_site | {"SubmitHost": submit_host, "NumberOfJobs": jobs}

    @property
    def _month_of_site(self) -> Record:
        return {"Site": self.site, "Month": self.month.month, "Year": self.month.year}


def _split(fqan: str | None) -> Record:
    """Split an FQAN such as /atlas/de/Role=production/Capability=NULL into a summary's three parts."""
    if not fqan or not fqan.startswith("/"):
        return {"VO": fqan} if fqan else {}
    parts = fqan.split(";")[0].split("/")[1:]
    groups = [part for part in parts if not part.lower().startswith(("role=", "capability="))]
    role = next((part for part in parts if part.lower().startswith("role=")), None)
    return {"VO": groups[0] if groups else None, "VOGroup": "/" + "/".join(groups), "VORole": role}


def _spell(record: Record) -> str:
    def inert(value: object) -> str:
        # APEL cuts a message at every %%, also within a line.
        text = printable(str(value)).encode("ascii", "backslashreplace").decode()
        return text.replace("%%", "%25%25")[:_MAX_VALUE_CHARACTERS]

    return "".join(f"{key}: {inert(value)}\n" for key, value in record.items() if value is not None) + "%%\n"
