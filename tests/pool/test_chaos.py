import pytest

from tests.pool import chaos

SHORT = {
    "jobs": 600,
    "kills": 10,
    "outages": 2,
    "rotations": 3,
    "imports": 1,
    "restores": 1,
    "losses": 1,
    "upgrades": 0,
}
LONG = {
    "jobs": 100_000,
    "kills": 400,
    "outages": 50,
    "rotations": 20,
    "imports": 10,
    "restores": 3,
    "losses": 3,
    "upgrades": 2,
}


@pytest.mark.parametrize(
    ("size", "vanilla_every"),
    [pytest.param(SHORT, 5, id="short"), pytest.param(LONG, 25, id="long", marks=pytest.mark.slow)],
)
def test_nothing_is_lost_or_doubled(tmp_path, size, vanilla_every):
    figures = chaos.play(tmp_path, seed=1, vanilla_every=vanilla_every, **size)
    print(figures)
    assert all(figures[name] >= least for name, least in size.items())
    assert figures["forged jobs"] >= size["jobs"] / 15
    assert [figures[name] for name in ("lost", "doubled", "runs beyond HTCondor's count", "gaps")] == [0] * 4
    assert (figures["wrong sums"], figures["mistimed"]) == ([], [])
