"""A job's life as stretches of waiting, being held, transferring and executing."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

from condormeter.model.facts import Basis, Job, Outcome, Run, Status
from condormeter.model.runs.events import Hold
from condormeter.model.runs.series import MOST_SERIES_POINTS, stretches_of
from condormeter.model.units import GIB, ratio
from condormeter.reports.columns import columns, headings
from condormeter.reports.report import Chart, Row, Section, TimeChart, TimeLine

Stretch = tuple[int, int, str]
_BAR_CHARACTERS = 24
_SHOWN_STRETCHES, _CHARTED_RUNS = 30, 3
_NOTABLE_SET_UP_SECONDS = 10
_MARKS = {"waiting": "·", "held": "▒", "executing": "█"}
TIME_LINE = Section(
    "time_line",
    columns("NAME state TIME start_time end_time SECONDS duration_seconds NUMBER run NAME host"),
    headings("state, start_time: From, duration_seconds: For, run, time_line:"),
    "Time line",
    spare="time_line",
    for_tables=columns("BARS time_line"),
    place=2,
    is_optional=True,
    brief=lambda rows: rows[-_SHOWN_STRETCHES:],
)

SERIES = Section(
    "series",
    columns("NUMBER run SECONDS from_seconds to_seconds MEAN used_cores RATIO cpu_efficiency BYTES memory_bytes"),
    headings("""run, from_seconds: From, to_seconds: To, used_cores: Busy cores, cpu_efficiency: Effic.,
        memory_bytes: Peak memory, bar:"""),
    "While it executed",
    spare="bar",
    for_tables=columns("BARS bar"),
    place=2,
    brief=lambda rows: rows[-2 * MOST_SERIES_POINTS :],
)


def lanes(job: Job, runs: Sequence[Run], holds: Sequence[Hold], now_time: int) -> list[list[Stretch]]:
    """Return a lane for each run with the wait before it, and one for the time after the last."""
    found, since_time = [], job.submit_time or (runs[0].start_time if runs else now_time)
    for run in runs:
        on_slot = list(_on_slot(run))
        off_slot = _off_slot(since_time, on_slot[0][0] if on_slot else run.start_time, holds)
        # If a run's start is not on record, neither is the end of its wait.
        is_undated = run.wall_seconds is None and run.outcome != Outcome.NOT_STARTED
        found.append([*(part for part in off_slot if not is_undated or part[2] == "held"), *on_slot])
        since_time = run.end_time
    if job.status in (Status.IDLE, Status.HELD, Status.REMOVED):
        found.append(list(_off_slot(since_time, now_time, holds)))
    return found


def _off_slot(since_time: int, until_time: int, holds: Sequence[Hold]) -> Iterator[Stretch]:
    for index in range(max(0, bisect_right(holds, since_time, key=lambda hold: hold[0]) - 1), len(holds)):
        first, last = max(holds[index][0], since_time), min(holds[index][1] or until_time, until_time)
        if first >= until_time:
            break
        if first < last:
            if since_time < first:
                yield since_time, first, "waiting"
            yield first, last, "held"
            since_time = last
    if since_time < until_time:
        yield since_time, until_time, "waiting"


def _on_slot(run: Run) -> Iterator[Stretch]:
    input_seconds, output_time = round(run.input_seconds or 0), run.end_time - round(run.output_seconds or 0)
    if run.outcome == Outcome.NOT_STARTED or (run.execute_time is None and not run.has_ended and input_seconds):
        yield run.start_time, run.end_time, "input transfer" if run.input_seconds is not None else "setting up"
        return
    # A log starts a run's clock after its input.
    execute_time = run.execute_time or run.start_time
    first_time = min(run.start_time, execute_time - input_seconds)
    set_up_seconds = execute_time - first_time - input_seconds
    if set_up_seconds < _NOTABLE_SET_UP_SECONDS and not input_seconds:
        execute_time = first_time
    input_time = first_time + input_seconds if set_up_seconds >= _NOTABLE_SET_UP_SECONDS else execute_time
    parts = [(first_time, input_time, "input transfer"), (input_time, execute_time, "setting up")]
    parts.append(
        (execute_time, max(execute_time, output_time), "on a slot" if run.basis == Basis.DERIVED else "executing")
    )
    parts.append((max(execute_time, output_time), run.end_time, "output transfer"))
    yield from (part for part in parts if part[0] < part[1])


def time_line_section(stretches: list[list[Stretch]], runs: Sequence[Run]) -> Section:
    rows: list[Row] = []
    for number, lane in enumerate(stretches):
        for start_time, end_time, state in lane:
            is_on_slot = state not in ("waiting", "held")
            row: Row = {
                "state": state,
                "start_time": start_time,
                "end_time": end_time,
                "duration_seconds": end_time - start_time,
            }
            rows.append(
                row | {"run": number + 1 if is_on_slot else None, "host": runs[number].host if is_on_slot else None}
            )
    for row in rows:
        first, last = (
            (row[key] - rows[0]["start_time"]) * _BAR_CHARACTERS // max(1, rows[-1]["end_time"] - rows[0]["start_time"])
            for key in ("start_time", "end_time")
        )
        first = min(max(0, first), _BAR_CHARACTERS - 1)
        row["time_line"] = " " * first + _MARKS.get(row["state"], "░") * max(1, min(last, _BAR_CHARACTERS) - first)
    shown = {key: heading for key, heading in TIME_LINE.shown.items() if key != "run" or len(runs) > 1}
    return TIME_LINE.of(rows, shown=shown)


def time_line_chart(stretches: list[list[Stretch]], runs: Sequence[Run]) -> TimeLine:
    labels = [f"{number}. {run.outcome}, {run.host or 'unknown host'}" for number, run in enumerate(runs, 1)]
    return TimeLine(
        "Time line",
        [(label, lane) for label, lane in zip([*labels, "since" if runs else ""], stretches, strict=False) if lane],
    )


def series_section(runs: Sequence[Run]) -> Section:
    rows: list[Row] = []
    for number, run in enumerate(runs, 1):
        for first_seconds, last_seconds, used_cores, memory_bytes in stretches_of(run):
            share = ratio(used_cores, run.cores)
            row: Row = {"run": number, "from_seconds": round(first_seconds), "to_seconds": round(last_seconds)}
            row |= {"used_cores": used_cores, "cpu_efficiency": share, "memory_bytes": memory_bytes}
            rows.append(row | {"bar": None if share is None else "█" * round(min(1, share) * _BAR_CHARACTERS)})
    shown = {key: heading for key, heading in SERIES.shown.items() if key != "run" or len(runs) > 1}
    return SERIES.of(rows, shown=shown if rows[1:] else {})


def series_charts(runs: Sequence[Run]) -> list[Chart]:
    """Chart the CPU and memory of the latest runs that have samples."""
    charts: list[Chart] = []
    for number, run in [pair for pair in enumerate(runs, 1) if pair[1].series][-_CHARTED_RUNS:]:
        stretches, whose = stretches_of(run), f" of run {number}" if runs[1:] else ""
        edges = [
            (run.execute_time or run.start_time) + round(seconds) for seconds in (0, *(own[1] for own in stretches))
        ]
        for title, unit, name, values, allocated in (
            ("CPU", "cores", "busy", [own[2] for own in stretches], run.cores),
            (
                "Memory",
                "GiB",
                "peak so far",
                [ratio(own[3], GIB) for own in stretches],
                ratio(run.allocated_memory_bytes, GIB),
            ),
        ):
            charts.append(
                TimeChart(f"{title}{whose}", unit, edges, {name: values}, {"allocated": [allocated] * len(values)})
            )
    return charts
