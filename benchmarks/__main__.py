"""`make bench`, or `make bench ONLY="running dag"`. Prints a table like those of docs/performance.md."""

import sys
import tempfile

from benchmarks import alerts, ledger, metrics, polling, records, reports, web
from benchmarks.bench import Bench
from dev.pool import CACHE
from dev.servers import Influx

ALL = [polling.running, polling.idle, polling.scale, records.backfill, records.imports]
ALL += [records.long_backfill, records.large_ledger, records.dag]
ALL += [reports.small_reports, reports.large_reports, reports.columnar, ledger.many_runs, ledger.upgrade, ledger.beside]
ALL += [reports.planning, alerts.quiet_month, web.pages, web.poll_beside_readers, metrics.scrape]
by_name = {benchmark.__name__: benchmark for benchmark in ALL}
if unknown := set(sys.argv[1:]) - by_name.keys():
    sys.exit(f"no benchmark {', '.join(unknown)}; choose from {', '.join(by_name)}")
CACHE.mkdir(parents=True, exist_ok=True)
with tempfile.TemporaryDirectory(dir=CACHE) as directory, Influx(f"{directory}/influx") as influx:
    print("| Work | Time | Ratio | Peak memory | Schedd's CPU | Target |\n|---|--:|--:|--:|--:|---|", flush=True)
    bench = Bench(directory, influx)
    for name in sys.argv[1:] or by_name:
        by_name[name](bench)
