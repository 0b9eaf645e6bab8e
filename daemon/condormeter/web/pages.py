"""What each page shows. A page is one report in full, or the first rows of several."""

import time
from contextlib import suppress

from msgspec import structs

from condormeter.access import RefusalError
from condormeter.errors import CondormeterError, NotFoundError
from condormeter.ledger.jobs import jobs_with_id
from condormeter.ledger.names import Found, find_names, last_month_with_runs
from condormeter.ledger.queries import last_run_end_time
from condormeter.ledger.usage import count_ended
from condormeter.model.units import SECONDS_PER_DAY
from condormeter.reports.coverage import freshness_notes, is_watched, last_poll_time
from condormeter.reports.question import Asked, Question, with_conditions
from condormeter.reports.questions.job import JobName
from condormeter.reports.render.html import view_of
from condormeter.reports.selection import Selection
from condormeter.text import Medium, duration, printable, spell
from condormeter.web.addresses import PageQuery, download, link, narrowing, only, period_of, url
from condormeter.web.blocks import Block, Page, asked_for, block_of
from condormeter.web.search import DIMENSIONS, with_near_jobs, with_near_names
from condormeter.web.session import QUESTIONS, Session

PAGES = {name: kind for name, kind in QUESTIONS.items() if name != "now"}
PAGES |= dict.fromkeys(("", *DIMENSIONS), QUESTIONS["running"])
_POOL_DAYS = 7


def with_age(session: Session, page: Page) -> Page:
    """Tell how old the data are, and warn if no daemon renews them."""
    ledger, local = session.ledger, Selection(zone=session.settings.timezone).local
    if (poll_time := last_poll_time(ledger)) is None:
        last_time = last_run_end_time(ledger, int(time.time()))
        page.age = f"No daemon has polled: the data are from files{f', up to {local(last_time)}' if last_time else ''}."
        return page
    page.age = (
        f"Data as of {local(poll_time)} ({session.settings.timezone}), {duration(max(0, time.time() - poll_time))} ago."
    )
    if not is_watched(ledger):
        for lines in (page.warnings, *(block.view.warnings for block in page.blocks)):
            lines[:] = [line for line in lines if "the last poll was" not in line]
        page.warnings.insert(0, "Out of date: no daemon is polling, so nothing new is recorded or checked.")
    return page


class Pages:
    def __init__(self, session: Session, name: str, query: PageQuery) -> None:
        self.session, self.name, self.query = session, name, query

    def page(self) -> Page | str:
        """Return the page, or the address to go to instead."""
        if self.name == "dag" and "name" not in self.query:
            return url("search", period_of(self.query), kind="dag")
        if self.name in DIMENSIONS and not self._subject_name:
            raise RefusalError(400, f"{self.name}: give its name.", self.name)
        if not self.name:
            return self._pool()
        if (self.name in DIMENSIONS or PAGES[self.name].has_period) and not self.query.keys() & {"since", "until"}:
            return url(self.name, self.query | self._default_period())  # Then a link that is sent on keeps its rows.
        if self.name == "shares" and self.session.scope and not self.query.keys() & {"by", "owner"}:
            self.query["by"] = ["group"]  # These are the pool's totals, which a part of the jobs would misstate.
        if self.name in DIMENSIONS:
            return self._subject()
        return self._job() if self.name == "job" else self._report()

    @property
    def _subject_name(self) -> str | None:
        conditions = dict(condition.partition("=")[::2] for condition in self.query.get("where", ()))
        return self.query.get(self.name) or conditions.get(self.name)

    def _selection(self) -> Selection:
        question = (PAGES["jobs"] if self.name in DIMENSIONS else PAGES[self.name])(**self.query)
        asked = Asked(self.session.ledger, self.session.settings, self.session.selection(question))
        return with_conditions(asked, question.where).selection

    def _day(self, moment: float) -> str:
        return Selection(zone=self.session.settings.timezone).local(moment, "%Y-%m-%d")

    def _default_period(self) -> PageQuery:
        """Count the default days back from the last record, since files may be from long ago."""
        now = int(time.time())
        last_time = last_run_end_time(self.session.ledger, now) or now
        since_time = last_time - (PAGES[self.name].default_days if self.name else _POOL_DAYS) * SECONDS_PER_DAY
        since = self._day(since_time)[: 7 if self.name in ("months", "savings") else 10]
        is_live = (last_poll_time(self.session.ledger) or 0) > last_time or now - last_time < 31 * SECONDS_PER_DAY
        usual = {"since": since, "until": self._day((now if is_live else last_time) + SECONDS_PER_DAY)}
        return self._other_period(structs.replace(self._selection(), since_time=since_time)) or usual

    def _other_period(self, selection: Selection) -> PageQuery:
        """Return the time of the chosen jobs' last runs, if none ended in the selection's period."""
        ledger = self.session.ledger
        if not selection.is_narrowed or count_ended(ledger, selection, "runs"):
            return {}
        month_time = last_month_with_runs(ledger, selection)
        if month_time is None:
            return {}
        return {
            "since": self._day(month_time - 31 * SECONDS_PER_DAY),
            "until": self._day(month_time + 32 * SECONDS_PER_DAY),
        }

    def _with_other_period(self, page: Page) -> Page:
        if other := self._other_period(self._selection()):
            page.warnings.append("None of these jobs' runs ended in this period, but there are some in another.")
            page.links.insert(0, (f"Show {other['since']} to {other['until']}", url(self.name, self.query | other)))
        return page

    def _whose(self, question: Question) -> str:
        selection = self.session.selection(question)
        if selection.scope:
            return " (only the jobs that you may see)"
        return " (your jobs only)" if selection.reader and selection.owner != question.owner else ""

    def _report(self) -> Page:
        block, kind = block_of(self.session, self.name, self.query), QUESTIONS[self.name]
        report = block.report
        page = Page(self.name, printable(report.marked_title), self.query, [block])
        if not report.is_statement and (self.name != "dag" or self.session.visible.scope):
            page.title += self._whose(kind(**self.query))
        if self.name == "usage":
            label = "Download this statement" if report.is_statement else "Download as one page"
            page.links = [(label, download(self.name, self.query, format="html"))]
            page.links += [("Months side by side", url("months", narrowing(self.query), since=None, until=None))]
        elif self.name == "months":
            page.links = [("The last six months", url("months", self.query, since=None, until=None))]
        elif self.name == "sizes" and self.session.viewer.is_admin:
            page.links = [("Try the policy on this period", url("policy", narrowing(self.query)))]
        elif self.name == "dag" and len(rows := list(report.section("workflows").rows)) == 1:
            names = {"name": rows[0]["dag"], "owner": rows[0]["owner"], "apart": True}
            page.links = [("Every run of this DAG", url("dag", period_of(self.query) | names))]
        return self._with_other_period(page) if kind.has_period and not block.view.tables else page

    def _job(self) -> Page:
        if "schedd" not in self.query and (found := self._same_ids())[1:]:
            return Page("job", "Several schedds have this id", self.query, found=found)
        try:
            block = block_of(self.session, "job", self.query)
        except NotFoundError as error:
            text = spell(error.words, Medium.PAGE).rstrip(".")
            page = Page("search", "No such job", self.query, lead=[f"{text[0].upper()}{text[1:]}."], is_missing=True)
            page.lead += ["Other people's jobs are not shown."] if self.session.scope else []
            return with_near_jobs(self.session, page, self.query["id"])
        job, *others = block.report.section("job").rows
        keys = [key for key in ("owner", "group", "project", "batch", "dag", "host") if job.get(key)]
        links = [
            (f"{key.replace('dag', 'DAG')} {printable(job[key])}", link("job", self.query, key, job) or "")
            for key in keys
            if not (others and key == "host")
        ]
        return Page("job", printable(block.report.title), self.query, [block], links)

    def _same_ids(self) -> list[tuple[Found, str]]:
        """Return the job's id on each schedd that has it."""
        selection, text = self.session.selection(QUESTIONS["job"](**asked_for("job", self.query))), self.query["id"]
        with suppress(CondormeterError):
            name = JobName.parse(text)
            known = jobs_with_id(self.session.ledger, name.cluster, name.proc, self.session.settings.reconciling)
            schedds = {
                own.job.schedd for own in known if selection.admits(own.job) and name.fits(own.job, own.global_id)
            }
            return [
                (Found("job", text, schedd=schedd), url("job", self.query, schedd=schedd))
                for schedd in sorted(filter(None, schedds))
            ]
        return []

    def _pool(self) -> Page:
        session, chosen = self.session, only(self.query, "where", "timezone")
        report, _ = session.report(QUESTIONS["now"](**chosen))
        view, (queue,) = view_of(report, Selection(), [], Medium.PAGE), report.sections[1].rows
        period, is_own = period_of(self.query) or self._default_period(), bool(session.visible.owner)
        heading = f"{'Your batches' if is_own else 'The worst waste'} since {period.get('since', 'the first record')}"
        alerts = block_of(session, "alerts", chosen, "Your alerts" if session.scope else "Alerts")
        waste = block_of(session, "efficiency", period | chosen | {"by": "batch" if is_own else "owner"}, heading)
        page, alerts.view.warnings = Page("", report.title, self.query, [alerts, waste], warnings=view.warnings), []
        if not (queue["poll_time"] or queue["running_jobs"]):  # Meters at zero would claim an idle pool.
            notes = [spell(note, Medium.PAGE) for note in freshness_notes(session.ledger)]
            return structs.replace(page, blocks=[waste], warnings=notes)
        page.lead = [*view.sentences, *alerts.view.sentences]
        page.blocks, alerts.view.sentences = page.blocks[0 if alerts.view.tables else 1 :], []
        return structs.replace(page, meters=list(report.sections[0].rows), queue=queue, notes=view.notes[-1:])

    def _subject(self) -> Page:
        """An owner, a group, a project, a site, a batch or a host."""
        name, chosen = self._subject_name or "", narrowing(self.query)
        page = Page(self.name, f"{self.name.capitalize()} {printable(name)}", self.query)
        selection = self._selection()
        page.title += self._whose(QUESTIONS["jobs"](**chosen))
        if selection.until_time > time.time():  # Otherwise its usage would be a statement that is not complete yet.
            chosen.pop("until", None)

        def block(report: str, heading: str, *, has_charts: bool = False, **changes: object) -> Block:
            return block_of(self.session, report, chosen | changes, heading, has_charts=has_charts)

        if not self._is_known(selection, name):
            page.lead = [f"No job{' that you may see' if selection.reader else ''} has this {self.name}."]
            return with_near_names(self.session, page, [self.name], name)
        is_host, is_batch = self.name == "host", self.name == "batch"
        usage = block(
            "usage", "Use", has_charts=True, by=[{"owner": "group", "host": "schedd"}.get(self.name, "owner")]
        )
        running = block("running", "Running jobs", has_charts=True, sort="wall_seconds")
        if is_host:
            verdict = block("hosts", "Beside other hosts")
            first = [
                spell(row["text"] or f"Its verdict: {row['verdict'] or 'too few runs to tell'}.", Medium.PAGE)
                for row in verdict.report.sections[0].rows
            ]
            middle, last = [verdict, running, block("failures", "Failures")], block("runs", "Recent runs")
        else:
            waste = block("efficiency", "What it uses" if is_batch else "Batches, the most wasteful first", by="batch")
            waiting, last = block("waiting", "Waiting and held jobs"), block("jobs", "Recent jobs")
            first = [spell(waste.report.lead(), Medium.PAGE), *waiting.view.sentences]
            middle = [
                *([waiting] if waiting.view.tables else []),
                waste,
                block("failures", "Failures") if is_batch else usage,
                running,
            ]
            waiting.view.sentences = []
        alerts = block("alerts", "Alerts")
        page.blocks = [*([alerts] if alerts.view.tables else []), *middle, last]
        page.lead = list(
            filter(None, [*first, *running.view.sentences, *(spell(own) for own in usage.report.summary[:1])])
        )
        page.charts = structs.replace(usage.view, charts=usage.view.charts[:1])
        usage.view = structs.replace(usage.view, charts=[], particulars={})
        running.view.charts, running.view.sentences = [], []
        page.warnings = list(
            dict.fromkeys(line for own in page.blocks for line in own.view.warnings if "still going" not in line)
        )
        for own in page.blocks:
            own.view.warnings = []
        page.links = self._related(narrowing(self.query))
        return self._with_other_period(page)

    def _is_known(self, selection: Selection, name: str) -> bool:
        visible = self.session.visible if self.name != "host" else Selection()
        if self.name != "host" and count_ended(self.session.ledger, selection, "runs"):
            return True
        names = (own.name.lower() for own in find_names(self.session.ledger, visible, DIMENSIONS[self.name], name))
        return any(own == name.lower() or own.startswith(f"{name.lower()}.") for own in names)

    def _related(self, chosen: PageQuery) -> list[tuple[str, str]]:
        if self.name == "host":
            return []
        pages = [("Failures", "failures"), ("Sizes", "sizes"), ("Savings", "savings"), ("Usage and cost", "usage")]
        links = [(text, url(name, chosen)) for text, name in pages]
        if self.name == "batch" and (owner := chosen.get("owner")):
            return [(f"owner {printable(owner)}", url("owner", period_of(chosen), owner=owner)), *links]
        by = None if self.name == "group" else self.name
        return [*links, ("Months and statements", url("months", chosen, since=None, until=None, by=by))]
