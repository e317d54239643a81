"""A checkpoint as one reader sees it. Of one that was saved in parts, only those that it needs are read."""

import dataclasses
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from milepost_core.format import dcp, members, tree, variants
from milepost_core.format.boxes import Box, covers
from milepost_core.format.manifest import Chunk, Manifest, Shard, Span, StoredTensor, fingerprint_of
from milepost_core.format.members import Files, Member
from milepost_core.format.root import Layout, Root
from milepost_core.format.summaries import split_tensors
from milepost_core.format.tree import Item, Node
from milepost_core.protocol.errors import DeserializeError

# Gives the manifests of these digests, in order.
ReadParts: TypeAlias = Callable[[Sequence[str]], Iterable[Manifest]]
# A tensor by its place in the table, and a box of it or None for all.
Wanted: TypeAlias = Iterable[tuple[int, Box | None]]


class View:
    """A rank of as many as saved the checkpoint sees its own tree. Any other reader sees the ranks' union.

    `place` is the reader's rank and world size.
    """

    def __init__(self, manifest: Manifest, place: tuple[int, int] | None = None) -> None:
        # It has the tree and the table, but says where a tensor's bytes lie only after `locate`.
        self.outline = manifest
        # What this reader's next save should follow.
        self.baseline = manifest
        # How many ranks saved it, and where the union has one of several values: `variants.replaced`.
        self.ranks, self.differing = len(manifest.ranks), set[tuple[int, ...]]()
        # The names of files of which ranks saved different contents, where this reader saved none.
        self.clashing: set[str] = set()
        self.file_names = {member.name for member in manifest.files.members} if manifest.files else set()
        if place and place[1] == self.ranks:
            self.outline = dataclasses.replace(
                manifest, tree=variants.apply(manifest.tree, manifest.ranks[place[0]])
            )
        else:
            self.differing = {at for patch in manifest.ranks for at in variants.replaced(patch)}

    def locate(self, wanted: Wanted | None = None) -> Manifest:
        """The outline, with the chunks of these boxes; by default, of everything."""
        return self.outline


class JointView(View):
    """With `files`, it may leave out the files whose names fail that test.

    With `every_rank`, the outline has each rank's patch, as the manifest of a lone writer would.
    """

    def __init__(
        self,
        root: Root,
        read: ReadParts,
        place: tuple[int, int] | None = None,
        files: Callable[[str], bool] | None = None,
        every_rank: bool = False,
    ) -> None:
        self._root, self._read, self.ranks, self.differing = root, read, root.ranks, set()
        self.clashing, self.file_names = set(), {name for names in root.files or () for name in names}
        self._tensors: list[StoredTensor] = []
        self._chunks: dict[Chunk, int] = {}
        self._places: dict[Hashable, int] = {}
        # The split tensors: the layout of each, and which of them a name means within a group.
        self._layouts: dict[int, Layout] = {}
        self._names: dict[tuple[str, Layout], int] = {}
        own = [place[0]] if place and place[1] == root.ranks else []
        if root.files is None:
            numbers = own or (range(root.ranks) if every_rank else root.witnesses)
        else:
            holders = (number for number, names in enumerate(root.files) if any(map(files or bool, names)))
            numbers = list(dict.fromkeys([*own, *holders])) or [0]
        parts = iter(read([root.parts[number] for number in numbers]))
        self._first, self.baseline = numbers[0], next(parts)
        parts = itertools.chain([self.baseline], parts)
        self.outline = self._unite(parts, every_rank) if root.files is None else self._unite_files(parts)
        self.clashing -= {name for number in own for name in root.files[number]} if root.files else set()

    def locate(self, wanted: Wanted | None = None) -> Manifest:
        sought: dict[int, set[Box]] = defaultdict(set)
        for index, box in ((index, None) for index in self._layouts) if wanted is None else wanted:
            if index in self._layouts:
                sought[index].add(box or Box.whole(self._layouts[index].shape))
        found: dict[int, dict[Box, StoredTensor]] = {index: {} for index in sought}
        self._take_shards(self.baseline, sought, found)
        lacking = {
            (self._layouts[index], box)
            for index, boxes in sought.items()
            for box in boxes
            if not _is_covered(box, found[index])
        }
        numbers = {number for each in lacking for number in self._root.holders(*each)} - {self._first}
        for part in self._read([self._root.parts[number] for number in sorted(numbers)]):
            self._take_shards(part, sought, found)
        tensors = list(self._tensors)
        for index, shards in found.items():
            if lacking and not all(_is_covered(box, shards) for box in sought[index]):
                raise DeserializeError("the checkpoint's parts do not make up one of its tensors")
            tensors[index] = _joined(tensors[index], shards)
        return dataclasses.replace(self.outline, tensors=tensors, chunks=list(self._chunks))

    def _unite(self, parts: Iterator[Manifest], every_rank: bool) -> Manifest:
        trees = [union := self._renumbered(next(parts))]
        for own in map(self._renumbered, parts):
            union = variants.unite([union, own])
            self.differing.update(variants.replaced(variants.difference(union, own)))
            trees += [own] * every_rank
        patches = [variants.difference(union, own) for own in trees] if every_rank else []
        chunks, generation = list(self._chunks), self.baseline.generation
        return Manifest(union, self._tensors, chunks, generation, ranks=patches if any(patches) else [])

    def _renumbered(self, part: Manifest) -> Item:
        """The part's tree over the common table, where equal values of one name share a place."""
        places, tied = [], dict[int, int]()
        for name, _, node in tree.named_nodes(part.tree):
            stored = part.tensors[index := node.detail["index"]]
            layout = Layout(of.shape, of.group) if (of := (part.split or {}).get(index)) else None
            value = (
                (layout.shape, self._root.contents.get(layout))
                if layout
                else (stored.shape, stored.fingerprint)
            )
            if (key := (name, stored.dtype, value)) not in self._places:
                if index not in tied:
                    tied[index] = len(self._tensors)
                    self._tensors.append(
                        dataclasses.replace(stored, shape=layout.shape, shards=())
                        if layout
                        else self._adopted(stored, part)
                    )
                self._places[key] = tied[index]
                if layout:
                    self._layouts[tied[index]], self._names[name, layout] = layout, tied[index]
            places.append(self._places[key])
        following = iter(places)
        return tree.renumbered(part.tree, lambda _: next(following))

    def _unite_files(self, parts: Iterator[Manifest]) -> Manifest:
        """Of two files with one name, the earlier part's counts."""
        found: dict[str, Member] = {}
        trees: dict[str, Item] = {}
        prints: dict[str, object] = {}
        for part in parts:
            if part.files is None or not isinstance(part.tree, Node):
                raise DeserializeError("one of the checkpoint's parts is not made of files")
            first = len(self._tensors)
            self._tensors += [self._adopted(stored, part) for stored in part.tensors]
            of_files = dict(tree.children(part.tree))
            for member in part.files.members:
                contents = [(part.tensors[at].fingerprint, *run) for at, *run in member.pieces]
                if prints.setdefault(member.name, contents) != contents:
                    self.clashing.add(member.name)
                if member.name not in found:
                    pieces = [piece._replace(tensor=piece.tensor + first) for piece in member.pieces]
                    found[member.name] = dataclasses.replace(member, pieces=pieces)
                    if member.format:
                        trees[member.name] = tree.renumbered(of_files.get(member.name), first.__add__)
        members.check_names(list(found))
        listed, trees, wholes = dcp.assemble([found[name] for name in sorted(found)], trees, self._tensors)
        for shape, boxes in wholes:
            shards = {box: self._tensors[index] for box, index in boxes.items()}
            whole = dataclasses.replace(next(iter(shards.values())), shape=shape)
            self._tensors.append(_joined(whole, {box: each for box, each in shards.items() if box.size}))
        union, files = members.combined(trees), Files(True, listed)
        return Manifest(union, self._tensors, list(self._chunks), self.baseline.generation, files)

    def _take_shards(
        self, part: Manifest, sought: Mapping[int, set[Box]], found: dict[int, dict[Box, StoredTensor]]
    ) -> None:
        for tensor in split_tensors(part.tree, part.tensors, part.split or {}):
            if (index := self._names.get((tensor.name, tensor.layout), -1)) not in sought:
                continue
            for at, box in tensor.boxes.items():
                if box in sought[index] or any(box.overlap(each).size for each in sought[index]):
                    shard = found[index].setdefault(box, self._adopted(part.tensors[at], part))
                    if (shard.dtype, shard.fingerprint) != (
                        self._tensors[index].dtype,
                        part.tensors[at].fingerprint,
                    ):
                        raise DeserializeError(f"the checkpoint's parts disagree about {tensor.name!r}")

    def _adopted(self, stored: StoredTensor, part: Manifest) -> StoredTensor:
        """The same tensor over the common list of chunks."""

        def moved(span: Span) -> Span:
            return Span(self._chunks.setdefault(part.chunks[span.chunk], len(self._chunks)), *span[1:])

        shards = tuple(
            Shard(each.offset, each.shape, tuple(map(moved, each.spans))) for each in stored.shards
        )
        return dataclasses.replace(stored, shards=shards)


def _is_covered(box: Box, shards: Iterable[Box]) -> bool:
    inside = [each for each in map(box.overlap, shards) if each.size]
    return covers(box.shape, [Box(tuple(map(operator.sub, at, box.offset)), shape) for at, shape in inside])


def _joined(tensor: StoredTensor, shards: Mapping[Box, StoredTensor]) -> StoredTensor:
    in_order = sorted(shards.items(), key=lambda each: each[0])
    prints = [stored.fingerprint for _, stored in in_order]
    return dataclasses.replace(
        tensor,
        shards=tuple(
            Shard(tuple(map(operator.add, box.offset, inner.offset)), inner.shape, inner.spans)
            for box, stored in in_order
            for inner in stored.shards
        ),
        fingerprint=prints[0] if len(prints) == 1 else fingerprint_of(prints),
        has_nan=any(stored.has_nan for stored in shards.values()),
    )
