"""Steps, metrics and messages."""
