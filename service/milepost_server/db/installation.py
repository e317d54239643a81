"""Brings the schema up to date, and gives the installation its identity."""

import secrets
from dataclasses import dataclass
from pathlib import Path

import alembic.command
import alembic.config
import alembic.util
import sqlalchemy as sa

from milepost_core.protocol.errors import InvalidRequest
from milepost_server.db.database import Database, insert_new
from milepost_server.db.tables import installation

_MIGRATION_LOCK = int.from_bytes(b"milepost")


@dataclass(frozen=True)
class Installation:
    uid: str
    signing_key: str
    # Whether the store has been given `uid`.
    store_claimed: bool


def install(database: Database) -> Installation:
    """Migrate, in one transaction. Of several services that start at once, one does it and the rest wait."""
    try:
        with database.write() as sql:
            if not database.is_sqlite:
                sql.exec_driver_sql("SET LOCAL lock_timeout = 0")
                sql.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            config = alembic.config.Config(attributes={"connection": sql})
            config.set_main_option("script_location", str(_migrations()).replace("%", "%%"))
            alembic.command.upgrade(config, "head")
            fresh = {
                "uid": secrets.token_hex(16),
                "signing_key": secrets.token_hex(32),
                "store_claimed": False,
            }
            sql.execute(insert_new(sql, installation).values(id=1, **fresh))
    except alembic.util.CommandError as error:
        raise InvalidRequest(
            f"the database belongs to a newer Milepost or another program: {error}"
        ) from error
    except sa.exc.DBAPIError as error:
        raise InvalidRequest(f"the database cannot be set up: {error.orig}") from error
    return read(database)


def read(database: Database) -> Installation:
    with database.read() as sql:
        return Installation(
            *sql.execute(sa.select(*installation.c["uid", "signing_key", "store_claimed"])).one()
        )


def check_writable(database: Database) -> None:
    with database.write() as sql:
        sql.execute(sa.update(installation).where(sa.false()).values(id=1))


def claim_store(sql: sa.Connection, uid: str | None) -> None:
    """Note the identity that the store has, or with None that it has none."""
    sql.execute(sa.update(installation).values(store_claimed=bool(uid), uid=uid or installation.c.uid))


def _migrations() -> Path:
    package = Path(__file__).parent.parent
    in_wheel, in_checkout = package / "migrations", package.parent.parent / "migrations"
    return in_wheel if in_wheel.is_dir() else in_checkout
