"""The service as a process: its commands, its socket, its workers and its log."""
