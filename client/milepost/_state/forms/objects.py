"""Objects that are no more than their attributes: configs of any library, and simple classes of one's own."""

import sys
from collections import OrderedDict
from collections.abc import Mapping, MutableSequence
from typing import Any

from milepost._state.forms.form import Form, Parts
from milepost._state.instances import assign, attributes, is_rebuildable

# A class with one of these says that its instances are data: pydantic's, attrs', and many a config.
_DECLARES_DATA = {"model_dump", "__fields__", "__attrs_attrs__", "to_dict", "as_dict"}
# Any other special method makes an object a proxy, a resource or an iterator, or is there to help pickle.
_PASSIVE = {
    *("__init__", "__init_subclass__", "__class_getitem__", "__subclasshook__", "__setattr__", "__delattr__"),
    *(
        "__repr__",
        "__str__",
        "__format__",
        "__eq__",
        "__ne__",
        "__hash__",
        "__len__",
        "__bool__",
        "__contains__",
    ),
    *("__annotate__", "__annotate_func__", "__copy__", "__deepcopy__", "__call__"),
}
# pydantic keeps the fields that a model does not declare here, apart from the others.
_EXTRA = "__pydantic_extra__"


class Object(Form):
    """Its children are its attributes; or, if it wraps a dict or a list, the entries of that."""

    name = "object"
    is_structure = True

    def fits(self, cls: type) -> bool:
        if cls is object or not is_rebuildable(cls, object):
            return False
        return is_mapping(cls) or issubclass(cls, MutableSequence) or declares_data(cls) or _is_passive(cls)

    def take_apart(self, value: Any) -> Parts:
        found = attributes(value)
        return _split(found, _holder(value, found))

    def put_together(self, cls: Any, parts: Parts) -> Any:
        return self.refill(object.__new__(cls), parts)

    def misfit(self, template: Any, static: Any) -> str | None:
        if static["holder"] is None or static["holder"] in attributes(template):
            return None
        return f"another kind of object in the checkpoint than a {type(template).__name__}"

    def is_frozen(self, cls: type) -> bool:
        return _members(cls).get("__hash__") is not None

    def children_like(self, template: Any, static: Any, own: Any) -> Any:
        return _split(attributes(template), static["holder"]).children

    def refill(self, template: Any, parts: Parts) -> Any:
        holder = parts.static["holder"]
        assign(
            template, parts.static["attributes"] | ({holder: parts.children} if holder else parts.children)
        )
        return template

    def stand_in(self, parts: Parts) -> Any:
        extra = parts.static["attributes"].get(_EXTRA)
        return parts.children | extra if extra else parts.children


def declares_data(cls: type) -> bool:
    return not _DECLARES_DATA.isdisjoint(_members(cls))


def is_mapping(cls: type) -> bool:
    return issubclass(cls, Mapping) or {"keys", "__getitem__"} <= _members(cls).keys()


def _is_passive(cls: type) -> bool:
    return not any(
        name.startswith("__") and name.endswith("__") and name not in _PASSIVE and callable(member)
        for name, member in _members(cls).items()
    )


def _members(cls: type) -> dict[str, Any]:
    return {name: member for each in reversed(cls.__mro__[:-1]) for name, member in vars(each).items()}


def _split(found: dict[str, Any], holder: str | None) -> Parts:
    if holder:
        return Parts(_without_references(found.pop(holder)), {"holder": holder, "attributes": found})
    hidden = {name: found.pop(name) for name in list(found) if str(name).startswith("__")}
    return Parts(found, {"holder": None, "attributes": hidden})


def _holder(value: Any, found: dict[str, Any]) -> str | None:
    """The attribute in which a wrapper keeps its entries. The others must be fit for static data."""
    if any(hasattr(type(each), "shape") for each in found.values()):
        return None
    if is_mapping(type(value)):
        keys = set(value.keys())
        names = [n for n, each in found.items() if type(each) in (dict, OrderedDict) and each.keys() == keys]
    elif isinstance(value, MutableSequence):
        names = [name for name, each in found.items() if type(each) is list and len(each) == len(value)]
    else:
        return None
    return names[0] if len(names) == 1 else None


def _without_references(entries: Any) -> Any:
    """A lazy field of ml_collections is code, so the value that it has now is stored in its place."""
    lazy = getattr(sys.modules.get("ml_collections"), "FieldReference", ())
    if type(entries) is list or not any(isinstance(each, lazy) for each in entries.values()):
        return entries
    return {key: each.get() if isinstance(each, lazy) else each for key, each in entries.items()}
