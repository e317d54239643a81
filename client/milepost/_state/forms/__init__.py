"""Values that are stored as a dict or a list of their parts, and put together again from those."""
