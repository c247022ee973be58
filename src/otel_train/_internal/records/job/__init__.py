"""A job is a training with all its restarts. `restarts` finds its attempts, and `attempts` makes one story of them."""
