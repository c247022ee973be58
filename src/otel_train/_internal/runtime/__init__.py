"""Joins the training thread, the core and the sinks. Hooks and the API use only the names below."""

from otel_train._internal.runtime.control import RunControl
from otel_train._internal.runtime.errors import NonFiniteError
from otel_train._internal.runtime.options import RunOptions
from otel_train._internal.runtime.session import Session
from otel_train._internal.runtime.threads import ThreadState, ignored, local

_session = Session()
runs: RunControl = _session.runs
attach, detach = _session.attach, _session.detach

__all__ = ["NonFiniteError", "RunOptions", "ThreadState", "attach", "detach", "ignored", "local", "runs"]
