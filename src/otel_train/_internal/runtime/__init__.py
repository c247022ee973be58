"""The one object per process that joins the training thread, the core and the sinks."""

from otel_train._internal.runtime.errors import NonFiniteError
from otel_train._internal.runtime.lifecycle import Session
from otel_train._internal.runtime.options import RunOptions
from otel_train._internal.runtime.threads import ThreadState, ignored, local

session = Session()

__all__ = ["NonFiniteError", "RunOptions", "ThreadState", "ignored", "local", "session"]
