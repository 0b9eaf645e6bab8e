"""A scrape of /metrics, for a pool with many owners."""

import time
from statistics import median

from condormeter.model.readings import Reading
from condormeter.model.running.totals import QueueTotals
from condormeter.service.listener import listening
from dev.made_up import finished
from dev.servers import ask, free_port, is_listening, wait_until
from dev.stand_in import StandInPool

OWNERS, SCHEDDS = 1000, 50


def scrape(bench):
    port, names = free_port(), [f"ap{number}" for number in range(SCHEDDS)]
    totals = QueueTotals(**dict.fromkeys(QueueTotals.__struct_fields__, 1234.5678))
    for label, schedds_of_owner in (("each on one of 50 schedds", 1), ("each on all 50", SCHEDDS)):
        with (
            StandInPool(*names) as pool,
            pool.daemon(bench.directory / label, health={"port": port}, log_level="error") as daemon,
            listening(daemon, "127.0.0.1", port),
        ):
            for owner in range(OWNERS):
                schedd = pool.schedds[names[owner % SCHEDDS]]
                schedd.retire(finished(30, 12, owner + 1, pool.time, schedd=schedd.name, Owner=f"user{owner}"))
            for _ in range(2):
                pool.time += 60
                daemon.poll_all(is_last=True)
            for place, name in enumerate(names):
                owners = (owner for owner in range(OWNERS) if (owner - place) % SCHEDDS < schedds_of_owner)
                readings = [Reading((totals,), 0, pool.address, name, f"user{owner}") for owner in owners]
                daemon.services.metrics.put(("schedd", name), readings)
            wait_until(lambda port=port: is_listening(port), "the listener")
            seconds = []
            for _ in range(5):
                began, text = time.perf_counter(), ask(f"http://127.0.0.1:{port}/metrics").text
                seconds.append(time.perf_counter() - began)
            series = sum(not line.startswith("#") for line in text.splitlines())
            print(f"| Scrape of 1,000 owners, {label}: {series:,} series | {median(seconds):.2f} s | | | | 1 s |")
        port = free_port()
