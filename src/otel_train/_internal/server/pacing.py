"""Work that is repeated for as long as somebody watches. The more it costs, the less often it is done."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from otel_train._internal.reports.text import tell
from otel_train._internal.util.diagnostics import described

_REST_FACTOR = 40  # so that several kinds of work together stay under a tenth of a core
# The longest rests. With a record's own delay and a page's polling, a run's page shows a new step within 10 s.
REST_OF_A_RUN, REST_OF_THE_LIST = 2.9, 5.9


class Pace:
    def __init__(self, longest_rest: float) -> None:
        self._longest_rest, self._due = longest_rest, 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        began, used = time.monotonic(), time.thread_time()
        yield
        self.rest(began, time.thread_time() - used)

    def rest(self, since: float, cpu_seconds: float) -> None:
        self._due = since + min(self._longest_rest, _REST_FACTOR * cpu_seconds)


class Chore:
    """Runs on a thread of its own, so that a huge or a hung folder holds no request up for long."""

    def __init__(self, work: Callable[[], bool], longest_rest: float) -> None:
        """`work` does a part, and says whether more is left."""
        self._work, self._pace, self._lock = work, Pace(longest_rest), threading.Lock()
        self._done = threading.Event()
        self._done.set()

    def bring_up_to_date(self, patience: float, at_once: bool = False) -> None:
        with self._lock:
            if self._done.is_set() and (at_once or self._pace.is_due):
                self._done.clear()
                threading.Thread(target=self._run, daemon=True).start()
        self._done.wait(patience)

    def _run(self) -> None:
        try:
            with self._pace.working():
                while self._work():
                    pass
        except Exception as error:
            tell(f"internal error: {described(error)}")
        finally:
            self._done.set()
