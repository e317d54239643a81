"""Copies a whole installation into another database and store. The source is left as it was."""

from dataclasses import dataclass

from milepost_core.protocol.errors import Conflict, IntegrityError
from milepost_server.db import installation, transfer
from milepost_server.db.catalog import projects
from milepost_server.journal.pairing import IDENTITY_KEY
from milepost_server.service import Service
from milepost_server.storage.store import in_parallel

_SENDERS = 8


@dataclass
class Copied:
    objects: int
    bytes: int
    rows: int


def copy(source: Service, target: Service) -> Copied:
    """The database comes last, in one transaction, so a copy that was cut short can be run again."""
    source.pairing.require()
    identity = source.store.get(IDENTITY_KEY) or b""
    own = installation.read(target.database).uid.encode()
    if projects.every(target.database) or own == identity:
        raise Conflict("the database to copy into is not empty; name a new one in MILEPOST_DATABASE_URL")
    if target.store.get(IDENTITY_KEY) not in (None, own, identity):
        raise Conflict("the store to copy into holds another installation; check MILEPOST_STORAGE_URL")

    # The lock holds up a service that has been left running, so that both halves are of one moment.
    with source.database.write() as old:
        there = dict(target.store.listing(""))
        sizes = dict(source.store.listing(""))
        if there.keys() - sizes.keys() - {IDENTITY_KEY}:
            raise Conflict("the store to copy into has objects that the source lacks; name an empty prefix")
        wanted = [key for key, size in sizes.items() if there.get(key) != size and key != IDENTITY_KEY]

        def send(key: str) -> None:
            if (data := source.store.get(key)) is not None:
                target.store.put(key, data)
                if target.store.sizes([key]) != [len(data)]:
                    raise IntegrityError(f"the store has not kept {key}")

        target.store.put(IDENTITY_KEY, identity)
        in_parallel(send, wanted, _SENDERS)
        rows = transfer.copy_rows(old, target.database)
    return Copied(len(sizes), sum(sizes.values()), rows)
