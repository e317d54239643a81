"""A process's part in a run, from opening it to reporting how it ended."""
