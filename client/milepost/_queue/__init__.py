"""What the queues of saves and of telemetry share: a sending thread, and the spool on disk."""
