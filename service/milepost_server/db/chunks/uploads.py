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
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.chunks import objects
from milepost_server.db.database import Database, insert_new
from milepost_server.db.tables import holds, uploads
from milepost_server.db.tables import objects as objects_table

# Every batch of a save runs these, and building a statement costs more than running it.
_ROW = sa.select(uploads).filter_by(run_id=sa.bindparam("run_id"), request_id=sa.bindparam("request_id"))
_RESERVE = sa.insert(objects_table)
_PENDING = sa.select(objects_table).where(
    objects_table.c.upload_id == sa.bindparam("upload_id"),
    objects_table.c.suffix.in_(sa.bindparam("suffixes", expanding=True)),
)
_UNCONFIRMED = sa.select(objects_table).where(
    objects_table.c.upload_id == sa.bindparam("upload_id"),
    objects_table.c.digest.in_(sa.bindparam("digests", expanding=True)),
)


@dataclass(frozen=True)
class UploadKey:
    """An upload by the id that its client gave it, and for plain HTTP a digest of the whole request."""

    run: RunKey
    request_id: str
    fingerprint: str | None = None


@dataclass(frozen=True)
class Pending:
    """An object that has been signed for and not yet confirmed."""

    id: int
    suffix: str
    key: str
    digest: str
    size: int
    base: str | None


def incomplete(reason: str) -> Conflict:
    return Conflict(f"{reason}; open the upload again and offer its chunks anew", "upload_incomplete")


def row(sql: sa.Connection, upload: UploadKey) -> Any:
    return sql.execute(_ROW, {"run_id": upload.run.id, "request_id": upload.request_id}).first()


def open_row(sql: sa.Connection, upload: UploadKey) -> Any:
    """Past `expires_at` an upload still works, until collection has closed it."""
    found = row(sql, upload)
    if found is None or found.expires_at is None:
        raise incomplete(f"upload {upload.request_id} is not open")
    return found


def open_or_renew(database: Database, upload: UploadKey, lease_secs: float) -> None:
    with database.locked(upload.run.project.id) as sql:
        runs.row(sql, upload.run)
        found, expires_at = row(sql, upload), time.time() + lease_secs
        if found is None:
            owners = {
                "project_id": upload.run.project.id,
                "run_id": upload.run.id,
                "request_id": upload.request_id,
            }
            sql.execute(sa.insert(uploads).values(expires_at=expires_at, stored_bytes=0, **owners))
        elif found.entry_id is None:
            sql.execute(sa.update(uploads).filter_by(id=found.id).values(expires_at=expires_at))


def release(sql: sa.Connection, *which: sa.ColumnElement[bool]) -> None:
    """Close uploads and leave their holds to collection. Their ids may then be used anew."""
    sql.execute(
        sa.update(uploads).where(*which).values(request_id=None, expires_at=None, released_at=time.time())
    )


def abort(database: Database, upload: UploadKey, grace_secs: float) -> None:
    """What was never confirmed stops counting against the quota at once, so that the next try has room."""
    with database.locked(upload.run.project.id) as sql:
        if (found := row(sql, upload)) and found.entry_id is None:
            release(sql, uploads.c.id == found.id)
            unconfirmed = sql.scalars(sa.select(objects_table.c.id).filter_by(upload_id=found.id)).all()
            for ids in paging.batches(unconfirmed):
                objects.condemn(sql, upload.run.project, ids, grace_secs)


def offer(database: Database, upload: UploadKey, offered: Offer) -> OfferReply:
    """Pin every offered digest, stored or not: whichever object comes to stand for it is then safe."""
    project = upload.run.project
    with database.locked(project.id) as sql:
        pin(sql, open_row(sql, upload), offered.digests)
        found = objects.chosen(sql, project, offered.digests + offered.bases)
    present = {digest: found[digest].base for digest in offered.digests if objects.is_readable(found, digest)}
    return OfferReply(
        missing=[digest for digest in offered.digests if digest not in present],
        differences={digest: base for digest, base in present.items() if base},
        bases=[digest for digest in offered.bases if objects.can_be_base(found, digest)],
    )


def reserve(
    database: Database, upload: UploadKey, wanted: Sequence[NewObject], ttl_secs: float, reuse: bool = False
) -> tuple[list[tuple[NewObject, str]], list[str]]:
    """Pin the chunks, and record a key for each object that is needed, before anything is signed.

    Returns those objects with their suffixes, and the digests that are stored already.
    A difference is left out if it would make a chain or its base is gone. Otherwise its row, from
    now on, keeps the base from collection.

    With `reuse`, an object that the upload has asked for before keeps its key, and is charged only once.
    """
    project = upload.run.project
    with database.locked(project.id) as sql:
        found = open_row(sql, upload)
        pin(sql, found, [new.digest for new in wanted])
        known = objects.chosen(
            sql, project, [each for new in wanted for each in (new.digest, new.base) if each]
        )
        stored = [new.digest for new in wanted if objects.is_readable(known, new.digest)]
        wanted = [new for new in wanted if not objects.is_readable(known, new.digest)]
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
            projects.charge(sql, project, sum(new.size for new, suffix in reserved if suffix not in again))
            sql.execute(_RESERVE, rows)
    return reserved, stored


def pending(database: Database, upload: UploadKey, suffixes: Collection[str]) -> list[Pending]:
    with database.read() as sql:
        return _pending(sql, upload, open_row(sql, upload).id, suffixes)


def confirm(database: Database, upload: UploadKey, suffixes: Collection[str], grace_secs: float) -> None:
    """These objects are in the store. The first to arrive stands for its digest, or replaces a bad one."""
    project = upload.run.project
    with database.locked(project.id) as sql:
        upload_id = open_row(sql, upload).id
        arrived = _pending(sql, upload, upload_id, suffixes)
        found = objects.chosen(sql, project, [item.digest for item in arrived])
        must_be_alone = objects.serving_as_bases(sql, project, [item.digest for item in arrived if item.base])
        winners: dict[str, Pending] = {}
        for item in arrived:
            if not objects.is_readable(found, item.digest) and not (
                item.base and item.digest in must_be_alone
            ):
                winners.setdefault(item.digest, item)
        losers = [item.id for item in arrived if winners.get(item.digest) is not item]
        replaced = [found[digest].id for digest in winners if digest in found]
        objects.condemn(sql, project, losers + replaced, grace_secs)
        won = objects_table.c.id.in_([item.id for item in winners.values()])
        sql.execute(sa.update(objects_table).where(won).values(upload_id=None, chosen=True))
        added = uploads.c.stored_bytes + sum(item.size for item in winners.values())
        sql.execute(sa.update(uploads).filter_by(id=upload_id).values(stored_bytes=added))


def check_complete(database: Database, upload: UploadKey, digests: Sequence[str]) -> int:
    """Check that the upload has pinned all these chunks and that each is stored. Returns its row's id.

    This needs no lock: while that row stays open, nothing that it has pinned can be collected.
    """
    with database.read() as sql:
        if (mine := row(sql, upload)) is None:
            raise incomplete(f"upload {upload.request_id} is not open")
        upload_id: int = mine.id
        pinned = set(sql.scalars(sa.select(holds.c.digest).filter_by(upload_id=upload_id)))
        for batch in paging.batches(digests):
            found = objects.chosen(sql, upload.run.project, batch)
            for digest in batch:
                if digest not in pinned or not objects.is_readable(found, digest):
                    raise incomplete(f"chunk {digest[:16]} has not been offered and stored")
    return upload_id


def pin(sql: sa.Connection, found: Any, digests: Collection[str]) -> None:
    if digests:
        rows = [
            {"upload_id": found.id, "project_id": found.project_id, "digest": digest} for digest in digests
        ]
        sql.execute(insert_new(sql, holds), rows)


def _asked_before(
    sql: sa.Connection, upload_id: int, wanted: Sequence[NewObject]
) -> dict[tuple[str, int, str | None, int], str]:
    rows = sql.execute(_UNCONFIRMED, {"upload_id": upload_id, "digests": [new.digest for new in wanted]})
    return {(row.digest, row.size, row.base, row.format): row.suffix for row in rows}


def _pending(
    sql: sa.Connection, upload: UploadKey, upload_id: int, suffixes: Collection[str]
) -> list[Pending]:
    return [
        Pending(
            r.id, r.suffix, objects.key_of(upload.run.project, r.digest, r.suffix), r.digest, r.size, r.base
        )
        for r in sql.execute(_PENDING, {"upload_id": upload_id, "suffixes": list(suffixes)})
    ]
