"""Reads the records that runs leave on disk, one file for each rank. A training process imports none of this.

`folders` finds a run's files, `lines` parses a file, `ranks` and `runs` hold what was read, and `overview`, `series`
and `goodput` work out the figures that a report shows.
"""
