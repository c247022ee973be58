"""Whether this rank is making progress, and what it is waiting for if not."""
