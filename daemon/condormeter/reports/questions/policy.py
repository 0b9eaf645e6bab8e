"""`report policy`: what the policy of `export policy` would have done in the past."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from msgspec import structs

from condormeter.ledger.gauges import recorded_machines
from condormeter.ledger.scans import recorded_runs
from condormeter.ledger.sizing import past_runs, runs_of_low_use
from condormeter.ledger.usage import count_ended
from condormeter.model.diagnosis.profile import BatchName
from condormeter.model.facts import Outcome
from condormeter.model.planning.replay import Replay
from condormeter.model.planning.workload import RecordedRun, Workload
from condormeter.model.sizing.backtest import SizedTry, sized_tries
from condormeter.model.sizing.batches import by_batch, learn
from condormeter.model.sizing.holds import HOLD_RULES, first_hold, least_hold_seconds
from condormeter.model.units import GIB, SECONDS_PER_DAY, SECONDS_PER_HOUR
from condormeter.reports.columns import columns, headings
from condormeter.reports.diagnoses import context_of
from condormeter.reports.question import Asked, Keys, Question, parameter, split_by, split_parameter
from condormeter.reports.replays import SCENARIOS, as_recorded, summarize, trust
from condormeter.reports.report import Chart, Report, Row, Section, bars
from condormeter.reports.sizing import cut_notes
from condormeter.text import Words, counted, duration, quantity

_BATCHES = Section(
    "batches",
    columns("""NAME owner batch HOURS saved_memory_gib_hours NUMBER sized_jobs rerun_jobs held_jobs held_completed_jobs
        HOURS lost_core_hours freed_core_hours NAME rules"""),
    headings("""owner, batch, sized_jobs: Sized, saved_memory_gib_hours: Saves GiB-h, rerun_jobs: Run again,
        held_jobs: Held, held_completed_jobs: Had completed, freed_core_hours: Frees core-h,
        lost_core_hours: Loses core-h, rules: Held as"""),
    spare="rules sized_jobs",
    is_optional=True,
)
_AMOUNTS = [key for key, unit in _BATCHES.columns.items() if not unit.is_text]
_JOBS = Section("jobs", columns("WORD job_id NAME schedd owner batch WORD effect TIME start_time SECONDS lost_seconds"))
_SCENARIOS = SCENARIOS.of([], title="Waits")
_METHOD = (
    "Each size is learnt only from the runs that had ended when its job was submitted. A job that outgrows it is taken "
    "to lose a whole run. The ledger cannot tell which jobs would be left alone for expressions of their own."
)
RunKey = tuple[tuple[str | None, int, int], int]


class PolicyBacktest(Question):
    """Try sizes and holds on the recorded runs, before you install them. Without a flag, it tries both."""

    example, sections, default_days, is_for_admins = "--sizes --since 30d", (_BATCHES, _SCENARIOS, _JOBS), 7, True
    when_empty, is_replay = "", True
    sizes: bool = parameter(False, "", "Start jobs with smaller sizes.")
    holds: bool = parameter(False, "", "Hold runs that stall, or leave cores or GPUs idle.")
    by: Keys = split_parameter()

    def answer(self, asked: Asked) -> Report:
        return split_by(asked, self.by, self._tried)

    def _tried(self, asked: Asked) -> Report:
        trial, has_sizes, has_holds = _Trial(asked), self.sizes or not self.holds, self.holds or not self.sizes
        summary = [*([trial.try_sizes()] if has_sizes else []), *([trial.try_holds()] if has_holds else [])]
        rows: list[Row] = [
            {"owner": owner, "batch": batch, "rules": " ".join(sorted(trial.rules[owner, batch])) or None}
            | {key: amounts[key] for key in _AMOUNTS}
            for (owner, batch), amounts in trial.amounts.items()
        ]
        rows.sort(key=lambda row: (-row["saved_memory_gib_hours"], -row["held_jobs"], row["owner"], row["batch"] or ""))
        scenarios, on_waits = trial.waits() if rows else ([], None)
        sections = [_BATCHES.of(rows), _SCENARIOS.of(scenarios), _JOBS.of(trial.jobs)]
        listed = "--section jobs --format csv lists the jobs that would have run again or been held."
        summary += filter(None, [on_waits, listed if trial.jobs else None])
        return Report("Policy, tried on the past", sections, summary, trial.notes, lambda: _charts(rows))


def _charts(rows: list[Row]) -> list[Chart]:
    charts = (("Freed by sizes", "GiB-hours", "saved_memory_gib_hours"), ("Held", "jobs", "held_jobs"))
    return [
        chart
        for title, unit, key in charts
        for chart in bars(title, unit, ((f"{row['owner']}, {row['batch'] or 'no batch'}", row[key]) for row in rows))
    ]


class _Trial:
    def __init__(self, asked: Asked) -> None:
        self.asked, self.ledger, self.selection, self.settings = asked, asked.ledger, asked.selection, asked.settings
        self.amounts: defaultdict[BatchName, Counter[Any]] = defaultdict(Counter)
        self.rules: defaultdict[BatchName, set[str]] = defaultdict(set)
        self.jobs: list[Row] = []
        self.notes: list[Words] = []
        self._tries: dict[RunKey, SizedTry] = {}
        self._hold_times: dict[object, float] = {}

    def _total(self, key: str) -> float:
        return sum(amounts[key] for amounts in self.amounts.values())

    def _note_job(self, key: RunKey, batch: BatchName, effect: str, lost_seconds: float) -> None:
        (schedd, cluster, proc), start_time = key
        values = f"{cluster}.{proc}", schedd, *batch, effect, start_time, lost_seconds
        self.jobs.append(dict(zip(_JOBS.columns, values, strict=True)))

    def try_sizes(self) -> Words:
        policy, scarcity = self.settings.policy, context_of(self.ledger, self.selection).scarcity
        runs, sized_jobs = past_runs(self.ledger, structs.replace(self.selection, since_time=0)), set()
        learner = partial(learn, scarcity=scarcity, sizes_disk=policy.sizes_disk)
        for batch, own in by_batch(runs).items():
            for tried in sized_tries(own, learner, policy.silent_days * SECONDS_PER_DAY):
                if (run := tried.run).end_time < self.selection.since_time or not policy.covers(batch.owner, run.group):
                    continue
                self._tries[run.job, run.start_time] = tried
                lost_seconds = run.seconds * tried.has_outgrown
                self.amounts[batch[:2]].update(
                    {"sized_jobs": int(run.job not in sized_jobs), "rerun_jobs": int(tried.has_outgrown)}
                    | {"saved_memory_gib_hours": tried.saved_byte_seconds / GIB / SECONDS_PER_HOUR}
                    | {"lost_core_hours": lost_seconds * batch.cores / SECONDS_PER_HOUR}
                )
                sized_jobs.add(run.job)
                if tried.has_outgrown:
                    self._note_job((run.job, run.start_time), batch[:2], "rerun", lost_seconds)
        self.notes += [_METHOD, *cut_notes(runs)]
        if not sized_jobs:
            return "No job would have had a size: none was submitted after enough like it had shown a smaller need."
        return [
            f"Sizes would have freed {quantity(self._total('saved_memory_gib_hours'))} GiB-hours of memory.",
            f"Of {counted(len(sized_jobs), 'sized job')}, {self._total('rerun_jobs'):,} would have run again, "
            f"and lost up to {quantity(self._total('lost_core_hours'))} core-hours.",
        ]

    def try_holds(self) -> Words:
        settings, update_seconds = self.settings, self.settings.condor.cpu_update_seconds
        all_limits = settings.alerts.all_limits
        least_seconds = min(least_hold_seconds(limits, update_seconds) for limits in all_limits)
        if len(all_limits) > 1:  # Two overrides can lower one of the two times each.
            least_seconds = update_seconds
        share = max(max(own.low_efficiency, own.idle_gpu_efficiency, own.stalled_cores) for own in all_limits)
        for run in runs_of_low_use(self.ledger, self.selection, least_seconds, share):
            job, batch, cores = (run.schedd, run.cluster, run.proc), (run.owner, run.batch), run.cores or 0
            hold = first_hold(
                run, settings.thresholds.of(run), update_seconds, needs_waste=settings.alerts.sets_least_waste
            )
            if not hold or job in self._hold_times or not settings.policy.covers(run.owner, run.group):
                continue
            seconds = (run.input_seconds or 0) + hold.executed_seconds
            self._hold_times[job], has_completed = run.start_time + seconds, run.outcome == Outcome.COMPLETED
            self.amounts[batch].update(
                {"held_jobs": 1, "held_completed_jobs": int(has_completed)}
                | {"lost_core_hours": has_completed * seconds * cores / SECONDS_PER_HOUR}
                | {"freed_core_hours": max(0, (run.wall_seconds or 0) - seconds) * cores / SECONDS_PER_HOUR}
            )
            self.rules[batch].add(hold.rule)
            self._note_job((job, run.start_time), batch, hold.rule, has_completed * seconds)
        if not self._hold_times:
            is_on = any(limits.has_rule(rule) for limits in all_limits for rule in HOLD_RULES)
            return "No job would have been held." if is_on else "The rules that hold jobs are turned off in [alerts]."
        completed = self._total("held_completed_jobs")
        return [
            f"{counted(len(self._hold_times), 'job')} would have been held, which frees "
            f"{quantity(self._total('freed_core_hours'))} core-hours.",
            f"Of these, {completed:,} went on to complete, and would have to be submitted again."
            if completed
            else None,
        ]

    def waits(self) -> tuple[list[Row], Words]:
        """Replay the period without the policy and with it."""
        _, machines = recorded_machines(self.ledger)
        if not machines:
            return [], "No machines are on record, so the waits cannot be replayed."
        if count_ended(self.ledger, self.selection, "runs") > self.asked.most_replayed_runs // 2:
            return [], "The period has too many runs to replay the waits. Choose a shorter one."
        rows: list[Row] = []
        for name, change in (("replayed as it was", iter), ("with the policy", self._changed)):
            load = Workload.of(change(recorded_runs(self.ledger, self.selection)), self.selection.since_time)
            rows += [] if rows else [summarize("recorded", as_recorded(load, load.sizes), machines)[0]]
            replay = Replay(load, load.sizes, machines)
            rows.append(summarize(name, replay.placed(), machines, replay)[0])
        is_trusted, verdict = trust(*rows[:2])
        self.notes.insert(0, verdict)
        before, after = (row["mean_wait_seconds"] for row in rows[1:])
        words = (
            f"The mean wait would have been {duration(after)} in place of {duration(before)}." if is_trusted else None
        )
        return [row | {"is_trusted": is_trusted} for row in rows], words

    def _changed(self, runs: Iterable[RecordedRun]) -> Iterator[RecordedRun]:
        for run in runs:
            if (hold_time := self._hold_times.get(run.job, run.end_time)) < run.start_time:
                continue
            cut = run._replace(end_time=min(run.end_time, round(hold_time)))
            if (tried := self._tries.get((run.job, run.start_time))) is None:
                yield cut
            elif tried.has_outgrown:
                yield cut._replace(memory_bytes=tried.memory_bytes, has_completed=False)
                yield cut._replace(memory_bytes=tried.run.batch.memory_bytes, wait_seconds=0)
            else:
                yield cut._replace(memory_bytes=tried.memory_bytes)
