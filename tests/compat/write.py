"""Have a release write its folder here: `python -m tests.compat.write FOLDER`, in a checkout of that release.

It drives the command line alone, against a real pool and a real InfluxDB. A released folder never changes.
"""

import gzip
import json
import shutil
import sys
import tempfile
from pathlib import Path

from dev.daemon import Daemon
from dev.made_up import DAY, HOUR, T0, epoch, finished, long_form
from dev.pool import AP1, Pool
from dev.record import RECORDINGS
from dev.servers import Influx, free_port
from tests.helpers import ROOT
from tests.webserver import webserver

SETTINGS = {
    "attributes_tags": '{"project": "Project"}',
    "attributes_number_fields": '{"disk_kib": "DiskUsage"}',
    "energy_co2_grams_per_kwh": 250,
    "alerts_low_efficiency": 0.9,
    "alerts_sustained_seconds": 0,
    "condor_cpu_update_seconds": 10**9,
}
LOG_OPTIONS = ["--log-timezone", "UTC", "--log-schedd", AP1]
REPORTS = [
    "report runs",
    "report jobs --unfinished",
    "report running",
    "report usage",
    "report usage --by group,project,day --timezone Asia/Kolkata",
    "report usage --by month,host --since 2026-01-02T03:04:05 --until 2026-02-01",
    "report efficiency --by batch",
    "report capacity --until 2026-01-08",
    "report capacity --section waits",
    "report capacity --section slots",
    "report dag",
    "report dag --section critical_path",
    "job 2.0 --schedd made-up",
    "job 2.0 --schedd made-up --section job",
    "report failures",
    "report hosts",
    "report usage --by group --group-depth 1",
    "report whatif --machines 2x8:64:2 --since 2026-01-01 --until 2026-01-08",
]


def made_up_ads():
    """What the recordings lack: GPUs, a signal, runs of several days, and corrections to what was sent."""
    machine = {"schedd": "made-up", "MachineAttrHS06PerSlot0": 11, "MachineAttrHS06perWatt0": 3, "Project": "a b"}
    gpu = {"RequestGPUs": 2, "GPUsAverageUsage": 1.25, "RequestMemory": 4096, "ResidentSetSize": 3_000_000}
    again = {"JobStartDate": T0 + 60, "RemoteWallClockTime": 3.0 * DAY, "NumShadowStarts": 2, "RequestCpus": 4}
    early = [
        finished(5 * HOUR, 9000, 1, T0 + 77, RemoteSysCpu=31.0, DiskUsage=70, **machine | gpu),
        finished(DAY, 2 * DAY, 2, T0 + 3 * DAY, CumulativeRemoteUserCpu=5.0 * DAY, **machine | again),
        finished(99, 7, 3, T0 + DAY, ExitBySignal=True, ExitSignal=9, AcctGroup="physics.cms", **machine),
        epoch(HOUR, 1800, 4, T0 + 2 * DAY, ExitCode=0, **machine),
    ]
    late = [
        epoch(2 * DAY, 3 * DAY, 2, T0 + 60, LastVacateTime=T0 + 60 + 2 * DAY, RequestCpus=4, **machine),
        finished(HOUR, 1801, 4, T0 + 2 * DAY, **machine),
        finished(40 * DAY, DAY, 5, T0 + 5 * DAY, Owner="bob", CumulativeSuspensionTime=600, **machine),
    ]
    return early, late


def write(folder, scratch):
    def keep(name, content):
        (folder / f"{name}.gz").write_bytes(gzip.compress(content, mtime=0))

    def keep_lines(name):
        keep(name, "".join(f"{line}\n" for request in requests if request.body for line in request.lines).encode())
        requests.clear()

    def run(daemon, *arguments, code=0):
        done = daemon.command(*arguments)
        assert done.returncode == code, done.stderr
        return done.stdout

    for name, ads in zip(("early.ads", "late.ads"), made_up_ads(), strict=True):
        keep(name, long_form(ads).encode())
    early = [folder / "early.ads.gz", RECORDINGS / "25/history.gz"]
    late = [folder / "late.ads.gz", *(RECORDINGS / f"25/{name}" for name in ("epochs.gz", "ap1-alice.log.gz", "flow"))]
    with (
        Pool("25", "DAEMON_LIST = MASTER COLLECTOR SCHEDD STARTD", daemon_ads=2) as pool,
        Influx(scratch / "influx") as influx,
        webserver(lambda request: request.forward(influx.url)) as (url, requests),
    ):
        influx.create("condormeter")
        pool.run("./load", AP1, "running", 5, user="alice")
        online = Daemon(scratch, pool.address, url, **SETTINGS)
        offline = Daemon(scratch, pool.address, f"http://127.0.0.1:{free_port()}", **SETTINGS)
        run(online, "import", *early)
        assert "alert.fired" in online.once().stderr
        keep_lines("delivered.lines")
        run(offline, "import", *late, *LOG_OPTIONS, code=1)
        run(offline, "run", "--once", code=1)
        keep("queue.ads", pool.run("condor_q", "-all", "-long").replace(str(pool.directory), "/pool").encode())
        keep("ledger.sqlite3", (online.state_dir / "ledger.sqlite3").read_bytes())
        reports = {
            command: [json.loads(run(online, *command.split(), "--format", "json")), csv.partition("\n")[0]]
            for command in REPORTS
            if (csv := run(online, *command.split(), "--format", "csv"))
        }
        keep("reports.json", json.dumps(reports).encode())
        run(online, "import", early[0])
        keep_lines("undelivered.lines")
        run(online, "resend")
        keep_lines("resent.lines")
        how = {"pool": pool.address, "settings": SETTINGS, "log_options": LOG_OPTIONS}
    (folder / "how.json").write_text(json.dumps(how, indent=1) + "\n")
    shutil.copy(ROOT / "config/condormeter.toml", folder)


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as directory:
        write(target, Path(directory))
