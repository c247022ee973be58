"""Answers the requests. No address names a file: a run is asked for by a key that the library has made."""

from __future__ import annotations

import functools

from werkzeug.exceptions import HTTPException, MethodNotAllowed, NotFound
from werkzeug.wrappers import Request, Response

from otel_train._internal.page import html
from otel_train._internal.records.lines import RecordError
from otel_train._internal.reports.text import tell
from otel_train._internal.server.guard import Guard
from otel_train._internal.server.pages import LIVE_SCRIPT, Page, Pages, message
from otel_train._internal.util.diagnostics import described
from otel_train._internal.util.wording import sentence

_OF_A_SERVED_PAGE = "script-src 'self'; connect-src 'self'; form-action 'self'; frame-ancestors 'none'"
_HEADERS = {
    "Content-Security-Policy": f"{html.POLICY}; {_OF_A_SERVED_PAGE}",
    "Cache-Control": "private, no-cache",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Vary": "Accept-Encoding",
    "X-Content-Type-Options": "nosniff",
}
_SCRIPTS = {f"/scripts/{name}": name for name in (*html.PLOT_SCRIPTS, LIVE_SCRIPT)}


class Application:
    def __init__(self, pages: Pages, guard: Guard) -> None:
        self._guard = guard
        self._pages = {"/": pages.runs, "/run": pages.run, "/compare": pages.comparison}

    def answer(self, request: Request) -> Response:
        try:
            response = self._guard.admit(request) or self._answer(request)
        except HTTPException as error:
            may_pass = isinstance(error, NotFound) and request.path in self._pages
            response = _sent(request, message(str(error.description), may_pass), status=error.code or 400)
        except RecordError as error:
            response = _sent(request, message(f"{sentence(str(error))}.", may_pass=True), status=422)
        except Exception as error:
            tell(text := f"internal error: {described(error)}")
            response = _sent(request, message(f"This page can't be made: {text}.", may_pass=False), status=500)
        response.headers.update(_HEADERS)
        return response

    def _answer(self, request: Request) -> Response:
        if request.method not in ("GET", "HEAD"):
            raise MethodNotAllowed(description="This server only reads.")
        if request.path in _SCRIPTS:
            return _sent(request, _script(_SCRIPTS[request.path]), "text/javascript")
        if request.path not in self._pages:
            raise NotFound("There is no such page.")
        return _sent(request, self._pages[request.path](request.args))


@functools.cache
def _script(name: str) -> Page:
    return Page.of(html.script(name))


def _sent(request: Request, page: Page, kind: str = "text/html", status: int = 200) -> Response:
    is_packed = request.accept_encodings.quality("gzip") > 0
    response = Response(page.packed if is_packed else page.body, status, mimetype=kind)
    if is_packed:
        response.content_encoding = "gzip"
    if status == 200:
        response.set_etag(page.tag, weak=True)
        response.make_conditional(request)
    return response
