"""A throw-away pool and InfluxDB, a few jobs, what the daemon makes of them, and the web pages: `make demo`."""

import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dev.daemon import COMMAND, Daemon
from dev.demo_ledger import fill_ledger
from dev.pool import AP1, Pool
from dev.scenarios import rescued_dag, sizing
from dev.scenarios.jobs import Job
from dev.servers import Influx, wait_until

STATE_DIR = Path("demo-state")


def play(pool):
    scripts = [
        lambda: Job(pool, "efficient", "0.9:25").finish(),
        lambda: Job(pool, "wasteful", "0.2:25", "request_cpus = 4", user="bob").finish(),
        lambda: Job(pool, "restarted", "0.1:200,0.5:15").after(15).do("condor_vacate_job").finish(),
        lambda: rescued_dag.play(pool),
    ]
    with ThreadPoolExecutor(len(scripts)) as threads:
        list(threads.map(lambda script: script(), scripts))


def resize(directory):
    with Pool("25", sizing.POOL_CONFIG, daemon_ads=2) as pool, Daemon(directory, pool.address) as daemon:
        batches = sizing.play(pool, daemon)
        shown = (f"$ condormeter report {name}\n{daemon.succeed('report', name)}" for name in ("sizes", "savings"))
        return (
            f"\n{sizing.JOBS} jobs asked for {sizing.REQUEST_MIB} MiB each, and {len(sizing.LARGE_PROCS)} needed much. "
            f"The batch took {batches.seconds_before:.0f} s.\n"
            f"With the policy that condormeter learnt from it, it took {batches.seconds_after:.0f} s.\n\n"
        ) + "\n".join(shown)


def main():
    if os.geteuid() != 0:
        sys.exit("The demo's pool runs in a chroot, so it needs root: sudo make demo")
    print("Starting HTCondor and InfluxDB on loopback. The first time, this downloads HTCondor.", flush=True)
    with tempfile.TemporaryDirectory() as directory, Influx(f"{directory}/influx") as influx, Pool() as pool:
        influx.create("condormeter")
        print("Running three jobs and a DAG, and on a second pool one batch twice. It takes two minutes.", flush=True)
        with Daemon(directory, pool.address, influx.url, interval_seconds=2) as daemon, ThreadPoolExecutor() as thread:
            resized = thread.submit(resize, f"{directory}/sizing")
            play(pool)
            daemon.await_polls(AP1)
            wait_until(lambda: daemon.metric("backlog_points") == 0, "delivery")
        print("\nThe runs, as read back from InfluxDB, and what each job measured itself:\n")
        print(f"{'job':10} {'outcome':10} cores  wall s  CPU s  efficiency  own wall s  own CPU s")
        for name in ("efficient", "wasteful", "restarted"):
            runs = influx.query("condormeter", f"SELECT * FROM condor_run WHERE batch = '{name}' AND attempts > 0")
            for run, clock in zip(runs, pool.clocks(name), strict=True):
                figures = "{outcome:10} {cores:5} {wall_seconds:7} {cpu_seconds:6} {cpu_efficiency:11.0%}".format(**run)
                print(f"{name:10} {figures} {clock['wall']:11.1f} {clock['cpu']:10.1f}")
        print(resized.result())
        shutil.rmtree(STATE_DIR, ignore_errors=True)
        shutil.copytree(daemon.state_dir, STATE_DIR)
    print("\nAdding three months of a made-up pool beside them.", flush=True)
    arguments = ["serve", "--config", str(fill_ledger(STATE_DIR, 90))]
    print(f"To see the pages at http://localhost:9811/: .venv/bin/condormeter {' '.join(arguments)}", flush=True)
    if sys.stdin.isatty():
        print("Doing that now. Ctrl-C ends it.", flush=True)
        os.execv(sys.executable, [*COMMAND, *arguments])


if __name__ == "__main__":
    main()
