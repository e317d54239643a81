"""Narrowing a tree to the tensors that `keys` names."""

import difflib
import fnmatch
import re
from collections.abc import Iterable

from milepost_core.format.tree import BLOB, TENSOR, Item, Node, children, dotted, named_nodes
from milepost_core.protocol.errors import DeserializeError, InvalidRequest

_MAX_COMPARED = 5000  # difflib is slow, and a suggestion is only a courtesy


class Omitted(Node):
    """Holds the place of a value that was not selected. Its detail is that value."""


def is_partial(item: Item) -> bool:
    return isinstance(item, Omitted) or (isinstance(item, Node) and any(map(is_partial, item.values or ())))


def select(tree: Item, keys: str | Iterable[str]) -> Item:
    patterns = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
    if not patterns or not all(isinstance(each, str) for each in patterns):
        raise InvalidRequest(f"keys must be a glob or a non-empty list of globs, not {keys!r}")
    names = [name for name, _, _ in named_nodes(tree)]
    selection = _Selection(patterns, names)
    pruned = selection.prune(tree, None, whole=False)
    if unused := [each for each in patterns if each not in selection.used]:
        raise DeserializeError("; ".join(_no_match(each, names) for each in unused))
    return pruned


class _Selection:
    def __init__(self, patterns: list[str], names: list[str]) -> None:
        self.used: set[str] = set()
        self._names = iter(names)
        self._exact = set(patterns)
        # `model.*` is all that lies under `model`, settings as well as tensors.
        self._subtrees = {each.removesuffix(".*") for each in patterns if each.endswith(".*")}
        # A pattern that is a tensor's own name is not also a glob, whatever brackets it holds.
        self._globs = {
            each: re.compile(f"{fnmatch.translate(each)}|{fnmatch.translate(each + '.*')}")
            for each in self._exact - set(names)
            if re.search(r"[*?\[]", each)
        }

    def prune(self, item: Item, place: str | None, whole: bool) -> Item:
        """Visits tensors in the order of `named_nodes`. `place` is the item's dotted path."""
        if isinstance(item, Node) and item.kind in (TENSOR, BLOB):
            name = next(self._names)
            globs = [each for each, glob in self._globs.items() if glob.match(name)]
            self.used.update(globs)
            return item if self._is_named(name) or globs or whole else Omitted("omitted", item)
        whole = (place is not None and self._is_named(place)) or whole
        if not isinstance(item, Node) or not item.values:
            return item if whole else Omitted("omitted", item)
        if place in self._subtrees:
            self.used.add(f"{place}.*")
            whole = True
        prefix = "" if place is None else f"{place}."
        values = [self.prune(value, prefix + dotted((key,)), whole) for key, value in children(item)]
        if all(isinstance(value, Omitted) for value in values):
            return Omitted("omitted", item)
        # Some of a sparse tensor, or of a generator, would be of no use.
        form = item.detail.get("form") if isinstance(item.detail, dict) else None
        return item._replace(values=values) if form in (None, "object", "omegaconf") else item

    def _is_named(self, name: str) -> bool:
        """Whether a pattern is this name, or the part of it before one of its dots."""
        named = False
        while name:
            if name in self._exact:
                self.used.add(name)
                named = True
            name = name.rpartition(".")[0]
        return named


def _no_match(pattern: str, names: list[str]) -> str:
    some = names[:_MAX_COMPARED]
    candidates = dict.fromkeys([*(name.partition(".")[0] for name in some), *some])
    if near := difflib.get_close_matches(pattern, candidates, n=3, cutoff=0.5):
        hint = f"did you mean {', '.join(map(repr, near))}?"
    else:
        hint = f"its names begin {', '.join(map(repr, names[:3]))}" if names else "it holds no tensors"
    return f"the key {pattern!r} matches nothing in the checkpoint ({hint})"
