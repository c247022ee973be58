"""Recognises an out-of-memory exception, in any framework."""

from __future__ import annotations

import re

from otel_train._internal.util.diagnostics import printable
from otel_train._internal.util.redaction import redacted

_CLASSES = {"MemoryError", "OutOfMemoryError", "ResourceExhaustedError"}
_WORDS = (
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|(CUDA|HIP|MPS|XPU)( backend| error:)? out of memory"
    r"|RESOURCE_EXHAUSTED: Out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED"
)
_MAX_CAUSES = 8


def allocator_message(error: BaseException | None) -> str | None:
    """None if neither the error nor what it was raised from is a lack of memory."""
    for _ in range(_MAX_CAUSES):
        if error is None:
            break
        known = any(kind.__name__ in _CLASSES for kind in type(error).__mro__)
        if known or isinstance(error, RuntimeError):
            try:
                # The script's own kind of RuntimeError may have its own `__str__`.
                text = str(error) if known else " ".join(each for each in error.args if type(each) is str)
            except Exception:
                text = ""
            found = re.search(_WORDS, text)
            if found or known:
                first_line = text[found.start() if found else 0 :].partition("\n")[0]
                return printable(redacted(first_line), 1000) or type(error).__name__
        error = error.__cause__
    return None
