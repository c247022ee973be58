"""Which job, run and rank this process is, and how long the scheduler gives it."""
