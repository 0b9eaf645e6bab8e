"""A job that runs twice on a schedd without epoch records, so that polls and the next run's ad must tell all."""

from unittest import mock

import pytest

from dev.made_up import T0, finished, running
from dev.stand_in import StandInPool
from tests.helpers import pick, report

FIRST = {"NumShadowStarts": 1, "JobStartDate": T0}
SECOND = {"start": T0 + 1130, "NumShadowStarts": 2, "JobStartDate": T0, "JobLastStartDate": T0}
UNFINISHED = {"CompletionDate": None, "ExitCode": None}
OUT_OF_MEMORY = {"HoldReasonCode": 34, "HoldReason": "over its memory limit"}
RELEASED = {f"Last{name}": value for name, value in OUT_OF_MEMORY.items()}


@pytest.fixture
def pool():
    with StandInPool() as pool:
        pool.schedds["ap"].epoch_ads = None
        yield pool


@pytest.fixture
def poll(pool, tmp_path):
    """Polls at that age of the pool, with that ad in the queue. Each poll is a new daemon's first."""

    def poll(age_seconds, *ads):
        pool.time = T0 + age_seconds
        pool.schedds["ap"].put(*ads)
        with pool.daemon(tmp_path) as daemon:
            daemon.poll_all(is_last=False)

    return poll


@pytest.fixture
def runs(tmp_path):
    return lambda *keys: pick(report("runs", "--state-dir", tmp_path, "--sort", "start_time:asc"), *keys)


def first_run(**attributes):
    return running(0, RemoteUserCpu=500.0, StatsLifetimeStarter=1000, **FIRST | attributes)


def held_second_run(status, last_status, holds):
    times = {"JobCurrentStartExecutingDate": T0 + 1130, "LastVacateTime": T0 + 1150, "RemoteWallClockTime": 1130.0}
    hold = (OUT_OF_MEMORY if status == 5 else RELEASED) | {"NumHolds": holds, "VacateReasonCode": 34}
    return finished(20, 1, JobStatus=status, LastJobStatus=last_status, **SECOND | UNFINISHED | times | hold)


# The job is held, released, removed while held, or removed after its release.
AFTER_A_HOLD = pytest.mark.parametrize("statuses", [(5, 2), (1, 5), (3, 5), (3, 1)])


@AFTER_A_HOLD
@pytest.mark.parametrize(("holds", "outcome"), [(1, "unknown"), (2, "held")])
def test_a_hold_of_the_next_run_is_not_this_runs(poll, runs, statuses, holds, outcome):
    poll(1100, first_run())
    poll(1160, held_second_run(*statuses, holds))
    assert runs("wall_seconds", "outcome", "cause") == [(1110, outcome, "unknown"), (20, "held", "out_of_memory")]


@AFTER_A_HOLD
def test_nor_is_it_that_of_a_run_that_no_poll_saw(poll, runs, statuses):
    poll(1160, held_second_run(*statuses, 1))
    assert runs("cause") == ["unknown", "out_of_memory"]


@AFTER_A_HOLD
@pytest.mark.parametrize("holds", [1, 2])
def test_a_run_that_went_straight_back_to_the_queue_was_not_held(poll, runs, statuses, holds):
    vacated = {"JobCurrentStartExecutingDate": T0, "LastVacateTime": T0 + 1110}
    poll(1120, finished(1110, 500, JobStatus=1, **FIRST | UNFINISHED | vacated))
    poll(1160, held_second_run(*statuses, holds))
    assert runs("outcome") == ["evicted", "held"]


@pytest.mark.parametrize(
    "next_run",
    [
        held_second_run(5, 2, 2),
        running(0, NumHolds=1, LastVacateTime=T0 + 1110, RemoteWallClockTime=1110.0, **SECOND | RELEASED),
    ],
)
def test_a_run_that_was_seen_held_on_its_slot_was_held(poll, runs, next_run):
    poll(1040, first_run())
    poll(1100, first_run(JobStatus=5, LastJobStatus=2, EnteredCurrentStatus=T0 + 1099, NumHolds=1, **OUT_OF_MEMORY))
    poll(1160, next_run)
    assert runs("wall_seconds", "outcome", "cause")[0] == (1110, "held", "out_of_memory")


def test_a_hold_that_no_poll_saw_is_of_unknown_length_and_not_zero(pool, poll, runs):
    hold = RELEASED | {"NumHolds": 1, "LastVacateTime": T0 + 1110, "EnteredCurrentStatus": T0 + 1118}
    poll(1120, finished(1110, 500, JobStatus=1, LastJobStatus=5, **FIRST | UNFINISHED | hold))
    pool.schedds["ap"].retire(finished(20, 1, NumHolds=1, RemoteWallClockTime=1130.0, **SECOND))
    poll(1160)
    assert runs("wait_seconds", "held_seconds") == [(0, 0), (20, None)]


@pytest.mark.parametrize(
    ("booked_seconds", "expected"),
    [
        (1103, 1103),  # It ended between two queries of the slow poll.
        (1090, 1100),  # The totals fall short, as after a crash, a reconnect or an edit.
    ],
)
def test_a_poll_shows_only_that_a_run_lasted_until_its_first_answer(pool, poll, runs, booked_seconds, expected):
    schedd = pool.schedds["ap"]
    poll(1040, first_run())

    def query_slowly(*arguments, query=schedd.query, **options):
        answer = query(*arguments, **options)
        if answer and "RemoteUserCpu" in answer[0]:
            # Another job's start is news that the poll's last query finds.
            pool.time = T0 + 1110
        return answer

    with mock.patch.object(schedd, "query", query_slowly):
        poll(1100, running(0, 2, start=T0 + 1090))
    poll(1160, running(0, RemoteWallClockTime=float(booked_seconds), **SECOND))
    assert runs("wall_seconds") == [expected]
