"""Transactions that behave alike on SQLite and PostgreSQL."""

import contextlib
import functools
import logging
import math
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeAlias

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from milepost_core.protocol.errors import InvalidRequest, ServiceUnavailable
from milepost_core.protocol.retry import Transient, retrying
from milepost_server.disk import Disk

# No run can have this name.
PROJECT = "/"
# Something whose changes a request may wait for: its kind, and its key among those of that kind.
Topic: TypeAlias = tuple[str, Hashable]

_LOCK_WAIT_SECS = 60
_POOL = {"pool_size": 20, "max_overflow": 0, "pool_timeout": _LOCK_WAIT_SECS, "hide_parameters": True}

_POSTGRES_OPTIONS = {"connect_timeout": "10", "keepalives_idle": "30", "tcp_user_timeout": "60000"}
# A pooler in transaction mode, such as PgBouncer, would run a prepared statement on another connection.
# Transactions begin only where this module says, which saves a round trip or two each.
_DRIVER_OPTIONS = {"prepare_threshold": None, "autocommit": True}
_IDLE_SECS = 0.25
_READ_ONLY = "25006"
# A replica that freezes loses its locks, and those who wait for them do not use up the pool meanwhile.
_POSTGRES_BOUNDS = "SET LOCAL lock_timeout = '5s'; SET LOCAL idle_in_transaction_session_timeout = '30s'"
_log = logging.getLogger(__name__)


class Watermark:
    """The highest journal entry known to be written. A database that lacks it has been restored."""

    def __init__(self) -> None:
        self.number = 0
        # Until the database has been checked against the store, nothing may be added to the journal.
        self.in_doubt = False

    def raise_to(self, number: int) -> None:
        self.number = max(self.number, number)

    def doubt(self, *_: object) -> None:
        self.in_doubt = True


def watermark(sql: sa.Connection) -> Watermark:
    mark: Watermark = sql.get_execution_options()["watermark"]
    return mark


def announce(sql: sa.Connection, topic: Topic) -> None:
    """Have `Database.on_change` called once this transaction has committed."""
    sql.info["topics"].add(topic)


class Database:
    def __init__(self, url: str | Path) -> None:
        parsed = sa.URL.create("sqlite", database=str(url)) if isinstance(url, Path) else _parse(url)
        self.is_sqlite = parsed.get_backend_name() == "sqlite"
        file = Path(parsed.database or "")
        self.disk = Disk(file.parent, f"{file.name}-reserve") if self.is_sqlite else None
        if self.disk:
            if sqlite3.sqlite_version_info < (3, 35):  # it has no RETURNING
                raise InvalidRequest(
                    f"Milepost needs SQLite 3.35 or later, and this Python has {sqlite3.sqlite_version}; "
                    "use another Python, or name a PostgreSQL database in MILEPOST_DATABASE_URL"
                )
            # A write-ahead log needs shared memory, which a network file system does not give.
            if kind := self.disk.network_type():
                _log.warning(
                    "%s is on %s, so SQLite runs without its write-ahead log. A local disk is safer",
                    parsed.database,
                    kind,
                )
            self._engine = sa.create_engine(parsed, connect_args={"timeout": _LOCK_WAIT_SECS}, **_POOL)
            sa.event.listen(
                self._engine, "connect", functools.partial(_prepare_sqlite, "DELETE" if kind else "WAL")
            )
        else:
            parsed = parsed.set(drivername="postgresql+psycopg", query={**_POSTGRES_OPTIONS, **parsed.query})
            self._engine = sa.create_engine(parsed, connect_args=_DRIVER_OPTIONS, pool_use_lifo=True, **_POOL)
            sa.event.listen(self._engine, "checkin", _note_use)
            sa.event.listen(self._engine, "checkout", self._test_if_idle)
        self.watermark = Watermark()
        self._engine.update_execution_options(watermark=self.watermark)
        # A failover or a restore shows first as a broken connection.
        sa.event.listen(self._engine, "invalidate", self.watermark.doubt)
        # SQLite's own writers poll for their turn, and one can starve; this process's writers queue here.
        self._writers = threading.Lock() if self.is_sqlite else contextlib.nullcontext()
        self.on_change: Callable[[Topic], None] = lambda _: None
        # When this process began to serve, or last failed to reach the database. A client's silence before
        # then may have been the service's fault.
        self.back_at = 0.0

    def read(self) -> AbstractContextManager[sa.Connection]:
        """A consistent view, which blocks nobody."""
        return self._transaction("BEGIN" if self.is_sqlite else "BEGIN ISOLATION LEVEL REPEATABLE READ")

    def glance(self) -> AbstractContextManager[sa.Connection]:
        """For queries that need not see the same moment. Without a transaction, they cost much less."""
        return self._transaction(None)

    @contextlib.contextmanager
    def write(self, *locks: str, atomic: bool = True) -> Iterator[sa.Connection]:
        """SQLite has one writer at a time, and so needs no locks.

        A lone statement that waits for no row need not ask to be `atomic`.
        """
        if self.disk:
            self.disk.make_room()
        begin = (
            "; ".join(["BEGIN ISOLATION LEVEL READ COMMITTED", _POSTGRES_BOUNDS, *locks]) if atomic else None
        )
        with self._writers, self._transaction("BEGIN IMMEDIATE" if self.is_sqlite else begin) as sql:
            topics = sql.info["topics"] = set[Topic]()
            yield sql
        for topic in topics:
            self.on_change(topic)

    def shared(self, project_id: int, subject: str | None = None) -> AbstractContextManager[sa.Connection]:
        """A writer's transaction, during which collection marks nothing of the project.

        Those that name the same `subject` take turns. It is a run's name, or `PROJECT` for the project's own
        settings.
        """
        turn = [] if subject is None else [_lock(project_id, subject)]
        return self.write(_lock(project_id, None, "_shared"), *turn)

    def exclusive(self, project_id: int) -> AbstractContextManager[sa.Connection]:
        """The only transaction that is changing the project.

        Locking single rows would not do: `UPDATE … WHERE NOT EXISTS (hold)` misses a hold being added.
        """
        return self.write(_lock(project_id, None))

    def require_room(self) -> None:
        if self.disk:
            self.disk.require(0)

    def close(self) -> None:
        self._engine.dispose()

    def _test_if_idle(self, connection: Any, record: Any, _: Any) -> None:
        """One that has lain unused may be dead. A busy one that dies fails a request, which is sent again."""
        if time.monotonic() - record.info.get("used_at", math.inf) > _IDLE_SECS:
            try:
                connection.execute("SELECT 1")
            except self._engine.dialect.loaded_dbapi.Error as error:
                raise sa.exc.InvalidatePoolError from error

    @contextlib.contextmanager
    def _transaction(self, begin: str | None) -> Iterator[sa.Connection]:
        try:
            with self._engine.connect() as sql:
                if begin:
                    sql.exec_driver_sql(begin)
                yield sql
                sql.commit()
        except (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.TimeoutError) as error:
            self.back_at = time.time()
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise ServiceUnavailable(f"the database is not available: {cause}") from error
        except sa.exc.InternalError as error:
            if getattr(error.orig, "sqlstate", None) != _READ_ONLY:
                raise
            # After a failover, new connections may reach the new primary.
            self.watermark.doubt()
            self._engine.dispose()
            self.back_at = time.time()
            raise ServiceUnavailable("the database has become read-only") from error


def _note_use(_: Any, record: Any) -> None:
    record.info["used_at"] = time.monotonic()


def take_turn(sql: sa.Connection, project_id: int, subject: str) -> None:
    """Wait for the other transactions that have named this subject, and keep later ones waiting."""
    if sql.dialect.name != "sqlite":
        sql.exec_driver_sql(_lock(project_id, subject))


def _lock(project_id: int, subject: str | None, mode: str = "") -> str:
    """Unlike a row's lock, an advisory one is fair: a stream of sharers cannot starve collection."""
    key = 0 if subject is None else zlib.crc32(subject.encode()) >> 1 | 1
    return f"SELECT pg_advisory_xact_lock{mode}({project_id % 2**31}, {key})"


def insert_new(sql: sa.Connection, table: sa.Table) -> sa.Insert:
    """An INSERT that skips rows which are there already."""
    return _insert_new(sql.dialect.name, table)


@functools.cache
def _insert_new(dialect: str, table: sa.Table) -> sa.Insert:
    if dialect == "sqlite":
        return sqlite.insert(table).on_conflict_do_nothing()
    return postgresql.insert(table).on_conflict_do_nothing()


def upsert(sql: sa.Connection, table: sa.Table, column: str) -> sa.Insert:
    """An INSERT that, for a row which is there already, sets only that column."""
    return _upsert(sql.dialect.name, table, column)


@functools.cache
def _upsert(dialect: str, table: sa.Table, column: str) -> sa.Insert:
    fresh = sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)
    return fresh.on_conflict_do_update(
        index_elements=table.primary_key, set_={column: fresh.excluded[column]}
    )


def _parse(url: str) -> sa.URL:
    with contextlib.suppress(sa.exc.ArgumentError, ValueError):
        parsed = sa.make_url(url)
        backend = parsed.get_backend_name()
        if backend in ("postgresql", "postgres"):
            return parsed
        if backend == "sqlite" and parsed.database not in (None, "", ":memory:"):
            return parsed.set(drivername="sqlite")
    raise InvalidRequest(
        "MILEPOST_DATABASE_URL must be postgresql://USER:PASSWORD@HOST/NAME or sqlite:///FILE"
    )


def _prepare_sqlite(journal_mode: str, connection: sqlite3.Connection, _: Any) -> None:
    connection.isolation_level = None  # transactions begin only where this module says

    def set_journal_mode() -> None:
        try:
            connection.execute(f"PRAGMA journal_mode = {journal_mode}")
        except sqlite3.OperationalError as error:
            # With two first starts at once, this pragma fails and does not wait for the other.
            if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY:
                raise Transient(f"the database is not available: {error}") from error
            raise

    retrying(set_journal_mode, _LOCK_WAIT_SECS)
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA fullfsync = ON")
    connection.execute("PRAGMA foreign_keys = ON")
