"""How writers say that what was worked out about a run is out of date. They must have locked its row."""

import secrets
from collections.abc import Collection

import sqlalchemy as sa

from milepost_server.db.database import upsert
from milepost_server.db.tables import runs, summaries

_TOUCH_ALL = sa.update(summaries).where(summaries.c.run_id == sa.bindparam("owner"))
_TOUCH_VERDICT = sa.update(runs).where(runs.c.id == sa.bindparam("owner"))


def _new_stamp() -> int:
    """It differs with each change, so that whoever catches up can tell whether more has come meanwhile."""
    return secrets.randbits(62) + 1


def touch(sql: sa.Connection, project_id: int, run_id: int, metrics: Collection[str]) -> None:
    """For metrics that have got a value, and may be new to the run."""
    if metrics:
        own = {"project_id": project_id, "run_id": run_id, "stale": _new_stamp()}
        sql.execute(upsert(sql, summaries, "stale"), [own | {"metric": each} for each in sorted(metrics)])


def touch_all(sql: sa.Connection, run_id: int) -> None:
    """For a change to the run's entries or its timeline."""
    sql.execute(_TOUCH_ALL, {"owner": run_id, "stale": _new_stamp()})


def touch_verdict(sql: sa.Connection, run_id: int) -> None:
    """For a change that bears on whether the run has diverged."""
    sql.execute(_TOUCH_VERDICT, {"owner": run_id, "unjudged": _new_stamp()})
