"""Advice does no harm, whatever the runs were."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from condormeter.ledger.opening import scratch_ledger
from condormeter.ledger.profiles import job_profile
from condormeter.model.diagnosis.diagnose import diagnose
from condormeter.model.diagnosis.finding import Context
from condormeter.model.diagnosis.profile import Scarcity
from condormeter.model.facts import Cause, Outcome, Run
from condormeter.model.units import GIB
from dev.made_up import T0

ENDINGS = [
    *[(Outcome.COMPLETED, None)] * 6,
    (Outcome.EVICTED, Cause.PREEMPTED),
    (Outcome.FAILED, Cause.EXIT_CODE),
    (Outcome.HELD, Cause.OUT_OF_MEMORY),
    (Outcome.HELD, Cause.OUT_OF_DISK),
    (Outcome.REMOVED, Cause.REMOVED),
]


@st.composite
def batches(draw):
    cores, gpus = draw(st.sampled_from([1, 4, 32])), draw(st.sampled_from([0, 0, 1, 4]))
    asked_bytes, usual_share = draw(st.sampled_from([2, 16, 400])) * GIB, draw(st.sampled_from([0.05, 0.3, 2]))
    shares, runs = st.floats(0, usual_share) | st.floats(0, 1), []
    for _ in range(draw(st.integers(1, 6))):
        seconds, input_seconds = draw(st.sampled_from([200, 4000, 90_000])), draw(st.sampled_from([0, 0, 9000]))
        outcome, cause = draw(st.sampled_from(ENDINGS))
        wall_seconds = seconds + input_seconds
        run = Run(owner="alice", cores=cores, gpus=gpus, outcome=outcome, cause=cause, exit_code=1)
        run.start_time, run.end_time, run.wall_seconds = T0, T0 + wall_seconds, wall_seconds
        run.input_seconds, run.executing_seconds = input_seconds, seconds
        run.measured_core_seconds, run.executing_core_seconds = wall_seconds * cores, seconds * cores
        run.cpu_seconds = draw(shares) * cores * seconds
        run.gpu_usage = min(1, draw(shares)) * gpus * seconds / wall_seconds if gpus else None
        run.requested_memory_bytes = run.allocated_memory_bytes = run.requested_disk_bytes = asked_bytes
        run.memory_bytes, run.disk_bytes = (round(draw(shares) * asked_bytes) + 1 for _ in range(2))
        runs.append(run)
    return runs


@pytest.fixture(scope="module")
def ledger():
    with scratch_ledger() as ledger:
        yield ledger


@settings(max_examples=400)
@given(runs=batches())
def test_no_suggestion_is_below_what_a_run_needed(ledger, runs):
    for finding in diagnose(job_profile(ledger, runs), Context(Scarcity())):
        for run in runs:
            # HTCondor's figures are in whole seconds, so each may be 2 s off.
            assert (finding.suggested_cores or 999) >= (run.cpu_seconds - 2) / (run.executing_seconds + 2)
            busy_gpus = (run.gpu_usage or 0) * run.wall_seconds / run.executing_seconds
            assert (finding.suggested_gpus or 999) >= busy_gpus - 0.021
            for suggested, used, cause in (
                (finding.suggested_memory_bytes, run.memory_bytes, Cause.OUT_OF_MEMORY),
                (finding.suggested_disk_bytes, run.disk_bytes, Cause.OUT_OF_DISK),
            ):
                assert suggested is None or suggested > max(
                    used, run.allocated_memory_bytes if run.cause == cause else 0
                )
