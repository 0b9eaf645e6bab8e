"""Group HTCondor's many reasons for ending a run into a few causes."""

import re
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple
from zlib import crc32

from condormeter.model.facts import Cause, Job, Outcome, Run, Status


class Reason(NamedTuple):
    text: str | None = None
    code: int | None = None
    subcode: int | None = None

    def give_to(self, record: Run | Job) -> None:
        record.reason, record.reason_code, record.reason_subcode = self


class Party(StrEnum):
    """Who can do something about a cause."""

    OWNER = "owner"
    SITE = "site"
    NOBODY = "nobody"


VACATED_BY_SCHEDD = 1022
"""The code of a preemption by the schedd, and of an owner's condor_vacate_job too."""
RECONNECT_FAILED = 1008
_ACCOUNT_CODES = (23, 49)
"""The access point cannot switch to the owner's account or group."""
_CODES = {
    Cause.USER_HOLD: (1,),
    Cause.JOB_POLICY: (3, 5),
    Cause.CANNOT_START: (4, 6, 7, 8, 9, 10, 14, 22, 25, 35, 45, *_ACCOUNT_CODES),
    Cause.MISSED_START_TIME: (20,),
    Cause.CHECKPOINT_FAILED: (36,),
    Cause.OUTPUT_TRANSFER: (12, 33),
    Cause.INPUT_TRANSFER: (13, 32),
    Cause.SUBMITTED_ON_HOLD: (15, 16),
    Cause.SITE_POLICY: (21, 26, 27),
    Cause.OUT_OF_MEMORY: (34,),
    Cause.TIME_LIMIT: (46, 47),
    # An owner's own command can make the access point give up a claim: 1009 and 1017.
    # 1005 means that no reason was given, which is how HTCondor 23 sometimes records a condor_vacate_job.
    Cause.VACATED: (1000, 1004, 1005, 1009, 1017, 1025),
    Cause.PREEMPTED: (1001, 1010, 1011, 1013, 1014, 1015, 1016, 1018, 1019, 1037, VACATED_BY_SCHEDD),
    Cause.NODE_FAULT: (17, 19, 24, 48, 1002, 1003, 1007, 1012, 1020, 1021, 1024),
    Cause.LOST_CONTACT: (RECONNECT_FAILED,),
    Cause.CLAIM_REFUSED: (1006, *range(1026, 1037)),
    Cause.REMOVED: (1023,),
}
_CAUSE_OF_CODE = {code: cause for cause, codes in _CODES.items() for code in codes}
_RESOURCE_CODES, _RESOURCE_SUBCODES = (21, 34), {102: Cause.OUT_OF_MEMORY, 104: Cause.OUT_OF_DISK}
_CAUSE_OF_OUTCOME = {Outcome.EVICTED: Cause.PREEMPTED, Outcome.LOST: Cause.LOST_CONTACT, Outcome.REMOVED: Cause.REMOVED}
_PARTIES = {
    **dict.fromkeys((Cause.PREEMPTED, Cause.NODE_FAULT, Cause.LOST_CONTACT, Cause.BAD_HOST), Party.SITE),
    Cause.OUTGREW_SIZE: Party.SITE,
    **dict.fromkeys((Cause.CLAIM_REFUSED, Cause.REMOVED, Cause.VACATED), Party.NOBODY),
}
_OWNERS_ERRNOS = (2, 13, 20, 21, 122)
"""No such file, no permission, not a directory, is a directory, over quota."""
_SITES_ERRORS = (5, 28, 30, 101, 104, 110, 111, 113, 116, *range(-1004, -1000))
"""Errnos of broken or full storage and of the network, and HTCondor's own for a broken plug-in."""

# A site's policy has codes of its own choice, so only its words tell what it is about.
_LIMITS = {
    Cause.OUT_OF_MEMORY: re.compile(r"(?i)memory|residentset|\brss\b|\boom\b|\bram\b"),
    Cause.OUT_OF_DISK: re.compile(r"(?i)disk|scratch"),
    Cause.TIME_LIMIT: re.compile(r"(?i)(wall|run|execution).?(clock.?)?time|time.?limit|duration|too long"),
}
_EXCEEDED = re.compile(
    r"(?i)exceed|\bover\b|limit|too (much|long|high)|(more|greater|higher) than|out of|due to|\boom\b|>"
)
_SUBJECT_ELSEWHERE = re.compile(r"(?i)gpu|too (low|little)|less than|idle|efficien|\bfull\b")
_LOST_CONTACT = re.compile(r"(?i)disconnected|reconnect|JobLeaseDuration")
_OWNERS_WORDS = re.compile(r"(?i)no such file|not found|quota|forbidden|\b40[134]\b")
_SOURCE_OF_ERROR = re.compile(r"^Error from \S+ ")
_WORDED = {
    Cause.INPUT_TRANSFER: re.compile(r"(?i)transfer input files failure|SHADOW at \S+ failed to send"),
    Cause.OUTPUT_TRANSFER: re.compile(r"(?i)transfer output files failure|STARTER at \S+ failed to send"),
}
_PARTICULARS = re.compile(r"\S*[\d/@]\S*")


def classify(record: Run | Job) -> None:
    """Set `cause` and `reason_pattern` from the record's other facts."""
    record.cause = _cause_of_run(record) if isinstance(record, Run) else _cause_of_job(record)
    if record.cause is not None:
        exit_status = record.exit_signal if record.exit_code is None else record.exit_code
        record.reason_pattern = _pattern(record.reason, record.reason_subcode, exit_status)


def responsible_party(record: Run | Job) -> Party | None:
    if record.cause in (Cause.INPUT_TRANSFER, Cause.OUTPUT_TRANSFER) and record.reason_code not in (32, 33):
        if record.reason_subcode in _OWNERS_ERRNOS or _OWNERS_WORDS.search(record.reason or ""):
            return Party.OWNER
        # A plug-in's status, unlike an errno, can mean anything.
        return Party.SITE if record.reason_subcode in _SITES_ERRORS else None
    if record.reason_code == VACATED_BY_SCHEDD:
        return None
    if record.reason_code in _ACCOUNT_CODES:
        return Party.SITE
    if record.cause == Cause.SITE_POLICY:
        # Code 27 is a policy that could not be evaluated. Any other policy may be about the job or about the site.
        return Party.SITE if record.reason_code == 27 else None
    return None if record.cause in (None, Cause.UNKNOWN) else _PARTIES.get(Cause(record.cause or ""), Party.OWNER)


def typical_message(record: Run | Job) -> str | None:
    if record.cause == Cause.EXIT_CODE:
        return f"Exit code {record.exit_code}"
    if record.cause == Cause.SIGNAL:
        return f"Killed by signal {record.exit_signal}"
    return record.reason


def _cause_of_run(run: Run) -> Cause | None:
    if run.outcome in (Outcome.COMPLETED, Outcome.RUNNING):
        return None
    if run.outcome == Outcome.FAILED:
        return _cause_of_exit(run)
    if run.attempts > 1:  # A reason is that of only one of them.
        return Cause.UNKNOWN
    return _cause_of_reason(run) or _CAUSE_OF_OUTCOME.get(run.outcome, Cause.UNKNOWN)


def _cause_of_job(job: Job) -> Cause | None:
    if job.status == Status.COMPLETED:
        return _cause_of_exit(job) if job.exit_code or job.exit_signal is not None else None
    if job.status not in (Status.HELD, Status.REMOVED):
        return None
    return _cause_of_reason(job) or (Cause.REMOVED if job.status == Status.REMOVED else Cause.UNKNOWN)


def _cause_of_exit(record: Run | Job) -> Cause:
    return Cause.EXIT_CODE if record.exit_signal is None else Cause.SIGNAL


def _cause_of_reason(record: Run | Job) -> Cause | None:
    code, text = record.reason_code, _SOURCE_OF_ERROR.sub("", record.reason or "")
    if code in _RESOURCE_CODES and record.reason_subcode in _RESOURCE_SUBCODES:
        return _RESOURCE_SUBCODES[record.reason_subcode]
    cause = _CAUSE_OF_CODE.get(code or 0)
    # The words of a hold or a removal can be the owner's own.
    is_worded_by_htcondor = isinstance(record, Run) and record.outcome not in (Outcome.HELD, Outcome.REMOVED)
    if cause is None and is_worded_by_htcondor and _LOST_CONTACT.search(text):
        return Cause.LOST_CONTACT
    # Older releases give code 12 or 13 by which side failed, and not by the direction.
    worded = (cause for cause, words in _WORDED.items() if words.search(text))
    if (cause is None or code in (12, 13)) and (direction := next(worded, None)):
        return direction
    if cause not in (None, Cause.JOB_POLICY, Cause.SITE_POLICY, Cause.OUT_OF_MEMORY, Cause.REMOVED):
        return cause
    if _SUBJECT_ELSEWHERE.search(text):
        return cause
    limits = [cause for cause, words in _LIMITS.items() if words.search(text)]
    # HTCondor's default text is the policy's whole expression, which may test several things.
    if len(limits) == 1 and "||" not in text and _EXCEEDED.search(text):
        return limits[0]
    is_over = (record.memory_bytes or 0) > (record.allocated_memory_bytes or record.memory_bytes or 0)
    return Cause.OUT_OF_MEMORY if Cause.OUT_OF_MEMORY in limits and is_over else cause


@lru_cache(maxsize=4096)
def _pattern(text: str | None, subcode: int | None, exit_status: int | None) -> int:
    """Return a number that is the same for messages that differ only in numbers, paths and hosts."""
    return crc32(f"{_PARTICULARS.sub('', text or '')} {subcode} {exit_status}".encode(errors="replace"))
