"""Joins the training thread, the core and the sinks. Hooks and the API use only the names below.

`control.py` has what they can ask for, and `live_run.py` the states of one run.
"""

from otel_train._internal.runtime.control import NonFiniteError
from otel_train._internal.runtime.options import RunOptions
from otel_train._internal.runtime.session import Session
from otel_train._internal.runtime.threads import ThreadState, ignored, local

_session = Session()
runs, attach, detach = _session.runs, _session.attach, _session.detach

__all__ = ["NonFiniteError", "RunOptions", "ThreadState", "attach", "detach", "ignored", "local", "runs"]
