"""Replay a workload on a set of machines.

A run starts as soon as one machine has room for it, on the fullest such machine. While a claim is young, its owner's
next run of the same size takes it over. Other room that frees up goes to the owner who has the fewest cores. Nothing
is preempted, drained or reserved. So no run that waits fits anywhere, and after a run's end only its own machine need
be looked at.
"""

from array import array
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush

from condormeter.model.planning.slots import Machines
from condormeter.model.planning.workload import NO_SLOT, Size, Workload

RESOURCES = ("cores", "memory", "gpus")
_PLENTY_MIB = 2**60
_RECHECK_RUNS = 64
_CLAIM_SECONDS = 1200
"""HTCondor's default CLAIM_WORKLIFE. For this long, a schedd starts further jobs on a slot without the negotiator."""
_ARRIVES, _ENDS_WITHOUT_SLOT = -1, -2


class Replay:
    def __init__(self, load: Workload, kind_sizes: Sequence[Size], machines: Sequence[Machines]) -> None:
        self.load, self.machines = load, machines
        self.sizes = list(dict.fromkeys(kind_sizes))
        places = {size: place for place, size in enumerate(self.sizes)}
        fits = [any(machine.count and machine.fits(*size) for machine in machines) for size in kind_sizes]
        self.unfit_kinds = {kind for kind, does in enumerate(fits) if not does}
        by_kind = [places[size] if does else NO_SLOT for size, does in zip(kind_sizes, fits, strict=True)] + [NO_SLOT]
        self.run_sizes = array("l", map(by_kind.__getitem__, load.kinds))
        self.ready_times, self.start_times = array("d", bytes(8 * len(load))), array("d", bytes(8 * len(load)))
        self.waited_for = array("b", bytes(len(load)))
        """The place in `RESOURCES` of what was lacking as the run came."""
        all_machines = [machine for machine in machines for _ in range(machine.count)]
        self._cores = [machine.cores for machine in all_machines]
        self._gpus = [machine.gpus for machine in all_machines]
        self._memory = [machine.memory_mib or _PLENTY_MIB for machine in all_machines]
        self._by_cores: defaultdict[int, dict[int, None]] = defaultdict(dict)
        self._has_machines = 0
        """A bit for each number of free cores that some machine has."""
        for machine in range(len(all_machines)):
            self._file(machine)
        self._held = [0] * (max(load.owners, default=0) + 1)
        self._queues: dict[int, dict[int, deque[int]]] = {}
        """By size and owner."""
        self._claim_times: dict[int, float] = {}
        """By run: when its slot was claimed, if that was for an earlier run."""
        self._lacking: dict[int, int] = {}
        self._events: list[tuple[float, int, int]] = []
        """A time, a run, and the machine on which it ends, or one of the two marks above."""
        self._run()

    def _run(self) -> None:
        load, events, times = self.load, self._events, self.load.times
        blockers = array("l", load.blockers)
        submitted = sorted(
            (run for run, count in enumerate(blockers) if not count), key=times.__getitem__, reverse=True
        )
        while submitted or events:
            if submitted and (not events or times[submitted[-1]] < events[0][0]):
                self._arrive(submitted[-1], times[submitted.pop()])
                continue
            now, freed, arrived = events[0][0], {}, []
            # All that ends at one moment frees its room before any of it is given away.
            while events and events[0][0] == now:
                _, run, machine = heappop(events)
                if machine == _ARRIVES:
                    arrived.append(run)
                    continue
                if machine >= 0:
                    self._take(machine, run, -1)
                    if not self._reuse_claim(run, machine, now):
                        freed[machine] = True
                for follower in load.followers.get(run, ()):
                    blockers[follower] -= 1
                    if not blockers[follower]:
                        heappush(events, (now + times[follower], follower, _ARRIVES))
            for machine in freed if self._queues else ():
                self._fill(machine, now)
            for run in arrived:
                self._arrive(run, now)

    def _arrive(self, run: int, now: float) -> None:
        self.ready_times[run], size = now, self.run_sizes[run]
        if size == NO_SLOT:
            # What follows a run that fits nowhere is still kept behind it.
            heappush(self._events, (now + self.load.seconds[run], run, _ENDS_WITHOUT_SLOT))
            return
        if size not in self._queues or not run % _RECHECK_RUNS:
            machine, self._lacking[size] = self._find_room(*self.sizes[size])
            if machine is not None:
                self._start(run, machine, now)
                return
        self.waited_for[run] = self._lacking[size]
        by_owner = self._queues.setdefault(size, {})
        (by_owner.get(owner := self.load.owners[run]) or by_owner.setdefault(owner, deque())).append(run)

    def _find_room(self, cores: int, memory_mib: int, gpus: int) -> tuple[int | None, int]:
        """Return a machine, or else which resource is lacking."""
        candidates, lacking = self._has_machines >> cores, 2 if gpus and max(self._gpus) < gpus else 0
        while candidates and lacking != 2:
            lowest = candidates & -candidates
            for machine in self._by_cores[cores + lowest.bit_length() - 1]:
                if self._gpus[machine] >= gpus:
                    if self._memory[machine] >= memory_mib:
                        return machine, 0
                    lacking = 1
            candidates ^= lowest
        return None, lacking

    def _fill(self, machine: int, now: float) -> None:
        queues, held = self._queues, self._held
        while free_cores := self._cores[machine]:
            best = None
            for size, by_owner in queues.items():
                cores, memory_mib, gpus = self.sizes[size]
                if cores <= free_cores and memory_mib <= self._memory[machine] and gpus <= self._gpus[machine]:
                    owner = min(by_owner, key=held.__getitem__)
                    rank = held[owner], self.ready_times[by_owner[owner][0]], size, owner
                    if best is None or rank < best:
                        best = rank
            if best is None:
                return
            self._start(self._next_waiting(*best[2:]), machine, now)

    def _reuse_claim(self, ended: int, machine: int, now: float) -> bool:
        claim_time = self._claim_times.pop(ended, self.start_times[ended])
        size, owner = self.run_sizes[ended], self.load.owners[ended]
        if now - claim_time >= _CLAIM_SECONDS or owner not in self._queues.get(size, ()):
            return False
        self._start(run := self._next_waiting(size, owner), machine, now)
        self._claim_times[run] = claim_time
        return True

    def _next_waiting(self, size: int, owner: int) -> int:
        by_owner = self._queues[size]
        # The owner goes to the back, so that owners who hold alike take turns.
        waiting = by_owner.pop(owner)
        run = waiting.popleft()
        if waiting:
            by_owner[owner] = waiting
        elif not by_owner:
            del self._queues[size]
        return run

    def _start(self, run: int, machine: int, now: float) -> None:
        self.start_times[run] = now
        self._take(machine, run, 1)
        heappush(self._events, (now + self.load.seconds[run], run, machine))

    def _take(self, machine: int, run: int, sign: int) -> None:
        cores, memory_mib, gpus = self.sizes[self.run_sizes[run]]
        alike = self._by_cores[self._cores[machine]]
        del alike[machine]
        if not alike:
            self._has_machines ^= 1 << self._cores[machine]
        self._cores[machine] -= sign * cores
        self._memory[machine] -= sign * memory_mib
        self._gpus[machine] -= sign * gpus
        self._held[self.load.owners[run]] += sign * cores
        self._file(machine)

    def _file(self, machine: int) -> None:
        self._by_cores[self._cores[machine]][machine] = None
        self._has_machines |= 1 << self._cores[machine]

    def placed(self) -> Iterator[tuple[Size, float, float, float, float, int]]:
        """Yield each run that got a slot: its size, start, length, wait, recorded wait, and what it lacked."""
        load = self.load
        columns = self.run_sizes, self.ready_times, self.start_times, load.seconds, load.recorded_waits, self.waited_for
        for size, ready_time, start_time, seconds, recorded, lacked in zip(*columns, strict=True):
            if size != NO_SLOT:
                yield self.sizes[size], start_time, seconds, start_time - ready_time, recorded, lacked
