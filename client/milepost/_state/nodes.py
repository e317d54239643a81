"""Small operations on the item tree: trees inside details, Record marks, and reporting bad nodes."""

import contextlib
from collections.abc import Iterator
from typing import Any

from milepost.errors import DeserializeError, RecorderError
from milepost_core.format.tree import BLOB, TENSOR, Item, Node, Path, dotted, embed, parse

BOXED = "boxed"
MAKE_A_RECORD = (
    "Leave it out, store plain values in its place, or make it a Record: "
    "give it into_item(settings) and from_item(item, device)"
)


def where(path: Path) -> str:
    return repr(dotted(path)) if path else "the root"


def malformed(node: Node, path: Path) -> DeserializeError:
    return DeserializeError(f"the checkpoint holds a malformed {node.kind!r} node at {where(path)}")


@contextlib.contextmanager
def well_formed(node: Node, path: Path) -> Iterator[None]:
    """Blames the node for what Python and the frameworks raise when handed a detail of the wrong form."""
    try:
        yield
    except RecorderError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise malformed(node, path) from error


def unembed(data: Any) -> Item:
    return parse(data, tensor_count=0)


def mark_record(item: Item, name: str) -> Node:
    """Say that an item came from a Record. The mark sits in the detail, so paths gain no level."""
    if not isinstance(item, Node) or (item.values is None and item.kind not in (TENSOR, BLOB, BOXED)):
        item = Node(BOXED, {"item": embed(item)})
    detail = item.detail or {}
    return item._replace(detail={**detail, "records": [name, *detail.get("records", ())]})


def unmark_record(item: Item, path: Path) -> tuple[str | None, Item]:
    """The name of the outermost Record that an item came from, and the item under that mark."""
    if not isinstance(item, Node) or type(item.detail) is not dict:
        return None, item
    match item.detail.get("records", []):
        case []:
            return None, item
        case [str(name), *inner]:
            return name, item._replace(detail={**item.detail, "records": inner})
    raise malformed(item, path)


class Refusal(Exception):
    """What the value is, and what to do about it. Whoever knows its path turns this into a public error."""

    def __init__(self, what: str, advice: str = MAKE_A_RECORD) -> None:
        super().__init__(f"{what}. {advice}")
        self.what = what
