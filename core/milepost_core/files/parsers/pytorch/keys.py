"""Whether items can load as the keys of one dict, or the members of one set."""

from collections.abc import Hashable

import numpy as np

from milepost_core.format.tree import Item, Node


def are_distinct_keys(items: list[Item]) -> bool:
    try:
        return len(set(map(_identity, items))) == len(items)
    except TypeError:
        return False


def _identity(item: "Item | complex") -> Hashable:
    """Equal if the loaded values may be. Numbers become text, whose hashes a file cannot make collide."""
    match item:
        case str() | None:
            return item
        case bytes():
            return ("bytes", item)
        case complex() if item.imag:
            return ("number", repr(item + 0))
        case complex():
            return _identity(item.real)
        case float() if not item.is_integer():
            return ("number", repr(item))
        case int() | float():
            return ("number", hex(int(item)))
        case Node("int", digits):
            return ("number", digits)
        case Node("complex", parts):
            return _identity(complex(*parts))
        case Node("numpy_scalar", detail):
            return _identity(np.frombuffer(detail["data"], detail["dtype"]).item())
        case Node("str", text):
            return ("text", text)
        case Node("torch_dtype" | "torch_device", name):
            return str(name)
        case Node("tuple", _, list(values)) | Node("torch_size", values):
            return ("tuple", *map(_identity, values))
        case Node("frozenset", _, list(values)):
            return frozenset(map(_identity, values))
    raise TypeError("not hashable once loaded")
