"""`report dag`: where a workflow's time went, by job type and along its critical path."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from heapq import nlargest

from msgspec import Struct, structs

from condormeter.errors import NotFoundError
from condormeter.ledger.dags import DagRecords
from condormeter.ledger.database import Ledger
from condormeter.ledger.gauges import pool_scarcity
from condormeter.model.dags.critical_path import CriticalPath, Step, critical_path
from condormeter.model.dags.files import files_by_dag
from condormeter.model.dags.job_types import job_type
from condormeter.model.dags.nodes import Node, NodeTry, add_dag_events, gather_nodes, untried_nodes
from condormeter.model.dags.workflows import Workflow, find_workflows
from condormeter.model.diagnosis.diagnose import diagnose
from condormeter.model.diagnosis.finding import Verdict
from condormeter.model.diagnosis.profile import profiles_by_size
from condormeter.model.diagnosis.scarcity import Scarcity
from condormeter.model.facts import Run
from condormeter.model.units import ratio
from condormeter.reports.advice import suggestions
from condormeter.reports.coverage import with_coverage_notes
from condormeter.reports.dag_charts import dag_charts, run_seconds, sparkline
from condormeter.reports.report import Report, Row, Section, hours, percentile
from condormeter.reports.selection import Selection
from condormeter.settings.sections import Settings
from condormeter.text import counted, duration

_SLOWEST_PER_TYPE = 3
_SHOWN_SLOWEST = 10
_SHOWN_STEPS = 25
_DOMINANT_SHARE = 0.15
_TYPE_COLUMNS = {
    "job_type": "Job type",
    "nodes": "Nodes",
    "runs": "Runs",
    "retries": "Retries",
    "failures": "Failures",
    "wall_seconds": "Run time",
    "median_wall_seconds": "Median",
    "p95_wall_seconds": "95%",
    "max_wall_seconds": "Longest",
    "histogram": "0 to longest",
    "idle_seconds": "Idle",
    "held_seconds": "Held",
    "script_seconds": "Scripts",
    "cpu_efficiency": "Effic.",
    "memory_bytes": "Memory",
    "core_hours_share": "Core-h share",
    "fault": "Finding",
    "advice": "",
}
_SPARE_TYPE_COLUMNS = (
    *("histogram", "p95_wall_seconds", "runs", "core_hours_share", "memory_bytes", "script_seconds", "held_seconds"),
    *("retries", "max_wall_seconds", "idle_seconds", "fault"),
)
_STEP_COLUMNS = {
    "dag_node": "Node",
    "job_type": "Job type",
    "start_time": "From",
    "waiting_seconds": "Waiting",
    "running_seconds": "Running",
    "lost_seconds": "Lost attempts",
}
_SLOWEST_COLUMNS = {
    "dag_node": "Node",
    "job_type": "Job type",
    "job_id": "Job",
    "host": "Host",
    "wall_seconds": "Run time",
}
_WORKFLOW_COLUMNS = {
    "dag": "DAG",
    "owner": "Owner",
    "dagman_id": "DAGMan id",
    "start_time": "Start",
    "end_time": "Last event",
    "nodes": "Nodes",
    "submissions": "Submissions",
}


class DagChoice(Struct):
    name: str | None = None
    """A DAG's file name or path, or the id of any of its DAGMan jobs."""
    apart: bool = False


@with_coverage_notes
def dag_report(ledger: Ledger, selection: Selection, settings: Settings, choice: DagChoice) -> Report:
    policy = settings.policy
    records = DagRecords(ledger, choice.name, policy)
    tries = add_dag_events(records.jobs, records.events)
    if selection.names:
        tries = list(filter(selection.admits, tries))
    everything = find_workflows(tries, records.files, apart=choice.apart)
    workflows = [
        each
        for each in everything
        if each.end_time >= selection.since_time
        and each.start_time < selection.until_time
        and _is_named(each, choice.name)
    ]
    if not workflows:
        raise NotFoundError(
            f"no DAG is called {choice.name}; leave the name out for a list"
            if choice.name
            else "there are no DAG nodes among these records"
        )
    if len(workflows) > 1:
        section = Section.of(
            "workflows", "", list(map(_workflow_row, workflows)), _WORKFLOW_COLUMNS, spare=["end_time", "submissions"]
        )
        return Report(
            "Workflows", [section], notes=["To profile one, add its name or DAGMan id: condormeter report dag ID"]
        )
    (workflow,) = workflows
    records.add_runs(workflow.tries)
    files = files_by_dag({each.dag for each in workflow.tries}, records.files)
    nodes = gather_nodes(workflow.tries, files, policy.job_type_pattern)
    unsubmitted, unrecorded = Counter[str](), 0
    for dag, file in files.items():
        blocked, others = untried_nodes(nodes, dag, file)
        unsubmitted.update(job_type(name, policy.job_type_pattern) for name in blocked)
        unrecorded += len(others)
    by_type: defaultdict[str, list[Node]] = defaultdict(list)
    for node in nodes.values():
        if not node.is_sub_dag:
            by_type[node.job_type].append(node)
    path = critical_path(nodes, files)
    rows = _type_rows(workflow, by_type, unsubmitted, pool_scarcity(ledger) or Scarcity())
    steps = [_step_row(step) for step in path.steps] if path else []
    slowest = [row for name, members in by_type.items() for row in _slowest(name, members)]
    slowest.sort(key=lambda row: -row["wall_seconds"])
    longest = {id(row) for row in nlargest(_SHOWN_STEPS, steps, key=lambda row: row["end_time"] - row["start_time"])}
    path_title = "Critical path" + (
        f": its {_SHOWN_STEPS} longest steps of {len(steps):,}" if len(steps) > _SHOWN_STEPS else ""
    )
    sections = [
        Section(
            "types",
            "By job type",
            rows,
            [key for key in (rows[0] if rows else _TYPE_COLUMNS) if key not in ("histogram", "fault")],
            _TYPE_COLUMNS,
            _without_repeats(rows),
            _SPARE_TYPE_COLUMNS,
        ),
        structs.replace(
            Section.of(
                "critical_path", path_title, steps, _STEP_COLUMNS if steps else {}, spare=["job_type", "start_time"]
            ),
            brief=[row for row in steps if id(row) in longest],
        ),
        structs.replace(
            Section.of("slowest", "Slowest runs", slowest, _SLOWEST_COLUMNS, spare=["job_type"]),
            brief=slowest[:_SHOWN_SLOWEST],
        ),
    ]
    ranked = {row["job_type"]: by_type[row["job_type"]] for row in rows}
    findings = [
        _state(workflow, nodes.values(), unsubmitted.total(), workflow.exit_code(records.events)),
        *_bottleneck(rows, path),
    ]
    return Report(
        f"DAG {workflow.dag}", sections, findings, _notes(workflow, path, unrecorded), lambda: dag_charts(ranked, path)
    )


def _without_repeats(rows: list[Row]) -> list[Row]:
    """A table has no room for advice that asks for nothing, or for the same about each type that is too short."""
    first_short = next((row for row in rows if row["fault"] is Verdict.TOO_SHORT), None)
    return [
        row if row is first_short or row["fault"] not in (None, Verdict.TOO_SHORT) else row | {"advice": None}
        for row in rows
    ]


def _is_named(workflow: Workflow, name: str | None) -> bool:
    if name is None:
        return True
    if cluster := re.fullmatch(r"(\d{1,10})(?:\.0)?", name):
        return int(cluster[1]) in workflow.dagman_ids
    paths = {job.dag or "" for job in workflow.tries}
    ends = (f"/{name.lstrip('/')}", f"/{name.lstrip('/')}.dag")
    return any(f"/{path}".endswith(ends) for path in paths) or any(job.batch == name for job in workflow.tries)


def _workflow_row(workflow: Workflow) -> Row:
    first, ids = workflow.tries[0], workflow.dagman_ids
    return {
        "dag": workflow.dag,
        "schedd": first.schedd,
        "owner": first.owner,
        "dagman_id": ids[0] if ids else None,
        "start_time": workflow.start_time,
        "end_time": workflow.end_time,
        "nodes": len({(job.dag, job.dag_node) for job in workflow.tries if job.universe != "scheduler"}),
        "submissions": workflow.submissions,
    }


def _total(amounts: Iterable[float | None]) -> float | None:
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if known else None


def _type_rows(
    workflow: Workflow, by_type: dict[str, list[Node]], unsubmitted: Counter[str], scarcity: Scarcity
) -> list[Row]:
    rows: list[Row] = [
        {"dag": workflow.dag, "job_type": name} | _describe(by_type.get(name, []))
        for name in sorted({*by_type, *unsubmitted})
    ]
    # A dagman.out gives no cores. A share of the remainder would mislead.
    is_whole = all(row["core_hours"] is not None or not row["wall_seconds"] for row in rows)
    core_hours = _total(row["core_hours"] for row in rows) if is_whole else None
    for row in rows:
        scripts = (
            script for node in by_type.get(row["job_type"], []) for each in node.tries for script in each.scripts
        )
        row["core_hours_share"], row["unsubmitted_nodes"] = (
            ratio(row["core_hours"], core_hours),
            unsubmitted[row["job_type"]],
        )
        row["script_seconds"] = _total(end_time - start_time for start_time, end_time in scripts)
        row.update(_advice(by_type.get(row["job_type"], []), scarcity))
    return sorted(rows, key=lambda row: (-(row["wall_seconds"] or 0), row["job_type"]))


def _advice(nodes: list[Node], scarcity: Scarcity) -> Row:
    """Of nodes with different sizes, that of the size which wastes most, and no suggestion."""
    profiles = profiles_by_size([run for node in nodes for run in node.judged_runs])
    diagnoses = [(diagnose(profile, scarcity), profile) for profile in profiles]
    findings, profile = max(diagnoses, key=lambda each: each[0][0].wasted_core_seconds, default=([], None))
    failed = sum(node.has_failed for node in nodes)
    if failed and not any(each.run_share for each in findings):
        text = f"{counted(failed, 'node')} failed, of {len(nodes):,}. The dagman.out says at which step."
        return {"finding": Verdict.FAILED, "fault": Verdict.FAILED, "advice": text} | suggestions([])
    if profile is None or findings[0].verdict is Verdict.NO_EVIDENCE:
        return dict.fromkeys(("finding", "fault", "advice")) | suggestions([])
    verdict, which = findings[0].verdict, f"With {profile.size}: " if profiles[1:] else ""
    return {
        "finding": verdict,
        "fault": None if verdict is Verdict.EFFICIENT else verdict,
        "advice": which + " ".join(each.text for each in findings),
    } | suggestions([] if which else findings)


def _describe(nodes: list[Node]) -> Row:
    runs: list[Run] = [run for node in nodes for run in node.runs]
    tries = [each for node in nodes for each in node.tries]
    seconds = run_seconds(nodes)
    has_cores = all(run.cores is not None for run in runs if run.wall_seconds and run.has_ended)
    wait_seconds, held_seconds = _total(run.wait_seconds for run in runs), _total(run.held_seconds for run in runs)
    # A job can also be held after its last run, or without any.
    all_held_seconds = _total(map(_held_seconds, tries))
    return {
        "nodes": len(nodes),
        "unfinished_nodes": sum(not node.has_ended for node in nodes),
        "runs": sum(run.attempts for run in runs),
        "retries": sum(node.retries for node in nodes),
        "failures": sum(node.failures for node in nodes),
        "wall_seconds": _total(run.wall_seconds for run in runs),
        "median_wall_seconds": (seconds[(len(seconds) - 1) // 2] + seconds[len(seconds) // 2]) / 2 if seconds else None,
        "p95_wall_seconds": percentile(seconds, 95),
        "max_wall_seconds": percentile(seconds, 100),
        "histogram": sparkline(seconds),
        "idle_seconds": None if wait_seconds is None else wait_seconds - (held_seconds or 0),
        "held_seconds": all_held_seconds,
        "cpu_seconds": _total(run.cpu_seconds for run in runs),
        "cpu_efficiency": ratio(
            _total(run.measured_cpu_seconds for run in runs), _total(run.measured_core_seconds for run in runs)
        ),
        "memory_bytes": max(filter(None, (run.memory_bytes for run in runs)), default=None),
        "requested_memory_bytes": max(filter(None, (run.requested_memory_bytes for run in runs)), default=None),
        "core_hours": hours(_total(run.core_seconds for run in runs)) if has_cores else None,
    }


def _held_seconds(node_try: NodeTry) -> float | None:
    return (
        _total(run.held_seconds for run in node_try.job_runs)
        if node_try.held_seconds is None
        else node_try.held_seconds
    )


def _slowest(name: str, nodes: list[Node]) -> list[Row]:
    runs = ((node.name, run) for node in nodes for run in node.runs if run.wall_seconds)
    return [
        {
            "dag_node": node,
            "job_type": name,
            "job_id": run.job_id,
            "host": run.host,
            "wall_seconds": run.wall_seconds,
            "outcome": run.outcome,
        }
        for node, run in nlargest(_SLOWEST_PER_TYPE, runs, key=lambda pair: pair[1].wall_seconds or 0)
    ]


def _step_row(step: Step) -> Row:
    names = ("start_time", "end_time", "waiting_seconds", "running_seconds", "lost_seconds", "script_seconds")
    return {"dag_node": step.node.name, "job_type": step.node.job_type} | {name: getattr(step, name) for name in names}


def _state(workflow: Workflow, all_nodes: Iterable[Node], unsubmitted: int, exit_code: int | None) -> str:
    nodes = [node for node in all_nodes if not node.is_sub_dag]
    unfinished, failed = sum(not node.has_ended for node in nodes), sum(node.has_failed for node in nodes)
    elapsed = duration(workflow.end_time - workflow.start_time)
    if unfinished and exit_code is None:
        waiting = f"; not yet submitted: {unsubmitted:,}" if unsubmitted else ""
        counts = f"Nodes submitted: {len(nodes):,}; unfinished: {unfinished:,}{waiting}"
        return f"This workflow has taken {elapsed} so far. {counts}."
    if exit_code or failed or unsubmitted:
        # Without DAGMan's exit on record, a retry or a rescue may yet follow.
        verdict = (
            f"This workflow failed after {elapsed}"
            if exit_code
            else f"This workflow took {elapsed}, and did not succeed"
        )
        never = f"; never submitted: {unsubmitted:,}" if unsubmitted else ""
        if exit_code == 0:
            verdict = f"This workflow took {elapsed}, and DAGMan counts it a success"
        return f"{verdict}. Nodes tried: {len(nodes):,}{f'; failed: {failed:,}' if failed else ''}{never}."
    return f"This workflow of {counted(len(nodes), 'node')} took {elapsed}."


def _bottleneck(rows: Sequence[Row], path: CriticalPath | None) -> list[str]:
    findings = []
    total_seconds = path.steps[-1].end_time - path.steps[0].start_time if path and path.steps else 0
    if path and total_seconds:
        parts: Counter[tuple[str, str]] = Counter()
        for step in path.steps:
            for part in ("waiting", "running", "lost", "script"):
                parts[part, step.node.job_type] += getattr(step, f"{part}_seconds")
            parts["waiting", step.node.job_type] -= step.script_seconds  # type: ignore[assignment]
        shares = {
            name: sum(each for (part, _), each in parts.items() if part == name) / total_seconds
            for name in ("waiting", "running", "lost", "script")
        }
        labels = {"waiting": "waiting", "script": "PRE and POST scripts", "running": "running", "lost": "lost attempts"}
        *others, last = (f"{shares[part]:.0%} {label}" for part, label in labels.items() if shares[part] >= 0.005)
        findings.append(f"Its critical path was {', '.join(others)}{' and ' * bool(others)}{last}.")
        (part, name), seconds = parts.most_common(1)[0]
        cause = {
            "waiting": f"{name} waiting to run",
            "running": f"the run time of {name}",
            "lost": f"lost attempts of {name}",
            "script": f"the scripts of {name}",
        }[part]
        is_dominant = seconds / total_seconds >= _DOMINANT_SHARE
        verdict = "The bottleneck is" if is_dominant else "No one type dominates. The largest part is"
        findings.append(f"{verdict} {cause}: {duration(seconds)}, or {seconds / total_seconds:.0%} of the path.")
    elif rows and rows[0]["wall_seconds"]:
        findings.append(f"{rows[0]['job_type']} took most run time.")
    return findings


def _notes(workflow: Workflow, path: CriticalPath | None, unrecorded: int) -> list[str]:
    notes = []
    if unrecorded:
        notes.append(
            f"Nodes of the DAG file that have no record here: {unrecorded:,}. "
            "They were not submitted, or in another submission."
        )
    if workflow.submissions > 1:
        doubt = (
            f" {workflow.doubtful_nodes} nodes ran again although their job had succeeded, so this may be a rerun."
            if workflow.doubtful_nodes
            else ""
        )
        notes.append(f"{workflow.submissions} submissions were merged as rescues; --apart keeps them apart.{doubt}")
    if path is None:
        notes.append("No dependencies are known, so there is no critical path. Give its .dag file too.")
    elif path.inferred_links:
        notes.append(
            f"Links of the critical path that were inferred from timing, for lack of parents: {path.inferred_links}."
        )
    return notes
