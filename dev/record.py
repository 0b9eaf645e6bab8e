"""Record the test scenario from real pools into tests/recordings: `python -m dev.record jobs|kinds|troubles`.

tests/compat reads the `jobs` of 25, so its golden output needs them as they are.
"""

import gzip
import json
import sys
import threading
from pathlib import Path

from dev.pool import AP1, AP2, SUITES, Pool
from dev.scenarios import jobs as scenario
from dev.scenarios import node_kinds, troubles
from dev.scenarios.jobs import Job

RECORDINGS = Path(__file__).parent.parent / "tests/recordings"
DAG_ENDINGS = ("", ".dagman.out", ".nodes.log")
LOG_FORMS = {"text": "", "xml": "log_xml = true", "json": "+UserLogUseXML = 2"}


def recorded(version, name):
    return gzip.decompress((RECORDINGS / version / f"{name}.gz").read_bytes()).decode()


def record(version):
    with Pool(version, scenario.POOL_CONFIG) as pool:
        snapshots, done = [], threading.Event()

        def watch():
            while not done.wait(3):
                snapshots.extend(pool.run("condor_q", "-all", "-long", "-name", ap, check=False) for ap in (AP1, AP2))

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            jobs = scenario.play(pool)
        finally:
            done.set()
            watcher.join()

        def read(pattern):
            return "".join(path.read_text() for path in sorted(pool.directory.glob(pattern)))

        clocks = {path.stem: pool.clocks(path.stem) for path in sorted(pool.work.glob("*.0"))}
        files = {
            "queue": "".join(snapshots) + pool.run("condor_q", "-all", "-long", "-name", AP1),
            "history": read("ap?/history"),
            "epochs": read("ap?/epoch_history"),
            "ap1-alice.log": read("work/ap1-alice.log"),
            "EventLog": read("log/EventLog"),
            "slots": pool.run("condor_status", "-long"),
            "truth.json": json.dumps(
                {"jobs": {name: [job.schedd, job.id] for name, job in jobs.items()}, "clocks": clocks}
            ),
        }
        for pattern in ("*.dag", "*.dagman.out", "*.nodes.log"):
            files |= {f"flow/{path.name}": path.read_text() for path in (pool.work / "flow").glob(pattern)}
        keep(pool, files)


def record_kinds(version):
    """Every kind of DAG node, and one job's events in each of the three forms of a log."""
    with Pool(version) as pool:
        for form, settings in LOG_FORMS.items():
            job = Job(pool, form, "0.5:60,0.5:4", f"{settings}\nlog = {pool.work}/{form}.log\nrequest_cpus = 2")
            job.after(8).do("condor_vacate_job").finish()
        directory = node_kinds.play(pool)
        files = {f"kinds/kinds.dag{end}": (directory / f"kinds.dag{end}").read_text() for end in DAG_ENDINGS}
        files |= {f"forms/{form}.log": (pool.work / f"{form}.log").read_text() for form in LOG_FORMS}
        keep(pool, files | {"forms/clocks.json": json.dumps({form: pool.clocks(form) for form in LOG_FORMS})})


def record_troubles(version):
    with Pool(version, troubles.POOL_CONFIG, daemon_ads=2) as pool:
        troubles.play(pool)
        files = {
            path.name: path.read_text() for path in pool.directory.glob("ap1/*history") if "schedd" not in path.name
        }
        files |= {
            "queue": pool.run("condor_q", "-all", "-long"),
            "slots": pool.run("condor_status", "-long"),
            "log": (pool.work / "ap1-alice.log").read_text(),
            "clocks.json": json.dumps({path.stem: pool.clocks(path.stem) for path in pool.work.glob("*.0")}),
        }
        keep(pool, {f"troubles/{name}": text for name, text in files.items()})


def keep(pool, files):
    for name, text in files.items():
        if text:
            (path := RECORDINGS / pool.version / f"{name}.gz").parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(gzip.compress(text.replace(str(pool.directory), "/pool").encode(), mtime=0))


if __name__ == "__main__":
    for suite in SUITES:
        {"jobs": record, "kinds": record_kinds, "troubles": record_troubles}[sys.argv[1]](suite)
