"""How this process talks to the service and the store."""
