"""From the wheel to a live page, under a real systemd in a container that shares this machine's loopback."""

import json
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from dev.pool import AP1, Pool, bootstrap
from dev.scenarios.jobs import Job
from dev.servers import free_port, wait_until
from tests.helpers import ROOT, need, pick
from tests.pool.test_release import run
from tests.webserver import webserver

pytestmark = pytest.mark.slow
CONDORMETER = "/opt/condormeter/bin/condormeter"
SHORTER_TIMES = "[Service]\nWatchdogSec=10\nRestartSec=1\n"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    need("systemd-nspawn")
    root = tmp_path_factory.mktemp("systemd") / "root"
    bootstrap("bookworm", root, "systemd,systemd-sysv,dbus,python3-venv,passwd,curl")
    run(sys.executable, "-m", "pip", "wheel", "--wheel-dir", root / "wheels", f"{ROOT}[notify]")
    command = ["systemd-nspawn", "--quiet", "--boot", "--register=no", "--keep-unit", "--console=passive", "-D", root]
    with subprocess.Popen([*command, "--resolv-conf=off", "--link-journal=no"]) as nspawn:

        def find_init():
            return next((own.pid for own in psutil.Process(nspawn.pid).children() if own.name() == "systemd"), None)

        def inside(*command, check=True):
            variables = {"PATH": "/usr/sbin:/usr/bin", "LANG": "C.UTF-8"}
            entered = ["nsenter", "--target", str(init), "--all", "--root", "--wd", *map(str, command)]
            done = subprocess.run(
                entered, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
            )
            assert not (check and done.returncode), (
                done.stdout + done.stderr + inside("journalctl", "-n40", check=False)
            )
            return done.stdout.strip()

        try:
            init = wait_until(find_init, "systemd to boot", 30)
            wait_until(
                lambda: inside("systemctl", "is-system-running", check=False) in ("running", "degraded"), "the boot"
            )
            yield SimpleNamespace(root=root, run=inside)
        finally:
            nspawn.terminate()


def test_from_the_wheel_to_a_live_page(host, influx, database):
    def unit(name, key):
        return host.run("systemctl", "show", "--value", "-p", key, name)

    def page(path):
        return host.run(
            "curl", "--silent", "--location", "--noproxy", "*", f"http://localhost:{port}/{path}", check=False
        )

    port, units = free_port(), host.root / "etc/systemd/system"
    for name, text in (("", SHORTER_TIMES), ("-web", f"[Service]\nEnvironment=CONDORMETER_WEB_PORT={port}\n")):
        (units / f"condormeter{name}.service.d").mkdir()
        (units / f"condormeter{name}.service.d/test.conf").write_text(text)
    with Pool() as pool, webserver() as (hook, requests):
        Job(pool, "one", "0:2").finish()
        began = time.monotonic()
        host.run("python3", "-m", "venv", "/opt/condormeter")
        host.run("/opt/condormeter/bin/pip", "install", "--no-index", "--find-links", "/wheels", "condormeter[notify]")
        said = host.run(
            CONDORMETER, "setup", "--pool", pool.address, "--influx-url", influx.url, "--influx-bucket", database
        )
        assert f"ok    schedd {AP1}" in said
        wait_until(lambda: ">one<" in page("jobs"), "the job on its page")
        print(f"{said}\nFrom the wheels to a live page: {time.monotonic() - began:.0f} s")
        assert pick(influx.query(database, "SELECT batch FROM condor_run"), "batch") == ["one"]

        # The watchdog lets a healthy daemon be, and replaces a frozen one.
        time.sleep(15)
        assert (unit("condormeter", "NRestarts"), unit("condormeter", "ActiveState")) == ("0", "active")
        host.run("systemctl", "kill", "--kill-whom=main", "--signal=STOP", "condormeter")
        wait_until(
            lambda: (unit("condormeter", "NRestarts"), unit("condormeter", "ActiveState")) == ("1", "active"),
            "the watchdog",
        )

        # A secret that only root can read reaches the daemon. A second setup keeps it, and restarts the daemon.
        (host.root / "etc/condormeter/notify-urls").write_text(hook.replace("http", "json"))
        with (host.root / "etc/systemd/system/condormeter.service.d/test.conf").open("a") as file:
            file.write("Environment=CONDORMETER_INTERVAL_SECONDS=2\n")
        host.run(CONDORMETER, "setup")
        pool.submit("broken", "0:0=1", count=10)
        wait_until(lambda: requests, "an alert")
        assert json.loads(requests[0].body)["title"] == "FIRING failing: alice, batch broken"

        # The policy's unit writes as root, in its sandbox. No schedd runs here, so the reconfiguration is a stand-in.
        (host.root / "etc/condor/config.d").mkdir(parents=True)
        (host.root / "usr/sbin/condor_reconfig").symlink_to("/bin/true")
        host.run("systemctl", "stop", "condormeter", "condormeter-web")
        host.run("systemctl", "start", "condormeter-policy")
        assert "JOB_TRANSFORM" in (host.root / "etc/condor/config.d/99-condormeter_policy.conf").read_text()
        host.run("systemctl", "start", "condormeter", "condormeter-web")
        wait_until(lambda: ">broken<" in page("jobs"), "the pages after a restart")
