"""Reads the records that runs leave on disk, one file for each rank. A training process imports none of this.

`folders` finds a run's files, `lines` parses a file, and `ranks` and `runs` hold what was read. `overview`, `series`
and `curves` work out a run's figures, and `job` joins the runs that resume one another.
"""
