"""Recorded runs, made ready to be replayed: when each could start, what it needs, and what it must wait for."""

import copy
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import ceil
from typing import NamedTuple

from condormeter.model.diagnosis.profile import Kind
from condormeter.model.units import MIB

NO_SLOT = -1
"""The size of a step that needs no machine and takes no time, such as the end of all of a DAG node's parents."""
Size = tuple[int, int, int]
"""Cores, MiB and GPUs."""


class RecordedRun(NamedTuple):
    job: tuple[str | None, int, int]
    """Its schedd, cluster and process."""
    kind: Kind
    start_time: int
    end_time: int
    wait_seconds: int | None
    memory_bytes: int | None
    has_completed: bool
    dag: tuple[object, ...] | None
    """One submission of one DAG."""
    dag_node: str | None
    dag_parents: str | None


class Workload:
    """Columns with one place for each run, as a million objects would take a gigabyte."""

    def __init__(self) -> None:
        self.times = array("d")
        """When it is submitted. For a run that waits for others: how long after the last of them."""
        self.seconds, self.recorded_starts, self.recorded_waits = array("d"), array("d"), array("d")
        """A wait that is unknown, or that began before the period, is negative."""
        self.kinds, self.owners, self.blockers = array("l"), array("l"), array("l")
        self.followers: defaultdict[int, list[int]] = defaultdict(list)
        self.kind_places: dict[tuple[Kind, int], int] = {}
        """By kind and MiB."""
        self.example_job_ids: list[str] = []

    @classmethod
    def of(cls, runs: Iterable[RecordedRun], since_time: int) -> "Workload":
        """Take runs in order of their starts. Those that began earlier take up their slots at `since_time`."""
        load, owners = cls(), dict[str | None, int]()
        unfinished: dict[object, int] = {}
        nodes: defaultdict[tuple[object, str | None], list[int]] = defaultdict(list)
        joins: dict[tuple[object, str], int | None] = {}
        for run in runs:
            key = run.kind, -(-(run.memory_bytes or 0) // MIB)
            if (kind := load.kind_places.get(key)) is None:
                kind = load.kind_places[key] = len(load.example_job_ids)
                load.example_job_ids.append("{1}.{2}".format(*run.job))
            start_time = max(run.start_time, since_time)
            ready_time, earlier = start_time - max(0, run.wait_seconds or 0), unfinished.pop(run.job, None)
            if earlier is None and run.dag is not None:
                tries = nodes[run.dag, run.dag_node]
                if tries and load._end_time(tries[-1]) <= ready_time:  # DAGMan retries the node.
                    earlier = tries[-1]
                elif run.dag_parents:
                    if (run.dag, run.dag_parents) not in joins:
                        parents = [
                            parent for name in run.dag_parents.split(",") for parent in nodes.get((run.dag, name), ())
                        ]
                        joins[run.dag, run.dag_parents] = load._join(parents) if parents else None
                    earlier = joins[run.dag, run.dag_parents]
            is_known = run.wait_seconds is not None and min(run.start_time, ready_time) >= since_time
            place = load._append(
                max(since_time, ready_time) if earlier is None else max(0, ready_time - load._end_time(earlier)),
                run.end_time - start_time,
                start_time,
                start_time - ready_time if is_known else -1,
                kind,
                owners.setdefault(run.kind.owner, len(owners)),
                () if earlier is None else (earlier,),
            )
            if not run.has_completed:
                unfinished[run.job] = place
            if run.dag is not None:
                nodes[run.dag, run.dag_node].append(place)
        return load

    def __len__(self) -> int:
        return len(self.times)

    @property
    def sizes(self) -> list[Size]:
        """For each kind."""
        return [(ceil(kind.cores), memory_mib, ceil(kind.gpus)) for kind, memory_mib in self.kind_places]

    def grown(self, factor: float) -> "Workload":
        """Scale the load by repeating each owner's runs, or leaving some out, at even intervals."""
        load, owed = copy.deepcopy(self), defaultdict[int, float](lambda: 0.5)
        earlier = {follower: place for place, followers in self.followers.items() for follower in followers}
        for place, (kind, owner) in enumerate(zip(self.kinds, self.owners, strict=True)):
            if kind == NO_SLOT:
                continue
            count, owed[owner] = divmod(owed[owner] + factor, 1)
            if not count:
                load.kinds[place] = NO_SLOT
            for _ in range(int(count) - 1):
                own = self.times[place], self.seconds[place], self.recorded_starts[place], self.recorded_waits[place]
                load._append(*own, kind, owner, (earlier[place],) if place in earlier else ())
        return load

    def _end_time(self, place: int) -> float:
        return self.recorded_starts[place] + self.seconds[place]

    def _join(self, places: list[int]) -> int:
        return self._append(0, 0, max(map(self._end_time, places)), -1, NO_SLOT, 0, places)

    def _append(
        self,
        time: float,
        seconds: float,
        start_time: float,
        wait_seconds: float,
        kind: int,
        owner: int,
        after: Sequence[int],
    ) -> int:
        place = len(self.times)
        self.times.append(time)
        self.seconds.append(seconds)
        self.recorded_starts.append(start_time)
        self.recorded_waits.append(wait_seconds)
        self.kinds.append(kind)
        self.owners.append(owner)
        self.blockers.append(len(after))
        for child in after:
            self.followers[child].append(place)
        return place
