"""What a path says by itself, before the service is asked."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from milepost.errors import InvalidRequest
from milepost_core.format.members import check_names
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Selector
from milepost_core.protocol.fields import Name
from milepost_core.protocol.references import Address, parse_alias, parse_ref


@dataclass(frozen=True)
class Place:
    """The root, `project`, `project/run`, `project/run@ref` or `project@alias`.

    The last three may have a `name` after them. An alias has no `run` until the service has been asked.
    """

    top: str
    name: str = ""
    run: Address | None = None
    ref: Selector | None = None

    @classmethod
    def parse(cls, path: str) -> "Place":
        parts = path.split("/")
        if parse_alias(parts[0]):
            check_names(["/".join(parts[1:])] if parts[1:] else [])
            return cls(parts[0], "/".join(parts[1:]), ref=Selector())
        if len(parts) == 1:
            return cls(path and wire.parse(Name, path, "the project"))
        top, name = "/".join(parts[:2]), "/".join(parts[2:])
        check_names([name] if name else [])
        run, at, ref = top.partition("@")
        return cls(top, name, Address.parse(run), parse_ref(ref) if at else None)

    @property
    def path(self) -> str:
        return f"{self.top}/{self.name}" if self.name else self.top

    @property
    def selector(self) -> Selector:
        """It picks the checkpoint that this place would be."""
        return self.ref or Selector(name=self.name)

    def named(self, name: str) -> "Place":
        return dataclasses.replace(self, name=name)

    def checkpoints(self) -> Iterator["Place"]:
        """The places of the checkpoints that this one may be or lie in, the innermost first."""
        if self.ref:
            yield self.named("")
        else:
            yield from map(self.named, reversed(lineage(self.name)))


def lineage(path: str) -> list[str]:
    """For `a/b/c`, it is `a`, `a/b` and `a/b/c`."""
    return list(itertools.accumulate(path.split("/"), "{}/{}".format)) if path else []


def depth(path: str) -> int:
    return path.count("/") + 1 if path else 0


def is_path(name: str) -> bool:
    """A checkpoint may have a name such as `../a`, which must never reach a tool that joins paths."""
    try:
        check_names([name])
    except InvalidRequest:
        return False
    return not name.endswith("/")
