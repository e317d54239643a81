"""The ranks of a job, and the plan of which rank writes what."""
