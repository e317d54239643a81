"""The tensor table that a parser fills, and the tree's leaves, each paid for as it is made."""

from collections.abc import Mapping
from typing import Any

from milepost_core.files.contents import Contents, Found
from milepost_core.files.parsers.limits import MAX_TENSORS, Allowance, check_tree, checked_shape
from milepost_core.files.source import Malformed, Source
from milepost_core.format.tree import BLOB, MAX_INLINE_BYTES, TENSOR, Item, Node


class Table:
    def __init__(self, file_size: int) -> None:
        self.tensors: list[Found] = []
        self.values = Allowance.of_tree(file_size)
        self.text = Allowance.of_text()
        self.data = Allowance.of_bytes(file_size, "its tensors add up to too much for its size")

    def add(self, found: Found, framework: str = "numpy", **detail: Any) -> Node:
        return Node(TENSOR, {"index": self._append(found), "framework": framework, **detail})

    def byte_string(self, region: Source, form: str = "bytes") -> Item:
        if region.size > MAX_INLINE_BYTES:
            return Node(BLOB, {"index": self._append(raw_bytes(region)), "type": form})
        self.text.spend(region.size)
        data = region.head(region.size)
        return data if form == "bytes" else Node("bytearray", data)

    def scalar(self, value: bool | int | float | str | None) -> Item:
        if type(value) is int and not -(2**63) <= value < 2**63:
            self.text.spend(value.bit_length() // 4)
            return Node("int", hex(value))
        if type(value) is str:
            try:
                self.text.spend(len(value.encode()))
            except UnicodeEncodeError:
                self.text.spend(len(data := value.encode(errors="surrogatepass")))
                return Node("str", data)
        return value

    def end_from(self, start: int) -> int:
        """Where the tensors that lie in the file end; `start` if there are none."""
        ends = (found.offset + found.nbytes for found in self.tensors if found.offset is not None)
        return max(ends, default=start)

    def contents(
        self, format_name: str, tree: Item, note: str | None = None, end: int | None = None
    ) -> Contents:
        check_tree(tree)
        return Contents(format_name, tree, self.tensors, note, end)

    def _append(self, found: Found) -> int:
        if len(self.tensors) == MAX_TENSORS:
            raise Malformed(f"it holds more than {MAX_TENSORS:,} tensors")
        self.data.spend(found.nbytes)
        self.tensors.append(found)
        return len(self.tensors) - 1


def whole(region: Source, dtype: str, shape: Any) -> Found:
    """The tensor whose bytes are exactly this region."""
    found = Found(dtype, checked_shape(shape), region.read_into, region.offset)
    if found.nbytes != region.size:
        raise Malformed("a tensor's bytes do not match its shape")
    return found


def raw_bytes(region: Source) -> Found:
    return whole(region, "uint8", (region.size,))


def dict_node(entries: Mapping[str, Item]) -> Node:
    return Node("dict", None, list(entries.values()), list(entries))


def note_on(names: list[str], remark: str) -> str | None:
    """One short line, whatever the names hold."""
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return f"{remark}: {', '.join(repr(name[:60]) for name in names[:3])}{more}" if names else None
