"""Copies every row from SQLite into PostgreSQL."""

import sqlalchemy as sa

from milepost_server.db import tables
from milepost_server.db.database import Database

_ROWS_AT_A_TIME = 500


def copy_rows(old: sa.Connection, target: Database) -> int:
    """In one transaction. Returns how many."""
    with target.write() as new:
        new.execute(sa.delete(tables.installation))
        return sum(_copy_table(old, new, table) for table in tables.metadata.sorted_tables)


def _copy_table(old: sa.Connection, new: sa.Connection, table: sa.Table) -> int:
    count = 0
    for rows in old.execute(sa.select(table)).mappings().partitions(_ROWS_AT_A_TIME):
        new.execute(sa.insert(table), [dict(row) for row in rows])
        count += len(rows)
    # Not the highest id present: other tables may still name one that has been deleted.
    last = old.scalar(sa.text("SELECT seq FROM sqlite_sequence WHERE name = :name"), {"name": table.name})
    if last:
        new.execute(sa.select(sa.func.setval(sa.func.pg_get_serial_sequence(table.name, "id"), last)))
    return count
