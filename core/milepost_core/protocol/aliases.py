"""Aliases: names such as `vision@production`, each for one checkpoint of a project."""

import re
from dataclasses import dataclass
from typing import Annotated, TypeAlias

from milepost_core.protocol.fields import Id, Label, Name, Rule
from milepost_core.protocol.wire import Request

# `vision@best` would look like a question about all of the project's runs.
_RESERVED = re.compile(r"latest|best|(best|tag):.*|\d+")
AliasName: TypeAlias = Annotated[
    Name,
    Rule(
        lambda name: not _RESERVED.fullmatch(name),
        "a name such as production (a version, latest, best and tag:NAME go with project/run)",
    ),
]
# As `expected`, it says that the alias must not exist.
NOWHERE = "none"


@dataclass(frozen=True)
class Alias:
    """`checkpoint` is such as `project/run@12`. `number` is that of its last move in the project's log."""

    name: str
    checkpoint: str
    moved_at: float
    moved_by: str | None
    number: int


@dataclass(frozen=True)
class AliasChange(Request):
    """Point an alias at a `checkpoint`, or with `rollback` at the one that it named before its last move.

    With `expected`, it moves only if it names that checkpoint now or, for "none", does not exist. Sending
    the same `id` again moves nothing.
    """

    checkpoint: Label | None = None
    rollback: bool = False
    expected: Label | None = None
    id: Id | None = None


@dataclass(frozen=True)
class AliasMove:
    """`checkpoint` is null where the alias was removed, and `previous` where it was made."""

    checkpoint: str | None
    previous: str | None
    moved_at: float
    moved_by: str | None
    number: int


@dataclass(frozen=True)
class AliasNews:
    """`alias` is null if it has not moved in the time given."""

    alias: Alias | None
