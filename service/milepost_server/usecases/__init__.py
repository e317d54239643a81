"""What a route does when it needs both the database and the store."""
