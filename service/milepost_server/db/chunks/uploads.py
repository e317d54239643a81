"""Uploads: the chunks that a save has pinned and the objects that it is sending."""

import secrets
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from milepost_core.protocol.errors import Conflict
from milepost_core.protocol.uploads import NewObject, Offer, OfferReply
from milepost_server.db import paging
from milepost_server.db.catalog import projects, runs
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.chunks import objects
from milepost_server.db.database import Database, insert_new
from milepost_server.db.tables import holds, uploads
from milepost_server.db.tables import objects as objects_table

# Every batch of a save runs these, and building a statement costs more than running it.
_ROW = sa.select(uploads).filter_by(run_id=sa.bindparam("run_id"), request_id=sa.bindparam("request_id"))
# Those who add to an upload share its row, and whoever closes it waits for them.
_SHARED_ROW, _OWN_ROW = _ROW.with_for_update(read=True, key_share=True), _ROW.with_for_update()
_RENEW = sa.update(uploads).where(
    uploads.c.run_id == sa.bindparam("run"),
    uploads.c.request_id == sa.bindparam("request"),
    uploads.c.entry_id.is_(None),
)
_ADD_BYTES = (
    sa.update(uploads)
    .filter_by(id=sa.bindparam("upload_id"))
    .values(stored_bytes=uploads.c.stored_bytes + sa.bindparam("size"))
)
_HOLDS = sa.select(holds.c.digest, holds.c.part).where(
    holds.c.upload_id == sa.bindparam("upload_id"),
    holds.c.digest.in_(sa.bindparam("digests", expanding=True)),
)
_RESERVE = sa.insert(objects_table)
_OF_UPLOAD = sa.select(objects_table).filter_by(upload_id=sa.bindparam("upload_id"))
_PENDING = _OF_UPLOAD.where(objects_table.c.suffix.in_(sa.bindparam("suffixes", expanding=True)))
_ARRIVED = _PENDING.order_by(objects_table.c.id).with_for_update()
_UNCONFIRMED = (
    _OF_UPLOAD.where(objects_table.c.digest.in_(sa.bindparam("digests", expanding=True)))
    .order_by(objects_table.c.id)
    .with_for_update()
)
_FORGET = sa.delete(objects_table).where(objects_table.c.id.in_(sa.bindparam("ids", expanding=True)))


@dataclass(frozen=True)
class UploadKey:
    """An upload by the id that its client gave it, and for plain HTTP a digest of the whole request."""

    run: RunKey
    request_id: str
    fingerprint: str | None = None


@dataclass(frozen=True)
class Pending:
    """An object that has been signed for and not yet confirmed."""

    suffix: str
    key: str
    size: int


def incomplete(reason: str) -> Conflict:
    return Conflict(f"{reason}; open the upload again and offer its chunks anew", "upload_incomplete")


def row(sql: sa.Connection, upload: UploadKey, query: sa.Select[Any] = _ROW) -> Any:
    return sql.execute(query, {"run_id": upload.run.id, "request_id": upload.request_id}).first()


def open_row(sql: sa.Connection, upload: UploadKey, query: sa.Select[Any] = _SHARED_ROW) -> Any:
    """Past `expires_at` an upload still works, until collection has closed it."""
    found = row(sql, upload, query)
    if found is None or found.expires_at is None:
        raise incomplete(f"upload {upload.request_id} is not open")
    return found


def row_to_close(sql: sa.Connection, upload: UploadKey) -> Any:
    return row(sql, upload, _OWN_ROW)


def open_or_renew(database: Database, upload: UploadKey, lease_secs: float) -> None:
    run, expires_at = upload.run, time.time() + lease_secs
    with database.shared(run.project.id) as sql:
        runs.row(sql, run)
        fresh = {"project_id": run.project.id, "run_id": run.id, "request_id": upload.request_id}
        made = insert_new(sql, uploads).returning(uploads.c.id)
        if not sql.scalar(made, fresh | {"expires_at": expires_at, "stored_bytes": 0}):
            sql.execute(_RENEW, {"run": run.id, "request": upload.request_id, "expires_at": expires_at})


def release(sql: sa.Connection, *which: sa.ColumnElement[bool]) -> None:
    """Close uploads and leave their holds to collection. Their ids may then be used anew."""
    sql.execute(
        sa.update(uploads).where(*which).values(request_id=None, expires_at=None, released_at=time.time())
    )


def abort(database: Database, upload: UploadKey, grace_secs: float) -> None:
    with database.shared(upload.run.project.id) as sql:
        if (found := row_to_close(sql, upload)) and found.entry_id is None:
            discard(sql, upload.run.project, found.id, grace_secs)


def discard(sql: sa.Connection, project: ProjectKey, upload_id: int, grace_secs: float) -> None:
    """What was never confirmed stops counting against the quota at once, so that the next try has room."""
    release(sql, uploads.c.id == upload_id)
    unconfirmed = sql.scalars(sa.select(objects_table.c.id).filter_by(upload_id=upload_id)).all()
    for ids in paging.batches(unconfirmed):
        objects.condemn(sql, project, ids, grace_secs)


def offer(database: Database, upload: UploadKey, offered: Offer, part: int | None = None) -> OfferReply:
    """Pin every offered digest, stored or not: whichever object comes to stand for it is then safe.

    In a joint save, a chunk that another part has pinned first is that part's to send.
    """
    project = upload.run.project
    with database.shared(project.id) as sql:
        of_others = pin(sql, open_row(sql, upload), offered.digests, part)
        found = objects.chosen(sql, project, offered.digests + offered.bases)
    present = {digest: found[digest].base for digest in offered.digests if objects.is_readable(found, digest)}
    return OfferReply(
        missing=[digest for digest in offered.digests if digest not in present and digest not in of_others],
        differences={digest: base for digest, base in present.items() if base},
        bases=[digest for digest in offered.bases if objects.can_be_base(found, digest)],
    )


def reserve(
    database: Database,
    upload: UploadKey,
    wanted: Sequence[NewObject],
    ttl_secs: float,
    reuse: bool = False,
    part: int | None = None,
) -> tuple[list[tuple[NewObject, str]], list[str]]:
    """Pin the chunks, and record a key for each object that is needed, before anything is signed.

    Returns those objects with their suffixes, and the digests that need no sending.
    A difference is left out if it would make a chain or its base is gone. Otherwise its row, from
    now on, keeps the base from collection.

    With `reuse`, an object that the upload has asked for before keeps its key, and is charged only once.
    """
    project = upload.run.project
    with database.shared(project.id) as sql:
        found = open_row(sql, upload)
        of_others = pin(sql, found, [new.digest for new in wanted], part)
        known = objects.chosen(
            sql, project, [each for new in wanted for each in (new.digest, new.base) if each]
        )
        stored = of_others | {new.digest for new in wanted if objects.is_readable(known, new.digest)}
        wanted = [new for new in wanted if new.digest not in stored]
        must_be_alone = objects.serving_as_bases(sql, project, [new.digest for new in wanted if new.base])
        must_be_alone |= {new.base for new in wanted if new.base}
        earlier = _asked_before(sql, found.id, wanted) if reuse else {}
        reserved = [
            (new, earlier.get((new.digest, new.size, new.base, new.format)) or secrets.token_hex(8))
            for new in wanted
            if not new.base or (objects.can_be_base(known, new.base) and new.digest not in must_be_alone)
        ]
        # The extra second covers the signing, which follows this transaction.
        until, again = time.time() + ttl_secs + 1, set(earlier.values())
        shared = {"project_id": project.id, "upload_id": found.id, "writable_until": until}
        if again:
            mine = sa.update(objects_table).filter_by(upload_id=found.id)
            sql.execute(mine.where(objects_table.c.suffix.in_(again)).values(writable_until=until))
        rows = [
            {
                "digest": new.digest,
                "suffix": suffix,
                "size": new.size,
                "base": new.base,
                "format": new.format,
                **shared,
            }
            for new, suffix in reserved
            if suffix not in again
        ]
        if rows:
            sql.execute(_RESERVE, rows)
            projects.charge(sql, project, sum(new.size for new, suffix in reserved if suffix not in again))
    return reserved, sorted(stored)


def pending(database: Database, upload: UploadKey, suffixes: Collection[str]) -> list[Pending]:
    with database.glance() as sql:
        given = {"upload_id": open_row(sql, upload, _ROW).id, "suffixes": list(suffixes)}
        return [
            Pending(each.suffix, objects.key_of(upload.run.project, each.digest, each.suffix), each.size)
            for each in sql.execute(_PENDING, given)
        ]


def confirm(database: Database, upload: UploadKey, suffixes: Collection[str], grace_secs: float) -> None:
    """These objects are in the store. The first to arrive stands for its digest, or replaces a bad one.

    A chain of differences could arise only by replacing an object that another writer has just taken as a
    base. So replacing, which is rare, excludes the other writers.
    """
    project = upload.run.project
    for is_alone in (False, True):
        with (database.exclusive if is_alone else database.shared)(project.id) as sql:
            upload_id = open_row(sql, upload).id
            arrived = sql.execute(_ARRIVED, {"upload_id": upload_id, "suffixes": list(suffixes)}).all()
            found = objects.chosen(sql, project, [item.digest for item in arrived])
            must_be_alone = objects.serving_as_bases(
                sql, project, [item.digest for item in arrived if item.base]
            )
            wanted = [
                item
                for item in arrived
                if not objects.is_readable(found, item.digest)
                and not (item.base and item.digest in must_be_alone)
            ]
            replaced = {found[item.digest].id for item in wanted if item.digest in found}
            if is_alone or not replaced:
                objects.condemn(sql, project, replaced, grace_secs)
                winners = _choose(sql, wanted)
                objects.condemn(sql, project, {item.id for item in arrived} - winners.keys(), grace_secs)
                sql.execute(_ADD_BYTES, {"upload_id": upload_id, "size": sum(winners.values())})
                return


def _choose(sql: sa.Connection, candidates: Sequence[Any]) -> dict[int, int]:
    """The unique index picks each digest's object. Returns the winners' sizes, by the ids that they had.

    Only an insert can lose there without an error. Writers go in order of digest, and so never deadlock.
    """
    if not candidates:
        return {}
    rows = [
        {name: value for name, value in item._mapping.items() if name != "id"}
        | {"upload_id": None, "chosen": True}
        for item in sorted(candidates, key=lambda item: item.digest)
    ]
    chosen = set(sql.scalars(insert_new(sql, objects_table).returning(objects_table.c.suffix), rows))
    winners = {item.id: item.size for item in candidates if item.suffix in chosen}
    sql.execute(_FORGET, {"ids": list(winners)})
    return winners


def check_complete(
    database: Database, upload: UploadKey, digests: Sequence[str], part: int | None = None
) -> tuple[int, list[str]]:
    """Check that the upload has pinned these chunks, and that each is stored or is another part's to send.

    Returns its row's id, and the chunks of the second kind. This needs no lock: while that row stays open,
    nothing that it has pinned can be collected.
    """
    awaited = []
    with database.glance() as sql:
        if (mine := row(sql, upload)) is None:
            raise incomplete(f"upload {upload.request_id} is not open")
        for batch in paging.batches(digests):
            pinned, found = _senders(sql, mine.id, batch), objects.chosen(sql, upload.run.project, batch)
            for digest in batch:
                if digest in pinned and objects.is_readable(found, digest):
                    continue
                if part is None or pinned.get(digest) in (None, part):
                    raise incomplete(f"chunk {digest[:16]} has not been offered and stored")
                awaited.append(digest)
    return mine.id, awaited


def pin(sql: sa.Connection, found: Any, digests: Collection[str], part: int | None = None) -> set[str]:
    """Returns those that another part had pinned before. The order keeps two parts from a deadlock."""
    if not digests:
        return set()
    owners = {"upload_id": found.id, "project_id": found.project_id, "part": part}
    sql.execute(insert_new(sql, holds), [owners | {"digest": digest} for digest in sorted(digests)])
    senders = {} if part is None else _senders(sql, found.id, digests)
    return {digest for digest, sender in senders.items() if sender not in (None, part)}


def _senders(sql: sa.Connection, upload_id: int, digests: Collection[str]) -> dict[str, int | None]:
    return {
        row.digest: row.part
        for row in sql.execute(_HOLDS, {"upload_id": upload_id, "digests": list(digests)})
    }


def _asked_before(
    sql: sa.Connection, upload_id: int, wanted: Sequence[NewObject]
) -> dict[tuple[str, int, str | None, int], str]:
    rows = sql.execute(_UNCONFIRMED, {"upload_id": upload_id, "digests": [new.digest for new in wanted]})
    return {(row.digest, row.size, row.base, row.format): row.suffix for row in rows}
