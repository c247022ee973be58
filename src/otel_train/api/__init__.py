"""The explicit API. It imports no framework, and raises only for a wrong setting, or when asked to."""
