"""The part of the policy that starts jobs with a smaller size, and lets those that outgrow it run again."""

import re
from collections.abc import Iterable, Iterator
from math import ceil

from condormeter.model.dags.files import CLUSTER_IN_BATCH
from condormeter.model.runs.sized import (
    LIMIT_HOLDS,
    MEMORY_WORDS,
    NEAR_THE_LIMIT,
    OPT_OUT,
    OTHER_LIMITS,
    OWN_RETRIES,
    SITE_POLICY_CODE,
    SIZES_MARK,
)
from condormeter.model.units import KIB, MIB
from condormeter.outputs.policy.matching import all_of, escaped, is_covered
from condormeter.reports.sizing import Learnt
from condormeter.settings.policy import PolicySettings

_PLAIN_KEY = re.compile(r"\w[\w.+/=-]*", re.ASCII)
_MOST_PATTERNS = 2000
"""A schedd tries them one by one for each new job, whereas it looks a plain key up."""
_EXECUTABLE = 'strcat("x/", replace(".*/", Cmd, "", "s"))'
_DAG = f'strcat("d/", replace("{CLUSTER_IN_BATCH}", JobBatchName, "+"))'
_HAS_DEFAULT_NAME = f'DAGNodeName isnt undefined && regexp("{CLUSTER_IN_BATCH}", JobBatchName)'
_NAME = (
    f"ifThenElse(JobBatchName is undefined, {_EXECUTABLE}, ifThenElse({_HAS_DEFAULT_NAME}, {_DAG}, "
    f'strcat("b/", JobBatchName)))'
)
_REQUEST = 'Owner, "/", int(RequestCpus), "/", int(RequestGPUs ?: 0), "/", RequestMemory'
_HOLDS = "(" + " + ".join(f"(NumHoldsByReason.{name} ?: 0)" for name in LIMIT_HOLDS.values()) + ")"
_MOST_HOLDS = 10
"""A shadow can count one hold several times. This ends a loop with a site's rule that holds idle jobs too."""
_OWN_POLICIES = ("PeriodicHold", "PeriodicRelease", "PeriodicRemove", "PeriodicVacate", "OnExitHold")
_ONE_CHANCE = (
    "DeferralTime",
    "CronMinute",
    "CronHour",
    "CronDayOfMonth",
    "CronMonth",
    "CronDayOfWeek",
    "InteractiveJob",
)
_IS_PLAIN_JOB = all_of(
    "JobUniverse == 5",
    f"{OPT_OUT} isnt false",
    "unparse(RequestMemory) is string(RequestMemory)",
    *(f'member(unparse({name}), {{"", "false"}})' for name in _OWN_POLICIES),
    'member(unparse(OnExitRemove), {"", "true"})',
    # A program that is told its slot's size may fail with a smaller one, and not be held.
    '!regexp("\\x24\\x24", strcat(Args ?: "", Arguments ?: "", Environment ?: ""))',
    *(f"{name} is undefined" for name in (*OWN_RETRIES, "OnEvictChecks", *_ONE_CHANCE)),
)


def _has_outgrown(resource: str, subcode: int, words: str) -> str:
    """A site's own hold has a code of its choice, so its words and the usage must tell."""
    usage, size, own = f"{resource}Usage", f"CondormeterSized{resource}", f"CondormeterOwn{resource}"
    is_sites = f"HoldReasonCode == {SITE_POLICY_CODE}"
    signs = (
        f"!({is_sites}) && HoldReasonSubCode is {subcode}",
        f'regexp("{words}", HoldReason, "i") && (!({is_sites}) || {usage} > {NEAR_THE_LIMIT} * {size})',
        f'{usage} > {size} && !regexp("{OTHER_LIMITS}", HoldReason, "i")' if resource == "Memory" else "",
    )
    # After a release the slot is as large as the owner's request, and so a second hold stays.
    can_help = f"{resource}Provisioned < {own} || ({is_sites} && {usage} <= {own} && NumJobStarts <= 1)"
    is_for_it = " || ".join(f"({sign}) is true" for sign in signs if sign)
    return f"({all_of(f'Request{resource} == {own}', f'({is_for_it})', f'({can_help})')}) is true"


_RELEASE = all_of(
    f"member(HoldReasonCode, {{{', '.join(map(str, LIMIT_HOLDS))}}})",
    f"{_HOLDS} <= {_MOST_HOLDS}",
    f"({_has_outgrown('Memory', 102, MEMORY_WORDS)} || {_has_outgrown('Disk', 104, 'disk|scratch')})",
)


def size_lines(batches: Iterable[Learnt], policy: PolicySettings) -> Iterator[str]:
    yield from (
        "# New jobs of these batches start with less memory or disk. A key is the kind, owner, cores, GPUs, "
        "request and name.",
        "SCHEDD_CLASSAD_USER_MAP_NAMES = $(SCHEDD_CLASSAD_USER_MAP_NAMES) CondormeterSizes",
        "CLASSAD_USER_MAPDATA_CondormeterSizes @=sizes",
        "  * none 0",
        *_entries(batches),
        "@sizes",
        "",
        "# A job is left alone if it has expressions or retries of its own, or only one chance to start.",
        "# Each job takes its release along, so it does not depend on this file.",
        "JOB_TRANSFORM_NAMES = $(JOB_TRANSFORM_NAMES) CondormeterSizes",
        "JOB_TRANSFORM_CondormeterSizes @=transform",
        f"  REQUIREMENTS {all_of(_IS_PLAIN_JOB, is_covered(policy))}",
        f'  EVALMACRO Memory = int(userMap("CondormeterSizes", strcat("memory/", {_REQUEST}, "/", {_NAME})) ?: 0)',
        "  EVALMACRO Disk = int(ifThenElse(unparse(RequestDisk) is string(RequestDisk), "
        f'userMap("CondormeterSizes", strcat("disk/", {_REQUEST}, "/", RequestDisk, "/", {_NAME})), undefined) ?: 0)',
        "  EVALMACRO Disk = ifThenElse($(Disk) > (DiskUsage ?: 0), $(Disk), 0)",
    )
    for resource in ("Memory", "Disk"):
        # Some nodes evict a job at its limit, and do not hold it.
        was_evicted = f"({resource}Usage > $({resource}) && NumShadowStarts > (JobStatus == 2 ? 1 : 0)) is true"
        yield from (
            f"  if $({resource})",
            f"    EVALMACRO Own = Request{resource}",
            f"    SET CondormeterOwn{resource} $(Own)",
            f"    SET CondormeterSized{resource} $({resource})",
            f"    SET Request{resource} ifThenElse({_HOLDS} > 0 || {was_evicted}, $(Own), $({resource}))",
            f"    SET PeriodicRelease {_RELEASE}",
            "  endif",
        )
    names = " ".join(f"Condormeter{kind}{resource}" for kind in ("Own", "Sized") for resource in ("Memory", "Disk"))
    yield from (
        "@transform",
        f"IMMUTABLE_JOB_ATTRS = $(IMMUTABLE_JOB_ATTRS) {names}",
        f"{SIZES_MARK} = true",
        f"SCHEDD_ATTRS = $(SCHEDD_ATTRS) {SIZES_MARK}",
    )


def _entries(batches: Iterable[Learnt]) -> list[str]:
    plain, patterns = [], []
    for batch, _, (memory, disk, disk_bytes), _ in sorted(
        batches, key=lambda own: -len(own.runs) * own.batch.memory_bytes
    ):
        request = f"{batch.owner}/{int(batch.cores)}/{int(batch.gpus)}/{ceil(batch.memory_bytes / MIB)}"
        name = f"x/{batch.executable}" if batch.batch is None else f"{'d' if batch.is_dag else 'b'}/{batch.batch}"
        sizes = {f"memory/{request}/{name}": memory and memory.size_bytes // MIB}
        sizes[f"disk/{request}/{(disk_bytes or 0) // KIB}/{name}"] = disk and disk.size_bytes // KIB
        for key, amount in ((key, amount) for key, amount in sizes.items() if amount):
            if _PLAIN_KEY.fullmatch(key):
                plain.append(f"  * {key} {amount}")
            else:
                patterns.append(f"  * /\\A{escaped(key)}\\z/ {amount}")
    return sorted(plain) + sorted(patterns[:_MOST_PATTERNS])
