"""Reading and setting an object's attributes without running any code of its class."""

from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

_HEAP_TYPE = 1 << 9


def is_rebuildable(cls: type, base: type) -> bool:
    """Whether a `base` value and attributes are all there is to an instance.

    A class written in C may hide state, and a finaliser would run on whatever a checkpoint put there.
    """
    return issubclass(cls, base) and all(
        each.__flags__ & _HEAP_TYPE
        and not isinstance(vars(each).get("__new__"), BuiltinFunctionType)
        and "__del__" not in vars(each)
        for each in cls.__mro__
        if each not in base.__mro__
    )


def own_dict(value: object) -> dict[str, Any] | None:
    try:
        found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found


def attributes(value: object) -> dict[str, Any]:
    found = {}
    for name, slot in _slots(type(value)).items():
        try:
            found[name] = slot.__get__(value)
        except AttributeError:
            continue
    found.update(own_dict(value) or {})
    found.pop("__orig_class__", None)  # typing's note on an instance of a generic class
    return found


def assign(value: object, new: dict[str, Any]) -> None:
    slots, namespace = _slots(type(value)), own_dict(value)
    for name, each in new.items():
        if name in slots:
            slots[name].__set__(value, each)
        elif namespace is not None:
            namespace[name] = each
        else:
            raise AttributeError(f"a {type(value).__name__} has no place for {name!r}")


def can_hold(cls: type, names: list[str]) -> bool:
    return cls.__dictoffset__ != 0 or _slots(cls).keys() >= set(names)


def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for each in reversed(cls.__mro__)
        if "__slots__" in vars(each)
        for name, member in vars(each).items()
        if isinstance(member, MemberDescriptorType)
    }
