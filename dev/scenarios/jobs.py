"""The jobs that every real-pool test shares, and what is done to each while they all run side by side."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from dev.pool import AP1, AP2
from dev.scenarios import rescued_dag
from dev.servers import wait_until

POOL_CONFIG = """
SYSTEM_JOB_MACHINE_ATTRS_HISTORY_LENGTH = 5
DAEMON_LIST = $(DAEMON_LIST) JOB_ROUTER
JOB_ROUTER_POLLING_PERIOD = 2
JOB_ROUTER_SCHEDD1_NAME = ap1@pool.test
JOB_ROUTER_SCHEDD2_NAME = ap1@pool.test
JOB_ROUTER_ROUTE_NAMES = Local
JOB_ROUTER_ROUTE_Local @=end
  UNIVERSE vanilla
  REQUIREMENTS WantRouting =?= true
  SET WantRouting false
  SET Requirements true
@end
GRIDMANAGER_JOB_PROBE_INTERVAL = 3
CONDOR_JOB_POLL_INTERVAL = 3
GRIDMANAGER_CONTACT_SCHEDD_DELAY = 1
C_GAHP_CONTACT_SCHEDD_DELAY = 1
GRIDMANAGER_LOG = $(POOL_DIR)/work/GridmanagerLog.$(USERNAME)
UNUSED_CLAIM_TIMEOUT = 5
# A shadow that is not used again keeps its job's id on its command line.
SHADOW_WORKLIFE = 0
"""
HOSTILE = 'a b,c=d\\"e\\\\ <i>[red]=1+1'


class Job:
    def __init__(self, pool, name, plan, settings="", schedd=AP1, **options):
        self.pool, self.name, self.schedd = pool, name, schedd
        self.id = pool.submit(name, plan, settings, schedd=schedd, **options)

    def after(self, seconds, start=0):
        def ran_long_enough():
            clocks = self.pool.clocks(self.name)
            return len(clocks) > start and clocks[start]["wall"] >= seconds

        wait_until(ran_long_enough, f"{self.name} to run for {seconds} s", 240)
        return self

    def do(self, tool, then_wait_seconds=0):
        self.pool.run(tool, "-name", self.schedd, self.id)
        time.sleep(then_wait_seconds)
        return self

    def until(self, expression):
        def holds():
            return self.pool.attribute(self.id, expression, self.schedd) == "true"

        wait_until(holds, f"{self.name}: {expression}", 150, 3)
        return self

    def finish(self):
        def is_in_history():
            return self.pool.run("condor_history", "-name", self.schedd, self.id, "-af", "ClusterId", check=False)

        wait_until(lambda: not self.pool.attribute(self.id, "ClusterId", self.schedd), self.name, 300, 4)
        wait_until(is_in_history, f"{self.name} to reach history")
        return self

    def kill_shadow(self):
        kill_shadows(self.pool.schedd_process(self.schedd).children(), self.id)
        return self


def kill_shadows(processes, job_id=None):
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # A schedd's other children come and go.
            if process.name() == "condor_shadow" and (job_id is None or job_id in process.cmdline()):
                process.kill()


def reconnect(pool):
    job = Job(pool, "reconnected", "0.15:50", schedd=AP2).after(22)
    schedd = pool.schedd_process(AP2)
    children = schedd.children()
    schedd.kill()
    kill_shadows(children)
    return job.finish()


def on_second_schedd(pool):
    """In turn, because the reconnect kills this schedd."""
    reconnected = reconnect(pool)
    grid = f"universe = grid\ngrid_resource = condor {AP1} {pool.address}\n+remote_requirements = true"
    forwarded = Job(pool, "grid", "0.1:8", grid, schedd=AP2)
    return [reconnected, Job(pool, "second", "0.2:12", schedd=AP2, user="bob").finish(), forwarded.finish()]


def play(pool):
    """Returns the jobs by name, once all have ended."""
    group = 'accounting_group = physics\n+Project = "higgs"'
    scripts = [
        lambda: Job(pool, "efficient", "0.4:30", group).finish(),
        lambda: Job(pool, "wasteful", "0.05:30", f"request_cpus = 4\n{group}", user="bob").finish(),
        lambda: Job(pool, "short", "0:0.2").finish(),
        lambda: Job(pool, "failing", "0:3=7", f'+Project = "{HOSTILE}"').finish(),
        lambda: Job(pool, "evicted", "0.3:200,0:25").after(22).do("condor_vacate_job").finish(),
        lambda: Job(pool, "held", "0.1:200,0.1:12").after(14).do("condor_hold", 10).do("condor_release").finish(),
        lambda: Job(pool, "removed", "0.1:200").after(14).do("condor_rm").finish(),
        lambda: Job(pool, "abandoned", "0.1:200").after(14).do("condor_hold", 12).do("condor_rm").finish(),
        lambda: Job(pool, "unstarted", "0:1", "hold = true").do("condor_rm").finish(),
        lambda: Job(pool, "retried", "0.2:10=1,0.1:12=1,0.2:8", "max_retries = 3").finish(),
        lambda: Job(pool, "exithold", "0.1:8=3", "on_exit_hold = true").until("JobStatus == 5"),
        lambda: Job(pool, "lingering", "0.1:8", "leave_in_queue = JobStatus == 4").until("JobStatus == 4"),
        lambda: Job(pool, "local", "0.2:12", "universe = local").finish(),
        lambda: Job(pool, "routed", "0.1:10", "+WantRouting = true\nrequirements = false").finish(),
        lambda: Job(pool, "orphaned", "0.1:200,0.1:12").after(20).kill_shadow().finish(),
        lambda: Job(pool, "noinput", "0:1", "should_transfer_files = yes\ntransfer_input_files = /no/such/file").until(
            "JobStatus == 5"
        ),
        lambda: Job(
            pool, "checkpointing", "0.2:9=85,0.2:9=85,0.2:9", "checkpoint_exit_code = 85\nshould_transfer_files = yes"
        ).finish(),
        lambda: (
            Job(pool, "suspended", "0.2:200,0.2:14")
            .after(10)
            .do("condor_suspend", 10)
            .do("condor_continue", 12)
            .do("condor_vacate_job")
            .finish()
        ),
    ]

    def staggered(index):
        # Two cores cannot start twenty jobs at once without delaying their clocks by seconds.
        time.sleep(2 * index)
        return scripts[-1 - index]()

    with ThreadPoolExecutor(len(scripts) + 2) as threads:
        second, dag = threads.submit(on_second_schedd, pool), threads.submit(rescued_dag.play, pool)
        jobs = [*threads.map(staggered, range(len(scripts))), *second.result()]
        dag.result()
    # As a parallel job ends, the schedd does nothing else until the startd answers. A slow answer would upset the rest.
    jobs.append(Job(pool, "parallel", "0.1:20", "universe = parallel\nmachine_count = 2\nrequest_cpus = 2").finish())
    return {job.name: job for job in jobs}
