"""Which telemetry the store has a copy of, and in which segments."""

import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import sqlalchemy as sa

from milepost_core.format.segments import Segment, new_key
from milepost_core.protocol.fields import MAX_BATCH
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.database import Database, insert_new
from milepost_server.db.paging import batches, pages
from milepost_server.db.tables import attempts, blocks, messages, projects, runs, segments
from milepost_server.db.telemetry import series

# A place among a run's blocks: a series, an attempt and a step.
Cursor: TypeAlias = tuple[str, int, int]
START: Cursor = ("", 0, 0)

_BLOCKS_AT_A_TIME, _MESSAGES_AT_A_TIME = 256, 200
# Far longer than a write can be on its way, so that none lands after its key has been forgotten.
_SETTLE_SECS = 600
# This many small segments in a row are merged into one, so that a recovery has few to read.
MERGED_AT_A_TIME, _SMALL_BYTES = 32, 256 << 10
_MESSAGE = messages.c["request_id", "attempt", "level", "text", "timestamp_secs"]
_ORDER = blocks.c["series", "attempt", "first_step"]
_MARK_BLOCK = sa.update(blocks).where(
    *(
        blocks.c[name] == sa.bindparam(f"own_{name}")
        for name in ("run_id", "series", "attempt", "first_step", "stamp")
    )
)


@dataclass
class Draft:
    """A segment whose key has been recorded, and what it will make unnecessary once it is written."""

    run_id: int
    key: str
    blocks: Sequence[Any] = ()
    messages: Sequence[Any] = ()
    replaces: Sequence[str] = ()

    @property
    def is_full(self) -> bool:
        return len(self.blocks) == _BLOCKS_AT_A_TIME or len(self.messages) == _MESSAGES_AT_A_TIME

    def contents(self) -> Segment:
        parts = []
        for row in self.blocks:
            points = np.frombuffer(row.points, series.row_type(row.series))
            parts.append((row.series, row.attempt, points[points["step"] >= row.uncopied_from].tobytes()))
        return Segment(parts, [{each.name: row._mapping[each] for each in _MESSAGE} for row in self.messages])


def runs_behind(database: Database) -> Sequence[int]:
    behind = sa.union(
        sa.select(blocks.c.run_id + 0).where(blocks.c.uncopied_from >= 0),
        sa.select(messages.c.run_id + 0).where(messages.c.uncopied == 1),
    )
    with database.read() as sql:
        return sql.scalars(behind).all()


def draft(database: Database, run_id: int, after: Cursor) -> Draft | None:
    """Some of what is not copied, from past a cursor.

    The run's lock gives later contents a higher number, on any replica.
    """
    with database.write() as sql:
        if (owners := _lock(sql, run_id)) is None:
            return None
        changed = sa.select(blocks).where(blocks.c.uncopied_from >= 0, blocks.c.run_id + 0 == run_id)
        said = sa.select(messages).where(messages.c.uncopied == 1, messages.c.run_id + 0 == run_id)
        found = (
            sql.execute(
                changed.where(sa.tuple_(*_ORDER) > after).order_by(*_ORDER).limit(_BLOCKS_AT_A_TIME)
            ).all(),
            sql.execute(said.order_by(messages.c.id).limit(_MESSAGES_AT_A_TIME)).all(),
        )
        last = sql.scalar(sa.select(sa.func.max(segments.c.number)).filter_by(run_id=run_id)) or 0
        return Draft(run_id, _add(sql, run_id, owners, last + 1), *found) if any(found) else None


def draft_merger(database: Database, run_id: int) -> Draft | None:
    """One segment in place of the newest, if those are all small. It takes the number of the last of them."""
    newest = (
        sa.select(segments)
        .filter_by(run_id=run_id)
        .where(segments.c.delete_after.is_(None) | segments.c.size.is_(None))
    )
    with database.write() as sql:
        if (owners := _lock(sql, run_id)) is None:
            return None
        rows = sql.execute(newest.order_by(segments.c.number.desc()).limit(MERGED_AT_A_TIME)).all()[::-1]
        if len(rows) < MERGED_AT_A_TIME or not all(row.size and row.size < _SMALL_BYTES for row in rows):
            return None
        return Draft(run_id, _add(sql, run_id, owners, rows[-1].number), replaces=[row.key for row in rows])


def mark_written(database: Database, written: Draft, size: int) -> None:
    with database.write() as sql:
        if _lock(sql, written.run_id) is None:
            return
        # A write that took so long that its key is due to be deleted does not count.
        mine = (
            sa.update(segments).filter_by(key=written.key).where(segments.c.delete_after > time.time() + 60)
        )
        if not sql.execute(mine.values(size=size, delete_after=None)).rowcount:
            return
        if written.blocks:
            names = [*blocks.primary_key.columns.keys(), "stamp"]
            own = [{f"own_{name}": row._mapping[name] for name in names} for row in written.blocks]
            sql.execute(_MARK_BLOCK.values(uncopied_from=None), own)
        sql.execute(
            sa.update(messages)
            .where(messages.c.id.in_([row.id for row in written.messages]))
            .values(uncopied=None)
        )
        sql.execute(
            sa.update(segments).where(segments.c.key.in_(written.replaces)).values(delete_after=time.time())
        )


def copy_again(database: Database, run_id: int) -> None:
    """A segment of the run is lost or damaged, so all its telemetry is copied anew."""
    with database.write() as sql:
        if _lock(sql, run_id) is not None:
            sql.execute(
                sa.update(blocks).filter_by(run_id=run_id).values(uncopied_from=0, stamp=secrets.randbits(62))
            )
            sql.execute(sa.update(messages).filter_by(run_id=run_id).values(uncopied=1))
            # The old ones stay for as long as the new should take.
            old = sa.update(segments).filter_by(run_id=run_id, delete_after=None)
            sql.execute(old.values(delete_after=time.time() + 86400))


def release(sql: sa.Connection, run_id: int) -> None:
    """The run has been deleted. A segment that is still being written has its time for deletion already."""
    written = sa.update(segments).filter_by(run_id=run_id).where(segments.c.size.is_not(None))
    sql.execute(written.values(delete_after=time.time()))


def current(database: Database, project: ProjectKey) -> Iterator[Sequence[Any]]:
    own = sa.select(runs.c.id).filter_by(project_id=project.id)
    return pages(
        database,
        sa.select(segments).filter_by(delete_after=None).where(segments.c.run_id.in_(own)),
        segments.c.key,
    )


def ripe(database: Database) -> Sequence[str]:
    with database.read() as sql:
        return sql.scalars(
            sa.select(segments.c.key).where(segments.c.delete_after <= time.time()).limit(MAX_BATCH)
        ).all()


def forget(database: Database, keys: Sequence[str]) -> None:
    with database.write() as sql:
        sql.execute(sa.delete(segments).where(segments.c.key.in_(keys)))


def run_ids(database: Database) -> dict[tuple[str, str], int]:
    """The runs that have not been deleted, by the ids that a segment's key holds."""
    living = (
        sa.select(projects.c.uid, runs.c.uid, runs.c.id)
        .join_from(runs, projects)
        .where(runs.c.name.is_not(None))
    )
    with database.read() as sql:
        return {(project, run): run_id for project, run, run_id in sql.execute(living)}


def restore(database: Database, run_id: int, contents: Segment) -> None:
    with database.write() as sql:
        # An attempt that the journal lacks will be numbered anew, and must not inherit these points.
        known = set(sql.scalars(sa.select(attempts.c.number).filter_by(run_id=run_id)))
        if _lock(sql, run_id):
            for name, attempt, points in contents.series:
                if attempt in known:
                    series.restore(sql, run_id, name, attempt, points)
            project_id = sql.execute(sa.select(runs.c.project_id).filter_by(id=run_id)).scalar_one()
            series.note_change(sql, project_id, run_id, {name for name, _, _ in contents.series})
        if contents.messages:
            sql.execute(
                insert_new(sql, messages),
                [each | {"run_id": run_id, "uncopied": None} for each in contents.messages],
            )


def known_keys(database: Database) -> set[str]:
    with database.read() as sql:
        return set(sql.scalars(sa.select(segments.c.key)))


def learn(database: Database, found: Sequence[dict[str, Any]]) -> None:
    for batch in batches(found):
        with database.write() as sql:
            sql.execute(insert_new(sql, segments), batch)


def _lock(sql: sa.Connection, run_id: int) -> Any:
    """The uids of the run's project and of the run; None if it has been deleted."""
    owners = (
        sa.select(projects.c.uid, runs.c.uid)
        .join_from(runs, projects)
        .where(runs.c.id == run_id, runs.c.name.is_not(None))
    )
    return sql.execute(owners.with_for_update(of=runs, key_share=True)).first()


def _add(sql: sa.Connection, run_id: int, owners: Any, number: int) -> str:
    key = new_key(owners[0], owners[1], number)
    sql.execute(
        sa.insert(segments).values(
            key=key, run_id=run_id, number=number, delete_after=time.time() + _SETTLE_SECS
        )
    )
    return key
