"""Loading into objects or files, and resuming."""
