"""Starting a job's ranks, and the life of each."""
