"""`report dag`: where a workflow's time went, by job type and along its critical path."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from heapq import nlargest

from msgspec import structs

from condormeter.errors import NotFoundError
from condormeter.ledger.dags import DagRecords
from condormeter.ledger.database import Ledger
from condormeter.ledger.filters import value_of
from condormeter.ledger.profiles import profiles_by_size
from condormeter.model.dags.critical_path import CriticalPath, Step, critical_path
from condormeter.model.dags.files import files_by_dag, job_type
from condormeter.model.dags.nodes import Node, NodeTry, add_dag_events, gather_nodes, untried_nodes
from condormeter.model.dags.workflows import Workflow, find_workflows
from condormeter.model.diagnosis.finding import Context, suggestions
from condormeter.model.diagnosis.findings.badput import Failed
from condormeter.model.diagnosis.findings.no_fault import NoEvidence, TooShort
from condormeter.model.diagnosis.hosts import with_bad_hosts
from condormeter.model.facts import Cause, Run
from condormeter.model.runs.reconcile import Policy
from condormeter.model.units import ratio
from condormeter.reports.columns import columns, headings
from condormeter.reports.dag_charts import dag_charts, run_seconds, sparkline
from condormeter.reports.diagnoses import context_of_runs, diagnose_runs
from condormeter.reports.question import Asked, Keys, Question, Text, parameter
from condormeter.reports.report import Report, Row, Section, bars, hours, percentile
from condormeter.text import Hint, Words, counted, duration

_SLOWEST_PER_TYPE = 3
_SHOWN_SLOWEST = 10
_SHOWN_STEPS = 25
_DOMINANT_SHARE = 0.15


_TYPES = Section(
    "types",
    columns("""NAME dag job_type NUMBER nodes unfinished_nodes runs retries failures SECONDS wall_seconds
        median_wall_seconds p95_wall_seconds max_wall_seconds idle_seconds held_seconds cpu_seconds
        RATIO cpu_efficiency BYTES memory_bytes requested_memory_bytes HOURS core_hours RATIO core_hours_share
        NUMBER unsubmitted_nodes SECONDS script_seconds WORD finding SENTENCE advice NUMBER suggested_cores
        BYTES suggested_memory_bytes NUMBER suggested_gpus BYTES suggested_disk_bytes
        suggested_retry_memory_bytes"""),
    headings("""job_type, nodes, runs, retries, failures, wall_seconds: Run time, median_wall_seconds: Median,
        p95_wall_seconds: 95%, max_wall_seconds: Longest, histogram: 0 to longest, idle_seconds: Idle,
        held_seconds: Held, script_seconds: Scripts, cpu_efficiency: Effic., memory_bytes: Memory,
        core_hours_share: Core-h share, fault: Finding, advice:"""),
    "By job type",
    spare="""histogram p95_wall_seconds runs core_hours_share memory_bytes script_seconds held_seconds retries
        max_wall_seconds idle_seconds fault""",
    for_tables=columns("BARS histogram WORD fault"),
)
_STEPS = Section(
    "critical_path",
    columns("""NAME dag_node job_type TIME start_time end_time SECONDS waiting_seconds running_seconds lost_seconds
        script_seconds"""),
    headings("""dag_node: Node, job_type, start_time: From, waiting_seconds: Waiting, running_seconds: Running,
        lost_seconds: Badput"""),
    "Critical path",
    spare="job_type start_time",
    is_optional=True,
)
_SLOWEST = Section(
    "slowest",
    columns("NAME dag_node job_type WORD job_id NAME host SECONDS wall_seconds WORD outcome NAME schedd"),
    headings("dag_node: Node, job_type, job_id: Job, host, wall_seconds: Run time"),
    "Slowest runs",
    spare="job_type",
    brief=lambda rows: rows[:_SHOWN_SLOWEST],
)
_WORKFLOWS = Section(
    "workflows",
    columns("NAME dag schedd owner ID dagman_id TIME start_time end_time NUMBER nodes submissions"),
    headings("dag: DAG, owner, dagman_id: DAGMan id, start_time: Start, end_time: Last event, nodes, submissions"),
    spare="end_time submissions",
)


class Dag(Question):
    """A workflow's time by job type, and its critical path."""

    tab = 60, "DAGs"
    example, sections = "--from my-workflow/ --html profile.html", (_TYPES, _STEPS, _SLOWEST)
    argument, has_period = "name", False
    setting_flags = {
        "type_pattern": ("dag.job_type_pattern", "REGEX", "The job type is its first group in the node's name."),
        "type_attribute": ("dag.job_type_attribute", "NAME", "The job type is this attribute; needs --from job ads."),
    }
    name: Text = parameter(None, "NAME", "The DAG's name, or the id of any of its DAGMan jobs.")
    apart: bool = parameter(False, "", "Do not merge resubmissions.")
    by: Keys = parameter([], "KEY", "Split the rows by project, site or another attribute of the nodes.", max_length=1)

    def answer(self, asked: Asked) -> Report:
        selection, records = asked.selection, DagRecords(asked.ledger, self.name, asked.settings.reconciling)
        tries = add_dag_events(records.jobs, records.events)
        workflows = [
            workflow
            for workflow in find_workflows(
                list(filter(selection.admits, tries)) if selection.is_narrowed else tries,
                records.files,
                apart=self.apart,
            )
            if workflow.end_time >= selection.since_time
            and workflow.start_time < selection.until_time
            and _is_named(workflow, self.name)
        ]
        if not workflows:
            raise NotFoundError(
                [f"no DAG is called {self.name};", Hint("leave the name out for a list", "the page DAGs lists all.")]
                if self.name
                else "there are no DAG nodes among these records"
            )
        by = {name: asked.dimension(name) for name in self.by}
        if len(workflows) > 1:
            hint = Hint("To profile one, add its name or DAGMan id: condormeter report dag ID")
            rows = [_workflow_row(workflow) | _values(workflow.tries[0], by) for workflow in workflows]
            lengths = [(f"{row['dagman_id']} {row['dag']}", hours(row["end_time"] - row["start_time"])) for row in rows]
            charts, lead = (
                partial(bars, "From start to last event", "hours", lengths),
                f"{len(rows):,} workflows match.",
            )
            return Report("Workflows", [_WORKFLOWS.by(self.by).of(rows)], [], [hint], charts, lambda: lead)
        return _profile(asked.ledger, records, workflows[0], asked.settings.reconciling, by)


def _profile(ledger: Ledger, records: DagRecords, workflow: Workflow, policy: Policy, by: dict[str, str]) -> Report:
    records.add_runs(workflow.tries)
    files = files_by_dag({node_try.dag for node_try in workflow.tries}, records.files)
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
    rows = _type_rows(ledger, workflow, by_type, unsubmitted)
    steps = [_step_row(step) for step in path.steps] if path else []
    origin: Row = {"schedd": workflow.tries[0].schedd}
    slowest = [origin | row for name, members in by_type.items() for row in _slowest(name, members)]
    slowest.sort(key=lambda row: -row["wall_seconds"])
    path_title = (
        f"{_STEPS.title}: its {_SHOWN_STEPS} longest steps of {len(steps):,}" if steps[_SHOWN_STEPS:] else _STEPS.title
    )
    sections = [
        _TYPES.by(list(by)).of(_split_rows(ledger, workflow, by_type, by) if by else rows, brief=_without_repeats),
        _STEPS.of(steps, title=path_title, brief=_longest_steps),
        _SLOWEST.of(slowest),
        _WORKFLOWS.of([_workflow_row(workflow)], shown={}),
    ]
    by_time = {row["job_type"]: by_type[row["job_type"]] for row in rows}
    state = _state(workflow, nodes.values(), unsubmitted.total(), workflow.exit_code(records.events))
    notes = _notes(workflow, path, unrecorded)
    return Report(
        f"DAG {workflow.dag}", sections, [state, *_bottleneck(rows, path)], notes, lambda: dag_charts(by_time, path)
    )


def _values(job: NodeTry, by: dict[str, str]) -> Row:
    return {name: value_of(job, dimension) for name, dimension in by.items()}


def _split_rows(ledger: Ledger, workflow: Workflow, by_type: dict[str, list[Node]], by: dict[str, str]) -> list[Row]:
    """Describe the job types for each value. A node goes by its last try."""
    parts: defaultdict[tuple[object, ...], defaultdict[str, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for name, nodes in by_type.items():
        for node in nodes:
            parts[tuple(_values(node.tries[-1], by).values())][name].append(node)
    return [
        row | dict(zip(by, values, strict=True))
        for values, own in parts.items()
        for row in _type_rows(ledger, workflow, own, Counter())
    ]


def _longest_steps(steps: list[Row]) -> list[Row]:
    longest = set(map(id, nlargest(_SHOWN_STEPS, steps, key=lambda row: row["end_time"] - row["start_time"])))
    return [row for row in steps if id(row) in longest]


def _without_repeats(rows: list[Row]) -> list[Row]:
    """Drop advice that asks for nothing, and say only once that a type is too short."""
    first_short = next((row for row in rows if row["fault"] == TooShort.name), None)
    return [
        row if row is first_short or row["fault"] not in (None, TooShort.name) else row | {"advice": None}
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
    ledger: Ledger, workflow: Workflow, by_type: dict[str, list[Node]], unsubmitted: Counter[str]
) -> list[Row]:
    tries = [node_try for nodes in by_type.values() for node in nodes for node_try in node.tries]
    context, victims = context_of_runs(ledger, (run for node_try in tries for run in node_try.job_runs))
    failed = (
        (run for node_try in tries for run in with_bad_hosts(node_try.job_runs, node_try.evidence_id, victims))
        if victims
        else ()
    )
    on_bad_hosts = {(run.job_id, run.start_time): run for run in failed if run.cause == Cause.BAD_HOST}
    rows: list[Row] = [
        {"dag": workflow.dag, "job_type": name} | _describe(by_type.get(name, []))
        for name in sorted({*by_type, *unsubmitted})
    ]
    # A dagman.out gives no cores. A share of the remainder would mislead.
    is_whole = all(row["core_hours"] is not None or not row["wall_seconds"] for row in rows)
    core_hours = _total(row["core_hours"] for row in rows) if is_whole else None
    for row in rows:
        scripts = (
            script
            for node in by_type.get(row["job_type"], [])
            for node_try in node.tries
            for script in node_try.scripts
        )
        row["core_hours_share"] = ratio(row["core_hours"], core_hours)
        row["unsubmitted_nodes"] = unsubmitted[row["job_type"]]
        row["script_seconds"] = _total(end_time - start_time for start_time, end_time in scripts)
        nodes = by_type.get(row["job_type"], [])
        runs = [run for node in nodes for run in node.judged_runs]
        runs = [on_bad_hosts.get((run.job_id, run.start_time), run) if run.cause else run for run in runs]
        row.update(_advice(ledger, nodes, structs.replace(context, runs=runs)))
    return sorted(rows, key=lambda row: (-(row["wall_seconds"] or 0), row["job_type"]))


def _advice(ledger: Ledger, nodes: list[Node], context: Context) -> Row:
    """Diagnose the nodes. If they have several sizes, the weightiest speaks, and no size is suggested."""
    by_size = [diagnose_runs(ledger, profile, context) for profile in profiles_by_size(ledger, context.runs)]
    findings = max(by_size, key=lambda found: found[0].weight, default=[])
    failed = sum(node.has_failed for node in nodes)
    if failed and not any(finding.run_share for finding in findings):
        text = f"{counted(failed, 'node')} failed, of {len(nodes):,}. The dagman.out says at which step."
        return {"finding": Failed.name, "fault": Failed.name, "advice": text}
    if not findings or isinstance(first := findings[0], NoEvidence):
        return {"fault": None}
    which = f"With {first.case.profile.size}:" if by_size[1:] else None
    row = {"finding": first.name, "fault": first.name if first.is_fault else None, "advice": [which, findings]}
    return row if which else row | suggestions(findings)


def _describe(nodes: list[Node]) -> Row:
    runs: list[Run] = [run for node in nodes for run in node.runs]
    tries = [node_try for node in nodes for node_try in node.tries]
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
            name: sum(seconds for (part, _), seconds in parts.items() if part == name) / total_seconds
            for name in ("waiting", "running", "lost", "script")
        }
        labels = {"waiting": "waiting", "script": "PRE and POST scripts", "running": "running", "lost": "badput"}
        *others, last = (f"{shares[part]:.0%} {label}" for part, label in labels.items() if shares[part] >= 0.005)
        findings.append(f"Its critical path was {', '.join(others)}{' and ' if others else ''}{last}.")
        (part, name), seconds = parts.most_common(1)[0]
        cause = {
            "waiting": f"{name} waiting to run",
            "running": f"the run time of {name}",
            "lost": f"the badput of {name}",
            "script": f"the scripts of {name}",
        }[part]
        is_dominant = seconds / total_seconds >= _DOMINANT_SHARE
        verdict = "The bottleneck is" if is_dominant else "No one type dominates. The largest part is"
        findings.append(f"{verdict} {cause}: {duration(seconds)}, or {seconds / total_seconds:.0%} of the path.")
    elif rows and rows[0]["wall_seconds"]:
        findings.append(f"{rows[0]['job_type']} took most run time.")
    return findings


def _notes(workflow: Workflow, path: CriticalPath | None, unrecorded: int) -> list[Words]:
    notes: list[Words] = []
    if unrecorded:
        notes.append(
            f"Nodes of the DAG file that have no record here: {unrecorded:,}. "
            "They were not submitted, or in another submission."
        )
    if workflow.submissions > 1:
        doubt = (
            f"{workflow.doubtful_nodes} nodes ran again although their job had succeeded, so this may be a rerun."
            if workflow.doubtful_nodes
            else ""
        )
        notes.append(
            [f"{workflow.submissions} submissions were merged as rescues.", Hint("--apart keeps them apart."), doubt]
        )
    if path is None:
        notes.append(["No dependencies are known, so there is no critical path.", Hint("Give its .dag file too.")])
    elif path.inferred_links:
        notes.append(
            f"Links of the critical path that were inferred from timing, for lack of parents: {path.inferred_links}."
        )
    return notes
