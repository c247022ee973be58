"""Data loaders: the wait for each batch and the length of a pass. No dataset's code is run."""
