"""What keeps a checkpoint or a run from being deleted."""

import itertools
from dataclasses import dataclass, field

from milepost_core.protocol.errors import Conflict

# A message has room for this many characters of tags, and as many of forks.
_LISTED_CHARACTERS = 700


@dataclass(frozen=True)
class Guards:
    """The tags, the forks that have saved nothing yet and would resume from here, and the aliases."""

    tags: list[str]
    forks: list[str]
    aliases: list[str] = field(default_factory=list)

    def check(self, subject: str, force: bool = False) -> None:
        """Refuse with every reason at once, since `force` overrides them all. It overrides no alias."""
        if self.aliases:
            message = f"{subject} has the alias {_listed(self.aliases)}; move or remove that first"
            raise Conflict(message, "entry_aliased")
        reasons = [f"is tagged {_listed(self.tags)}"] if self.tags else []
        if self.forks:
            which = "the fork" if len(self.forks) == 1 else "the forks"
            reasons.append(f"is where {which} {_listed(self.forks)} must resume from, having saved nothing")
        if reasons and not force:
            message = f"{subject} {', and '.join(reasons)}; use force to delete it all the same"
            raise Conflict(message, "entry_tagged" if self.tags else "entry_forked")


def _listed(names: list[str]) -> str:
    lengths = itertools.accumulate(len(name) + 2 for name in sorted(names))
    count = sum(length <= _LISTED_CHARACTERS for length in lengths)
    return ", ".join(sorted(names)[:count]) + f" and {len(names) - count:,} more" * (count < len(names))
