import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest

from dev.daemon import Daemon
from dev.pool import AP1, AP2, Pool, el9_sqlite_variables
from dev.scenarios import jobs as scenario
from dev.servers import wait_until
from tests.helpers import ROOT, need_root

FAST_TIMERS = {"condor_cpu_update_seconds": 13, "condor_timeout_seconds": 20}


@pytest.fixture(scope="session", autouse=True)
def _root():
    need_root()


@contextmanager
def _play(version, influx, directory):
    database = influx.create(f"played{version}")
    with Pool(version, scenario.POOL_CONFIG) as pool:
        settings = {"interval_seconds": 2, "sample_every_polls": 1, "attributes_tags": '{"project": "Project"}'}
        daemon = Daemon(directory, pool.address, influx.url, influx_bucket=database, **FAST_TIMERS, **settings)
        if version == "23":
            daemon.environment |= el9_sqlite_variables()
        # One more column tells the tests how old the run was at its CPU sample.
        print_format = (ROOT / "config/running.pr").read_text().replace("\nWHERE", "\n   StatsLifetimeStarter\nWHERE")
        (pool.work / "running.pr").write_text(print_format)
        printed, done = [], threading.Event()

        def watch():
            while not done.wait(4):
                before, text = time.time(), pool.run("condor_q", "-all", "-name", AP1, "-pr", "running.pr")
                printed.extend((before, time.time(), line.split()) for line in text.splitlines() if line.strip())

        watcher = threading.Thread(target=watch)
        with daemon:
            watcher.start()
            try:
                jobs = scenario.play(pool)
            finally:
                done.set()
                watcher.join()
            daemon.await_polls(AP1, 4)
            daemon.await_polls(AP2, 1)
            wait_until(lambda: daemon.metric("backlog_points") == 0, "delivery")
            loaded = [memory_map.path for memory_map in psutil.Process(daemon.process.pid).memory_maps()]

        def points(measurement, batch=None):
            condition = f"WHERE batch = '{batch}'" if batch else ""
            rows = influx.query(database, f"SELECT * FROM {measurement} {condition}")
            return [row for row in rows if not row.get("superseded")]

        yield SimpleNamespace(
            version=version,
            loaded=loaded,
            pool=pool,
            daemon=daemon,
            jobs=jobs,
            database=database,
            points=points,
            printed=printed,
        )


@pytest.fixture(scope="session")
def played_25(influx, tmp_path_factory):
    """The scenario, watched by a daemon. The pool stays up for tests that need one."""
    with _play("25", influx, tmp_path_factory.mktemp("played")) as played:
        yield played


@pytest.fixture(scope="session")
def played_23(influx, tmp_path_factory):
    with _play("23", influx, tmp_path_factory.mktemp("played")) as played:
        yield played


@pytest.fixture(params=["25", "23"])
def played(request):
    return request.getfixturevalue(f"played_{request.param}")
