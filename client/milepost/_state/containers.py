"""The values that hold others: taking one apart, and making one without running its class's code."""

import dataclasses
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from types import SimpleNamespace
from typing import Any, NamedTuple

from milepost._state.instances import assign, attributes, own_dict
from milepost._state.nodes import Refusal

# Each kind's built-in type. A subclass comes before its base.
BASES: dict[str, type] = {
    "ordered_dict": OrderedDict,
    "counter": Counter,
    "defaultdict": defaultdict,
    "dict": dict,
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": deque,
    "range": range,
    "slice": slice,
    "namespace": Namespace,
    "simple_namespace": SimpleNamespace,
    "namedtuple": tuple,
    "dataclass": object,
}
DICTS = frozenset({"ordered_dict", "counter", "defaultdict", "dict"})
SETS = frozenset({"set", "frozenset"})
# The kinds whose entries are attributes.
OBJECTS = frozenset({"namespace", "simple_namespace", "dataclass"})
MAPPINGS = DICTS | OBJECTS | {"namedtuple"}

_EXACT = {base: kind for kind, base in BASES.items() if kind not in ("namedtuple", "dataclass")}
_FACTORIES = {
    each.__name__: each
    for each in (
        bool,
        int,
        float,
        complex,
        str,
        bytes,
        list,
        tuple,
        set,
        frozenset,
        dict,
        OrderedDict,
        Counter,
    )
}


class Parts(NamedTuple):
    detail: dict[str, Any]
    keys: list[Any] | None
    values: list[Any]


def kind_of(value: object) -> str | None:
    cls = type(value)
    if cls in _EXACT:
        return _EXACT[cls]
    if isinstance(value, tuple) and len(tuple_fields(cls) or ()) == tuple.__len__(value):
        return "tuple" if tuple_fields(cls) is None else "namedtuple"
    for base, kind in _EXACT.items():
        if issubclass(cls, base):
            return kind
    return "dataclass" if dataclass_fields(cls) is not None else None


def tuple_fields(cls: type) -> list[str] | None:
    fields = getattr(cls, "_fields", None)
    return list(fields) if type(fields) is tuple and all(type(name) is str for name in fields) else None


def dataclass_fields(cls: type) -> list[str] | None:
    if not any("__dataclass_fields__" in vars(each) for each in cls.__mro__):
        return None
    return [field.name for field in dataclasses.fields(cls)]


def take_apart(kind: str, value: Any) -> Parts:
    """Goes by the built-in type, since a subclass's own methods may show something else than it holds."""
    detail: dict[str, Any] = {}
    if kind in OBJECTS:
        found = attributes(value)
        if kind == "dataclass":
            detail["fields"] = dataclass_fields(type(value))
        return Parts(detail, list(found), list(found.values()))
    if kind in DICTS:
        if kind == "defaultdict":
            detail["factory"] = _factory_name(value.default_factory)
        items = list(OrderedDict.items(value) if kind == "ordered_dict" else dict.items(value))
        return Parts(detail, [key for key, _ in items], [each for _, each in items])
    if kind in ("range", "slice"):
        return Parts(detail, None, [value.start, value.stop, value.step])
    if kind == "deque":
        detail["maxlen"] = value.maxlen
    base: Any = BASES[kind]
    return Parts(
        detail, tuple_fields(type(value)) if kind == "namedtuple" else None, list(base.__iter__(value))
    )


def put_together(kind: str, cls: Any, parts: Parts) -> Any:
    base: Any = BASES[kind]
    detail, keys, values = parts
    if kind in ("range", "slice"):
        start, stop, step = values
        return base(start, stop, step)
    if base in (tuple, frozenset):
        return base.__new__(cls, values)
    value = base.__new__(cls)
    if kind in OBJECTS:
        assign(value, dict(zip(keys or (), values, strict=True)))
    elif kind in DICTS:
        if kind == "defaultdict":
            base.__init__(value, None if detail["factory"] is None else _FACTORIES[detail["factory"]])
        for key, each in zip(keys or (), values, strict=True):
            base.__setitem__(value, key, each)
    elif kind == "deque":
        base.__init__(value, values, detail["maxlen"])
    else:
        base.__init__(value, values)
    return value


def mirrored(value: dict[Any, Any]) -> bool | list[str]:
    """The entries that a dict also has as attributes, or True if it is its own `__dict__`."""
    if own_dict(value) is value:
        return True
    held = entries(value)
    return [name for name, each in attributes(value).items() if name in held and held[name] is each]


def mirror(value: dict[Any, Any], names: bool | list[str]) -> None:
    if isinstance(names, list):
        assign(value, {name: dict.__getitem__(value, name) for name in names})
    else:
        object.__setattr__(value, "__dict__", value)


def entries(value: object) -> dict[Any, Any]:
    """What a container holds, by key or position; nothing for any other value."""
    kind = kind_of(value)
    if kind is None:
        return {}
    if isinstance(value, dict):
        return dict(dict.items(value))
    _, keys, values = take_apart(kind, value)
    return dict(enumerate(values) if keys is None else zip(keys, values, strict=True))


def _factory_name(factory: Any) -> str | None:
    if factory is None:
        return None
    if factory not in _FACTORIES.values():
        raise Refusal(
            "a defaultdict's factory is code unless it is a built-in type such as list or int",
            "Store dict(value), or make the object that holds it a Record",
        )
    return str(factory.__name__)
