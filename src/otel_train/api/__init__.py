"""The explicit API. It imports no framework, and raises only for a wrong argument to `init`, or when asked to."""
