"""Writing the ledger: a job with very many runs, an upgrade from 1.0.0, and long work beside the daemon."""

import shutil
import subprocess
import sys
import time
from statistics import fmean

from benchmarks.bench import write_history
from benchmarks.large_ledger import fill
from benchmarks.measure import Cost, combined, run, show
from condormeter.ledger.opening import open_ledger
from condormeter.ledger.recorder import Recorder
from condormeter.model.runs.evidence import Source
from condormeter.model.runs.reconcile import Policy
from condormeter.settings.ad_options import AdOptions
from condormeter.sources.ads import AdReader
from dev.daemon import COMMAND, environment, unpack_release
from dev.made_up import T0, epoch, event, save
from dev.pool import AP1
from dev.stand_in import as_classad


def _run_ad(number):
    totals = {"RemoteWallClockTime": 50.0 * number, "NumShadowStarts": number + 1, "JobStartDate": T0}
    return epoch(50, 40, start=T0 + 60 * number, VacateReasonCode=1004, **totals)


def many_runs(bench):
    def imported(path):
        shutil.rmtree(state_dir, ignore_errors=True)
        return run([*COMMAND, "import", path, "--state-dir", state_dir], environment())

    state_dir, log, costs = bench.directory / "many", bench.directory / "many.log", {}
    for runs in (1600, 16_000):
        events = (event(code, T0 + 60 * number + late) for number in range(runs) for code, late in ((1, 0), (4, 50)))
        log.write_text(event(0, T0) + "".join(events))
        costs["log", runs] = imported(log)
        costs["epoch history", runs] = imported(save(bench.directory / "epochs", *map(_run_ad, range(runs))))
    for source in ("log", "epoch history"):
        show(f"Import of one job's {source}, 1,600 runs", costs[source, 1600], costs[source, 1600])
        show("The same, 16,000", costs[source, 16_000], costs[source, 1600], "10")
    with open_ledger(state_dir) as ledger:
        recorder, reader, steps = Recorder(ledger, Policy()), AdReader(AdOptions()), []
        for number in range(16_000, 16_200):
            ad, began = reader.read(as_classad(_run_ad(number)), Source.EPOCH), time.monotonic()
            recorder.record([ad])
            steps.append(Cost(time.monotonic() - began))
    mean = combined(steps, fmean)
    print(f"| One more run of that job | {mean.seconds * 1000:.0f} ms | | | | 50 ms |", flush=True)


def upgrade(bench):
    """1.0.0 itself, from this repository's history, imports a million jobs."""
    source = unpack_release(bench.directory / "1.0.0")
    history, state_dir = write_history(bench.directory / "history", 10**6), bench.directory / "upgraded"
    variables = environment(pool_name="test", state_dir=state_dir)
    first = run([sys.executable, "-m", "condormeter", "import", history], variables | {"PYTHONPATH": str(source)})
    history.unlink()
    show("1.0.0 imports 1,000,000 jobs", first, first)
    show("`upgrade` of that ledger", run([*COMMAND, "upgrade"], variables), first)
    shutil.rmtree(state_dir)


def beside(bench):
    """The daemon polls 1,000 running jobs every 2 s."""
    history = write_history(bench.directory / "history", 100_000, first_cluster=900_000)
    with bench.pool() as pool:
        pool.run("./load", AP1, "running", 1000, user="alice")
        daemon = bench.new_daemon(pool, interval_seconds=2, influx_url="")
        fill(daemon.state_dir, 400_000)
        daemon.environment["CONDORMETER_ENERGY_DEFAULT_WATTS_PER_CORE"] = "9"
        with daemon:
            daemon.await_polls(AP1)
            for work, command in (
                ("`recompute` of 400,000 jobs", ["recompute"]),
                ("an import of 100,000", ["import", history]),
            ):
                before, began, slowest_seconds = daemon.metric("polls_total", AP1), time.monotonic(), 0
                with subprocess.Popen(
                    [*COMMAND, *command], env=daemon.environment, stderr=subprocess.DEVNULL
                ) as process:
                    while process.poll() is None:
                        asked = time.monotonic()
                        polls = daemon.metric("polls_total", AP1) - before
                        slowest_seconds = max(slowest_seconds, time.monotonic() - asked)
                        time.sleep(0.5)
                seconds = time.monotonic() - began
                assert process.returncode == 0
                made = f"{polls:.0f} of {seconds // 2:.0f} polls; `/metrics` within {slowest_seconds:.2f} s"
                print(f"| Beside {work}: {made} | {seconds:.0f} s | | | | nine in ten |", flush=True)
