"""A real, throw-away HTCondor pool on loopback. Needs root.

No Python package carries HTCondor's daemons, so they run in a Debian root that mmdebstrap makes once.
"""

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import psutil

from dev.servers import free_port, wait_until

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("DEV_CACHE", "/var/tmp/condormeter-dev"))
SUITES = {"25": "forky", "23": "trixie"}
AP1, AP2 = "ap1@pool.test", "ap2@pool.test"


def bootstrap(suite, root, packages, variant="apt"):
    validity = subprocess.check_output(["apt-config", "dump", "Acquire::Check-Valid-Until"], text=True)
    options = ["--quiet", f"--variant={variant}", f"--include={packages}", f"--aptopt={validity.strip()}"]
    subprocess.run(["mmdebstrap", *options, suite, root], check=True)


def debian_root(version):
    root = CACHE / SUITES[version]
    CACHE.mkdir(parents=True, exist_ok=True)
    with root.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "home/bob").exists():
            shutil.rmtree(root, ignore_errors=True)
            bootstrap(SUITES[version], root, "condor,procps")
            subprocess.run(["chroot", root, "sh", "-c", "useradd -m alice && useradd -m bob"], check=True)
    return root


def el9_sqlite_variables():
    """With these, Python loads Debian 11's SQLite, which is 3.34.1 like EL9's."""
    libraries = CACHE / "sqlite-3.34.1"
    CACHE.mkdir(parents=True, exist_ok=True)
    if not libraries.exists():
        with tempfile.TemporaryDirectory(dir=CACHE) as directory:
            bootstrap("bullseye", root := Path(directory, "root"), "libsqlite3-0", "extract")
            (draft := Path(directory, "lib")).mkdir()
            shutil.copy(next(root.glob("usr/lib/*/libsqlite3.so.0")), draft)
            # A Python that was built for a later SQLite names functions that this one lacks, and never calls them here.
            (draft / "sitecustomize.py").write_text("import os, sys\nsys.setdlopenflags(os.RTLD_LAZY)\n")
            draft.rename(libraries)
    python_path = os.pathsep.join(filter(None, [str(libraries), os.environ.get("PYTHONPATH")]))
    return {"LD_LIBRARY_PATH": str(libraries), "PYTHONPATH": python_path}


class Pool:
    """`directory` has the same path inside and outside the Debian root, so tests can read the pool's files."""

    def __init__(self, version="25", extra_config="", daemon_ads=3):
        self.version = version
        self.root = debian_root(version)
        self.directory = Path(tempfile.mkdtemp(prefix="pool-", dir=CACHE))
        self.work = self.directory / "work"
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.daemon_ads = daemon_ads
        self.environment = {"CONDOR_CONFIG": f"{self.directory}/pool.conf", "PATH": "/usr/sbin:/usr/bin", "TZ": "UTC"}
        place = f"POOL_DIR = {self.directory}\nPOOL_PORT = {self.port}\n"
        (self.directory / "pool.conf").write_text(place + (HERE / "pool.conf").read_text() + extra_config + "\n")

    def __enter__(self):
        self.directory.chmod(0o755)
        self.work.mkdir()
        self.work.chmod(0o777)
        for script in ("burn", "load", "slow-plugin", "gpu-monitor"):
            shutil.copy(HERE / script, self.work)
        # The mounts live in a private namespace, so they vanish with the master.
        script = """set -e; mkdir -p "$0$1"; mount --bind "$1" "$0$1"; mount -t proc proc "$0/proc"
            mount --rbind /dev "$0/dev"; mount --rbind /sys "$0/sys"
            exec chroot "$0" sh -ec 'cd "$0"; mkdir -m 700 keys tokens; mkdir log lock ap1 ap2 execute perjob
                chown condor: log lock ap1 ap2 execute perjob; exec condor_master -f' "$1" """
        self.master = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", script, self.root, self.directory],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            wait_until(self._is_up, "the pool to start", pause_seconds=1)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        family = psutil.Process(self.master.pid).children(recursive=True)
        self.master.send_signal(signal.SIGQUIT)
        for survivor in psutil.wait_procs([psutil.Process(self.master.pid), *family], timeout=10)[1]:
            survivor.kill()
        self.master.wait()
        shutil.rmtree(self.directory)
        (self.root / self.directory.relative_to("/")).rmdir()

    def _is_up(self):
        types = self.run("condor_status", "-any", "-af", "MyType", check=False).split()
        return sum(kind in ("Scheduler", "Machine") for kind in types) >= self.daemon_ads

    def run(self, *command, user="root", stdin="", check=True, retries=2):
        enter = ["nsenter", "--target", str(self.master.pid), "--mount", "--root", "--wd"]
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups", "env", "-C", self.work]
        done = subprocess.run(
            [*enter, *become, *map(str, command)],
            env=self.environment,
            input=stdin,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode and retries and "deadline during authentication" in done.stderr:
            # A busy disk can stall the schedd for that long, and the command has then done nothing.
            return self.run(*command, user=user, stdin=stdin, check=check, retries=retries - 1)
        if check and done.returncode:
            raise RuntimeError(f"{command}: {done.stdout}{done.stderr}")
        return done.stdout

    def submit(self, name, plan, settings="", *, schedd=AP1, user="alice", count=1, options=()):
        """Submit `burn` with a plan, and return the first job's id."""
        description = f"""
            executable = {self.work}/burn
            arguments = {self.work}/{name} {plan}
            transfer_executable = false
            log = {self.work}/{schedd[:3]}-{user}.log
            batch_name = {name}
            {settings}
            queue {count}
        """
        return self.run("condor_submit", "-terse", "-name", schedd, *options, user=user, stdin=description).split()[0]

    @contextmanager
    def advertised(self, name, address):
        """Have the collector list a further schedd."""
        version = "$CondorVersion: 25.0.1 2025-09-28 BuildID: 1 $"
        ad = f'Name = "{name}"\nMyAddress = "{address}"\nCondorVersion = "{version}"\nClassAdLifetime = 9999\n'
        self.run("condor_advertise", "UPDATE_SCHEDD_AD", stdin=f'MyType = "Scheduler"\n{ad}')
        try:
            yield
        finally:
            query = f'MyType = "Query"\nTargetType = "Scheduler"\nRequirements = Name == "{name}"\n{ad}'
            self.run("condor_advertise", "INVALIDATE_SCHEDD_ADS", stdin=query)

    def clocks(self, name):
        """What each start of a job recorded about itself."""
        return [json.loads(path.read_text()) for path in sorted(self.work.glob(f"{name}.[0-9]"))]

    def sample_times(self, clock, age_seconds):
        """The earliest and the latest moment that a CPU sample can show, if it was taken at that age of its run.

        The age counts from a moment between the shadow's birth and the job's first instruction, in whole seconds.
        HTCondor's CPU figure comes from its last look at the processes, which is a second or two older.
        """
        born, _ = self.shadow_times(clock)
        return born + age_seconds - 3, clock["start"] + age_seconds + 1

    def cpu_seconds_around(self, clock, first_time, last_time):
        """What that start had used by just before the first time, and by just after the last.

        A busy machine gives a job its CPU unevenly, so the final figure does not tell. The first is counted as
        HTCondor counts, in whole seconds of user time and of system time.
        """
        lines = (self.work / f".cpu-{clock['start']}").read_text().splitlines()
        series = [tuple(map(float, line.split())) for line in lines]
        least = max((int(user) + int(system) for time, user, system in series if time <= first_time), default=0)
        most = min((user + system for time, user, system in series if time >= last_time), default=sum(series[-1][1:]))
        return least, most

    def _schedd_log(self, schedd):
        return (self.directory / "log" / ("SchedLog" if schedd == AP1 else "Ap2Log")).read_text()

    def logged_times(self, schedd, message):
        dates = re.findall(rf"(?m)^(\d\d/\S+ \S+) .*(?:{message})", self._schedd_log(schedd))
        return [datetime.strptime(f"{date}Z", "%m/%d/%y %H:%M:%S%z").timestamp() for date in dates]

    def shadow_starts(self, schedd, job_id):
        return self._schedd_log(schedd).count(f"add_shadow_birthdate({job_id})")

    def shadow_times(self, clock):
        """When the shadow of that start was born and when it had gone, by the schedd's own log."""
        schedd, job_id, _ = clock["global_id"].split("#")
        log = self._schedd_log(schedd)
        job = re.escape(job_id)
        started = re.findall(rf"starter \(pid (\d+)\) for job {job}\b|for job {job} on .*shadow pid = (\d+)", log)
        pids = "|".join(map("".join, started))
        births = self.logged_times(schedd, rf"add_shadow_birthdate\({job}\)")
        born = max(time for time in births if time <= clock["start"])
        # A parallel job holds its nodes after its shadow has exited, until the schedd has freed the last.
        ends = self.logged_times(schedd, rf"deallocMatchRec\({job}\)")[-1:] or self.logged_times(
            schedd, rf"for job {job} (?:exited|died)|pid (?:{pids})\b.* (?:exited|died)"
        )
        return born, min(time for time in ends if time >= int(clock["start"] + min(1, clock["wall"])))

    def attribute(self, job_id, expression, schedd=AP1):
        return self.run("condor_q", "-name", schedd, job_id, "-af", expression, check=False).strip()

    def processes(self, name):
        return [child for child in psutil.Process(self.master.pid).children(recursive=True) if child.name() == name]

    def schedd_processes(self):
        return [child for child in psutil.Process(self.master.pid).children() if child.name() == "condor_schedd"]

    def schedd_process(self, schedd):
        return next(daemon for daemon in self.schedd_processes() if ("AP2" in daemon.cmdline()) == (schedd == AP2))
