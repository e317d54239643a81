"""Finding runs, and the indexes that keep that as quick in a large project as in a small one."""
