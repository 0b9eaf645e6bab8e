"""What the benchmarks share: a quiet pool, an InfluxDB, and made-up history."""

import itertools
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measure import measuring, run
from dev.daemon import COMMAND, Daemon, environment
from dev.made_up import DAY
from dev.pool import AP1, Pool
from dev.record import recorded

QUIET_POOL = """
DAEMON_LIST = MASTER COLLECTOR SCHEDD
SCHEDD_INTERVAL = 30000
SCHEDD_MIN_INTERVAL = 30000
PERIODIC_EXPR_INTERVAL = 30000
MAX_HISTORY_LOG = 2000000000
MAX_JOBS_PER_OWNER = 2000000
PER_JOB_HISTORY_DIR =
EVENT_LOG =
CLASSAD_LIFETIME = 30000
"""
FURTHER_SCHEDD = """
{name} = $(SCHEDD)
{name}_ARGS = -local-name {name}
{name}.SCHEDD_NAME = {name}@pool.test
{name}.SCHEDD_LOG = $(LOG)/{name}
{name}.SPOOL = $(POOL_DIR)/{name}
{name}.HISTORY = $(POOL_DIR)/{name}/history
{name}_ENVIRONMENT = "_CONDOR_SPOOL=$(POOL_DIR)/{name}"
DAEMON_LIST = $(DAEMON_LIST) {name}
DC_DAEMON_LIST = $(DC_DAEMON_LIST) {name}
"""


class Bench:
    def __init__(self, directory, influx):
        self.directory, self.influx = Path(directory), influx
        self._numbers = itertools.count()

    def pool(self, further_schedds=()):
        names = [schedd.partition("@")[0] for schedd in further_schedds]
        config = QUIET_POOL + "".join(FURTHER_SCHEDD.format(name=name) for name in names)
        pool = Pool("25", config, daemon_ads=1 + len(names))
        for name in names:
            (spool := pool.directory / name).mkdir()
            spool.chmod(0o777)
        return pool

    def new_database(self):
        """The one before goes, so that its compactions do not weigh on the next measurement."""
        number = next(self._numbers)
        self.influx.query("", f'DROP DATABASE "bench{number - 1}"')
        return self.influx.create(f"bench{number}")

    def new_daemon(self, pool, **settings):
        shutil.rmtree(self.directory / "daemon", ignore_errors=True)
        self.database = self.new_database()
        return Daemon(
            self.directory / "daemon",
            pool.address,
            settings.pop("influx_url", self.influx.url),
            influx_bucket=self.database,
            influx_rollup_seconds=900,
            **settings,
        )

    def count(self, measurement):
        return self.influx.query(self.database, f"SELECT count(job_id) FROM {measurement}")[0]["count"]

    def yardstick(self, *arguments, pool=None):
        command = [sys.executable, Path(__file__).with_name("yardsticks.py"), *arguments]
        return run(command, environment(), pool.schedd_processes() if pool else ())

    def cold(self, pool, measurement, expected):
        cost = run([*COMMAND, "run", "--once"], self.new_daemon(pool).environment, pool.schedd_processes())
        assert self.count(measurement) == expected
        return cost


@contextmanager
def stepping(daemon, pool):
    """Yields a function that polls once and returns the cost."""
    command = [sys.executable, "-m", "benchmarks.stepper"]
    with subprocess.Popen(
        command, env=daemon.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def poll():
            with measuring(process.pid, pool.schedd_processes()) as cost:
                print(file=process.stdin, flush=True)
                assert (answer := process.stdout.readline()) == "ok\n", answer
            return cost

        yield poll


def write_history(path, count, first_cluster=1000):
    """Copies of a real record, by 200 owners, that end evenly over the last 30 days."""
    record = next(
        record for record in recorded("25", "history").split("\n*** ") if 'JobBatchName = "efficient"' in record
    )
    varied = {
        "GlobalJobId": f'"{AP1}#%(cluster)d.%(proc)d#%(start)d"',
        "ClusterId": "%(cluster)d",
        "ProcId": "%(proc)d",
        "Owner": '"user%(owner)d"',
        "RemoteUserCpu": "%(cpu)d.0",
        "CumulativeRemoteUserCpu": "%(cpu)d.0",
        **dict.fromkeys(("QDate", "JobStartDate", "JobCurrentStartDate", "JobCurrentStartExecutingDate"), "%(start)d"),
        **dict.fromkeys(("CompletionDate", "EnteredCurrentStatus"), "%(end)d"),
        **dict.fromkeys(("RemoteWallClockTime", "LastRemoteWallClockTime"), "%(wall)d.0"),
    }
    values = dict(line.replace("%", "%%").split(" = ", 1) for line in record.splitlines()[1:]) | varied
    template = "".join(f"{name} = {value}\n" for name, value in values.items())
    template += "*** Offset = 0 ClusterId = %(cluster)d ProcId = %(proc)d CompletionDate = %(end)d\n"
    now = int(time.time())
    with path.open("w") as file:
        for number in range(count):
            end, wall, cluster = (
                now - (count - number) * 30 * DAY // count,
                600 + number * 7919 % 10_000,
                first_cluster + number // 100,
            )
            file.write(
                template
                % {
                    "cluster": cluster,
                    "proc": number % 100,
                    "owner": cluster % 200,
                    "start": end - wall,
                    "end": end,
                    "wall": wall,
                    "cpu": wall * 0.8,
                }
            )
    return path
