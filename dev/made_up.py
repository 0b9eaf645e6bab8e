"""Made-up job ads and log events, for tests and benchmarks."""

import json
from datetime import UTC, datetime

T0 = 1_767_225_600
"""2026-01-01 00:00 UTC"""
HOUR, DAY = 3600, 86_400


class Expression(str):
    pass


def job(cluster=1, proc=0, schedd="ap", **attributes):
    submit_time = attributes.get("QDate", T0)
    identity = {"GlobalJobId": f"{schedd}#{cluster}.{proc}#{submit_time}", "ClusterId": cluster, "ProcId": proc}
    merged = identity | {"QDate": submit_time, "Owner": "alice", "JobUniverse": 5, "RequestCpus": 1} | attributes
    return {name: value for name, value in merged.items() if value is not None}


def running(age, cluster=1, start=T0, **attributes):
    times = {"JobCurrentStartDate": start, "JobCurrentStartExecutingDate": start, "ShadowBday": start}
    times["QDate"] = min(T0, start)
    return job(cluster, **{"JobStatus": 2, "ServerTime": start + age, "RemoteUserCpu": 0.0} | times | attributes)


def finished(wall, cpu, cluster=1, start=T0, **attributes):
    usual = {
        "QDate": min(T0, start),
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
