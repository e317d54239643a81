"""The types that cross the wire, the errors, and the retry policy."""
