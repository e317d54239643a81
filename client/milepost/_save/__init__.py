"""Saving: the queue, staging, the spool, and the cache of bases for deltas."""
