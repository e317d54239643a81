"""Rows a bounded number at a time. A page's cursor is its last key, which holds while rows come and go."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa

from milepost_core.protocol.fields import MAX_BATCH
from milepost_server import memory
from milepost_server.db.database import Database

_T = TypeVar("_T")
_PAGE_BYTES = 4 << 20


def page(
    sql: sa.Connection,
    query: sa.Select[Any],
    key: sa.ColumnElement[Any],
    cursor: str | int | None,
    limit: int,
    descending: bool = False,
    bulky: Sequence[sa.ColumnElement[Any]] = (),
) -> tuple[Sequence[Any], str | None]:
    """The rows after the cursor, and the next cursor if more follow. `bulky` columns may end a page early."""
    if cursor is not None:
        query = query.where(key < cursor if descending else key > cursor)
    query = query.order_by(key.desc() if descending else key)
    if bulky and limit > 1:
        limit = _fitting(sql, query, limit, bulky)
    rows = sql.execute(query.limit(limit + 1)).all()
    return rows[:limit], str(rows[limit - 1]._mapping[key]) if len(rows) > limit else None


def pages(database: Database, query: sa.Select[Any], key: sa.ColumnElement[Any]) -> Iterator[Sequence[Any]]:
    """Every page, each in a transaction of its own."""
    cursor = None
    while True:
        with database.read() as sql:
            rows, cursor = page(sql, query, key, cursor, MAX_BATCH)
        yield rows
        if cursor is None:
            return


def batches(items: Sequence[_T], size: int = MAX_BATCH) -> Iterator[Sequence[_T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _fitting(
    sql: sa.Connection, query: sa.Select[Any], limit: int, bulky: Sequence[sa.ColumnElement[Any]]
) -> int:
    """How many rows it takes to fill a page, judged without fetching them."""
    if sql.dialect.name == "sqlite":
        lengths = [sa.func.length(sa.cast(column, sa.LargeBinary)) for column in bulky]
    else:
        lengths = [sa.func.octet_length(column) for column in bulky]
    total, fitting = 0, limit
    with sql.execute(query.with_only_columns(*lengths).limit(limit)) as sizes:
        for count, row in enumerate(sizes, 1):
            if (total := total + sum(filter(None, row))) >= _PAGE_BYTES:
                fitting = count
                break
    memory.claim(8 * total, reuses="page")
    return fitting
