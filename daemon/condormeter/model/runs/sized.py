"""The runs of a job that the site's policy has started with less than its owner asked for."""

import re
from math import inf

from condormeter.model.facts import SIZING_FACTS, Basis, Cause, Job, Outcome, Run

LIMIT_HOLDS = {21: "StartdHeldJob", 26: "SystemPolicy", 34: "JobOutOfResources"}
"""By code, their names in NumHoldsByReason. After the first such hold, a sized job asks for its owner's request."""
SITE_POLICY_CODE = 26
MEMORY_WORDS = "memory|resident|rss"
NEAR_THE_LIMIT = 0.9
SIZES_MARK = "CondormeterHasSizes"
"""In the ad of a schedd that has the policy."""
OPT_OUT, OWN_RETRIES = "CondormeterResize", ("RetryRequestMemory", "RetryRequestDisk", "JobMaxRetries")
OTHER_LIMITS = "time|duration|too long|idle|cpu|core|gpu"
"""A hold in other words than these, of a job that is over its size, is taken to be for that."""
_MAY_HIDE_A_LIMIT = (Cause.SITE_POLICY, Cause.PREEMPTED, Cause.VACATED, Cause.NODE_FAULT, Cause.UNKNOWN)


def apply_sizes(job: Job, runs: list[Run]) -> None:
    """Give each run the request that it had, and set a lost first try apart. Call it once the runs have causes."""
    first = next((place for place, run in enumerate(runs) if run.reason_code in LIMIT_HOLDS), len(runs))
    if job.sized_memory_bytes and not _has_size(job, runs, has_limit_hold=first < len(runs)):
        job.sized_memory_bytes = job.own_memory_bytes = None
    for place, run in enumerate(runs):
        for name in SIZING_FACTS:
            setattr(run, name, getattr(job, name))
        if job.sized_memory_bytes and job.own_memory_bytes and place <= first:
            is_over = run.outcome != Outcome.NOT_STARTED and (
                (run.memory_bytes or 0) > job.sized_memory_bytes or _has_grown(job, runs, range(place + 1, first))
            )
            _mark_memory(
                run, job.sized_memory_bytes, job.own_memory_bytes, is_over=is_over, is_before_hold=first < len(runs)
            )
        if job.sized_disk_bytes and place <= first < len(runs):
            run.requested_disk_bytes = job.sized_disk_bytes
            run.cause = Cause.OUTGREW_SIZE if run.cause == Cause.OUT_OF_DISK else run.cause


def _has_grown(job: Job, runs: list[Run], later_places: range) -> bool:
    """A poll may have missed a peak. Then the next run's larger slot shows that the policy has seen it."""
    following = next((runs[place] for place in later_places if runs[place].outcome != Outcome.NOT_STARTED), Run())
    # A job that still asks for its size has only taken over another job's slot.
    return following.allocated_memory_bytes == job.own_memory_bytes == job.requested_memory_bytes


def _has_size(job: Job, runs: list[Run], *, has_limit_hold: bool) -> bool:
    """A job that the schedd makes late has its cluster's marks, even if its own request has replaced the policy's."""
    had_less = any((run.allocated_memory_bytes or inf) < (job.own_memory_bytes or 0) for run in runs)
    has_grown = job.requested_memory_bytes == job.own_memory_bytes and (has_limit_hold or had_less)
    return job.requested_memory_bytes == job.sized_memory_bytes or has_grown


def _mark_memory(run: Run, sized_bytes: int, own_bytes: int, *, is_over: bool, is_before_hold: bool) -> None:
    if is_before_hold and run.basis is Basis.DERIVED:  # It has the last run's size.
        run.allocated_memory_bytes = sized_bytes
    # On a slot that was large enough anyway, the owner's request would not have helped.
    had_less = (run.allocated_memory_bytes or 0) < own_bytes or run.reason_code == SITE_POLICY_CODE
    is_over = is_over and not re.search(f"(?i){OTHER_LIMITS}", run.reason or "")
    if had_less or is_before_hold:
        run.requested_memory_bytes = sized_bytes
    if had_less and (run.cause == Cause.OUT_OF_MEMORY or (is_over and run.cause in _MAY_HIDE_A_LIMIT)):
        run.cause = Cause.OUTGREW_SIZE
