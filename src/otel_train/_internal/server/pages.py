"""Makes the served pages, and keeps the latest few, so that many readers cost no more than one."""

from __future__ import annotations

import gzip
import hashlib
import math
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

from werkzeug.datastructures import MultiDict
from werkzeug.exceptions import BadRequest, NotFound

from otel_train._internal.page import html
from otel_train._internal.page.traces import AXES, Detail
from otel_train._internal.records.job.attempts import Job
from otel_train._internal.records.job.choosing import JobFiles
from otel_train._internal.records.lines import RecordError
from otel_train._internal.reports.comparison import Comparison
from otel_train._internal.reports.contents import Report
from otel_train._internal.reports.sweeps import Sweep
from otel_train._internal.reports.trials import trial_of
from otel_train._internal.schema import parsing
from otel_train._internal.schema.curve_names import LOSS, Mode
from otel_train._internal.schema.settings import DEFAULT_DIR
from otel_train._internal.server.library import Entry, Followed, Library
from otel_train._internal.server.pacing import REST_OF_A_RUN, REST_OF_THE_LIST, Pace
from otel_train._internal.server.run_list import Asked, RunList

LIVE_SCRIPT = "live.js"
_DETAIL = Detail(points=16_000, least_curves=8)
_PATIENCE_SECONDS = 0.6  # for each of the library's two chores. What they find later comes with the next poll
_KEPT_PAGES, _KEPT_REPORTS, _MAX_COMPARED = 32, 8, 100
_Value = TypeVar("_Value")
Query = MultiDict[str, str]


class Page(NamedTuple):
    body: bytes
    packed: bytes  # with gzip, for a slow tunnel
    tag: str

    @classmethod
    def of(cls, text: str) -> Page:
        body = text.encode()
        return cls(body, gzip.compress(body, 1), hashlib.sha256(body).hexdigest()[:20])


class _Latest(Generic[_Value]):
    """Keeps those that were last used, each with a lock."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.Lock()
        self._kept: dict[Hashable, tuple[threading.Lock, _Value]] = {}

    def get(self, key: Hashable, make: Callable[[], _Value]) -> tuple[threading.Lock, _Value]:
        with self._lock:
            self._kept[key] = found = self._kept.pop(key, None) or (threading.Lock(), make())
            if len(self._kept) > self._most:
                del self._kept[next(iter(self._kept))]
            return found


class _Made:
    def __init__(self, longest_rest: float) -> None:
        self.pace = Pace(longest_rest)
        self.page: Page | None = None
        self.sources: object = None  # what it was made of. None if that may change though no file does


class Links:
    def __init__(self, entries: list[Entry]) -> None:
        self._keys = {entry.files.links[0].files.paths: entry.key for entry in entries}

    def to_run(self, files: JobFiles, attempt: int | None = None) -> str:
        return f"run?id={self._keys.get(files.links[0].files.paths, '')}" + f"&attempt={attempt}" * bool(attempt)


class Pages:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._made: _Latest[_Made] = _Latest(_KEPT_PAGES)
        self._reports: _Latest[Followed[Report]] = _Latest(_KEPT_REPORTS)
        self._compared: _Latest[dict[str, Followed[Job]]] = _Latest(_KEPT_REPORTS)

    def runs(self, query: Query) -> Page:
        library = self._library
        library.looking.bring_up_to_date(_PATIENCE_SECONDS)
        library.judging.bring_up_to_date(_PATIENCE_SECONDS)
        asked = Asked(query.get("q", ""), query.get("where", ""), query.get("metric", "").strip(), _mode(query))

        def make() -> tuple[str, bool]:
            folder = os.path.basename(library.top.removesuffix(os.sep + DEFAULT_DIR)) or library.top
            return html.rendered(
                "runs.html", table=RunList(library, asked), asked=asked, folder=folder, **_frame([])
            ), False

        return self._page(asked, library.changes, make, REST_OF_THE_LIST)

    def run(self, query: Query) -> Page:
        (entry,), metric, mode = self._entries([query.get("id", "")]), query.get("metric"), _mode(query)
        attempt = _parsed(query, "attempt", parsing.ordinal_or("last"))
        shown, detail = entry._replace(files=entry.files.attempts(attempt)[0]), _detail(query)

        def make() -> tuple[str, bool]:
            subject = entry.key, attempt, metric, mode
            lock, followed = self._reports.get(subject, lambda: Followed(lambda files: Report(files, metric, mode)))
            with lock:
                report = followed.current(shown)
                return html.of_report(report, detail, None, **_frame([entry])), report.run.state == "running"

        return self._page(("run", entry.key, attempt, metric, mode, detail), entry, make)

    def comparison(self, query: Query) -> Page:
        if not 0 < len(keys := tuple(dict.fromkeys(query.getlist("id")))) <= _MAX_COMPARED:
            raise BadRequest(f"Tick the runs to compare, from 1 to {_MAX_COMPARED} of them.")
        entries, detail = list({each.key: each for each in self._entries(keys)}.values()), _detail(query)
        metric, mode, target = query.get("metric") or None, _mode(query), _parsed(query, "target", parsing.any_number)

        def make() -> tuple[str, bool]:
            lock, followed = self._compared.get(keys, dict)
            with lock:
                jobs = {}
                for entry in entries:
                    job = followed.setdefault(entry.key, Followed(lambda files: files.opened("outline"))).current(entry)
                    jobs[trial_of(entry.files, job, metric or LOSS)] = job
                (sweep := Sweep(list(jobs), metric, mode)).rank(by_last=False)
                text = html.of_comparison(Comparison(sweep, jobs, target, None), detail, **_frame(entries))
                return text, any(job.run.state == "running" for job in jobs.values())

        return self._page(("compare", keys, metric, mode, target, detail), entries, make)

    def _page(
        self, address: Hashable, sources: object, make: Callable[[], tuple[str, bool]], rest: float = REST_OF_A_RUN
    ) -> Page:
        lock, made = self._made.get(address, lambda: _Made(rest))
        with lock:
            if made.page is None or (made.sources != sources and made.pace.is_due):
                made.page = None
                with made.pace.working():
                    text, is_live = make()
                    made.page, made.sources = Page.of(text), None if is_live else sources
            return made.page

    def _entries(self, keys: tuple[str, ...] | list[str]) -> list[Entry]:
        library = self._library
        library.looking.bring_up_to_date(_PATIENCE_SECONDS, at_once=not all(map(library.entry, keys)))
        found = [library.entry(key) for key in keys]
        for key in (key for key, entry in zip(keys, found, strict=True) if entry is None):
            if problem := library.problem_of(key):
                raise RecordError(problem)
            raise NotFound(f"{'A' if keys[1:] else 'This'} run's record has been deleted, or was never in this folder.")
        return [each for each in found if each]


def message(text: str, may_pass: bool) -> Page:
    """`may_pass`: the page goes on asking, since a record that is gone or damaged may come back."""
    return Page.of(html.rendered("message.html", message=text, **_frame([]) | ({} if may_pass else {"scripts": []})))


def _frame(entries: list[Entry]) -> dict[str, Any]:
    names = *(html.PLOT_SCRIPTS if entries else ()), LIVE_SCRIPT
    return {"frame": "served.html", "links": Links(entries), "scripts": [f"scripts/{name}" for name in names]}


def _mode(query: Query) -> Mode | None:
    found: Mode | None = _parsed(query, "mode", parsing.one_of("min", "max"))
    return found


def _detail(query: Query) -> Detail:
    def zoom(text: str) -> tuple[str, float, float]:
        axis, low, high = text.split("~")
        if axis not in AXES or not math.isfinite(float(high) - float(low)):
            raise ValueError
        return axis, float(low), float(high)

    return _DETAIL._replace(zoom=_parsed(query, "zoom", zoom))


def _parsed(query: Query, name: str, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(query[name]) if query.get(name) else None
    except ValueError:
        raise BadRequest(f"The {name} in the address can't be understood: {query[name][:80]!r}.") from None
