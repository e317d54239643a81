"""Which checkpoint a fork descends from."""

import contextlib

from milepost_core.protocol.catalog import Selector
from milepost_core.protocol.errors import RunNotFound
from milepost_core.protocol.references import Address, parse_checkpoint
from milepost_server.db.catalog import entries, runs
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.database import Database


def parent(database: Database, project: ProjectKey, name: str, address: Address, selector: Selector) -> str:
    """The parent as `project/run@version`.

    It is fixed when the fork is made: a restarted job passes the same `@latest` again, when that
    may have moved on or been deleted.
    """
    with contextlib.suppress(RunNotFound):
        fork = runs.find(database, Address(project.name, name))
        with database.read() as sql:
            fixed: str | None = runs.row(sql, fork).parent
        if fixed is not None:
            fixed_address, fixed_selector = parse_checkpoint(fixed)
            if fixed_address == address and selector.version in (None, fixed_selector.version):
                return fixed
    entry, _ = entries.get(database, runs.find(database, address), selector)
    return f"{address}@{entry.version}"
