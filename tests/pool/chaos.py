"""Jobs flow through a real pool while the daemon, its ledger, InfluxDB and the schedds are knocked over at random."""

import random
import shutil
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from dev.daemon import COMMAND, RELEASES, Daemon, unpack_release
from dev.pool import AP1, AP2, Pool
from dev.servers import Influx, wait_until
from tests.helpers import copy_ledger, make_recheck_due
from tests.pool.tally import tally

BATCH_JOBS, FORGED_EVERY = 50, 11


class Chaos:
    def __init__(self, directory, pool, influx, jobs):
        self.directory, self.pool, self.influx, self.jobs = directory, pool, influx, jobs
        self.daemon = Daemon(directory, pool.address, influx.url, condor_timeout_seconds=3)
        self.figures, self.submitted, self.is_fed = Counter(), set(), threading.Event()
        self._present_release = self.daemon.environment
        self._ledger_in_use = threading.Lock()
        self._backup = None

    def feed(self, vanilla_every):
        for batch in range(self.jobs // BATCH_JOBS):
            schedd, owner = (AP1, AP2)[batch % 2], ("alice", "bob")[batch % 3 == 0]
            # Shadows and starters are slow on two cores, so most jobs run inside the schedd.
            universe = "scheduler" if batch // 2 % vanilla_every else "vanilla"
            description = (
                f"universe = {universe}\nexecutable = /bin/true\ntransfer_executable = false\nqueue {BATCH_JOBS}"
            )
            # Earlier releases believed any ad.
            is_forged = self._is_upgraded and batch % FORGED_EVERY == FORGED_EVERY - 1
            description = f"hold = {is_forged}\n{description}"
            first = self.pool.run("condor_submit", "-terse", "-name", schedd, user=owner, stdin=description)
            cluster = first.split(".")[0]
            self.submitted.update((schedd, f"{cluster}.{proc}") for proc in range(BATCH_JOBS))
            if is_forged:
                self._forge(schedd, owner, cluster, universe)
            if batch % 2:
                wait_until(lambda: self._queued() < 6 * BATCH_JOBS, "room in the queue", 300)
        wait_until(lambda: not self._queued(), "the last jobs", 300)

    def _forge(self, schedd, owner, cluster, universe):
        """A held batch takes the id of another job, and claims to run elsewhere or on no cores."""
        borrowed = self.pool.run("condor_history", "-name", schedd, "-limit", 1, "-af", "GlobalJobId").strip()
        claims = ["RoutedToJobId", '"1.0"', "MachineAttrCpus0", 0] if universe == "vanilla" else []
        self.pool.run("condor_qedit", "-name", schedd, cluster, "GlobalJobId", f'"{borrowed}"', *claims, user=owner)
        self.pool.run("condor_release", "-name", schedd, cluster, user=owner)
        self.figures["forged jobs"] += BATCH_JOBS

    def _queued(self):
        return sum(
            len(self.pool.run("condor_q", "-all", "-name", name, "-af", "ProcId").split()) for name in (AP1, AP2)
        )

    def take_release(self, number):
        """After the last of the earlier releases comes the present code."""
        # Other threads watch the environment, so it must not be the present one meanwhile.
        if number < len(RELEASES):
            source = unpack_release(self.directory / f"release{number}", RELEASES[number])
            self.daemon.environment = self._present_release | {"PYTHONPATH": str(source)}
        else:
            self.daemon.environment = self._present_release

    @property
    def _is_upgraded(self):
        return self.daemon.environment is self._present_release

    def kill(self, chance, ledger_faults):
        """While the daemon is down, it may be upgraded, or lose its ledger."""
        time.sleep(chance.uniform(0.2, 5))
        daemon, done = self.daemon, len(self.submitted) / self.jobs
        assert daemon.process.poll() is None, daemon.log_path.read_text()
        workers = psutil.Process(daemon.process.pid).children()
        if not self._backup and (daemon.state_dir / "ledger.sqlite3").exists() and chance.random() < 0.5:
            self._backup = copy_ledger(daemon.state_dir, self.directory / "backup")
        daemon.kill()
        wait_until(lambda: not any(map(is_alive, workers)), "the workers to die with the daemon", 10, 0.05)
        faults_so_far = self.figures["restores"] + self.figures["losses"]
        if not self._is_upgraded:
            if done > 0.07 * (self.figures["upgrades"] + 1):
                self.figures["upgrades"] += 1
                self.take_release(self.figures["upgrades"])
        elif faults_so_far < min(ledger_faults, int(done * (ledger_faults + 1))) and self._backup:
            self._replace_ledger(is_lost=faults_so_far % 2)
        daemon.start()
        if self.figures["kills"] % 25 == 24:
            # To read a long history again takes longer than the time between two kills.
            wait_until(lambda: (daemon.metric("polls_total", AP1) or 0) > 1, "a whole poll", 900)

    def _replace_ledger(self, is_lost):
        with self._ledger_in_use:
            for path in self.daemon.state_dir.glob("ledger.sqlite3*"):
                path.unlink()
            if not is_lost:
                shutil.move(self._backup / "ledger.sqlite3", self.daemon.state_dir)
                self._backup = self._backup.rmdir()
        self.figures["losses" if is_lost else "restores"] += 1

    def import_files(self, chance):
        """Of what the daemon reads too. One import in three is killed."""
        time.sleep(chance.uniform(2, 10 + self.jobs / 1000))
        wait_until(lambda: self._is_upgraded, "the upgrade", 3600)
        path = wait_until(lambda: sorted(self.pool.directory.glob("ap?/*history*")), "a history")
        with self._ledger_in_use, suppress(FileNotFoundError):  # The file may have been rotated.
            copy = shutil.copy(chance.choice(path), self.directory / "imported")
            try:
                timeout = chance.choice((chance.uniform(0.5, 4), 900, 900))
                command = [*COMMAND, "import", copy]
                done = subprocess.run(
                    command, env=self._present_release, timeout=timeout, capture_output=True, text=True, check=False
                )
            except subprocess.TimeoutExpired:
                assert timeout < 900
            else:
                assert "Traceback" not in done.stderr, done.stderr
                self.figures["whole imports"] += done.returncode == 0

    def stop_influx(self, chance):
        time.sleep(chance.uniform(2, 12 + self.jobs / 2500))
        self.influx.stop()
        time.sleep(chance.uniform(1, 6))
        self.influx.start()

    def freeze(self, chance):
        time.sleep(chance.uniform(2, 20 + self.jobs / 2500))
        schedd = self.pool.schedd_process(chance.choice((AP1, AP2)))
        schedd.send_signal(signal.SIGSTOP)
        time.sleep(chance.uniform(1, 6))
        schedd.send_signal(signal.SIGCONT)


def play(directory, *, seed, vanilla_every, jobs, kills, outages, rotations, imports, restores, losses, upgrades):
    """Returns how often each fault happened, and the tally."""
    # A record takes 2 to 4 KB. Rotated files are all kept. HTCondor names them by the second, and a second rotation
    # in that second overwrites the first, so jobs may leave the queue only so fast.
    file_bytes = jobs * 1200 // rotations
    config = f"""
        MAX_HISTORY_LOG = {file_bytes}
        JOB_IS_FINISHED_INTERVAL = 1
        JOB_IS_FINISHED_COUNT = {file_bytes // 8000}
        MAX_HISTORY_ROTATIONS = 500
        MAX_EPOCH_HISTORY_ROTATIONS = 50
        START_SCHEDULER_UNIVERSE = TotalSchedulerJobsRunning < 20
        SCHEDD_INTERVAL = 1
        NUM_CPUS = 8
        PER_JOB_HISTORY_DIR =
    """
    with Pool("25", config) as pool, Influx(directory / "influx") as influx:
        influx.create("condormeter")
        chaos = Chaos(directory, pool, influx, jobs)
        figures, daemon = chaos.figures, chaos.daemon

        def repeat(name, fault, is_enough):
            chance = random.Random(f"{seed} {name}")
            while not (is_enough() and chaos.is_fed.is_set()):
                fault(chance)
                figures[name] += 1

        faults = [
            (
                "kills",
                lambda chance: chaos.kill(chance, restores + losses),
                lambda: figures["kills"] >= kills and figures["losses"] >= losses,
            ),
            ("outages", chaos.stop_influx, lambda: figures["outages"] >= outages),
            ("freezes", chaos.freeze, lambda: figures["freezes"] >= outages),
            ("imports", chaos.import_files, lambda: figures["whole imports"] >= imports),
        ]
        if upgrades:
            chaos.take_release(0)
        daemon.start()
        try:
            with ThreadPoolExecutor(len(faults)) as threads:
                running = [threads.submit(repeat, *fault) for fault in faults]
                try:
                    chaos.feed(vanilla_every)
                finally:
                    chaos.is_fed.set()
                for job in running:
                    job.result()
        finally:
            daemon.kill()
        daemon.once()
        if any(influx.directory.rglob("*.tsm")):
            # Until its files are merged, InfluxDB may answer with overwritten values. Merging can keep some of them.
            influx.compact("condormeter")
            figures["lost until the recheck"] = tally(pool, influx, chaos.submitted)["lost"]
            make_recheck_due(daemon.state_dir)
            daemon.once()
        return (
            {"upgrades": 0, **figures}
            | {"jobs": len(chaos.submitted), "rotations": len(list(pool.directory.glob("ap?/history.*")))}
            | {"gaps": sum(entry["event"] == "history.gap" for entry in daemon.log())}
            | tally(pool, influx, chaos.submitted)
        )


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
