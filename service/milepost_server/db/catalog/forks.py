"""Which checkpoint a fork descends from."""

import contextlib
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from milepost_core.protocol.errors import AuthError, NotFound, RunNotFound
from milepost_core.protocol.references import Address, parse_alias, parse_checkpoint
from milepost_server.db import tables
from milepost_server.db.catalog import aliases, entries, projects, runs
from milepost_server.db.database import Database


def parent(database: Database, fork: Address, reference: str, require_reader: Callable[[str], None]) -> str:
    """The parent as `project/run@version`. `require_reader` raises unless the caller may read that project.

    It is fixed when the fork is made: a restarted job passes the same `@latest` or alias again, when that
    may have moved on, been deleted, or lie in a project that the job no longer reaches.
    """
    found = None
    with contextlib.suppress(RunNotFound), database.read() as sql:
        found = runs.row(sql, runs.find_in(sql, fork))
    fixed: str | None = found and found.parent
    if alias := parse_alias(reference):
        if (
            fixed
            and fixed.startswith(f"{alias[0]}/")
            and not _is_other(database, found, *alias, require_reader)
        ):
            return fixed
        require_reader(alias[0])
        return aliases.get(database, projects.find(database, alias[0]), alias[1]).checkpoint
    address, selector = parse_checkpoint(reference)
    if fixed is not None:
        fixed_address, fixed_selector = parse_checkpoint(fixed)
        if fixed_address == address and selector.version in (None, fixed_selector.version):
            return fixed
    require_reader(address.project)
    entry, _ = entries.get(database, runs.find(database, address), selector)
    return f"{address}@{entry.version}"


def _is_other(
    database: Database, fork: Any, project: str, alias: str, require_reader: Callable[[str], None]
) -> bool:
    """Whether the caller can see that the alias has never named the fork's parent."""
    try:
        require_reader(project)
        key = projects.find(database, project)
    except (AuthError, NotFound):
        return False
    with database.glance() as sql:
        made_at = sql.execute(sa.select(tables.projects.c.created_at).filter_by(id=key.id)).scalar_one()
    # A younger project is a namesake of the parent's.
    return made_at <= fork.created_at and not aliases.has_named(database, key, alias, fork.parent)
