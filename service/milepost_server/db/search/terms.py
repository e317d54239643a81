"""An index of runs by their labels, their settings and their parent. Each of those facts is a **term**.

A change only flags its run. A query first indexes the flagged runs, so an upgrade or a recovery needs
nothing more than the flag.
"""

from typing import Any

import blake3
import sqlalchemy as sa

from milepost_core.protocol import wire
from milepost_core.protocol.search import leaves
from milepost_server.db.database import Database
from milepost_server.db.paging import batches, fitting, lengths
from milepost_server.db.tables import runs, terms

_RUNS_AT_A_TIME = 200


def of_label(label: str) -> str:
    return _digest("label", label)


def of_setting(key: str, value: Any) -> str:
    return _digest("config", key, _canonical(value))


def of_parent(run: str) -> str:
    return _digest("parent", run)


def catch_up(database: Database, project_id: int | None = None) -> None:
    own = [] if project_id is None else [runs.c.project_id + 0 == project_id]
    flagged = sa.select(runs.c.id).where(runs.c.unindexed > 0, *own).limit(_RUNS_AT_A_TIME)
    while True:
        with database.glance() as sql:
            sizes = sql.execute(flagged.add_columns(lengths(sql, [runs.c.config]))).all()
        if not sizes:
            return
        ids = [row[0] for row in sizes[: fitting(row[1] for row in sizes)]]
        with database.write() as sql:
            _index(sql, ids)


def _index(sql: sa.Connection, ids: list[int]) -> None:
    columns = runs.c["id", "project_id", "name", "config", "labels", "parent"]
    flagged = sa.select(*columns).where(runs.c.id.in_(ids), runs.c.unindexed > 0).order_by(runs.c.id)
    found = sql.execute(flagged.with_for_update(key_share=True)).all()
    ids = [run.id for run in found]  # another process may have done some meanwhile
    rows = [
        {"run_id": run.id, "project_id": run.project_id, "name": run.name, "term": term}
        for run in found
        if run.name is not None
        for term in _terms_of(run)
    ]
    sql.execute(sa.delete(terms).where(terms.c.run_id.in_(ids)))
    for batch in batches(rows):
        sql.execute(sa.insert(terms), batch)
    sql.execute(sa.update(runs).where(runs.c.id.in_(ids)).values(unindexed=None))


def _terms_of(run: Any) -> set[str]:
    parents = [of_parent(run.parent.partition("@")[0])] if run.parent else []
    return {*map(of_label, run.labels), *(of_setting(*each) for each in leaves(run.config)), *parents}


def _canonical(value: Any) -> Any:
    """1.0 equals 1, and the order of a dict's keys does not count."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, dict):
        return {key: _canonical(value[key]) for key in sorted(value)}
    return list(map(_canonical, value)) if isinstance(value, list) else value


def _digest(*parts: Any) -> str:
    """A digest has a fixed size, where a key or a value may be too long for an index."""
    return blake3.blake3(wire.dumps(parts)).hexdigest(16)
