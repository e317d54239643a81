"""What a job says with `log_info` and `log_error`."""

import secrets
import time
from collections.abc import Sequence

import sqlalchemy as sa

from milepost_core.protocol.catalog import Page
from milepost_core.protocol.telemetry import Message, NewMessage
from milepost_server.db.catalog import runs
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.database import Database, insert_new
from milepost_server.db.paging import page
from milepost_server.db.tables import messages


def write(database: Database, run: RunKey, attempt: int | None, batch: Sequence[NewMessage]) -> None:
    with database.write() as sql:
        owners = {"run_id": run.id, "attempt": runs.note_write(sql, run, attempt)}
        rows = [
            {
                "request_id": message.id or secrets.token_hex(8),
                "level": message.level,
                "text": message.text,
                "timestamp_secs": time.time() if message.timestamp_secs is None else message.timestamp_secs,
                **owners,
            }
            for message in batch
        ]
        if rows:
            sql.execute(insert_new(sql, messages), rows)


def listing(database: Database, run: RunKey, cursor: int | None, limit: int) -> Page[Message]:
    """Those of every attempt: why an earlier one failed stays worth reading."""
    with database.read() as sql:
        query = sa.select(messages).filter_by(run_id=run.id)
        rows, following = page(sql, query, messages.c.id, cursor, limit, bulky=[messages.c.text])
    return Page([Message(row.text, row.level, row.timestamp_secs, row.attempt) for row in rows], following)
