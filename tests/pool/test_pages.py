"""The pages over a live daemon, as real jobs start, are held and end."""

import re
from html import unescape

from dev.daemon import Daemon
from dev.pool import AP1
from dev.scenarios.jobs import Job
from dev.servers import Web, wait_until
from tests.pool.conftest import FAST_TIMERS


def test_the_pages_follow_a_job(played_25, tmp_path):
    pool, daemon = played_25.pool, Daemon(tmp_path, played_25.pool.address, sample_every_polls=1, **FAST_TIMERS)
    with daemon:
        daemon.await_polls(AP1, 1)
        with Web(tmp_path / "web", "--state-dir", daemon.state_dir) as site:

            def shows(path, pattern):
                def text():
                    return " ".join(unescape(re.sub("<[^>]*>", " ", site.ask(path).text)).split())

                wait_until(lambda: re.search(pattern, text()), f"{path} to show {pattern}", 90, 1)

            job = Job(pool, "paged", "0.3:200,0.3:2", user="bob")
            huge = Job(pool, "paged-huge", "0:1", "request_memory = 999999", user="bob")
            shows("batch?batch=paged", f"Running: 1 job, on 1 core.*Running jobs .*{job.id}")
            shows("owner?owner=bob", "Waiting and held jobs .*paged-huge idle 1 .*unmatchable .*most Memory on offer")
            shows("search?q=paged-huge", "Batch paged-huge.*unmatchable")
            shows("daemons", f"schedd {AP1} ")
            shows(f"job?id={job.id}", "CPU cores .*busy allocated Memory GiB .*peak so far allocated")
            job.do("condor_hold")
            shows("batch?batch=paged", "Jobs without a slot: 1 held.*user_hold .*condor_release")
            job.do("condor_release", 3).finish()
            shows(f"job?id={job.id}", "completed .*It was on hold for .*held: ")
            shows("batch?batch=paged", f"No job is idle or held.*Recent jobs .*{job.id} .*completed")
            shows("", r"ago\. (Running|No job is running).*(No alert is firing|Firing)")
            huge.do("condor_rm")
            daemon.stop()
            shows("", "no daemon is polling.*Nothing is being checked")
            daemon.start()
