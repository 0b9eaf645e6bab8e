"""Time a command, with the memory of all its processes and the CPU that it costs the schedd."""

import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from statistics import median

import psutil

REPEATS = 3


@dataclass
class Cost:
    seconds: float = 0
    peak_mib: float = 0
    schedd_cpu_seconds: float = 0


@contextmanager
def measuring(pid, schedds=()):
    """Memory is the sum of the resident sizes, so shared libraries count once for each process."""
    cost, done = Cost(), threading.Event()

    def watch():
        while not done.wait(0.05):
            with suppress(psutil.Error):
                family = [root := psutil.Process(pid), *root.children(recursive=True)]
                cost.peak_mib = max(cost.peak_mib, sum(member.memory_info().rss for member in family) / 2**20)

    def schedd_cpu_seconds():
        return sum(sum(schedd.cpu_times()[:4]) for schedd in schedds)

    watcher, before = threading.Thread(target=watch), schedd_cpu_seconds()
    watcher.start()
    began = time.monotonic()
    try:
        yield cost
    finally:
        cost.seconds = time.monotonic() - began
        done.set()
        watcher.join()
    time.sleep(0.5 if schedds else 0)  # A schedd's forked children count once it has reaped them.
    cost.schedd_cpu_seconds = schedd_cpu_seconds() - before


def run(command, environment, schedds=()):
    with subprocess.Popen(
        list(map(str, command)), env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        with measuring(process.pid, schedds) as cost:
            complaints = process.communicate()[1]
        assert process.returncode == 0, complaints.decode()
    return cost


def combined(costs, average=median):
    return Cost(
        average(cost.seconds for cost in costs),
        max(cost.peak_mib for cost in costs),
        average(cost.schedd_cpu_seconds for cost in costs),
    )


def in_turns(*contenders):
    """Medians. Taking turns spreads the machine's moods over all of them."""
    rounds = [[contender() for contender in contenders] for _ in range(REPEATS)]
    return [combined(costs) for costs in zip(*rounds, strict=True)]


def show(work, cost, yardstick, target=""):
    schedd = f"{cost.schedd_cpu_seconds:.2f} s" if cost.schedd_cpu_seconds else ""
    memory = f"{cost.peak_mib:.0f} MiB" if cost.peak_mib else ""  # Too brief for a reading.
    ratio = cost.seconds / yardstick.seconds
    print(f"| {work} | {cost.seconds:.2f} s | {ratio:.2f} | {memory} | {schedd} | {target} |", flush=True)
