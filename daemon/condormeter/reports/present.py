"""The sums of the jobs that are in the queues now."""

from collections import Counter

from msgspec import structs

from condormeter.ledger.running import present_totals
from condormeter.reports.question import Asked
from condormeter.text import counted


def present_sums(asked: Asked) -> Counter[str]:
    sums = Counter[str]()
    for totals in present_totals(asked.ledger, asked.selection):
        sums.update(structs.asdict(totals))
    sums["waiting_cores"] = sums["idle_cores"] + sums["unmaterialized_cores"]
    sums["measured_cores"] = sums["recent_measured_cores"] + sums["once_read_cores"]
    sums["used_cores"] = sums["recent_used_cores"] + sums["once_read_used_cores"]
    return sums


def running_words(sums: Counter[str]) -> str:
    if not sums["running_jobs"]:
        return ""
    cores = f", on {counted(sums['running_cores'], 'core')}" if sums["running_cores"] else ""
    share = sums["measured_cores"] and sums["used_cores"] / sums["measured_cores"]
    busy = f" The cores with a sample are {share:.0%} busy." if sums["measured_cores"] else ""
    return f"Running: {counted(sums['running_jobs'], 'job')}{cores}.{busy}"
