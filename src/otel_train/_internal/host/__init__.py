"""What the process and its launcher know: rank, names, notebook cells."""
