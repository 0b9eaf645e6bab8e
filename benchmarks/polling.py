"""Running jobs on a real schedd."""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from statistics import fmean

from benchmarks.bench import stepping
from benchmarks.measure import REPEATS, combined, in_turns, show
from dev.pool import AP1
from dev.servers import wait_until

JOBS = 100_000
SAMPLE_EVERY_POLLS = 5


def load(pool, schedds, *arguments):
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda schedd: pool.run("./load", schedd, *arguments, user="alice"), schedds))


def churn(pool, jobs, turn, schedds):
    load(pool, schedds, "churn", jobs, turn)
    removed = "condor_q", "-global", "-all", "-limit", 1, "-constraint", "JobStatus == 3", "-af", "ProcId"
    wait_until(lambda: not re.search(r"\d", pool.run(*removed)), "the removals", 300, 1)


def steady(poll, pool, jobs, first_turn=0, schedds=(AP1,)):
    """The mean over a whole sample interval."""
    costs = []
    for turn in range(first_turn, first_turn + SAMPLE_EVERY_POLLS):
        churn(pool, jobs, turn, schedds)
        costs.append(poll())
    return combined(costs, fmean)


def running(bench):
    with bench.pool() as pool:
        pool.run("./load", AP1, "running", JOBS, user="alice")
        bare, plain, cold = in_turns(
            lambda: bench.yardstick("query", pool.address, pool=pool),
            lambda: bench.yardstick("plain", pool.address, bench.influx.url, bench.new_database(), pool=pool),
            lambda: bench.cold(pool, "condor_running", JOBS),
        )
        show("Bare query, 100,000 running jobs", bare, bare)
        show("Plain script: query, `Point`, InfluxDB", plain, bare)
        show("Cold `run --once`", cold, bare, "3.0, and below the plain script")
        with stepping(bench.new_daemon(pool), pool) as poll:
            poll()
            intervals = [steady(poll, pool, JOBS, SAMPLE_EVERY_POLLS * repeat) for repeat in range(REPEATS)]
        assert bench.count("condor_running") > (REPEATS + 0.9) * JOBS
        show("Steady poll", combined(intervals), bare, "0.8; 450 MiB; 0.6 of the schedd's CPU")


def idle(bench):
    with bench.pool() as pool:
        pool.run("./load", AP1, "running", 1000, user="alice")
        (without,) = in_turns(lambda: bench.cold(pool, "condor_running", 1000))
        pool.run("./load", AP1, "idle", 500_000, user="alice")
        (crowded,) = in_turns(lambda: bench.cold(pool, "condor_running", 1000))
        assert bench.influx.query(bench.database, "SELECT sum(idle_jobs) FROM condor_queue")[0]["sum"] == 500_000
        show("`run --once`, 1,000 running jobs", without, without)
        show("The same, with 500,000 idle jobs", crowded, without, "no more memory")


def scale(bench):
    """Fifty real schedds with 20,000 jobs each. They take about 6 GiB."""
    jobs, turns = 20_000, count(0, SAMPLE_EVERY_POLLS)
    names = [AP1, *(f"many{number}@pool.test" for number in range(1, 50))]
    with bench.pool(names[1:]) as pool:
        load(pool, names, "running", jobs)

        def cycles(schedds):
            polled = names[:schedds]
            with stepping(bench.new_daemon(pool, condor_include_schedds=" ".join(polled)), pool) as poll:
                cold = poll()
                assert bench.count("condor_running") == sum(pool_jobs(pool, schedd) for schedd in polled)
                return cold, steady(poll, pool, jobs, next(turns), polled)

        # The large pool takes minutes, in which the machine's speed drifts. So the small one runs on either side.
        before, large, after = cycles(5), cycles(50), cycles(5)
    for index, name in enumerate(("Cold cycle", "Steady cycle")):
        small = combined([before[index], after[index]], fmean)
        show(f"{name}, 100,000 jobs on 5 schedds", small, small)
        show(f"{name}, 1,000,000 jobs on 50", large[index], small, "11; 2 GiB" + "; 60 s" * index)


def pool_jobs(pool, schedd):
    return len(pool.run("condor_q", "-name", schedd, "-all", "-constraint", "JobStatus == 2", "-af", "ProcId").split())
