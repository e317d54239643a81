"""Rows a bounded number at a time. A page's cursor is its last key, which holds while rows come and go."""

from collections.abc import Iterable, Iterator, Sequence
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
        with sql.execute(query.with_only_columns(lengths(sql, bulky)).limit(limit)) as sizes:
            limit = fitting(sizes.scalars()) or limit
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


def lengths(sql: sa.Connection, bulky: Iterable[sa.ColumnElement[Any]]) -> sa.ColumnElement[int]:
    """The bytes that a row has in these columns, which tell its cost without fetching it."""
    is_sqlite = sql.dialect.name == "sqlite"
    each = (
        sa.func.length(sa.cast(c, sa.LargeBinary)) if is_sqlite else sa.func.octet_length(c) for c in bulky
    )
    return sum((sa.func.coalesce(length, 0) for length in each), sa.literal_column("0"))


def fitting(sizes: Iterable[int]) -> int:
    """How many rows of these sizes it takes to fill a page. It claims the memory for them."""
    total = count = 0
    for size in sizes:
        count, total = count + 1, total + size
        if total >= _PAGE_BYTES:
            break
    memory.claim(8 * total, reuses="page")
    return count
