"""Every measurement and its tags. Fields come from the model's declarations, and docs/schema.md from here."""

import re
from typing import Annotated, NamedTuple
from zlib import crc32

from msgspec import Struct

from condormeter.model.daemons import DaemonStatus
from condormeter.model.declaration import Fact, Field, facts_of, fields_of
from condormeter.model.facts import OUTCOME_MEANINGS, Job, Run, Usage
from condormeter.model.planning.series import Share
from condormeter.model.planning.slots import Capacity
from condormeter.model.readings import AlertStatus, Backlog, Holds, ScheddHealth, WaitingCores
from condormeter.model.running.jobs import Snapshot
from condormeter.model.running.totals import QueueTotals

_MAX_TAG_CHARACTERS = 200
_SHORTENED_TAG = re.compile(rf"(?s).{{{_MAX_TAG_CHARACTERS}}}~[0-9a-f]{{8}}")
# InfluxDB's versions disagree about a backslash in a tag. Percent signs are escaped too, so that no two values merge.
_PERCENT_ESCAPES = {code: f"%{code:02X}" for code in (*range(0x20), 0x7F, *b"\\%")}


class Measurement(NamedTuple):
    name: str
    meaning: str
    tags: tuple[str, ...]
    fields: tuple[Field, ...]


class _JobCount(Struct):
    jobs: int


class _Superseded(Struct):
    superseded: Annotated[bool, Fact("", "Better evidence has replaced this point, and its numbers are now 0")]


class Probe(Struct):
    ok: Annotated[bool, Fact("", "Always true")] = True


FIELD_TYPES = {float: "float", int: "integer", str: "string", bool: "boolean"}
TAGS = {
    "pool": "`pool_name`, or else the collector as configured",
    "schedd": "The schedd's name",
    "owner": "The job's Owner",
    "group": "AcctGroup, or else AccountingGroup without its user name",
    "outcome": "How the run ended: " + "; ".join(f"`{name}`, {meaning}" for name, meaning in OUTCOME_MEANINGS.items()),
    "status": "`completed` or `removed`",
    "cause": "Why jobs are held, as in the field of `condor_run`",
    "daemon": "`collector`, `negotiator`, `schedd` or `startd`",
    "name": "The daemon's. Startds count together by version",
    "job_type": "A DAG node's job type. Types beyond the first `dag.max_job_types` share the value `other`",
}
_ACCOUNT = "pool schedd owner group"
_COMMON_FACTS = facts_of(Usage) | facts_of(Run)


def _measurement(name: str, meaning: str, tags: str, *kinds: type[Struct]) -> Measurement:
    """Declare a measurement. A field without a declaration takes a run's, or else is left out."""
    fields = [
        field._replace(fact=field.fact or _COMMON_FACTS.get(field.name))
        for kind in kinds
        for field in fields_of(kind).values()
    ]
    return Measurement(
        name,
        meaning,
        tuple(tags.split()),
        tuple(field for field in fields if field.fact and field.name not in tags.split()),
    )


RUN = _measurement(
    "condor_run", "One run that has ended, stamped with the second of its end.", f"{_ACCOUNT} outcome", Run, _Superseded
)
JOB = _measurement(
    "condor_job",
    "One job that has ended, with the sums of its runs.",
    f"{_ACCOUNT} status",
    Job,
    _JobCount,
    _Superseded,
)
RUNNING = _measurement(
    "condor_running",
    "A running job's current run, every `sample_every_polls` polls. Goes to `influx.samples_bucket`.",
    _ACCOUNT,
    Snapshot,
)
QUEUE = _measurement(
    "condor_queue",
    "Queue totals at each successful poll. An account that has emptied gets one point of zeros.",
    _ACCOUNT,
    QueueTotals,
)
HOLDS = _measurement(
    "condor_holds", "Held jobs at each poll. A cause that has ended gets one zero.", f"{_ACCOUNT} cause", Holds
)
DAEMON = _measurement("condor_daemon", "One of HTCondor's daemons, at each poll.", "pool daemon name", DaemonStatus)
SLOTS = _measurement("condor_slots", "The pool's capacity at each poll.", "pool", Capacity)
SHARES = _measurement(
    "condor_shares",
    "The negotiator's accounting at each poll. A point whose owner is `none` is a group's own.",
    "pool owner group",
    Share,
)
USAGE_HOURLY = _measurement(
    "condor_usage_hourly",
    "Ended runs, split over hours as `report usage` splits them. Stamped 1 ns into the hour. Carries a site's tags.",
    _ACCOUNT,
    Usage,
)
USAGE_DAILY = _measurement("condor_usage_daily", "The same by UTC day.", _ACCOUNT, Usage)
JOB_TYPE_HOURLY = _measurement(
    "condor_job_type_hourly", "The same by hour, for DAG nodes, by job type.", f"{_ACCOUNT} job_type", Usage
)
WAITING_HOURLY = _measurement(
    "condor_waiting_hourly",
    "Cores of idle and unmaterialized jobs, once an hour has passed. Stamped 1 ns into it.",
    "pool schedd",
    WaitingCores,
)
ALERT = _measurement(
    "condor_alert", "One alert, at each poll while it fires and once as it resolves.", _ACCOUNT, AlertStatus
)
HEALTH = _measurement(
    "condormeter_health", "The daemon's own state, after each poll of a schedd.", "pool schedd", ScheddHealth, Backlog
)
PROBE = _measurement(
    "condormeter_probe", "A harmless write, by `check` and to tell a bad line from a failing server.", "", Probe
)
MEASUREMENTS = (
    RUN,
    JOB,
    RUNNING,
    QUEUE,
    HOLDS,
    DAEMON,
    SLOTS,
    SHARES,
    USAGE_HOURLY,
    USAGE_DAILY,
    JOB_TYPE_HOURLY,
    WAITING_HOURLY,
    ALERT,
    HEALTH,
    PROBE,
)

OF_RECORDS: dict[type, Measurement] = {Run: RUN, Job: JOB}
OF_READINGS: dict[type, Measurement] = {
    QueueTotals: QUEUE,
    Holds: HOLDS,
    DaemonStatus: DAEMON,
    Capacity: SLOTS,
    Share: SHARES,
    WaitingCores: WAITING_HOURLY,
    AlertStatus: ALERT,
    ScheddHealth: HEALTH,
}


def stored_tag(value: str | None) -> str:
    """Return what InfluxDB keeps of a tag's value. A tag is never left out, since InfluxDB 3 fixes a table's tags."""
    if not value:
        return "none"
    if len(value) > _MAX_TAG_CHARACTERS and not _SHORTENED_TAG.fullmatch(value):
        value = f"{value[:_MAX_TAG_CHARACTERS]}~{crc32(value.encode(errors='replace')):08x}"
    return value.translate(_PERCENT_ESCAPES)
