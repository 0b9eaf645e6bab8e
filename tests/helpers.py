"""Made-up ads and logs, and the command line run in this process."""

import gzip
import io
import json
import os
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from condormeter.cli.main import main

RECORDINGS = Path(__file__).parent / "recordings"
ROOT = Path(__file__).parent.parent
T0 = 1_767_225_600
"""2026-01-01 00:00 UTC"""
HOUR, DAY = 3600, 86_400
HOSTILE_TEXTS = [
    'a b,c=d"e',
    "ends in a backslash\\",
    "two\nlines\r",
    "\x1b[2J[red]",
    "<script>alert(1)</script>",
    "=cmd|'/c calc'!A1",
    "'; DROP TABLE runs; --",
    "%s %d {0} $x$",
    "é世界😀",
    "x" * 70_000,
]


class Expression(str):
    pass


class Result(NamedTuple):
    code: int
    out: str
    err: str


def cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        redirect_stdout(out),
        redirect_stderr(err),
        mock.patch.object(sys, "argv", ["condormeter", *map(str, arguments)]),
    ):
        try:
            main()
        except SystemExit as ended:
            code = ended.code or 0
    return (
        Result(1, out.getvalue(), err.getvalue() + code)
        if isinstance(code, str)
        else Result(code, out.getvalue(), err.getvalue())
    )


def succeed(*arguments):
    result = cli(*arguments)
    assert result.code == 0, result.err
    return result


def report(name, *arguments):
    return json.loads(succeed("report", name, *arguments, "--format", "json").out)


def unix(iso_time):
    return int(datetime.fromisoformat(iso_time).timestamp())


def pick(rows, *keys):
    return [tuple(row[key] for key in keys) if keys[1:] else row[keys[0]] for row in rows]


def job(cluster=1, proc=0, schedd="ap", **attributes):
    submit_time = attributes.get("QDate", T0)
    identity = {"GlobalJobId": f"{schedd}#{cluster}.{proc}#{submit_time}", "ClusterId": cluster, "ProcId": proc}
    merged = identity | {"QDate": submit_time, "Owner": "alice", "JobUniverse": 5, "RequestCpus": 1} | attributes
    return {name: value for name, value in merged.items() if value is not None}


def running(age, cluster=1, start=T0, **attributes):
    times = {"JobCurrentStartDate": start, "JobCurrentStartExecutingDate": start, "ShadowBday": start}
    return job(cluster, **{"JobStatus": 2, "ServerTime": start + age, "RemoteUserCpu": 0.0} | times | attributes)


def finished(wall, cpu, cluster=1, start=T0, **attributes):
    usual = {
        "JobStatus": 4,
        "LastJobStatus": 2,
        "JobCurrentStartDate": start,
        "CompletionDate": start + wall,
        "EnteredCurrentStatus": start + wall,
        "RemoteWallClockTime": float(wall),
        "LastRemoteWallClockTime": float(wall),
        "RemoteUserCpu": float(cpu),
        "ExitCode": 0,
    }
    return job(cluster, **usual | attributes)


def epoch(wall, cpu, cluster=1, start=T0, **attributes):
    return running(
        0, cluster, start, ServerTime=None, EpochWriteDate=start + wall, RemoteUserCpu=float(cpu), **attributes
    )


def long_form(ads):
    def spell(value):
        return value if isinstance(value, Expression) else json.dumps(value, ensure_ascii=False)

    return "".join("".join(f"{name} = {spell(value)}\n" for name, value in ad.items()) + "\n" for ad in ads)


def save(path, *ads):
    """As -long output; in JSON if the name asks for it, which can hold any text."""
    path.write_text(json.dumps(ads, ensure_ascii=False, indent=1) if path.suffix == ".json" else long_form(ads))
    return path


def event(code, when, cluster=1, *, cpu=0, exit_code=0, node=None, cores=1):
    usage = f"\t\tUsr 0 00:{cpu // 60:02}:{cpu % 60:02}, Sys 0 00:00:00  -  Run Remote Usage\n"
    usage += "\t\tUsr 0 00:00:00, Sys 0 00:00:00  -  Run Local Usage\n"
    sent = "\t0  -  Run Bytes Sent By Job\n\t0  -  Run Bytes Received By Job\n"
    table = "\tPartitionable Resources :    Usage  Request Allocated\n"
    table += f"\t   Cpus                 :                 1 {cores:9}\n"
    bodies = {
        0: "Job submitted from host: <10.0.0.1:9618>\n" + (f"    DAG Node: {node}\n" if node else ""),
        1: "Job executing on host: <10.0.0.2:9618?alias=node2>\n",
        4: f"Job was evicted.\n\t(0) CPU times\n{usage}{sent}{table}",
        5: f"Job terminated.\n\t(1) Normal termination (return value {exit_code})\n{usage}"
        f"{usage.replace('Run', 'Total')}{sent}{sent.replace('Run', 'Total')}{table}",
        9: "Job was aborted.\n\tvia condor_rm\n",
        12: "Job was held.\n\tby a test\n\tCode 1 Subcode 0\n",
        13: "Job was released.\n\tby a test\n",
        22: "Job disconnected, attempting to reconnect\n    Socket closed\n"
        "    Trying to reconnect to slot1@node2 <10.0.0.2:9618>\n",
        24: "Job reconnection failed\n    Lease expired\n    Can not reconnect to slot1@node2, rescheduling job\n",
    }
    date = when if isinstance(when, str) else datetime.fromtimestamp(when, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return f"{code:03} ({cluster:03}.000.000) {date} {bodies[code]}...\n"


def recorded(version, name):
    return gzip.decompress((RECORDINGS / version / f"{name}.gz").read_bytes()).decode()


def need(program):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed, and installing needs root")
