"""From a checkpoint to live objects."""
