"""Plumbing that every layer uses: threads, warnings, redaction and number formats."""
