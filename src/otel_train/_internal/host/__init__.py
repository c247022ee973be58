"""What can be read from the process and its launcher: rank, job, stacks and how it exited."""
