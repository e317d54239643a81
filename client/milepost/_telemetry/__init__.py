"""Step records, metrics and messages on their way to the service."""
