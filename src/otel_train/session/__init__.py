"""The one object per process that joins the training thread, the core and the sinks."""

from otel_train.session.errors import NonFiniteError
from otel_train.session.lifecycle import Session
from otel_train.session.options import RunOptions
from otel_train.session.threads import ThreadState, aside, local

session = Session()

__all__ = ["NonFiniteError", "RunOptions", "ThreadState", "aside", "local", "session"]
