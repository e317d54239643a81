"""The catalog's copy in the bucket, and recovery from it."""
