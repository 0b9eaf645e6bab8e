"""When the running jobs of several schedds are sampled."""

from dev.made_up import T0, running
from dev.stand_in import StandInPool


def test_schedds_take_turns_to_sample(tmp_path, influx, database):
    names = [f"ap{number}" for number in range(10)]
    with StandInPool(*names) as pool, pool.daemon(tmp_path, influx={"url": influx.url, "bucket": database}) as daemon:
        for name, schedd in pool.schedds.items():
            schedd.put(running(0, GlobalJobId=f"{name}#1.0#{T0}"))
        for minute in range(11):
            pool.time = T0 + 60 * minute
            daemon.poll_all(is_last=False)
    samples = influx.query(database, "SELECT schedd, wall_seconds FROM condor_running")
    minutes = {
        name: sorted(sample["wall_seconds"] / 60 for sample in samples if sample["schedd"] == name) for name in names
    }
    assert sorted(minutes.values()) == sorted([[0, first, first + 5] for first in range(1, 6)] * 2)
