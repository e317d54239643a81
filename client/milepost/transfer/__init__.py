"""Moving things between this process and the service: HTTP, retries, and the cache."""
