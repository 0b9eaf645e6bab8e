"""Read a job ad into an Observation."""

import re
from collections.abc import Sequence
from itertools import chain, repeat
from math import inf
from typing import Any, get_args, get_type_hints

import classad2
import msgspec

from condormeter.errors import CondormeterError
from condormeter.model.facts import SIZING_FACTS
from condormeter.model.runs.evidence import (
    AD_FACTS,
    Copied,
    JobStatus,
    Machine,
    Observation,
    SiteValue,
    Source,
    Universe,
)
from condormeter.model.runs.sample import MOST_CORES_OF_A_MACHINE
from condormeter.model.runs.sized import OPT_OUT, OWN_RETRIES
from condormeter.model.units import KIB
from condormeter.settings.ad_options import AdOptions
from condormeter.sources.ad_parts import TRANSFER_ATTRIBUTES, Identities, read_dates, read_transfers
from condormeter.sources.ad_values import (
    EXPRESSION_MARK,
    MAX_TEXT_CHARACTERS,
    UnreadableAdError,
    Values,
    accounting_group,
    amount,
    dag_name,
    evaluate,
    read_values,
    text,
)

_MAX_PARENTS_CHARACTERS = 2**20
_MACHINE_HISTORY_LENGTH = 6
_MOST_MEMORY_MIB = 2**27
_FIRST_TRANSFER_SHADOW = -1000

_COPIED = {
    name: mark.attribute
    for name, hint in get_type_hints(Observation, include_extras=True).items()
    for mark in get_args(hint)
    if isinstance(mark, Copied)
} | {fact.field: fact.attribute.name for fact in AD_FACTS.values()}
_SIZING_KEYS = frozenset(AD_FACTS[name].field for name in SIZING_FACTS)
_OPT_OUT_KEY, _RETRY_KEYS = OPT_OUT.lower(), frozenset(map(str.lower, OWN_RETRIES))
_ROUNDED = [fact.field for fact in AD_FACTS.values() if fact.attribute.is_rounded]
_RAW_NAMES = [(name, f"{name}_raw") for name in (*_ROUNDED, "imagesize")]
# The attributes that this file interprets. A test names any that it reads and that is missing here.
_INTERPRETED = """
    GlobalJobId ClusterId ProcId QDate EpochWriteDate Owner AcctGroup AccountingGroup JobBatchName CompletionDate
    LastSuspensionTime ExitBySignal ExitSignal VacateReason HoldReason LastHoldReason RemoveReason
    RemotePool LastRemotePool
    RemoteHost LastRemoteHost CpusProvisioned OriginalCpus MaxHosts AllRemoteHosts GPUsProvisioned
    ImageSize ImageSize_RAW WantDocker TransferringInput TransferringOutput
    RoutedToJobId RoutedFromJobId Managed GridResource DAGManNodesLog DAGNodeName Cmd
""".split()  # noqa: SIM905
# Every attribute costs the schedd time, 100,000 times over. These say nothing about a vanilla job in its first run.
_NOT_FOR_FIRST_RUNS = """
    JobStatus JobUniverse LastJobStatus EnteredCurrentStatus JobStartDate JobLastStartDate CompletionDate
    EpochWriteDate LastVacateTime VacateReason VacateReasonCode VacateReasonSubCode HoldReason HoldReasonCode
    LastHoldReason RemoveReason ExitCode ExitBySignal ExitSignal RemoteWallClockTime LastRemoteWallClockTime
    CumulativeRemoteUserCpu CumulativeRemoteSysCpu CpusUsage LastSuspensionTime UncommittedSuspensionTime
    CommittedSuspensionTime NumShadowStarts NumJobStarts NumJobReconnects LastRemoteHost MaxHosts AllRemoteHosts
    GridResource ImageSize ImageSize_RAW DAGParentNodeNames HoldReasonSubCode LastHoldReasonCode LastHoldReasonSubCode
    TransferOutQueued TransferOutStarted TransferOutFinished TransferInputStats TransferOutputStats BytesRecvd BytesSent
    JobCurrentStartTransferInputDate JobCurrentFinishTransferInputDate JobCurrentStartTransferOutputDate
    JobCurrentFinishTransferOutputDate LastRemotePool TotalSubmitProcs
""".split()  # noqa: SIM905

_FIELDS = Observation.__struct_fields__
_KEYS = [_COPIED.get(field, "").lower() or f".{field}" for field in _FIELDS]
"""Where each field is found among an ad's values. No attribute has a dot, so worked-out ones go under `.field`."""
_FIELDS_BY_KEY = dict(zip(_KEYS, _FIELDS, strict=True))
_SLOT_SIZES = ("CpusProvisioned", "MachineAttrCpus0", "OriginalCpus", "GPUsProvisioned", "MemoryProvisioned")
_SIZES = [
    (name, name.lower(), _MOST_MEMORY_MIB if "Memory" in name else MOST_CORES_OF_A_MACHINE, name in _SLOT_SIZES)
    for name in (*_SLOT_SIZES, "RequestCpus", "RequestGPUs")
]
"""Each with its key, its highest value, and whether it describes a slot."""
_SHARED_FIELDS = ("owner", "group", "batch", "executable", "job_type", "tags", "fields", "machines", "cores", "gpus")
_SHARED_SOURCES = [
    *("Owner", "AcctGroup", "AccountingGroup", "JobBatchName", "Cmd", "JobUniverse", "MaxHosts", "AllRemoteHosts"),
    *(name for name, *_ in _SIZES),
]
_ABSENT = b""
_MOST_LIKENESSES, _MAX_LIKENESS_BYTES = 2000, 4096
_encode = msgspec.msgpack.Encoder().encode
_FIELD_TYPES = [field.type for field in msgspec.structs.fields(Observation)]
_REQUIRED_FIELDS = len(_FIELDS) - len(Observation.__struct_defaults__)


class _SiteExpression:
    """To evaluate takes long, and most ads lack the attributes of the default expressions, or have a plain text."""

    def __init__(self, name: str, source: str) -> None:
        self.tree, self._plain_name = _parse(name, source), source.strip().lower()
        self._names = _in_lower_case(_references([self.tree]))
        self._value_without_them = evaluate(classad2.ClassAd(), self.tree)

    def value(self, ad: classad2.ClassAd, values: Values) -> SiteValue | None:
        if self._names and values.keys().isdisjoint(self._names):
            return self._value_without_them
        return plain if type(plain := values.get(self._plain_name)) is str else evaluate(ad, self.tree)


class AdReader:
    def __init__(self, options: AdOptions, schedd: str | None = None) -> None:
        """`schedd` is the one that answers. A file does not say which wrote it."""
        self.options, self._identities = options, Identities(schedd, options.listed_schedds)
        self.known_schedds = set(options.known_schedds)
        self._cores = _parse("cores", options.cores_expression) if options.cores_expression else None
        self._tags = {name: _SiteExpression(name, source) for name, source in options.tags.items()}
        self._numbers = {name: _SiteExpression(name, source) for name, source in options.number_fields.items()}
        self._texts = {name: _SiteExpression(name, source) for name, source in options.text_fields.items()}
        machine_names = [
            [name and f"MachineAttr{name}{index}" for name in ("Cpus", *options.machine_attributes)]
            for index in range(_MACHINE_HISTORY_LENGTH)
        ]
        self._machine_keys = [[(name or "").lower() for name in names] for names in machine_names]
        site_expressions = [own.tree for own in (self._tags | self._numbers | self._texts).values()]
        cores_attributes = _references([self._cores] if self._cores is not None else [])
        self.expression_attributes = _in_lower_case([*_references(site_expressions), *cores_attributes])
        """What the site's own expressions need of an ad."""
        extras = [*self.expression_attributes, options.job_type_attribute]
        own = [*_COPIED.values(), *(f"{name}_RAW" for name in _ROUNDED), *_INTERPRETED, *TRANSFER_ATTRIBUTES]
        later = [OPT_OUT, *OWN_RETRIES, *(name for names in machine_names for name in names)]
        self.attributes = _in_lower_case([*own, *later, *extras])
        own = [name for name in own if name not in _NOT_FOR_FIRST_RUNS]
        self.first_run_attributes = _in_lower_case([*own, *machine_names[0], *extras])
        self.wanted = frozenset(self.attributes)
        self._shared_keys = _in_lower_case([*_SHARED_SOURCES, *chain.from_iterable(machine_names), *extras])
        self._shared: dict[bytes, list[tuple[str, object]]] = {}

    def read(self, ad: classad2.ClassAd, source: Source) -> Observation | None:
        return self.interpret(ad, read_values(ad, self.wanted), source)

    def interpret(
        self, ad: classad2.ClassAd, values: Values, source: Source, written_time: int | None = None
    ) -> Observation | None:
        """Make an observation. A transfer shadow gives None: it has a job's GlobalJobId, and is no run of it.

        `written_time` is the latest at which a history record can have been written.
        """
        get = values.get
        if type(proc := get("procid")) is int and proc <= _FIRST_TRANSFER_SHADOW:
            return None
        values[".source"] = source
        self._identities.read(values)
        values[".completion_time"] = get("completiondate") or None
        values[".suspend_time"] = get("lastsuspensiontime") or None
        values[".counted_elsewhere"] = self._is_counted_elsewhere(values)
        values[".transferring"] = get("transferringinput") is True or get("transferringoutput") is True
        values[".is_docker"], values[".machines"] = get("wantdocker") is True, ()
        # The schedd rounds sizes up and keeps the exact value as _RAW. The shadow's copy has the fresh one as it is.
        for name, raw_name in _RAW_NAMES if source is not Source.EPOCH else ():
            if exact := get(raw_name):
                values[name] = exact
        observation = _validated(list(map(get, _KEYS)))
        if observation.status >= JobStatus.BLOCKED:
            observation.status, observation.shadow_start_time = JobStatus.IDLE, None
        if observation.schedd in self.options.schedds_without_sizes and not _SIZING_KEYS.isdisjoint(values):
            observation = msgspec.structs.replace(observation, **dict.fromkeys(_SIZING_KEYS))
        if get(_OPT_OUT_KEY) is False or not values.keys().isdisjoint(_RETRY_KEYS):
            setattr(observation, AD_FACTS["sized_memory_bytes"].field, 0)
        read_dates(observation, values, written_time)
        self._read_shared(observation, ad, values)
        _read_node(observation, values)
        _read_image_size(observation, values)
        read_transfers(observation, values)
        return observation

    def _read_shared(self, observation: Observation, ad: classad2.ClassAd, values: Values) -> None:
        """Work out the names and sizes. Most jobs of a cluster have the same, so that is done once for them all."""
        sources = list(map(values.get, self._shared_keys, repeat(_ABSENT)))
        likeness = _encode((observation.awaits_execution, not observation.start_time, sources))
        if shared := self._shared.get(likeness):
            for field, value in shared:
                setattr(observation, field, value)
            return
        self._describe(observation, ad, values)
        self._size(observation, ad, values)
        if len(self._shared) >= _MOST_LIKENESSES:
            self._shared.clear()
        # Of an expression that gives no plain value, or lies in a list, the likeness does not tell the result.
        is_plain = None not in sources and EXPRESSION_MARK.encode() not in likeness
        if is_plain and not observation.doubt and len(likeness) <= _MAX_LIKENESS_BYTES:
            self._shared[likeness] = [
                (field, value) for field in _SHARED_FIELDS if (value := getattr(observation, field)) is not None
            ]

    def cores(self, ad: classad2.ClassAd, values: Values, slot_cores: float | None = None) -> float | None:
        get = values.get
        universe = get("jobuniverse")
        if universe == Universe.SCHEDULER:
            return 0
        if self._cores is not None and (own := amount(evaluate(ad, self._cores))) is not None:
            return own
        cores = slot_cores or amount(get("originalcpus")) or amount(get("requestcpus", 1))
        if cores and universe == Universe.PARALLEL:
            hosts = get("allremotehosts")
            return cores * (hosts.count(",") + 1 if isinstance(hosts, str) else amount(get("maxhosts")) or 1)
        # A local job needs no slot, so HTCondor lets it ask for nothing.
        return cores or (1 if universe == Universe.LOCAL else None)

    def is_forwarded(self, values: Values) -> bool:
        """Tell whether this is a grid job that another of our schedds runs, and reports."""
        resource = values.get("gridresource")
        words = resource.split() if isinstance(resource, str) and values.get("jobuniverse") == Universe.GRID else ()
        return len(words) > 1 and words[0].lower() == "condor" and words[1] in self.known_schedds

    def _is_counted_elsewhere(self, values: Values) -> bool:
        get = values.get
        if not self.options.counts_routed_copy:
            if get("routedfromjobid"):
                return True
            if get("routedtojobid"):
                values["numjobstarts"] = None  # The copy's starts may be counted in the copy alone.
        elif get("routedtojobid"):
            # A job that has had a slot of its own has run here, whatever else it says.
            has_slot = get("machineattrcpus0") is not None or get("remotehost") or get("lastremotehost")
            if not has_slot and values[".source"] is not Source.EPOCH and ".doubt" not in values:
                return True
            if not get("managed"):  # The router leaves this in a job that it has given back.
                values.setdefault(".doubt", "it claims to be routed, and ran on a slot of its own")
        # One shadow, that of process 0, runs all the nodes of a parallel job.
        return self.is_forwarded(values) or (values.get("jobuniverse") == Universe.PARALLEL and values[".proc"] > 0)

    def _describe(self, observation: Observation, ad: classad2.ClassAd, values: Values) -> None:
        get = values.get
        observation.owner, observation.batch = text(get("owner")), text(get("jobbatchname"))
        observation.group = accounting_group(values)
        if observation.batch is None and (path := text(get("cmd"))):
            observation.executable = path.rpartition("/")[2] or None
        if self.options.job_type_attribute:
            observation.job_type = text(get(self.options.job_type_attribute.lower()))
        observation.tags, observation.fields = self.site_values(ad, values)

    def site_values(
        self, ad: classad2.ClassAd, values: Values
    ) -> tuple[dict[str, str] | None, dict[str, SiteValue] | None]:
        """Return the site's tags and fields."""
        tags: dict[str, str] = {}
        fields: dict[str, SiteValue] = {}
        for name, own in self._tags.items():
            tags[name] = "none" if (tag := own.value(ad, values)) is None else text(str(tag)) or "none"
        for name, own in self._numbers.items():
            if not isinstance(number := own.value(ad, values), str | None) and abs(number) < 1e300:
                fields[name] = float(number)
        for name, own in self._texts.items():
            if (value := own.value(ad, values)) is not None:
                fields[name] = str(value)[:MAX_TEXT_CHARACTERS]
        return tags or None, fields or None

    def _size(self, observation: Observation, ad: classad2.ClassAd, values: Values) -> None:
        get = values.get
        machines = []
        if observation.start_time and observation.universe != Universe.GRID:
            _drop_impossible_sizes(observation, values)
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


def _read_node(observation: Observation, values: Values) -> None:
    if node := text(values.get("dagnodename")):
        observation.dag_node, observation.dag = node, dag_name(values.get("dagmannodeslog"))
        if len(observation.dag_parents or "") > _MAX_PARENTS_CHARACTERS:
            observation.dag_parents = None


def _read_image_size(observation: Observation, values: Values) -> None:
    observation.virtual_kib = image = amount(values.get("imagesize"))
    # Docker gives ImageSize in MiB. Until the job has started, it is condor_submit's estimate in KiB.
    is_in_docker = observation.is_docker and observation.start_time
    if image and is_in_docker and image * KIB < (AD_FACTS["memory_bytes"].read(observation) or inf):
        observation.virtual_kib = amount(image * 1024)


def _drop_impossible_sizes(observation: Observation, values: Values) -> None:
    """Drop sizes that no machine has. The next best attribute then tells what the run was allocated."""
    is_local = observation.universe == Universe.LOCAL
    for name, key, most, is_of_a_slot in _SIZES:
        if (value := values.get(key)) is not None and (size := amount(value)):
            if size > most and (is_of_a_slot or is_local or not values.get("cpusprovisioned")):
                doubt = f"it claims {name} = {size:.10g}, more than any machine has"
            elif is_local and is_of_a_slot:
                doubt = f"it claims {name} = {size:.10g}, but a local job has no slot"
            else:
                continue
            del values[key]
            observation.doubt = observation.doubt or doubt
            if field := _FIELDS_BY_KEY.get(key):
                setattr(observation, field, None)


def _validated(row: list[Any]) -> Observation:
    """Take an attribute of the wrong type or size for unknown, unless the ad makes no sense without it."""
    try:
        return msgspec.convert(row, Observation, strict=True)
    except msgspec.ValidationError:
        invalid = set()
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
            invalid.add(_FIELDS[index])
    observation = Observation(*row)
    # User CPU time alone would pass for the whole.
    if "system_cpu_seconds" in invalid:
        observation.user_cpu_seconds = None
    if "total_system_cpu_seconds" in invalid:
        observation.total_user_cpu_seconds = None
    return observation


def _in_lower_case(names: Sequence[str | None]) -> list[str]:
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
