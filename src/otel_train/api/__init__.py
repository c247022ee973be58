"""The explicit API. It imports no framework, and only `init` ever raises."""
