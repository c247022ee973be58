"""One adapter for each framework. None imports its framework before the script does."""
