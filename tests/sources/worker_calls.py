"""Runs in a worker process."""

import fcntl
import os
import time

from condormeter.sources.pool.worker import LongScans


def wait_then_compute(_, folder):
    """It leaves its process id, is quiet until `gate` is unlocked, and then busy until `stop` is there."""
    (folder / f"{os.getpid()}.pid").touch()
    with (folder / "gate").open() as gate:
        fcntl.flock(gate, fcntl.LOCK_SH)
    while not (folder / "stop").exists():
        sum(range(100_000))
    yield True


def scan_in_silence(_, seconds, is_announced):
    yield LongScans() if is_announced else "begun"
    time.sleep(seconds)
    yield "done"
