"""One request's look at the ledger, within the viewer's rights and the server's limits."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from msgspec import structs

from condormeter.access import PROJECT, RefusalError, Viewer
from condormeter.errors import CondormeterError, NotFoundError, ParameterError
from condormeter.ledger.database import Ledger
from condormeter.ledger.directory import explain, is_time_out
from condormeter.ledger.filters import Choices, Filter
from condormeter.ledger.opening import read_as_it_is
from condormeter.ledger.upgrade import is_current
from condormeter.reports.question import Asked, Question, question_class
from condormeter.reports.questions import NAMES
from condormeter.reports.report import Report
from condormeter.reports.selection import Selection
from condormeter.settings.sections import Settings
from condormeter.text import Medium, spell

QUESTIONS = {name: question_class(name) for name in NAMES}
MOST_ROWS, _MOST_REPLAYED_RUNS = 100_000, 300_000


class Session(NamedTuple):
    ledger: Ledger
    settings: Settings
    viewer: Viewer

    @property
    def scope(self) -> Choices:
        return self.viewer.scope(self.settings.web)

    @property
    def visible(self) -> Filter:
        """All that the viewer may see."""
        return Filter(scope=self.scope) if self.scope[1:] else Filter(owner=dict(self.scope).get("owner"))

    def selection(self, question: Question) -> Selection:
        selection, visible = structs.replace(question.selection(self.settings), reader=self.scope), self.visible
        if self.scope and question.is_for_admins:
            raise RefusalError(403, "Only administrators may see this.")
        if visible.owner and question.owner not in (None, visible.owner):
            raise RefusalError(403, "You may see only your own jobs.", "owner")
        if (question.is_pool_total and not question.owner) or self._is_within_scope(question):
            return selection
        return structs.replace(selection, owner=visible.owner or question.owner, scope=visible.scope)

    def _is_within_scope(self, question: Question) -> bool:
        """Then the answer is the same as an administrator's."""
        projects = {f"project={name}" for dimension, name in self.scope if dimension == PROJECT}
        is_theirs = Filter(scope=self.scope).admits(owner=question.owner, group=question.group)
        return is_theirs or not projects.isdisjoint(question.where)

    def report(self, question: Question, *, is_for_a_page: bool = False, **changes: object) -> tuple[Report, Selection]:
        question = question.model_copy(update=changes)
        selection = self.selection(question)
        asked = Asked(
            self.ledger,
            self.settings,
            selection,
            question.order,
            most_replayed_runs=_MOST_REPLAYED_RUNS,
            is_for_a_page=is_for_a_page,
        )
        return question.ask(asked), selection


@contextmanager
def session(settings: Settings, viewer: Viewer) -> Iterator[Session]:
    seconds = settings.web.query_seconds
    try:
        with read_as_it_is(settings.state_dir) as ledger:
            if not is_current(ledger):
                raise RefusalError(503, "The ledger is being upgraded, or awaits `condormeter upgrade`.")
            ledger.policy = settings.reconciling
            ledger.limit_time(seconds)
            yield Session(ledger, settings, viewer)
    except sqlite3.Error as error:
        too_long = f"This takes longer than the limit of {seconds:g} s. Choose a shorter period."
        raise RefusalError(503, too_long if is_time_out(error) else explain(error, settings.state_dir)) from None
    except RefusalError:
        raise
    except CondormeterError as error:
        status = 404 if isinstance(error, NotFoundError) else 400
        parameter = error.parameter if isinstance(error, ParameterError) else None
        raise RefusalError(status, spell(error.words, Medium.PAGE), parameter) from None
