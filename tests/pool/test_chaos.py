import pytest

from tests.pool import chaos

SHORT = {"jobs": 600, "kills": 10, "outages": 2, "rotations": 3}
LONG = {"jobs": 20_000, "kills": 100, "outages": 10, "rotations": 10}


@pytest.mark.parametrize(
    "size", [pytest.param(SHORT, id="short"), pytest.param(LONG, id="long", marks=pytest.mark.slow)]
)
def test_nothing_is_lost_or_doubled(tmp_path, size):
    figures = chaos.play(tmp_path, seed=1, **size)
    print(figures)
    assert all(figures[name] >= least for name, least in size.items())
    assert [figures[name] for name in ("lost", "doubled", "runs beyond HTCondor's count", "gaps")] == [0] * 4
