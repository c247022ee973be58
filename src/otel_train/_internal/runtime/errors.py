"""The one exception that this package raises into a training."""


class NonFiniteError(FloatingPointError):
    """The loss or a watched value is NaN or infinite, and `on_nonfinite` is `raise`."""

    __module__ = "otel_train"
