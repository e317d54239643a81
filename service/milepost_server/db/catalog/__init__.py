"""Projects, runs, attempts, entries and retention."""
