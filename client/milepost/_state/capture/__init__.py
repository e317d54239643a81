"""From live objects to a snapshot."""
