"""Supplies what a file's format does not record, from the device and the template that a load is given."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from milepost._state import containers
from milepost._state.backends.torch import tensors as torch_tensors
from milepost._state.record import has_state_dict
from milepost._state.restore.contents import current_state, walk
from milepost._state.restore.torch_state import is_module
from milepost_core.format.members import DISTCP, Files
from milepost_core.format.tree import TENSOR, Item, Node, Path, children

_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}", re.ASCII)


def fitted(tree: Item, files: Files, device: Any, template: Any) -> Item:
    if template is not None and any(member.format == DISTCP for member in files.members):
        tree = _with_own_keys(tree, template, ())
    return _as_torch(tree) if _asks_for_torch(device, template) else tree


def _asks_for_torch(device: Any, template: Any) -> bool:
    torch = torch_tensors.imported()
    if isinstance(device, str | int):
        return device != "numpy"
    if torch is None:
        return False
    states = (walk(current_state(each, (), each)) for each in walk(template) if has_state_dict(type(each)))
    held = itertools.chain(walk(template), itertools.chain.from_iterable(states))
    return isinstance(device, torch.device) or any(
        isinstance(each, torch.nn.Module | torch.Tensor) for each in held
    )


def _as_torch(item: Item) -> Item:
    if not isinstance(item, Node):
        return item
    if item.kind == TENSOR and item.detail.get("any_framework"):
        return item._replace(detail=item.detail | {"framework": "torch"})
    return item._replace(values=item.values and list(map(_as_torch, item.values)))


def _with_own_keys(item: Item, template: Any, path: Path) -> Item:
    """torch.distributed.checkpoint makes text of all keys and leaves out empty dicts, trusting a template."""
    if not isinstance(item, Node) or item.kind not in ("dict", "list"):
        return item
    # An optimizer's groups have told already whether its state goes by numbers or by names.
    if "param_groups" in (item.keys or ()) or is_module(template):
        return item
    current = current_state(template, path, template)
    if item.keys is None:
        if not isinstance(current, list):
            return item
        inner = dict(enumerate(current))
        return item._replace(
            values=[
                _with_own_keys(value, inner.get(at), (*path, at))
                for at, value in enumerate(item.values or ())
            ]
        )
    if not isinstance(current, Mapping) or not all(isinstance(key, str | int) for key in item.keys):
        return item
    own = {str(key): key for key in current if type(key) in (bool, int, float, str, type(None))}
    is_numbered = set(map(type, current)) == {int}
    entries: dict[Any, Item] = {}
    for stored, value in children(item):
        key = stored
        if isinstance(stored, str):
            key = int(stored) if is_numbered and _INTEGER.fullmatch(stored) else own.get(stored, stored)
        entries[key] = _with_own_keys(value, current.get(key), (*path, key))
    for key in own.values():
        if key not in entries and (empty := _left_out(current[key], (*path, key))):
            entries[key] = empty
    kind = "counter" if containers.kind_of(current) == "counter" else "dict"
    return Node(kind, item.detail, list(entries.values()), list(entries))


def _left_out(template: Any, path: Path) -> Node | None:
    """The item for a value that is nothing but empty dicts, of which no trace is saved."""
    current = current_state(template, path, template)
    if isinstance(current, Mapping) and all(type(key) in (int, str) for key in current):
        node, inside = Node("dict", None, [], list(current)), list(current.values())
    elif isinstance(current, list) and current:
        node, inside = Node("list", None, []), current
    else:
        return None
    values: list[Item] = [_left_out(each, path) for each in inside]
    return node._replace(values=values) if all(values) else None
