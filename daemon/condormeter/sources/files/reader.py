"""Tell from its content what kind of file HTCondor wrote, and read it."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct, msgpack

from condormeter.errors import CondormeterError
from condormeter.model.daemons import DaemonStatus
from condormeter.model.dags.files import DagEvent, DagFile
from condormeter.model.planning.slots import Slot
from condormeter.model.runs.evidence import LAST_TIME, JobLog, JobStatus, Observation, Source
from condormeter.settings.ad_options import AdOptions
from condormeter.sources.ad_values import UnreadableAdError, Values, amount, dag_name, read_values, text
from condormeter.sources.ads import AdReader
from condormeter.sources.daemons import KINDS_BY_TYPE, read_daemon
from condormeter.sources.files import dag_files, dagman_logs, event_text, job_logs
from condormeter.sources.files.ad_files import FileAd, read_json_ads, read_xml_ads
from condormeter.sources.files.event_logs import read_event_log
from condormeter.sources.files.input_file import Assumption, BrokenFileError, Fault, InputFile, LogOptions
from condormeter.sources.files.long_ads import LongAdReader
from condormeter.sources.slots import read_slot

_JOB_OR_SLOT = re.compile(
    r'(?im)^[ \t]*(?:GlobalJobId|ClusterId|JobStatus|DaemonCoreDutyCycle)[ \t]*=|^MyType = "(?:Machine|Slot)"'
)
_AD_KEYS = frozenset({"globaljobid", "clusterid", "jobstatus", "mytype", "eventtypenumber"})
_SCHEDD = re.compile(r'(?i)GlobalJobId"? *[=:] *"([^"#\n]+)#')
_DAG_SUFFIX = re.compile(r"(\.nodes\.log|\.dagman\.out)?(\.gz)?$")
_BANNER_TIME = re.compile(r"CurrentTime ?= ?(\d{1,10})")
_WANTED_TOO = frozenset({"mytype", "epochadtype", "mycurrenttime", "lastheardfrom"})
_OTHER_COLLECTOR_ADS = ("Submitter", "DaemonMaster", "Accounting", "StartD")
_LEAST_BATCH_ITEMS, _MOST_BATCH_ITEMS = 500, 2500
_MAX_FILES_PEEKED = 200


class SlotReading(msgspec.Struct):
    time: int
    slot: Slot


class ScheddVersion(msgspec.Struct, frozen=True):
    schedd: str
    text: str


Item = Observation | JobLog | SlotReading | ScheddVersion | DaemonStatus | DagFile | DagEvent | Fault | Assumption


class UnknownFileError(CondormeterError):
    pass


class FileReader:
    def __init__(self, ad_options: AdOptions, log_options: LogOptions) -> None:
        self.ads, self.log_options = AdReader(ad_options), log_options
        self._versions: dict[str, object] = {}
        self._wanted = self.ads.wanted | _WANTED_TOO
        self._long_ads = LongAdReader(self._wanted, self.ads.expression_attributes)

    def learn_schedds(self, path: Path) -> None:
        """Note a file's schedds beforehand, to know which grid jobs another of the files accounts for."""
        self.ads.known_schedds.update(_SCHEDD.findall(InputFile(path).head()))

    def read(
        self, path: Path, name: str | None = None, on_progress: Callable[[int], None] = lambda _: None
    ) -> Iterator[Item]:
        file = InputFile(path, name, on_progress)
        try:
            yield from self._choose(file)
        except BrokenFileError as error:
            yield Fault(file.name, error.line, error.cause)

    def _choose(self, file: InputFile) -> Iterator[Item]:
        head = file.head()
        if not head.strip(" \t\n[]"):
            # An empty history is a history, and so is the answer to a query that matched nothing.
            deque(file.lines(), 0)  # It may also be a broken gzip file.
            return iter(())
        if head.lstrip()[0] in "[{" and (keys := _first_json_keys(head)) & _AD_KEYS:
            if "eventtypenumber" in keys and not keys >= {"clusterid", "procid", "jobstatus", "qdate", "cmd"}:
                return read_event_log(file, self.log_options, _dag_of(file, is_job_log=True), job_logs.read_json_events)
            return self._interpret(file, read_json_ads(file))
        if head.lstrip()[0] == "<" and job_logs.XML_SIGNATURE.search(head):
            return read_event_log(file, self.log_options, _dag_of(file, is_job_log=True), job_logs.read_xml_events)
        if head.lstrip()[0] == "<" and "<classads>" in head:
            return self._interpret(file, read_xml_ads(file))
        if any(map(event_text.HEADER.match, head.split("\n", 50)[:50])):
            return read_event_log(file, self.log_options, _dag_of(file, is_job_log=True), event_text.read_text_events)
        if dagman_logs.SIGNATURE.search(head):
            return dagman_logs.read_dagman_log(file, self.log_options, _dag_of(file))
        # A schedd's own history lies beside those of its jobs, so `*history*` finds it. Its records are passed over.
        if _JOB_OR_SLOT.search(head) or "\n*** SCHEDD " in head:
            return self._interpret(file, self._long_ads.read(file, has_banners="\n***" in head))
        if dag_files.is_dag_file(file.name, head):
            return iter([dag_files.read_dag_file(file, _dag_of(file))])
        hint = " It looks like UTF-16 or binary data; HTCondor's files are UTF-8." if "\0" in head else ""
        raise UnknownFileError(
            f"{file.name} is not a history file, `-long`, `-json` or `-xml` output, an event log or a DAG's file.{hint}"
        )

    def _interpret(self, file: InputFile, records: Iterator[FileAd | Fault]) -> Iterator[Item]:
        for record in records:
            if isinstance(record, Fault):
                yield record
                continue
            try:
                values = record.values or read_values(record.ad, self._wanted)
                if (item := self._read_ad(record, values)) is not None:
                    yield item
                if type(item) is Observation and (version := values.get("condorversion")) != self._versions.get(
                    item.schedd
                ):
                    self._versions[item.schedd] = version
                    yield ScheddVersion(item.schedd, text(version) or "")
            except (UnreadableAdError, msgspec.DecodeError, RecursionError) as error:
                yield Fault(file.name, record.line, f"{error}; the record was left out")

    def _read_ad(self, record: FileAd, values: Values) -> Observation | SlotReading | DaemonStatus | None:
        if (kind := KINDS_BY_TYPE.get(my_type := str(values.get("mytype")))) and not record.banner:
            return read_daemon(record.ad, kind)
        if my_type in _OTHER_COLLECTOR_ADS:
            return None
        if values.get("mytype") in ("Machine", "Slot"):
            time = amount(values.get("mycurrenttime") or values.get("lastheardfrom"))
            if not time or time > LAST_TIME:
                raise UnreadableAdError("the slot's ad has no MyCurrentTime")
            slot = read_slot(record.ad)
            return SlotReading(int(time), slot) if slot else None
        source, dated = _source(record, values), _BANNER_TIME.search(record.banner or "")
        if source is None:
            return None
        written_time = int(dated[1]) if dated else None
        if source is Source.EPOCH:
            values.setdefault("epochwritedate", written_time)
        observation = self.ads.interpret(record.ad, values, source, written_time)
        if observation is not None:
            self.ads.known_schedds.add(observation.schedd)
        return observation


def _source(record: FileAd, values: Values) -> Source | None:
    """Tell a record's kind by its banner, which no owner can write. An epoch history's other records give None."""
    if record.banner:
        is_epoch = "RunInstanceId" in record.banner or record.banner.startswith("*** EPOCH")
        return Source.EPOCH if is_epoch else Source.HISTORY
    if "servertime" in values:
        return Source.QUEUE
    has_ended = values.get("jobstatus") in (JobStatus.COMPLETED, JobStatus.REMOVED)
    if has_ended and not ("epochwritedate" in values and "shadowbday" in values):
        return Source.HISTORY
    if values.get("epochadtype", "EPOCH") != "EPOCH":
        return None
    return Source.EPOCH if "epochwritedate" in values else Source.QUEUE


def _first_json_keys(head: str) -> set[str]:
    """Return the first keys in lower case. Another tool's file may have ads' names too, but further in."""
    try:
        first, _ = json.JSONDecoder().raw_decode(head.lstrip("[ \t\n"))
    except (ValueError, RecursionError):
        first = dict.fromkeys(re.findall(r'"(\w+)"\s*:', head))  # It is broken, or longer than the head.
    return {key.lower() for key in first} if isinstance(first, dict) else set()


def dag_file_beside(path: Path) -> Path:
    return path.with_name(_DAG_SUFFIX.sub("", path.name, count=1) or path.name)


def _dag_of(file: InputFile, *, is_job_log: bool = False) -> str:
    """Return where the DAG ran. Its files may have been copied since, so its dagman.out knows best."""
    dag_file = dag_file_beside(file.path.absolute())
    for log in (Path(f"{dag_file}.dagman.out"), Path(f"{dag_file}.dagman.out.gz")):
        if log.is_file() and (found := dagman_logs.NODES_LOG.search(InputFile(log).head())):
            return dag_name(found[1]) or ""
    if file.name != str(file.path):
        return file.name
    # A node's own log does not name its DAG. Those in one directory are taken to be of the same.
    is_the_dags = (
        dag_file != file.path.absolute().with_name(file.path.name.removesuffix(".gz")) or ".dag" in dag_file.name
    )
    return dag_name(str(dag_file if is_the_dags or not is_job_log else dag_file.parent)) or ""


class Input(Struct, frozen=True):
    path: Path
    name: str
    size_bytes: int
    is_named: bool
    """By the user, and not merely found in a directory."""


class EndOfFile(Struct):
    error: str | None = None


class Batch(Struct):
    items: list[Item | EndOfFile] = []
    done_bytes: int = 0

    def __reduce__(self) -> tuple[object, ...]:
        """Pack with MessagePack, which takes ads and logs from a worker several times faster than pickle."""
        ads, logs = ([item for item in self.items if type(item) is kind] for kind in (Observation, JobLog))
        others = [item for item in self.items if type(item) not in (Observation, JobLog)]
        return _unpack, (msgpack.encode((ads, logs)), others, self.done_bytes)


def _unpack(records: bytes, others: list[Item | EndOfFile], done_bytes: int) -> Batch:
    ads, logs = msgpack.decode(records, type=tuple[list[Observation], list[JobLog]])
    return Batch([*ads, *logs, *others], done_bytes)


def read_batches(inputs: tuple[Input, ...], ad_options: AdOptions, log_options: LogOptions) -> Iterator[Batch]:
    reader, batch, earlier_bytes = FileReader(ad_options, log_options), Batch(), 0
    most_items = _LEAST_BATCH_ITEMS  # The first batches are small, so that the ledger's work starts early.
    for input_file in inputs[:_MAX_FILES_PEEKED]:
        with suppress(OSError):
            reader.learn_schedds(input_file.path)

    def advance(position_bytes: int) -> None:
        batch.done_bytes = earlier_bytes + position_bytes

    for input_file in inputs:
        is_empty = True
        try:
            for item in reader.read(input_file.path, input_file.name, advance):
                is_empty = False
                batch.items.append(item)
                if len(batch.items) >= most_items:
                    yield batch
                    batch, most_items = Batch([], batch.done_bytes), min(_MOST_BATCH_ITEMS, most_items * 3 // 2)
        except UnknownFileError as error:
            if input_file.is_named:
                batch.items.append(EndOfFile(str(error)))
        except OSError as error:
            batch.items.append(EndOfFile(f"cannot read {input_file.name}: {error.strerror}"))
        else:
            if is_empty and input_file.is_named:
                batch.items.append(Assumption(f"{input_file.name} holds no records."))
            batch.items.append(EndOfFile())
        advance(input_file.size_bytes)
        earlier_bytes += input_file.size_bytes
        if len(batch.items) >= _LEAST_BATCH_ITEMS:  # They need not wait for the next file, which may be a long DAG's.
            yield batch
            batch = Batch([], batch.done_bytes)
    yield batch
