"""Many files as one stream of batches, which a worker process can read while the ledger is being written."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, msgpack

from condormeter.model.runs.evidence import JobLog, Observation
from condormeter.settings.ad_options import AdOptions
from condormeter.sources.files.input_file import Assumption, LogOptions
from condormeter.sources.files.reader import FileReader, Item, UnknownFileError

_LEAST_BATCH_ITEMS, _MOST_BATCH_ITEMS = 500, 2500
_MAX_FILES_PEEKED = 200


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
        """MessagePack takes ads and logs from a worker several times faster than pickle does."""
        ads, logs = ([each for each in self.items if type(each) is kind] for kind in (Observation, JobLog))
        others = [each for each in self.items if type(each) not in (Observation, JobLog)]
        return _unpack, (msgpack.encode((ads, logs)), others, self.done_bytes)


def _unpack(records: bytes, others: list[Item | EndOfFile], done_bytes: int) -> Batch:
    ads, logs = msgpack.decode(records, type=tuple[list[Observation], list[JobLog]])
    return Batch([*ads, *logs, *others], done_bytes)


def read_batches(inputs: tuple[Input, ...], ad_options: AdOptions, log_options: LogOptions) -> Iterator[Batch]:
    reader, batch, earlier_bytes = FileReader(ad_options, log_options), Batch(), 0
    most_items = _LEAST_BATCH_ITEMS  # The first batches are small, so that the ledger's work starts early.
    for each in inputs[:_MAX_FILES_PEEKED]:
        with suppress(OSError):
            reader.learn_schedds(each.path)

    def advance(position_bytes: int) -> None:
        batch.done_bytes = earlier_bytes + position_bytes

    for each in inputs:
        is_empty = True
        try:
            for item in reader.read(each.path, each.name, advance):
                is_empty = False
                batch.items.append(item)
                if len(batch.items) >= most_items:
                    yield batch
                    batch, most_items = Batch([], batch.done_bytes), min(_MOST_BATCH_ITEMS, most_items * 3 // 2)
        except UnknownFileError as error:
            if each.is_named:
                batch.items.append(EndOfFile(str(error)))
        except OSError as error:
            batch.items.append(EndOfFile(f"cannot read {each.name}: {error.strerror}"))
        else:
            if is_empty and each.is_named:
                batch.items.append(Assumption(f"{each.name} holds no records."))
            batch.items.append(EndOfFile())
        advance(each.size_bytes)
        earlier_bytes += each.size_bytes
        if len(batch.items) >= _LEAST_BATCH_ITEMS:  # They need not wait for the next file, which may be a long DAG's.
            yield batch
            batch = Batch([], batch.done_bytes)
    yield batch
