"""Which checkpoint a fork descends from."""

import contextlib

from milepost_core.protocol.errors import RunNotFound
from milepost_core.protocol.references import Address, parse_alias, parse_checkpoint
from milepost_server.db.catalog import aliases, entries, projects, runs
from milepost_server.db.database import Database


def parent(database: Database, fork: Address, reference: str) -> str:
    """The parent as `project/run@version`.

    It is fixed when the fork is made: a restarted job passes the same `@latest` or alias again, when that
    may have moved on or been deleted.
    """
    alias, fixed = parse_alias(reference), None
    with contextlib.suppress(RunNotFound), database.read() as sql:
        fixed = runs.row(sql, runs.find_in(sql, fork)).parent
    if fixed is not None and alias and fixed.startswith(f"{alias[0]}/"):
        return str(fixed)
    if alias:
        return aliases.get(database, projects.find(database, alias[0]), alias[1]).checkpoint
    address, selector = parse_checkpoint(reference)
    if fixed is not None:
        fixed_address, fixed_selector = parse_checkpoint(fixed)
        if fixed_address == address and selector.version in (None, fixed_selector.version):
            return str(fixed)
    entry, _ = entries.get(database, runs.find(database, address), selector)
    return f"{address}@{entry.version}"
