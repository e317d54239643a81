"""Stored objects, and the uploads and leases that keep them."""
