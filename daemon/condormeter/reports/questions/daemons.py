"""`report daemons`: the health of HTCondor itself."""

import time
from collections import Counter

from msgspec import structs

from condormeter.ledger.daemons import DAEMONS, NODES
from condormeter.model.daemons import DaemonKind, DaemonStatus, DaemonVerdict, judge
from condormeter.model.declaration import facts_of
from condormeter.model.units import SECONDS_PER_DAY, total
from condormeter.reports.columns import columns, declared_columns, headings
from condormeter.reports.coverage import STALE_SECONDS
from condormeter.reports.question import Asked, Question
from condormeter.reports.report import Caveat, CaveatKind, Report, Row, Section, bars
from condormeter.text import Hint, Words, duration

_DAEMONS = Section(
    "daemons",
    columns("WORD daemon NAME name WORD version RATIO duty_cycle WORD verdict SENTENCE advice NAME pool")
    | declared_columns(DaemonStatus, facts_of(DaemonStatus)),
    headings("""daemon, name, version, verdict, duty_cycle: Busy, nodes, shadows, max_shadows: Limit,
        queued_transfers: Queued transfers, cycle_seconds: Cycle, cycle_matches: Matches, lost_updates: Lost ads,
        restarts, advice:"""),
    spare="cycle_matches max_shadows version queued_transfers lost_updates cycle_seconds shadows",
    for_tables=columns("NUMBER queued_transfers"),
    is_optional=True,
)
_METHOD = "Busy is the duty cycle of the last 20 minutes. A daemon sends its figures every five minutes, by default."


class Daemons(Question):
    """HTCondor's own daemons: load, restarts, versions, and nodes that have vanished."""

    tab = 95, "Daemons"
    example, sections = "--pool cm.example.org", (_DAEMONS,)
    asks_pool_for, has_period, when_empty, is_for_admins = "daemons", False, "", True

    def answer(self, asked: Asked) -> Report:
        pools, limits, selection = DAEMONS.by_name(asked.ledger), asked.settings.alerts, asked.selection
        newest_time = max((pool.time for pool in pools.values()), default=0)
        rows: list[Row] = []
        for name, pool in pools.items():
            nodes = NODES.get(asked.ledger, name)
            for own in (*pool.watched, *nodes) if newest_time - pool.time < SECONDS_PER_DAY else ():
                status, (verdict, advice) = own.status, judge(own, pool, limits)
                is_node = status.daemon is DaemonKind.STARTD and status.nodes is None
                if selection.host or selection.schedd:
                    is_shown = status.name == (selection.host if is_node else selection.schedd)
                else:
                    is_shown = not is_node or verdict is not DaemonVerdict.OK
                if is_shown:
                    row = structs.asdict(status) | {"pool": name, "verdict": verdict, "advice": advice}
                    queued = total(status.queued_input_transfers, status.queued_output_transfers)
                    rows.append(row | {"queued_transfers": queued})
        rows.sort(key=lambda row: (list(DaemonVerdict).index(row["verdict"]), row["daemon"], row["name"]))
        verdicts = Counter(row["verdict"] for row in rows if row["nodes"] is None and row["verdict"] != "ok")
        faults = ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.items())
        summary: list[Words] = [f"Daemons that need a look: {faults}." if faults else "No daemon needs a look."]
        if not pools:
            summary = [["No daemon's ad is on record: they are polled with the slots.", Hint("--pool asks for them.")]]
        elif not rows:
            summary = ["No daemon on record has that name."]
        notes: list[Words] = [f"As of {selection.local(newest_time)} ({selection.zone}).", _METHOD] if pools else []
        if asked.is_one_reading:
            notes.append("Restarts and vanished nodes show only in the ledger of a daemon that polls the pool.")
        elif pools and (age_seconds := time.time() - newest_time) > STALE_SECONDS:
            notes.append(Caveat(CaveatKind.OUT_OF_DATE, f"the collector was last read {duration(age_seconds)} ago."))
        loads = [(f"{row['daemon']} {row['name']}", 100 * (row["duty_cycle"] or 0)) for row in rows]
        return Report("HTCondor's daemons", [_DAEMONS.of(rows)], summary, notes, lambda: bars("Busy", "%", loads))

    def notes(self, asked: Asked) -> list[Words]:
        return []
