"""Finished jobs: from a real schedd's history, from files, and in a DAG's log."""

import random
import shutil
from statistics import fmean

from benchmarks.bench import stepping, write_history
from benchmarks.measure import combined, in_turns, run, show
from condormeter.ledger.opening import open_ledger
from condormeter.ledger.outbox import mark_delivered, open_cursors
from condormeter.ledger.tables import JOBS as JOB_TABLE
from condormeter.ledger.tables import RUNS
from condormeter.outputs.influx.backlog import OUTPUT
from dev.daemon import COMMAND, environment
from dev.made_up import T0, event

JOBS = 100_000


def backfill(bench):
    with bench.pool() as pool:
        write_history(pool.directory / "ap1/history", JOBS)
        bare, cold = in_turns(
            lambda: bench.yardstick("history", pool.address, pool=pool), lambda: bench.cold(pool, "condor_run", JOBS)
        )
    show("Bare history read, 100,000 jobs", bare, bare)
    show("Backfill into ledger and InfluxDB", cold, bare, "3.5")


def long_backfill(bench):
    """The long one takes minutes, in which the machine's speed drifts. So the short one runs on either side."""
    costs = []
    with bench.pool() as pool:
        for count in (JOBS, 10 * JOBS, JOBS):
            write_history(pool.directory / "ap1/history", count)
            costs.append(bench.cold(pool, "condor_run", count))
    short = combined(costs[::2], fmean)
    show("Backfill of 100,000 jobs", short, short)
    show("The same, 1,000,000", costs[1], short, "12; 1.5 GiB")


def imports(bench):
    history, state_dir = write_history(bench.directory / "history", JOBS), bench.directory / "imported"

    def import_afresh():
        shutil.rmtree(state_dir, ignore_errors=True)
        return run([*COMMAND, "import", history, "--state-dir", state_dir], environment(pool_name="test"))

    bare, whole = in_turns(lambda: bench.yardstick("parse_records", history), import_afresh)
    show("`classad2.parseOne` on 100,000 history records", bare, bare)
    show("`import` of them", whole, bare, "0.5")


def large_ledger(bench):
    costs = []
    for count in (JOBS, 10 * JOBS):
        state_dir = bench.directory / "imported"
        shutil.rmtree(state_dir, ignore_errors=True)
        history = write_history(bench.directory / "history", count)
        costs.append(run([*COMMAND, "import", history, "--state-dir", state_dir], environment(pool_name="test")))
        history.unlink()
    show("Import of 100,000 records", costs[0], costs[0])
    show("Import of 1,000,000", costs[1], costs[0], "about 10; memory within a fifth")
    with open_ledger(state_dir) as ledger:  # As if InfluxDB had it all, which spares minutes that measure nothing.
        ledger.sql.execute("DELETE FROM changed_sums")
        open_cursors(ledger, OUTPUT)
        for table in (RUNS, JOB_TABLE):
            mark_delivered(ledger, OUTPUT, table, ledger.last_id(table.name))
    with bench.pool() as pool:
        quiet = [_quiet_poll(bench, pool, bench.directory / "empty")]
        write_history(pool.directory / "ap1/history", JOBS, first_cluster=900_000)
        quiet.append(_quiet_poll(bench, pool, state_dir))
    show("Poll with nothing new, empty history and ledger", quiet[0], quiet[0])
    show("The same, history of 100,000 and ledger of 1,000,000", quiet[1], quiet[0], "1.5")


def _quiet_poll(bench, pool, state_dir):
    daemon = bench.new_daemon(pool, state_dir=state_dir)
    daemon.once()
    with stepping(daemon, pool) as poll:
        poll()
        return combined([poll() for _ in range(15)])


def dag(bench):
    chance, events, statements = random.Random(1), [], []
    for number in range(42_000):
        kind, cluster = number // 1400, number + 1
        name = f"stage_{chr(97 + kind // 26)}{chr(97 + kind % 26)}_{number:05}"
        submit_time = T0 + kind * 3000 + number % 1400
        start_time, seconds = submit_time + chance.randrange(60), round(chance.lognormvariate(5, 0.4))
        for code, time in ((0, submit_time), (1, start_time), (5, start_time + seconds)):
            events.append((time, code, event(code, time, cluster, cpu=seconds // 2, node=name)))
        statements.append(
            (name, f"JOB {name} node.sub\n" + (f"PARENT {statements[number - 1400][0]} CHILD {name}\n" if kind else ""))
        )
    (log := bench.directory / "large.dag.nodes.log").write_text("".join(text for *_, text in sorted(events)))
    (bench.directory / "large.dag").write_text("".join(text for _, text in statements))
    profile = [*COMMAND, "report", "dag", "--from", log]
    bare, table, page = in_turns(
        lambda: bench.yardstick("event_log", log),
        lambda: run(profile, environment()),
        lambda: run([*profile, "--html", bench.directory / "dag.html"], environment()),
    )
    show("JobEventLog over 42,000 nodes", bare, bare)
    show("`report dag`", table, bare, "3; 500 MiB")
    show("The same with `--html`", page, bare)
