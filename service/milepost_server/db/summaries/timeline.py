"""What lies along a run's step axis, other than its values."""

from typing import Any

import sqlalchemy as sa

from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.database import Database
from milepost_server.db.tables import attempts, blocks, entries
from milepost_server.db.telemetry.series import STEPS


def of_run(database: Database, run: RunKey) -> dict[str, Any]:
    """`history` is its first and last step. A checkpoint is `[version, step, superseded]`."""
    written = (
        sa.select(blocks.c.attempt, blocks.c.series)
        .add_columns(sa.func.min(blocks.c.first_step), sa.func.max(blocks.c.last_step))
        .filter_by(run_id=run.id)
        .group_by(blocks.c.attempt, blocks.c.series)
    )
    saved = (
        sa.select(entries.c.version, entries.c.position, entries.c.superseded_at.is_not(None))
        .where(entries.c.run_id == run.id, entries.c.position.is_not(None))
        .order_by(entries.c.position, entries.c.version)
    )
    with database.read() as sql:
        starts = sql.execute(sa.select(attempts).filter_by(run_id=run.id).order_by(attempts.c.number)).all()
        spans, checkpoints = sql.execute(written).all(), [tuple(row) for row in sql.execute(saved)]

    until = {row.number: row.last_step for row in starts}
    history: list[int] = []
    superseded: dict[int, list[int]] = {}
    for attempt, _, first, last in spans:
        if first <= until[attempt]:
            history += [first, min(last, until[attempt])]
        if last > until[attempt]:
            superseded.setdefault(attempt, []).extend([max(first, until[attempt]), last])
    names = {span.series for span in spans}
    return {
        "history": [min(history), max(history)] if history else None,
        "has_steps": STEPS in names,
        "metrics": sorted(names - {STEPS}),
        "checkpoints": checkpoints,
        "resumes": [
            {"attempt": row.number, "version": row.from_version, "step": row.from_step}
            for row in starts
            if row.from_step is not None and until[row.number] >= 0
        ],
        "superseded": [
            {"attempt": attempt, "first": min(steps), "last": max(steps)}
            for attempt, steps in sorted(superseded.items())
        ],
    }
