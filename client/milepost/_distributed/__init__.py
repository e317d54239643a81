"""The ranks of a job, and what they settle among themselves when they save and load."""
