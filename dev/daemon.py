"""The real daemon in a process of its own, configured by environment."""

import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

from dev.servers import reserve_port, wait_until

COMMAND = [sys.executable, "-m", "condormeter"]
RELEASES = ("23f1a99", "3d23caf")
"""The commits of 1.0.0 and 1.1.0."""


def environment(**settings):
    """Shuts out this machine's own HTCondor and condormeter configuration."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("CONDORMETER_")}
    own = {f"CONDORMETER_{name.upper()}": str(value) for name, value in ({"config": os.devnull} | settings).items()}
    return inherited | {"CONDOR_CONFIG": "ONLY_ENV"} | own


def unpack_release(directory, commit=RELEASES[0]):
    """A release, by default 1.0.0, from this repository's history. Returns what PYTHONPATH must be to run it."""
    directory.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "daemon"], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-xC", directory], input=archive, check=True)
    return directory / "daemon"


class Daemon:
    def __init__(self, directory, pool_address, influx_url=None, **settings):
        self.state_dir = Path(directory) / "state"
        self.log_path = Path(directory) / "daemon.log"
        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        self.port = reserve_port(self)
        defaults = {"interval_seconds": 1, "pool_name": "test", "health_port": self.port, "influx_rollup_seconds": 2}
        place = {"state_dir": self.state_dir, "pools": pool_address, "influx_url": influx_url or ""}
        self.environment = environment(**defaults | place | settings)

    def start(self):
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen([*COMMAND, "run"], env=self.environment, stderr=log)
        return self

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(20)
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    __enter__ = start

    def __exit__(self, *_):
        self.stop()

    def command(self, *arguments):
        command = [*COMMAND, *map(str, arguments)]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True, check=False)

    def once(self):
        done = self.command("run", "--once")
        assert done.returncode == 0, done.stderr
        return done

    def succeed(self, *arguments):
        done = self.command(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def report(self, *arguments):
        return json.loads(self.succeed("report", *arguments, "--format", "json"))

    def log(self):
        text = self.log_path.read_text()
        assert "\nTraceback" not in text, text[text.find("\nTraceback") :]
        return [json.loads(line) for line in text.splitlines()]

    def get(self, route):
        with urllib.request.urlopen(f"http://127.0.0.1:{self.port}{route}", timeout=20) as response:
            return response.read().decode()

    def metric(self, name, schedd=None):
        """None until the daemon listens and has the figure."""
        wanted = f'condormeter_schedd_{name}{{schedd="{schedd}"}} ' if schedd else f"condormeter_{name} "
        assert self.process.poll() is None, self.log_path.read_text()
        try:
            lines = self.get("/metrics").splitlines()
        except OSError:
            return None
        return next((float(line.removeprefix(wanted)) for line in lines if line.startswith(wanted)), None)

    def await_polls(self, schedd, count=2):
        before = wait_until(
            lambda: self.metric("up", schedd) is not None and self.metric("polls_total", schedd), schedd
        )
        wait_until(lambda: self.metric("polls_total", schedd) >= before + count, f"{count} polls of {schedd}")
