"""Reports over a year, at ten times the runs."""

import csv
import sqlite3
import tempfile
import time
from contextlib import closing
from functools import partial
from itertools import chain

import duckdb

from benchmarks.large_ledger import BATCHES, DAY_RUNS, YEAR, fill
from benchmarks.measure import Cost, in_turns, run, show
from dev.daemon import COMMAND, environment

SUMS = [
    "report usage --by owner",
    "report usage --by group",
    "report usage --by month",
    "report usage --by host",
    "report usage --by batch",
    "report usage --by project",
    "report shares",
    "report efficiency",
    "report capacity",
    "report failures",
    "report hosts",
    "report months",
    "report usage --by batch --top 20",
    "report efficiency --by batch --top 20",
    "report failures --by batch --top 20",
    "report sizes --owner user8",
    "report savings --owner user8",
]


def ledger_of(bench, runs):
    if not (state_dir := bench.directory / f"year{runs}").exists():
        fill(state_dir, runs)
    return state_dir


def compare(bench, command, sizes, target, options=lambda _: YEAR):
    words = {
        runs: [*COMMAND, *command.split(), *options(runs), "--state-dir", ledger_of(bench, runs)] for runs in sizes
    }
    for word in words.values():
        run(word, environment())  # So that both come from the page cache.
    small, large = in_turns(*(partial(run, word, environment()) for word in words.values()))
    show(f"`{command}`, {sizes[0]:,} runs", small, small)
    show(f"The same, {sizes[1]:,}", large, small, target)


def small_reports(bench):
    for command in SUMS:
        compare(bench, command, (30_000, 300_000), "1.5")


def large_reports(bench):
    for command in SUMS:
        compare(bench, command, (10**6, 10**7), "1.5; 2 s; 300 MiB")
    sizes = 10**5, 10**7
    compare(bench, "job", sizes, "1.5", lambda runs: [f"{runs // DAY_RUNS // 2 * BATCHES + 3}.7"])
    compare(bench, "report dag", sizes, "1.5", lambda runs: [f"flow{runs // DAY_RUNS // 2}"])
    for command in ("report now", "report waiting", "report hosts"):
        compare(bench, command, sizes, "1.5", lambda _: [])
    compare(bench, "report runs --owner user8 --top 50", sizes, "1.5")
    size_bytes = (ledger_of(bench, 10**7) / "ledger.sqlite3").stat().st_size
    print(f"| The ledger on disk, for each job | | | {size_bytes / 10**7:.0f} bytes | | |")


def columnar(bench):
    """The design that was not chosen: no rollups, and DuckDB over Parquet. This is its query alone."""
    columns = "owner, start_time, end_time, wall_seconds, cores, cpu_seconds, measured_core_seconds, outcome"
    share = "(least(end_time, 1798761600) - greatest(start_time, 1767225600)) / (end_time - start_time)"
    sums = ", ".join(
        f"sum({measure} * {share})" for measure in ("wall_seconds * cores", "cpu_seconds", "measured_core_seconds")
    )
    costs = []
    for runs in (10**6, 10**7):
        text, parquet = bench.directory / "runs.csv", bench.directory / "runs.parquet"
        with closing(sqlite3.connect(ledger_of(bench, runs) / "ledger.sqlite3")) as ledger, text.open("w") as file:
            csv.writer(file).writerows(chain([columns.split(", ")], ledger.execute(f"SELECT {columns} FROM runs")))
        duckdb.sql(f"COPY (FROM '{text}') TO '{parquet}'")
        text.unlink()

        def query(path=parquet):
            began = time.monotonic()
            assert duckdb.sql(f"SELECT owner, outcome, count(*), {sums} FROM '{path}' GROUP BY ALL").fetchall()
            return Cost(time.monotonic() - began)

        costs += in_turns(query)
    show("DuckDB's query for usage by owner, 1,000,000 runs", costs[0], costs[0])
    show("The same, 10,000,000", costs[1], costs[0])


def planning(bench):
    """The whole year is replayed, and exported."""
    for command, target in (
        ("report whatif --machines 125x80:400:2", "about 10; 60 s; 1 GiB"),
        ("export parquet", "15 s; 400 MiB"),
    ):
        costs = []
        for runs in (10**5, 10**6):
            directory = [tempfile.mkdtemp(dir=bench.directory)] * command.startswith("export")
            costs.append(
                run([*COMMAND, *command.split(), *directory, "--state-dir", ledger_of(bench, runs)], environment())
            )
        show(f"`{command}`, 100,000 runs", costs[0], costs[0])
        show("The same, 1,000,000", costs[1], costs[0], target)
