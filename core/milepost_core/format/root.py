"""The root of a checkpoint that several ranks saved: its parts, and enough to tell which a reader needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from milepost_core.format import manifest
from milepost_core.format.boxes import Box
from milepost_core.format.manifest import Manifest, as_count, as_counts, as_digest

# With each part's boxes counted once for all its tensors of one shape.
MAX_BOXES = 1_000_000


class Layout(NamedTuple):
    """The split tensors of one shape within one group of ranks."""

    shape: tuple[int, ...]
    group: int


@dataclass(frozen=True)
class Root:
    # The digests of the parts' manifests. The first `ranks` of them have a rank's tree.
    parts: list[str]
    ranks: int
    # Parts that together show every key, and each place where the ranks had different values.
    witnesses: list[int]
    # The boxes that each part has, and a number that is equal for groups that hold the same values.
    boxes: dict[Layout, list[tuple[int, Box]]]
    contents: dict[Layout, int]
    # The names of each part's files; None for a record.
    files: list[list[str]] | None

    def holders(self, layout: Layout, wanted: Box) -> Iterator[int]:
        """The parts that may have some of this box."""
        return (number for number, box in self.boxes.get(layout, ()) if box.overlap(wanted).size)

    def pack(self) -> bytes:
        fields = {
            "parts": list(map(bytes.fromhex, self.parts)),
            "ranks": self.ranks,
            "witnesses": self.witnesses,
            "layouts": [(*layout, self.contents[layout], boxes) for layout, boxes in self.boxes.items()],
            "files": self.files,
        }
        return manifest.pack_fields(fields, manifest.JOINT_VERSION)

    @classmethod
    def from_fields(cls, fields: Any) -> "Root":
        parts, boxes, contents = list(map(as_digest, fields["parts"])), {}, {}
        for shape, group, content, held in fields["layouts"]:
            contents[layout := Layout(as_counts(shape), as_count(group))] = as_count(content)
            boxes[layout] = [(as_count(number), Box(*map(as_counts, box))) for number, box in held]
            if any(
                number >= len(parts) or set(map(len, box)) != {len(shape)} for number, box in boxes[layout]
            ):
                raise ValueError("a box is of no part, or does not fit its tensor")
        ranks, witnesses = as_count(fields["ranks"]), list(as_counts(fields["witnesses"]))
        files = fields["files"] and [list(map(str, names)) for names in fields["files"]]
        if not max(witnesses) < ranks <= len(parts) == len(files or parts):
            raise ValueError("its lists of parts do not agree")
        return cls(parts, ranks, witnesses, boxes, contents, files)


def unpack(data: bytes) -> Manifest | Root:
    with manifest.unpacking(data) as fields:
        is_root = data[4] == manifest.JOINT_VERSION and "parts" in fields
        return Root.from_fields(fields) if is_root else Manifest.from_fields(fields, data[4])
