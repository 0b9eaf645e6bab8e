import fcntl
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from condormeter.settings.sections import CondorSettings
from condormeter.sources.pool.workers import NoAnswerError, Workers
from dev.servers import wait_until
from tests.helpers import ROOT
from tests.sources.worker_calls import scan_in_silence, wait_then_compute


def test_workers_that_were_quiet_take_turns_again(tmp_path):
    def paused_workers():
        return sum(psutil.Process(int(path.stem)).status() == psutil.STATUS_STOPPED for path in tmp_path.glob("*.pid"))

    workers = Workers(CondorSettings(workers=2), variables={"PYTHONPATH": str(ROOT)})
    with workers, ThreadPoolExecutor(6) as threads, (tmp_path / "gate").open("w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        calls = [threads.submit(list, workers.call(wait_then_compute, peer, tmp_path)) for peer in range(6)]
        try:
            wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 6, "quiet workers to give up their turns")
            gate.close()
            wait_until(lambda: paused_workers() == 6 - 2, "all but two busy workers to be paused")
        finally:
            gate.close()
            (tmp_path / "stop").touch()
        assert [call.result() for call in calls] == [[True]] * 6


def test_a_long_scan_may_be_silent_for_longer_than_the_timeout():
    with Workers(CondorSettings(timeout_seconds=1), variables={"PYTHONPATH": str(ROOT)}) as workers:
        assert list(workers.call(scan_in_silence, "schedd", 2, True))[-1] == "done"
        with pytest.raises(NoAnswerError):
            list(workers.call(scan_in_silence, "schedd", 60, False))
