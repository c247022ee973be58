"""Works out from a run's records what went wrong. Start at `verdicts.py`, which lists every check."""
