"""The routes, and the limits on what runs at once."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from importlib.resources import files
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from anyio import CapacityLimiter, to_thread
from fastapi import FastAPI, Query
from fastapi.exceptions import RequestValidationError
from msgspec import structs
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from condormeter import __version__
from condormeter.access import RefusalError, Viewer, identify
from condormeter.errors import CondormeterError
from condormeter.listening import listen
from condormeter.reports.question import Question
from condormeter.reports.render.html import templates
from condormeter.settings.sections import Settings
from condormeter.text import printable
from condormeter.web.addresses import PERIOD, label, period_of, url
from condormeter.web.api import API_FIELDS, Error, answer, query_model, row_model
from condormeter.web.blocks import Page
from condormeter.web.live_settings import LiveSettings
from condormeter.web.pages import PAGES, Pages, with_age
from condormeter.web.search import search
from condormeter.web.session import QUESTIONS, Session, session

_MOST_WAITING = 64
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_MEDIA_TYPES = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Error, "description": "A bad parameter (400), another owner's jobs (403) or no such job (404)"},
    503: {"model": Error, "description": "Past a limit"},
}
_OLD_SETTINGS = "The settings' file has an error, so the earlier settings still hold. `condormeter check` names it."
_TITLES = {400: "That cannot be shown", 403: "Not for you to see", 404: "Not found"}


class Site:
    def __init__(self, live: LiveSettings) -> None:
        self._live, settings = live, live.get()
        self._templates = templates((__package__, "templates"))
        self._assets = {path.name: path.read_text("utf-8") for path in files(__package__).joinpath("static").iterdir()}
        self._assets["style.css"] = self._templates.get_template("style.css").render()
        # Python runs one thread at a time, so more would only slow each other, and the daemon.
        self._readers, self._replays = CapacityLimiter(2), CapacityLimiter(settings.web.replays)
        self._waiting = 0
        self._replaying: dict[tuple[Viewer, str], asyncio.Future[Response]] = {}
        self.app = app = FastAPI(
            title="condormeter",
            version=__version__,
            openapi_url="/api/v1/openapi.json",
            servers=[{"url": "../.."}],  # Relative, so that a proxy can serve it under any path.
            docs_url=None,
            redoc_url=None,
            redirect_slashes=False,
        )
        app.middleware("http")(self._guard)
        app.add_middleware(GZipMiddleware, compresslevel=1)
        for kind_of_error in (HTTPException, RequestValidationError):
            app.add_exception_handler(kind_of_error, _as_refusal)
        app.add_route("/static/{name}", self._asset)
        app.add_route("/search", partial(self._in_turn, work=self._search))
        for name, kind in QUESTIONS.items():
            self._add_report(name, kind)
        for name, kind in PAGES.items():
            self._add_page(name, kind)

    @property
    def settings(self) -> Settings:
        return self._live.get()

    def _add_report(self, name: str, kind: type[Question]) -> None:
        model = query_model(kind, "id", **API_FIELDS)

        async def get(request: Request, query: Annotated[model, Query()]) -> Response:  # type: ignore[valid-type]
            values = _given(request, query) | request.path_params
            format = values.pop("format", "json")
            return await self._in_turn(request, lambda _, own: answer(own, name, kind(**values), format), kind)

        path = "/api/v1/jobs/{id}" if name == "job" else f"/api/v1/reports/{name}"
        in_path = (
            [{"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}] if name == "job" else []
        )
        self.app.get(
            path,
            operation_id=name,
            summary=kind.__doc__,
            response_model=list[row_model(kind)],  # type: ignore[misc]
            responses=_ERRORS,
            openapi_extra={"parameters": in_path},
        )(get)
        self.app.head(path, include_in_schema=False)(get)

    def _add_page(self, name: str, kind: type[Question]) -> None:
        model = query_model(kind, "top")

        async def get(request: Request, query: Annotated[model, Query()]) -> Response:  # type: ignore[valid-type]
            values = _given(request, query)
            return await self._in_turn(request, lambda _, own: self._show(Pages(own, name, values).page(), own), kind)

        self.app.api_route(f"/{name}", methods=["GET", "HEAD"], include_in_schema=False)(get)

    async def _guard(self, request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        viewer = None
        try:
            viewer = await to_thread.run_sync(identify, request, self.settings.web, self.settings.state_dir)
            request.state.viewer = viewer
            response = await call_next(request)
        except RefusalError as error:
            response = self._refusal(request, viewer, error)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    async def _in_turn(
        self, request: Request, work: Callable[[Request, Session], Response], kind: type[Question] = Question
    ) -> Response:
        def in_session() -> Response:
            with session(self.settings, request.state.viewer) as own:
                return work(request, own)

        if kind.is_replay:
            return await self._replayed((request.state.viewer, str(request.url)), in_session)
        if self._waiting >= _MOST_WAITING:
            raise RefusalError(503, f"{_MOST_WAITING} requests are waiting already. Try again in a moment.")
        self._waiting += 1
        try:
            return await to_thread.run_sync(in_session, limiter=self._readers)
        finally:
            self._waiting -= 1

    async def _replayed(self, key: tuple[Viewer, str], work: Callable[[], Response]) -> Response:
        """A second click gets the answer to the first."""
        if key not in self._replaying:
            if len(self._replaying) >= (most := self._replays.total_tokens):
                raise RefusalError(503, f"Replays at once are limited to {most}. Try again in a moment.")
            self._replaying[key] = asyncio.ensure_future(to_thread.run_sync(work, limiter=self._replays))
            self._replaying[key].add_done_callback(lambda _: self._replaying.pop(key))
        return deepcopy(await asyncio.shield(self._replaying[key]))  # The middleware changes a response's headers.

    def _refusal(self, request: Request, viewer: Viewer | None, error: RefusalError) -> Response:
        text = printable(str(error))
        if viewer is None or request.url.path.count("/") > 1:
            response: Response = JSONResponse({"error": text, "parameter": error.parameter}, error.status)
        else:  # The form stays, so that a slip in it can be mended.
            name = "search" if error.status == 404 else request.url.path[1:]
            if (field := error.parameter) and text.startswith(field):
                text = label(field) + text.removeprefix(field)
            query = {**request.query_params, "where": request.query_params.getlist("where")}
            page = Page(name, _TITLES.get(error.status, "Not now"), query, warnings=[text[0].upper() + text[1:]])
            response = self._html(structs.replace(page, faulty_field=field), viewer, error.status)
        response.headers.update({"Allow": "GET, HEAD"} if error.status == 405 else {})
        return response

    def _search(self, request: Request, own: Session) -> Response:
        return self._show(search(own, dict(request.query_params)), own)

    def _show(self, page: Page | str, own: Session) -> Response:
        if isinstance(page, str):
            return RedirectResponse(page, 302)
        return self._html(with_age(own, page), own.viewer, 404 if page.is_missing else 200)

    def _html(self, page: Page, viewer: Viewer, status: int) -> Response:
        page.warnings += [_OLD_SETTINGS] if self._live.has_fault and viewer.is_admin else []
        html = self._templates.get_template("layout.html").render(
            page=page,
            viewer=viewer,
            scope=viewer.scope(self.settings.web),
            period={} if page.faulty_field in PERIOD else period_of(page.query),
            url=url,
            label=label,
            questions=QUESTIONS,
            settings=self.settings,
            version=__version__,
        )
        return HTMLResponse(html, status)

    async def _asset(self, request: Request) -> Response:
        if (name := request.path_params["name"]) not in self._assets:
            raise RefusalError(404, "There is no such file.")
        media_type = _MEDIA_TYPES[name.rpartition(".")[2]]
        return Response(self._assets[name], 200, {"Cache-Control": "max-age=86400"}, media_type)


def _given(request: Request, query: BaseModel) -> dict[str, Any]:
    for key in request.query_params:
        if request.query_params.getlist(key)[1:] and not isinstance(getattr(query, key, None), list):
            raise RefusalError(400, f"{key}: it is given twice.", key)
    return query.model_dump(exclude_defaults=True)


async def _as_refusal(request: Request, error: Any) -> Response:
    if isinstance(error, RequestValidationError):
        (_, name, *_), kind, message = itemgetter("loc", "type", "msg")(error.errors()[0])
        raise RefusalError(
            400, f"{name}: {'there is no such parameter' if kind == 'extra_forbidden' else message}.", name
        )
    if error.status_code == 405:
        raise RefusalError(405, "Only GET and HEAD.")
    if request.url.path.startswith("/api/v1/reports/"):
        raise RefusalError(
            404, f"There is no such report. Choose from {', '.join(sorted(QUESTIONS.keys() - {'job'}))}."
        )
    raise RefusalError(404, "There is no such page.")


def serve(live: LiveSettings, say: Callable[[str], None]) -> None:
    web = live.get().web
    listener = listen(web.address, web.port, "web.port")
    # The daemon's polls matter more than a page.
    os.nice(10)
    # The client's address decides whom to trust, so no header may replace it.
    config = uvicorn.Config(
        Site(live).app, proxy_headers=False, server_header=False, log_level="warning", ws="none", lifespan="off"
    )
    say(f"Open {web.url or f'http://localhost:{web.port}/'}")
    with listener, ExitStack() as stack:
        others = [stack.enter_context(_unix_listener(web.socket))] if web.socket else []
        uvicorn.Server(config).run([listener, *others])


def _unix_listener(path: Path) -> socket.socket:
    """Listen for the serving user and group alone, since whoever may connect may name any user."""
    if path.is_socket():
        path.unlink()  # An earlier server has left it. One that still ran would have kept the port.
    listener, umask = socket.socket(socket.AF_UNIX), os.umask(0o117)
    try:
        listener.bind(str(path))
    except OSError as error:
        raise CondormeterError(f"web.socket: cannot listen on {path}: {error.strerror or error}") from None
    finally:
        os.umask(umask)
    return listener
