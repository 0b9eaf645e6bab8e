"""A pool that runs out of memory, and a batch that asks for ten times its need: before the policy, and with it."""

import time
from types import SimpleNamespace

from dev.pool import AP1
from dev.servers import wait_until

POOL_CONFIG = """
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
MEMORY = 5120
use policy : Hold_If_Memory_Exceeded
LOCAL_CONFIG_DIR = $(POOL_DIR)/config.d
"""
JOBS, LARGE_PROCS, REQUEST_MIB = 36, (3, 20), 1280
_SETTINGS = f"""request_memory = {REQUEST_MIB}
ballast = member($(ProcId), {{{", ".join(map(str, LARGE_PROCS))}}}) ? 700 : 10
environment = BURN_MEMORY_MIB=$INT(ballast)"""


def run_batch(pool):
    """Return the cluster, and the seconds from its submission until its last job had completed."""
    submit_time = time.time()
    cluster = pool.submit("sweep", "0:9", _SETTINGS, count=JOBS).partition(".")[0]

    def ends():
        times = pool.run("condor_history", "-name", AP1, cluster, "-af", "CompletionDate", check=False).split()
        return len(times) == JOBS and list(map(int, times))

    return cluster, max(wait_until(ends, "the batch", 400, 3)) - submit_time


def install(pool, command, *arguments):
    """Write the policy with this command, and wait until the schedd has read it."""
    path = pool.directory / "config.d/99-condormeter_policy.conf"
    path.parent.mkdir(exist_ok=True)
    command("export", "policy", path, *arguments)
    pool.run("condor_reconfig", "-name", AP1, "-schedd")
    wanted = pool.run("condor_config_val", "CLASSAD_USER_MAPDATA_CondormeterSizes")
    asked = "condor_config_val", "-name", AP1, "-schedd", "CLASSAD_USER_MAPDATA_CondormeterSizes"
    wait_until(lambda: pool.run(*asked, check=False) == wanted, "the schedd to read its configuration")
    return path


def play(pool, daemon):
    first, seconds_before = run_batch(pool)
    daemon.await_polls(AP1)
    install(pool, daemon.succeed, "--sizes")
    second, seconds_after = run_batch(pool)
    daemon.await_polls(AP1, 3)
    return SimpleNamespace(first=first, second=second, seconds_before=seconds_before, seconds_after=seconds_after)
