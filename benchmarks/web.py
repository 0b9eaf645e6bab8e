"""The web pages on ten million runs: each alone, twenty readers at once, and the daemon's poll beside them."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from statistics import fmean

from benchmarks.bench import stepping
from benchmarks.large_ledger import BATCHES, DAY_RUNS
from benchmarks.measure import Cost, combined, in_turns, show
from benchmarks.reports import ledger_of
from dev.pool import AP1
from dev.servers import Web

RUNS, READERS, RUNNING_JOBS = 10**7, 20, 5000
READING_SECONDS = 5
_COPY = RUNS // DAY_RUNS - 200
"""Of the day that the ledger repeats. It lies within the pages' default period."""
PAGES = [
    *("", "efficiency", "running", "jobs", "runs", "failures", "hosts", "usage", "shares", "capacity", "alerts"),
    *("waiting", "daemons", "sizes", "savings", "months"),
    *("owner?owner=user8", "group?group=group8", "host?host=node7", "search?q=batch3-77", "search?kind=dag"),
    *(
        f"batch?owner=user{_COPY % 200}&batch=batch0-{_COPY}",
        f"job?id={_COPY * BATCHES + 3}.7",
        f"dag?name=flow{_COPY}",
    ),
]


def load(server, page):
    began = time.monotonic()
    assert (status := server.ask(page).status) == 200, (page, status)
    return Cost(time.monotonic() - began)


def pages(bench):
    with Web(bench.directory / "web", "--state-dir", ledger_of(bench, RUNS)) as server:
        costs = dict(zip(PAGES, in_turns(*(partial(load, server, page) for page in PAGES)), strict=True))
        middle = combined(costs.values())
        show(f"The median of {len(PAGES)} pages, 10,000,000 runs", middle, middle, "0.2 s")
        for page in sorted(costs, key=lambda page: -costs[page].seconds)[:6]:
            show(f"`/{page}`", costs[page], middle, "1 s")
        with ThreadPoolExecutor(READERS) as threads:
            waits = list(threads.map(partial(load, server), PAGES * 3))
        show(f"The longest wait of {READERS} readers at once", combined(waits, max), middle, "no error")


def poll_beside_readers(bench):
    """The daemon writes to the ledger that is being read. Each reader opens a page, and reads it for five seconds."""
    state_dir = ledger_of(bench, RUNS)
    with bench.pool() as pool, Web(bench.directory / "web", "--state-dir", state_dir) as server:
        pool.run("./load", AP1, "running", RUNNING_JOBS, user="alice")
        with stepping(bench.new_daemon(pool, state_dir=state_dir, influx_url=""), pool) as poll:

            def polls():
                return combined([poll() for _ in range(10)], fmean)

            def polls_beside_readers():
                def read(number):
                    for page in cycle(PAGES[number:] + PAGES[:number]):
                        load(server, page)
                        if done.wait(READING_SECONDS):
                            return

                done = threading.Event()
                with ThreadPoolExecutor(READERS) as threads:
                    readers, cost = threads.map(read, range(READERS)), polls()
                    done.set()
                    list(readers)
                return cost

            poll()
            alone, beside = in_turns(polls, polls_beside_readers)
    show(f"Steady poll of {RUNNING_JOBS:,} jobs into that ledger", alone, alone)
    show(f"The same beside {READERS} readers", beside, alone, "1.2")
