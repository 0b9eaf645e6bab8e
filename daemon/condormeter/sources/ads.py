"""Read a job ad into an Observation."""

import posixpath
import re
from collections.abc import Iterable
from typing import Any

import classad2
import msgspec

from condormeter.errors import CondormeterError
from condormeter.model.evidence import (
    ACTIVE_STATUSES,
    COMPLETED,
    GRID,
    HELD,
    LAST_TIME,
    PARALLEL,
    REMOVED,
    SCHEDULER,
    Machine,
    Observation,
    SiteValue,
    Source,
)
from condormeter.sources.options import AdOptions

MAX_TEXT_CHARACTERS = 1024
_MAX_PARENTS_CHARACTERS = 2**20
_MACHINE_HISTORY_LENGTH = 6
_DATE_SLACK_SECONDS = 86_400
_EXPRESSION_MARK = "/Expr("
_NO_VALUE = ("", "none", "<none>")

# Observation fields that are one attribute, unchanged.
_COPIED = {
    "global_id": "GlobalJobId",
    "status": "JobStatus",
    "last_status": "LastJobStatus",
    "status_time": "EnteredCurrentStatus",
    "universe": "JobUniverse",
    "start_time": "JobCurrentStartDate",
    "first_start_time": "JobStartDate",
    "previous_start_time": "JobLastStartDate",
    "execute_time": "JobCurrentStartExecutingDate",
    "shadow_start_time": "ShadowBday",
    "vacate_time": "LastVacateTime",
    "vacate_code": "VacateReasonCode",
    "hold_code": "HoldReasonCode",
    "exit_code": "ExitCode",
    "total_wall_seconds": "RemoteWallClockTime",
    "last_wall_seconds": "LastRemoteWallClockTime",
    "user_cpu_seconds": "RemoteUserCpu",
    "system_cpu_seconds": "RemoteSysCpu",
    "total_user_cpu_seconds": "CumulativeRemoteUserCpu",
    "total_system_cpu_seconds": "CumulativeRemoteSysCpu",
    "starter_seconds": "StatsLifetimeStarter",
    "total_suspended_seconds": "CumulativeSuspensionTime",
    "uncommitted_suspended_seconds": "UncommittedSuspensionTime",
    "committed_suspended_seconds": "CommittedSuspensionTime",
    "shadow_starts": "NumShadowStarts",
    "job_starts": "NumJobStarts",
    "reconnects": "NumJobReconnects",
    "holds": "NumHolds",
    "requested_gpus": "RequestGPUs",
    "gpu_usage": "GPUsAverageUsage",
    "gpu_memory_mib": "GPUsMemoryUsage",
    "requested_memory_mib": "RequestMemory",
    "dagman_id": "DAGManJobId",
    "dag_parents": "DAGParentNodeNames",
}
_INTERPRETED = """
    QDate EpochWriteDate Owner AcctGroup AccountingGroup JobBatchName CompletionDate
    LastSuspensionTime ExitBySignal ExitSignal VacateReason HoldReason LastHoldReason RemoveReason
    RemoteHost LastRemoteHost CpusProvisioned OriginalCpus RequestCpus MaxHosts AllRemoteHosts GPUsProvisioned
    ResidentSetSize ResidentSetSize_RAW ImageSize ImageSize_RAW TransferringInput TransferringOutput
    RoutedToJobId RoutedFromJobId GridResource DAGManNodesLog DAGNodeName
""".split()  # noqa: SIM905
# Every attribute costs the schedd time, 100,000 times over. These are all that a vanilla job's first run needs.
_FOR_FIRST_RUNS = """
    GlobalJobId Owner AcctGroup AccountingGroup JobBatchName RemoteHost JobCurrentStartDate JobCurrentStartExecutingDate
    ShadowBday RemoteUserCpu RemoteSysCpu StatsLifetimeStarter CumulativeSuspensionTime NumHolds CpusProvisioned
    OriginalCpus RequestCpus GPUsProvisioned RequestGPUs GPUsAverageUsage GPUsMemoryUsage RequestMemory ResidentSetSize
    ResidentSetSize_RAW TransferringInput TransferringOutput RoutedToJobId RoutedFromJobId DAGManJobId DAGManNodesLog
    DAGNodeName
""".split()  # noqa: SIM905

_FIELDS = Observation.__struct_fields__
_KEYS = [_COPIED.get(field, "").lower() or f".{field}" for field in _FIELDS]
"""Where each field is found among an ad's values. No attribute has a dot, so worked-out ones go under `.field`."""
_FIELD_TYPES = [field.type for field in msgspec.structs.fields(Observation)]
_REQUIRED_FIELDS = len(_FIELDS) - len(Observation.__struct_defaults__)
_GLOBAL_ID = re.compile(r"(.{1,255})#(\d{1,10})\.(\d{1,10})#(\d{1,10})")

Values = dict[str, Any]
_decode_json = msgspec.json.Decoder().decode


class UnreadableAdError(ValueError):
    pass


def as_json(ad: classad2.ClassAd) -> str:
    """One call for the whole ad is three times faster than one for each attribute."""
    try:
        return str(ad.printJson())
    except UnicodeDecodeError as error:
        return error.object.decode(errors="replace")


def evaluate(ad: classad2.ClassAd, expression: classad2.ExprTree) -> SiteValue | None:
    try:
        value = expression.eval(ad)
    except UnicodeDecodeError as error:
        return error.object.decode(errors="replace")
    # Undefined and Error pass for integers.
    return value if type(value) in (str, int, float, bool) else None


def read_values(ad: classad2.ClassAd, wanted: Iterable[str], *, is_projected: bool = False) -> Values:
    """The ad by lower-case name, with the expressions among the `wanted` attributes evaluated."""
    text = as_json(ad)
    values: Values = _decode_json(text)
    has_expressions = _EXPRESSION_MARK in text
    if is_projected and not has_expressions and "globaljobid" in values:
        # A schedd spells names as the projection did, but for those that it adds.
        values["servertime"] = values.get("ServerTime")
        return values
    values = {name.lower(): value for name, value in values.items()}
    if has_expressions:
        for name in [name for name, value in values.items() if type(value) is str and value[:6] == _EXPRESSION_MARK]:
            values[name] = evaluate(ad, classad2.ExprTree(name)) if name in wanted else None
    return values


def amount(value: object) -> float | None:
    return value if type(value) in (int, float) and 0 <= value <= 1e12 else None  # type: ignore[operator,return-value]


def text(value: object) -> str | None:
    return value[:MAX_TEXT_CHARACTERS] if type(value) is str and value else None


def host_name(slot_name: object) -> str | None:
    return text(slot_name.rpartition("@")[2]) if isinstance(slot_name, str) else None


def dag_name(nodes_log: object) -> str | None:
    return text(posixpath.normpath(nodes_log).removesuffix(".nodes.log")) if isinstance(nodes_log, str) else None


def accounting_group(values: Values) -> str | None:
    group = text(values.get("acctgroup"))
    if group is None and (full_name := text(values.get("accountinggroup"))):
        user = f".{values.get('owner')}"
        group = full_name.removesuffix(user) if full_name.endswith(user) else full_name.rpartition(".")[0]
        if "." not in full_name and full_name != values.get("owner"):
            group = full_name
    return None if group in _NO_VALUE else group


class AdReader:
    def __init__(self, options: AdOptions) -> None:
        self.options = options
        self.known_schedds = set(options.known_schedds)
        self._cores = _parse("cores", options.cores_expression) if options.cores_expression else None
        self._tags = {name: _parse(name, source) for name, source in options.tags.items()}
        self._numbers = {name: _parse(name, source) for name, source in options.number_fields.items()}
        self._texts = {name: _parse(name, source) for name, source in options.text_fields.items()}
        machine_names = [
            [name and f"MachineAttr{name}{index}" for name in ("Cpus", *options.machine_attributes)]
            for index in range(_MACHINE_HISTORY_LENGTH)
        ]
        self._machine_keys = [[(name or "").lower() for name in names] for names in machine_names]
        site_expressions = [*self._tags.values(), *self._numbers.values(), *self._texts.values()]
        self.cores_attributes = _references([self._cores] if self._cores is not None else [])
        extras = [*_references(site_expressions), *self.cores_attributes, options.job_type_attribute]
        names = [*_COPIED.values(), *_INTERPRETED, *(name for names in machine_names for name in names), *extras]
        self.attributes = _in_lower_case(names)
        self.first_run_attributes = _in_lower_case([*_FOR_FIRST_RUNS, *machine_names[0], *extras])
        self.wanted = frozenset(self.attributes)

    def read(self, ad: classad2.ClassAd, source: Source) -> Observation:
        return self.interpret(ad, read_values(ad, self.wanted), source)

    def interpret(self, ad: classad2.ClassAd, values: Values, source: Source) -> Observation:
        get = values.get
        identity = _GLOBAL_ID.fullmatch(str(get("globaljobid")))
        if identity is None:
            raise UnreadableAdError("the ad has no valid GlobalJobId")
        values[".source"], values[".schedd"] = source, identity[1]
        values[".cluster"], values[".proc"] = int(identity[2]), int(identity[3])
        values[".submit_time"] = get("qdate") or int(identity[4]) or None
        values[".completion_time"] = get("completiondate") or None
        values[".suspend_time"] = get("lastsuspensiontime") or None
        values[".counted_elsewhere"] = self._is_counted_elsewhere(values)
        values[".transferring"] = get("transferringinput") is True or get("transferringoutput") is True
        values[".machines"] = ()
        observation = _validated(list(map(get, _KEYS)))
        self._describe(observation, ad, values)
        _date(observation, values)
        self._size(observation, ad, values)
        return observation

    def cores(self, ad: classad2.ClassAd, values: Values, slot_cores: float | None = None) -> float | None:
        get = values.get
        universe = get("jobuniverse")
        if universe == SCHEDULER:
            return 0
        if self._cores is not None and (own := amount(evaluate(ad, self._cores))) is not None:
            return own
        cores = slot_cores or amount(get("originalcpus")) or amount(get("requestcpus", 1))
        if cores and universe == PARALLEL:
            hosts = get("allremotehosts")
            return cores * (hosts.count(",") + 1 if isinstance(hosts, str) else amount(get("maxhosts")) or 1)
        return cores or None

    def is_forwarded(self, values: Values) -> bool:
        """Whether this is a grid job that another of our schedds runs, and reports."""
        resource = values.get("gridresource")
        words = resource.split() if isinstance(resource, str) and values.get("jobuniverse") == GRID else ()
        return len(words) > 1 and words[0].lower() == "condor" and words[1] in self.known_schedds

    def _is_counted_elsewhere(self, values: Values) -> bool:
        if self.options.counts_routed_copy:
            # A job that has had a slot of its own has run here, whatever else it says.
            if values.get("routedtojobid") and not values.get("machineattrcpus0"):
                return True
        elif values.get("routedfromjobid"):
            return True
        # One shadow, that of process 0, runs all the nodes of a parallel job.
        return self.is_forwarded(values) or (values.get("jobuniverse") == PARALLEL and values[".proc"] > 0)

    def _describe(self, observation: Observation, ad: classad2.ClassAd, values: Values) -> None:
        get = values.get
        observation.owner, observation.batch = text(get("owner")), text(get("jobbatchname"))
        observation.group = accounting_group(values)
        if node := text(get("dagnodename")):
            observation.dag_node = node
            observation.dag = dag_name(get("dagmannodeslog"))
            if len(observation.dag_parents or "") > _MAX_PARENTS_CHARACTERS:
                observation.dag_parents = None
        if self.options.job_type_attribute:
            observation.job_type = text(get(self.options.job_type_attribute.lower()))
        if self._tags:
            tags = {name: evaluate(ad, tree) for name, tree in self._tags.items()}
            observation.tags = {name: "none" if tag is None else text(str(tag)) or "none" for name, tag in tags.items()}
        if self._numbers or self._texts:
            fields: dict[str, SiteValue] = {}
            for name, tree in self._numbers.items():
                if not isinstance(number := evaluate(ad, tree), str | None) and abs(number) < 1e300:
                    fields[name] = float(number)
            for name, tree in self._texts.items():
                if (value := evaluate(ad, tree)) is not None:
                    fields[name] = str(value)[:MAX_TEXT_CHARACTERS]
            observation.fields = fields

    def _size(self, observation: Observation, ad: classad2.ClassAd, values: Values) -> None:
        get = values.get
        machines = []
        for keys in self._machine_keys:
            if not any(found := tuple(map(get, keys))):
                break
            machines.append(Machine(*map(amount, found)))
        observation.machines = tuple(machines)
        matched, provisioned = machines[0].cores if machines else None, amount(get("cpusprovisioned"))
        # CpusProvisioned is the previous run's until this one executes.
        slot_cores = (matched or provisioned) if observation.awaits_execution else (provisioned or matched)
        observation.cores = amount(self.cores(ad, values, slot_cores))
        observation.gpus = amount(get("gpusprovisioned")) or observation.requested_gpus or 0
        # The schedd rounds sizes up and keeps the exact value as _RAW. The shadow's copy has the fresh one as is.
        suffix = "" if observation.source is Source.EPOCH else "_raw"
        observation.resident_kib = amount(get(f"residentsetsize{suffix}") or get("residentsetsize")) or None
        observation.virtual_kib = amount(get(f"imagesize{suffix}") or get("imagesize"))


def _date(observation: Observation, values: Values) -> None:
    """Settle when the ad was true, where, and for what reason its run ended."""
    get = values.get
    if observation.is_stopped and observation.status_time:
        _drop_impossible_dates(observation, observation.status_time + _DATE_SLACK_SECONDS)
    if observation.source is not Source.EPOCH and observation.status == REMOVED and observation.completion_time:
        observation.status = COMPLETED  # condor_rm is how a finished job that was left in the queue leaves it.
    if get("exitbysignal") is True:
        signal = get("exitsignal")
        observation.exit_code, observation.exit_signal = None, signal if type(signal) is int and 0 < signal < 256 else 0
    if not observation.is_stopped:
        seen_time = amount(get("epochwritedate" if observation.source is Source.EPOCH else "servertime"))
        if not seen_time or seen_time > LAST_TIME:
            raise UnreadableAdError("the ad of a running job has no ServerTime or EpochWriteDate")
        observation.seen_time = int(seen_time)
        observation.host = host_name(get("remotehost"))
        if observation.source is Source.EPOCH:
            observation.reason = text(get("vacatereason") or get("holdreason"))
        return
    observation.seen_time = observation.status_time or observation.completion_time or observation.submit_time
    observation.host = host_name(get("lastremotehost") or get("remotehost"))
    ended_the_run = observation.last_status in ACTIVE_STATUSES
    if observation.status in (HELD, REMOVED) and ended_the_run:
        observation.reason = text(get("holdreason" if observation.status == HELD else "removereason"))
    else:
        was_held = observation.last_status == HELD
        observation.reason = text(get("vacatereason") or (was_held and (get("lastholdreason") or get("holdreason"))))
    wall_seconds = observation.last_wall_seconds or observation.total_wall_seconds
    if (
        observation.start_time is None
        and wall_seconds
        and (end := observation.completion_time or observation.seen_time)
    ):
        observation.start_time = max(1, end - round(wall_seconds))
        observation.last_wall_seconds = wall_seconds


def _drop_impossible_dates(ad: Observation, latest_time: int) -> None:
    """An owner can submit a job with any of these set."""
    if not (ad.start_time or 0) <= (ad.completion_time or latest_time) <= latest_time:
        ad.completion_time = None
    if ad.status == REMOVED and (ad.completion_time or 0) < (ad.submit_time or 0):
        ad.completion_time = None
    if (ad.start_time or 0) > latest_time:
        ad.start_time = ad.last_wall_seconds = ad.total_wall_seconds = None
    elif (ad.start_time or 0) + (ad.last_wall_seconds or 0) > latest_time:
        ad.last_wall_seconds = ad.total_wall_seconds = None


def _validated(row: list[Any]) -> Observation:
    """An attribute of the wrong type or size counts as unknown, unless the ad makes no sense without it."""
    try:
        return msgspec.convert(row, Observation, strict=True)
    except msgspec.ValidationError:
        pass
    for index, field_type in enumerate(_FIELD_TYPES):
        value = row[index]
        try:
            row[index] = msgspec.convert(
                int(value) if type(value) is float and value.is_integer() else value, field_type
            )
        except msgspec.ValidationError:
            if index < _REQUIRED_FIELDS:
                raise UnreadableAdError(f"the ad has no valid {_COPIED.get(_FIELDS[index], 'job id')}") from None
            row[index] = None
    return Observation(*row)


def _in_lower_case(names: list[str | None]) -> list[str]:
    return list(dict.fromkeys(name.lower() for name in names if name))


def _parse(name: str, source: str) -> classad2.ExprTree:
    try:
        return classad2.ExprTree(source)
    except classad2.ClassAdException:
        raise CondormeterError(f"attributes: the value of {name}, {source!r}, is not a ClassAd expression") from None


def _references(expressions: list[classad2.ExprTree]) -> list[str]:
    # An empty ad makes every attribute external, but for those that are scoped with MY.
    plain = [classad2.ExprTree(re.sub(r"(?i)\bMY\.", "", str(expression))) for expression in expressions]
    return [name for expression in plain for name in classad2.ClassAd().externalRefs(expression) if name]
