"""Hold InfluxDB's points and sums against what condor_submit and the schedds' own history files say."""

import re
from collections import Counter

from dev.made_up import DAY, HOUR

SUMS = {"condor_usage_hourly": HOUR, "condor_usage_daily": DAY}
_VALUE = re.compile(
    r'(?m)^(JobRunCount|CompletionDate|JobCurrentStartDate|EpochWriteDate|ClusterId|ProcId) = "?([^"\n]+)'
)


def tally(pool, influx, submitted):
    """Each figure counts faults."""

    def query(text):
        return influx.query("condormeter", text)

    records, epochs = (_records(pool, pattern) for pattern in ("ap?/history*", "ap?/epoch*"))
    assert len(records) == len(submitted), "HTCondor's own history is not whole"
    jobs = Counter(
        (row["schedd"], row["job_id"]) for row in query("SELECT schedd, job_id FROM condor_job WHERE jobs > 0")
    )
    runs = query(
        "SELECT schedd, job_id, attempts, cores, start_time, end_time, wall_seconds FROM condor_run WHERE attempts > 0"
    )
    wrong_sums = []
    for measurement, length in SUMS.items():
        found, expected = Counter(), _expected_sums(records, runs, length)
        for row in query(f"SELECT jobs, runs, core_seconds FROM {measurement}"):
            found.update({(row["time"] // 10**9, name): row[name] for name in ("jobs", "runs", "core_seconds")})
        wrong_sums += [
            (measurement, key, found[key], expected[key])
            for key in {*found, *expected}
            if abs(found[key] - expected[key]) > 0.01
        ]
    return {
        "lost": len(submitted - jobs.keys()) + len(submitted - {(run["schedd"], run["job_id"]) for run in runs}),
        "doubled": jobs.total() - len(jobs) + len(jobs.keys() - submitted),
        "runs beyond HTCondor's count": sum(run["attempts"] for run in runs)
        - sum(int(record["JobRunCount"]) for record in records),
        "mistimed": _mistimed(runs, epochs),
        "wrong sums": wrong_sums,
    }


def _records(pool, pattern):
    return [
        dict(_VALUE.findall(record), schedd=f"{path.parent.name}@pool.test")
        for path in pool.directory.glob(pattern)
        for record in path.read_text().split("\n*** ")[:-1]
    ]


def _mistimed(runs, epochs):
    """The shadow's record is the truth here, as a frozen schedd books a run's end only once it wakes."""
    found = {(run["schedd"], run["job_id"], run["start_time"]): run["end_time"] for run in runs}
    expected = {
        (epoch["schedd"], "{ClusterId}.{ProcId}".format(**epoch), int(epoch["JobCurrentStartDate"])): int(
            epoch["EpochWriteDate"]
        )
        for epoch in epochs
        if "JobCurrentStartDate" in epoch  # Other records are of transfers.
    }
    assert expected
    return [(key, found.get(key), end) for key, end in expected.items() if abs(found.get(key, 0) - end) > 1]


def _expected_sums(records, runs, length):
    """By the period's start and the field. Jobs are the history's; runs are shared out over time as documented."""
    sums = Counter((int(record["CompletionDate"]) // length * length, "jobs") for record in records)
    for run in runs:
        start, end = run["start_time"], run["end_time"]
        sums[end // length * length, "runs"] += run["attempts"]
        for first in range(start // length * length, end + 1, length):
            share = (min(end, first + length) - max(start, first)) / (end - start) if end > start else 1
            sums[first, "core_seconds"] += share * (run["wall_seconds"] or 0) * run["cores"]
    return sums
