"""The SQL side of the journal: its table, and the rows that recovery rebuilds."""
