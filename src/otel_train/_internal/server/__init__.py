"""`otel-train serve`: the pages of all the runs under a folder, live. It reads records, and writes nothing.

`search` finds the folders, `library` keeps their jobs and verdicts current, `pages` makes each page, `guard` says who
may see them, and `application` answers the requests. No training imports any of this.
"""
