"""A plausible pool that never was: machines, groups, and months of jobs, as HTCondor's ads.

It is healthy unless it is asked for troubles. The demo shows it, and the alert rules are tried on it.
"""

import random
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush

from dev.made_up import DAY, HOUR, epoch, finished, running

SCHEDD = "ap.made-up.example"
QUOTAS = {"physics": 120, "physics.theory": 60, "genomics": 120, "vision": 60}
OWNERS = {
    **{f"physics{number}": "physics" for number in (1, 2, 3)},
    **{f"theory{number}": "physics.theory" for number in (1, 2)},
    **{f"genomics{number}": "genomics" for number in (1, 2, 3)},
    **{f"vision{number}": "vision" for number in (1, 2)},
}
BLACK_HOLE, SLOW_HOST = "node07", "node11"
_OUT_OF_MEMORY = "Error from slot1_1@{}: Job has gone over cgroup memory limit of {} megabytes."
_WORK = {
    "physics": ("simulate", "reconstruct", "skim"),
    "physics.theory": ("lattice", "scan"),
    "genomics": ("align", "assemble", "call"),
    "vision": ("train", "evaluate"),
}


@dataclass
class Machine:
    name: str
    cores: int
    memory_mib: int
    gpus: int
    speed: float
    free: list[int] = field(default_factory=list)


@dataclass
class Batch:
    owner: str
    name: str
    cluster: int
    submit_time: int
    jobs: int
    cores: int
    memory_mib: int
    seconds: float
    efficiency: float
    memory_share: float
    gpus: int = 0
    gpu_efficiency: float = 0.8
    failure_rate: float = 0
    set_up_seconds: int = 0
    input_seconds: int = 20
    has_late_peak: bool = False
    is_dag: bool = False


@dataclass
class Attempt:
    batch: Batch
    proc: int
    host: str
    start: int
    seconds: int
    ending: str
    peak_mib: float
    earlier: "Attempt | None"

    @property
    def end(self):
        return self.start + self.seconds

    def cpu_seconds(self, age):
        batch = self.batch
        return max(0, age - batch.input_seconds - batch.set_up_seconds) * batch.cores * batch.efficiency

    def _attributes(self, age):
        batch, earlier, execute_time = (
            self.batch,
            self.earlier,
            self.start + min(self.seconds, self.batch.input_seconds),
        )
        share = 0.05 if batch.has_late_peak and age < self.seconds * 0.9 else 1
        return _requests(batch, self.proc) | {
            "JobStartDate": (earlier or self).start,
            "NumShadowStarts": 1 + bool(earlier),
            "JobCurrentStartTransferInputDate": self.start,
            "JobCurrentFinishTransferInputDate": execute_time,
            "JobCurrentStartExecutingDate": execute_time,
            "RemoteWallClockTime": float(earlier.seconds if earlier else 0),
            "RemoteHost": f"slot1_1@{self.host}",
            "MachineAttrCpus0": batch.cores,
            "MachineAttrHS06PerSlot0": 14.0,
            "MachineAttrHS06perWatt0": 1.6,
            "ResidentSetSize": round(self.peak_mib * share * 1024),
            "DiskUsage": 1_500_000,
            "GPUsAverageUsage": batch.gpus * batch.gpu_efficiency if batch.gpus else None,
        }

    def queue_ad(self, time):
        age, own = time - self.start, self._attributes(time - self.start)
        if age < self.batch.input_seconds:
            own |= {"TransferringInput": True, "JobCurrentFinishTransferInputDate": None}
        elif age > self.batch.input_seconds + 60:
            own |= {"RemoteUserCpu": self.cpu_seconds(age), "StatsLifetimeStarter": age - self.batch.input_seconds}
        return running(age, start=self.start, **own)

    def end_ad(self):
        """An epoch record for an eviction, and else a history record."""
        own, cpu_seconds = self._attributes(self.seconds), round(self.cpu_seconds(self.seconds))
        if self.ending == "evicted":
            own |= {"VacateReasonCode": 1019, "VacateReason": "Preempted for a user with better priority"}
            return epoch(self.seconds, cpu_seconds, start=self.start, **own)
        own["RemoteWallClockTime"] += self.seconds
        if self.ending == "out_of_memory":
            own |= {"JobStatus": 3, "LastJobStatus": 5, "CompletionDate": None, "ExitCode": None}
            own |= {"LastHoldReasonCode": 34, "LastHoldReasonSubCode": 102, "LastVacateTime": self.end}
            own |= {"LastHoldReason": _OUT_OF_MEMORY.format(self.host, self.batch.memory_mib)}
        elif self.ending != "completed":
            own["ExitCode"] = 127 if self.ending == "broken" else 1
        return finished(self.seconds, cpu_seconds, start=self.start, **own)


def _requests(batch, proc):
    names = {"Owner": batch.owner, "AcctGroup": OWNERS[batch.owner], "JobBatchName": batch.name}
    names["ProjectName"] = batch.name.partition("-")[0]
    if batch.is_dag:
        step = "prepare" if proc == 0 else "merge" if proc == batch.jobs - 1 else f"align_{proc}"
        parents = "prepare" if proc < batch.jobs - 1 else ",".join(f"align_{parent}" for parent in range(1, proc))
        names |= {"DAGNodeName": step, "DAGParentNodeNames": parents if proc else "", "DAGManJobId": batch.cluster - 1}
        names["DAGManNodesLog"] = f"/home/{batch.owner}/{batch.name}.dag.nodes.log"
    place = {"cluster": batch.cluster, "proc": proc, "schedd": SCHEDD, "QDate": batch.submit_time}
    sizes = {"RequestCpus": batch.cores, "RequestMemory": batch.memory_mib, "RequestGPUs": batch.gpus}
    return place | names | sizes | {"RequestDisk": 4_000_000}


class MadeUpPool:
    def __init__(self, first_time, days, *, seed=1, has_troubles=False):
        self.chance, self.has_troubles = random.Random(seed), has_troubles
        self.first_time, self.last_time = first_time, first_time + round(days * DAY)
        sizes = [(16, 64_000, 0)] * 12 + [(32, 256_000, 0)] * 3 + [(32, 256_000, 4)] * 2
        self.machines = [
            Machine(f"node{number:02}", *size, self.chance.uniform(0.83, 1.2), list(size))
            for number, size in enumerate(sizes, 1)
        ]
        self.attempts, self.waiting = [], []
        self._schedule(list(self._batches()))

    def _batches(self):
        chance, time, cluster = self.chance, self.first_time, 1000
        while (time := time + round(chance.expovariate(1 / HOUR))) < self.last_time:
            # Its first day counts as a Thursday, so that the same jobs come whenever it begins.
            if ((time - self.first_time) // DAY + 3) % 7 >= 5 and chance.random() < 0.5:
                continue
            owner, cluster, cores = chance.choice(sorted(OWNERS)), cluster + 2, chance.choice([1, 1, 1, 2, 4, 8])
            batch = Batch(
                owner,
                f"{chance.choice(_WORK[OWNERS[owner]])}-{cluster}",
                cluster,
                time,
                jobs=chance.choice([3, 10, 40, 80]) // (1 + cores // 4) + 1,
                cores=cores,
                memory_mib=cores * chance.choice([1024, 2048, 2048, 4000]),
                seconds=chance.choice([900, HOUR, 3 * HOUR, 9 * HOUR]),
                efficiency=chance.uniform(0.72, 0.99),
                memory_share=chance.uniform(0.25, 0.8),
                failure_rate=chance.choice([0, 0, 0, 0.02, 0.05, 0.2]),
                set_up_seconds=chance.choice([0, 0, 30, 120]),
            )
            yield self._troubled(self._varied(batch)) if self.has_troubles else self._varied(batch)
        if self.has_troubles:
            late = replace(
                batch, submit_time=self.last_time - 5 * HOUR, seconds=30 * HOUR, failure_rate=0, is_dag=False
            )
            late = replace(late, jobs=2, set_up_seconds=0, input_seconds=20, has_late_peak=False, memory_mib=8000)
            yield replace(late, owner="vision2", name="train-final", cluster=cluster + 2, gpus=2, gpu_efficiency=0.02)
            yield replace(late, owner="theory1", name="scan-all", cluster=cluster + 4, gpus=0, cores=8, efficiency=0.12)

    def _varied(self, batch):
        """Healthy, and easy to mistake for a fault."""
        lot = self.chance.random()
        if OWNERS[batch.owner] == "vision":
            gpu_efficiency, efficiency = self.chance.uniform(0.6, 0.95), self.chance.uniform(0.1, 0.4)
            return replace(batch, gpus=1, jobs=min(batch.jobs, 6), gpu_efficiency=gpu_efficiency, efficiency=efficiency)
        if lot < 0.04:
            return replace(batch, memory_mib=60_000, jobs=3, seconds=3 * HOUR, has_late_peak=True)
        if lot < 0.1:
            return replace(batch, jobs=4, failure_rate=1)  # Somebody tries a new script.
        if lot < 0.2:
            return replace(batch, seconds=9 * HOUR, set_up_seconds=1500)
        if lot < 0.25:
            return replace(batch, seconds=9 * HOUR, input_seconds=2 * HOUR, jobs=min(batch.jobs, 10))
        return replace(batch, is_dag=True, jobs=12, failure_rate=0) if batch.owner == "genomics1" else batch

    def _troubled(self, batch):
        changes = {
            "theory1": {"cores": 8, "efficiency": 0.12, "jobs": min(batch.jobs, 12)},
            "vision2": {"gpus": 2, "gpu_efficiency": 0.03},
            "genomics2": {"memory_mib": 120_000, "memory_share": 0.02, "jobs": 3, "has_late_peak": False},
            "genomics3": {"memory_share": 0.95},
            "physics3": {"input_seconds": HOUR, "seconds": 1.3 * HOUR, "set_up_seconds": 0},
        }
        return replace(batch, **changes.get(batch.owner, {}))

    def _schedule(self, batches):
        """Every five minutes, each batch in turn gets the first machine with room."""
        queues, ends, done = {}, [], set()
        batches.sort(key=lambda batch: -batch.submit_time)
        for time in range(self.first_time, self.last_time, 300):
            while batches and batches[-1].submit_time <= time:
                batch = batches.pop()
                queues[batch.cluster] = [(batch, proc, None) for proc in range(batch.jobs)]
            while ends and ends[0][0] <= time:
                _, _, attempt, machine = heappop(ends)
                self._take(machine, attempt.batch, -1)
                if attempt.ending == "evicted":
                    queues[attempt.batch.cluster].insert(0, (attempt.batch, attempt.proc, attempt))
                else:
                    done.add((attempt.batch.cluster, attempt.proc))
            hungry = [queue for queue in queues.values() if queue]
            while hungry := [queue for queue in hungry if queue and self._start(queue, time, ends, done)]:
                pass
        self.waiting = [(batch, proc) for queue in queues.values() for batch, proc, _ in queue]

    def _start(self, queue, time, ends, done):
        batch, proc, _ = queue[0]
        parents = range(proc if proc == batch.jobs - 1 else min(1, proc)) if batch.is_dag else ()
        needs = batch.cores, batch.memory_mib, batch.gpus
        roomy = [machine for machine in self.machines if all(map(int.__le__, needs, machine.free))]
        if not roomy or any((batch.cluster, parent) not in done for parent in parents):
            return False
        machine = self.chance.choice([host for host in roomy if not host.gpus] or roomy)
        self._take(machine, batch, 1)
        self.attempts.append(attempt := self._attempt(*queue.pop(0), machine, time))
        heappush(ends, (attempt.end, len(self.attempts), attempt, machine))
        return True

    def _attempt(self, batch, proc, earlier, machine, time):
        chance, days_left = self.chance, (self.last_time - time) / DAY
        is_slow = self.has_troubles and machine.name == SLOW_HOST and days_left < 20
        work = (
            (batch.seconds - batch.input_seconds) * machine.speed * chance.lognormvariate(0, 0.2) * (1 + 1.5 * is_slow)
        )
        seconds, peak_mib = batch.input_seconds + round(work), batch.memory_mib * batch.memory_share
        peak_mib *= chance.lognormvariate(0, 0.08)
        if self.has_troubles and machine.name == BLACK_HOLE and (30 < days_left < 36 or days_left < 0.2):
            ending, seconds = "broken", 4
        elif chance.random() < batch.failure_rate:
            ending, seconds = "failed", chance.choice([25, seconds])
        elif peak_mib > batch.memory_mib:
            ending, seconds, peak_mib = "out_of_memory", seconds * 2 // 3, batch.memory_mib
        elif not earlier and chance.random() < 0.03:
            ending, seconds = "evicted", seconds // 2
        else:
            ending = "completed"
        return Attempt(batch, proc, machine.name, time, seconds, ending, peak_mib, earlier)

    @staticmethod
    def _take(machine, batch, sign):
        needs = batch.cores, batch.memory_mib, batch.gpus
        machine.free = [free - sign * need for free, need in zip(machine.free, needs, strict=True)]

    def slot_ads(self):
        """As they stand at the end."""
        for machine in self.machines:
            totals = machine.cores, machine.memory_mib, machine.gpus
            claimed = [total - free for total, free in zip(totals, machine.free, strict=True)]
            common = {"MyType": "Machine", "Machine": machine.name, "MyCurrentTime": self.last_time}
            for slot, state, amounts in (("slot1", "Unclaimed", machine.free), ("slot1_1", "Claimed", claimed)):
                own = {"Name": f"{slot}@{machine.name}", "State": state, "PartitionableSlot": slot == "slot1"}
                yield common | own | dict(zip(("Cpus", "Memory", "GPUs"), amounts, strict=True))
