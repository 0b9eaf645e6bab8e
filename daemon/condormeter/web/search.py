"""The search box. What finds nothing gets a reason, near matches and a way on."""

from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice
from string import digits

from condormeter.access import RefusalError
from condormeter.errors import CondormeterError
from condormeter.ledger.filters import Filter
from condormeter.ledger.names import Found, find_dags, find_names, known_jobs
from condormeter.reports.questions.job import JobName
from condormeter.text import counted, printable
from condormeter.web.addresses import PERIOD, PageQuery, link, period_of, url
from condormeter.web.blocks import Page
from condormeter.web.session import Session

_MOST_FOUND, _MOST_NEAR = 25, 8
DIMENSIONS = {"owner": "owner", "group": "group", "project": "texts.project", "site": "texts.site"}
DIMENSIONS |= {"batch": "batch", "host": "host"}
_KINDS = [*DIMENSIONS, "dag"]


def search(session: Session, query: PageQuery) -> Page | str:
    if unknown := query.keys() - {"q", "kind", *PERIOD}:
        raise RefusalError(400, f"{min(unknown)}: there is no such parameter.", min(unknown))
    if query.get("kind", "dag") not in _KINDS:
        raise RefusalError(400, f"kind: choose from {', '.join(_KINDS)}.", "kind")
    text = query.get("q", "").strip()[:200]
    kinds = [query["kind"]] if "kind" in query else _KINDS if text else []
    limit = _MOST_FOUND if kinds[1:] else 4 * _MOST_FOUND
    found = [own for kind in kinds for own in _find(session, kind, text, limit)]
    with suppress(CondormeterError):
        name = JobName.parse(text)
        if not found or any(known_jobs(session.ledger, session.visible, [(name.cluster, name.proc or 0)])):
            found.insert(0, Found("cluster" if name.proc is None else "job", text))
    exact = [own for own in found if own.name.lower() == text.lower()]
    if len(exact) == 1 and (len(found) == 1 or found[0].kind in _KINDS):
        return with_addresses(exact, query)[0][1]
    is_of_dags = kinds == ["dag"]
    page = Page("dag" if is_of_dags else "search", "DAGs" if is_of_dags else f"Search for “{printable(text)}”", query)
    if found:
        more = " There may be more: search for more of the name." if len(found) >= limit else ""
        noun = "DAG" if is_of_dags else "match"
        page.lead, page.found = [f"{counted(len(found), noun)}.{more}"], with_addresses(found, query)
        return page
    page.lead = [
        "No DAG is on record." if is_of_dags and not text else f"Nothing {_whose(session)}has that in its name."
    ]
    return with_near_names(session, page, kinds if text else [], text)


def _find(session: Session, kind: str, text: str, limit: int) -> list[Found]:
    if kind == "dag":
        return find_dags(session.ledger, session.visible, text, limit)
    # Hosts belong to the pool's totals.
    return find_names(session.ledger, Filter() if kind == "host" else session.visible, DIMENSIONS[kind], text, limit)


def _whose(session: Session) -> str:
    return "that you may see " if session.scope else ""


def with_addresses(found: list[Found], query: PageQuery) -> list[tuple[Found, str]]:
    keys = (("job_id" if own.kind in ("job", "cluster") else own.kind, own) for own in found)
    return [(own, link("search", period_of(query), key, own._asdict() | {key: own.name}) or "") for key, own in keys]


def with_near_names(session: Session, page: Page, kinds: list[str], text: str) -> Page:
    known = {own.name.lower(): own for kind in kinds for own in _find(session, kind, "", 20_000)}
    page.lead.append("A name is known from its first job on. A job id looks like 1234.0.")
    return _with_way_on(page, [known[name] for name in get_close_matches(text.lower(), known, _MOST_NEAR, 0.7)])


def with_near_jobs(session: Session, page: Page, text: str) -> Page:
    near: list[Found] = []
    with suppress(CondormeterError):
        name = JobName.parse(text)
        ids = [(cluster, proc) for cluster in _slips(name.cluster) for proc in dict.fromkeys((name.proc or 0, 0))]
        ranks = {f"{cluster}.{proc}": place for place, (cluster, proc) in reversed(list(enumerate(ids)))}
        near = sorted(known_jobs(session.ledger, session.visible, ids), key=lambda own: ranks[own.name])
    return _with_way_on(page, list(islice(near, _MOST_NEAR)))


def _slips(number: int) -> Iterator[int]:
    """Yield the number, and those from which one slip of the fingers leads to it, the likeliest first."""
    text = str(number)
    cuts = [(text[:place], text[place:]) for place in range(len(text), -1, -1)]
    texts = [text, *(head + tail[1] + tail[0] + tail[2:] for head, tail in cuts if tail[1:])]
    texts += (head + tail[1:] for head, tail in cuts)
    texts += (head + digit + tail[skipped:] for skipped in (1, 0) for head, tail in cuts for digit in digits)
    return (int(own) for own in texts if own and int(own) < 2**31)


def _with_way_on(page: Page, near: list[Found]) -> Page:
    period = period_of(page.query)
    page.found, page.lead = (
        with_addresses(near, page.query),
        [*page.lead, *(["Did you mean one of these?"] if near else [])],
    )
    pages = (("Jobs that have ended", "jobs"), ("Running jobs", "running"), ("Waiting and held jobs", "waiting"))
    page.links = [(text, url(name, period)) for text, name in pages]
    return page
