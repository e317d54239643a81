"""A run's telemetry as arrays: reading, thinning, analysis and export."""
