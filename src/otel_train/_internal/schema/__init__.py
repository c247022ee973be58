"""Tables of names, settings and formats."""
