"""What a parser finds in a file. It only describes: the file itself is stored whatever it says."""

from dataclasses import dataclass, field

from milepost_core.engine.tensors import Read
from milepost_core.format.dtypes import TensorInfo
from milepost_core.format.tree import Item

UNKNOWN = "not a format that Milepost knows"


@dataclass(frozen=True, slots=True)
class Found(TensorInfo):
    # Gives its bytes, little-endian and in C order.
    read: Read
    # Where exactly those bytes lie in the file, in one run; None if `read` has to make them.
    offset: int | None


@dataclass(frozen=True, slots=True)
class Contents:
    """`tree` is what `load()` gives, and indexes `tensors`. Without a `format`, `note` says why."""

    format: str | None = None
    tree: Item = None
    tensors: list[Found] = field(default_factory=list)
    note: str | None = None
    # Where the format ends, if the parser can tell. Other bytes may follow.
    end: int | None = None
