"""The protocol by which a class chooses its own stored form."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar, overload, runtime_checkable

from milepost._state import classes
from milepost._state.instances import assign, attributes, can_hold, is_rebuildable
from milepost._state.precision import PrecisionSettings
from milepost.errors import DeserializeError, InvalidRequest

T = TypeVar("T")


@runtime_checkable
class Record(Protocol):
    """An object that turns into an item (anything that a record can hold) and back."""

    def into_item(self, settings: PrecisionSettings) -> Any:
        """The item to store. Its tensors are cast to `settings` afterwards, like any others."""

    @classmethod
    def from_item(cls, item: Any, device: Any) -> Self:
        """A new object from a loaded item, whose tensors are already on `device`."""


@overload
def record(cls: type[T], /, *, name: str | None = None) -> type[T]: ...
@overload
def record(*, name: str | None = None) -> Callable[[type[T]], type[T]]: ...
def record(cls: Any = None, /, *, name: str | None = None) -> Any:
    """Register a Record class, deriving both methods if it is a dataclass without them.

    Checkpoints know the class as `module:qualname`, or as `name`, which survives moving it.
    """
    if cls is None:
        return lambda cls: record(cls, name=name)
    if not isinstance(cls, type):
        raise InvalidRequest(f"@record goes on a class, not on {cls!r}; give a name as @record(name=...)")
    derive = not is_record(cls)
    if derive and (hasattr(cls, "into_item") or hasattr(cls, "from_item")):
        raise InvalidRequest(f"{cls.__name__} must define both into_item and from_item, or neither")
    if derive and not (dataclasses.is_dataclass(cls) and is_rebuildable(cls, object)):
        raise InvalidRequest(
            f"@record derives into_item and from_item only for a plain dataclass, which {cls.__name__} "
            "is not: put it above @dataclass, or define both methods"
        )
    classes.register(cls, name)
    if derive:
        target: Any = cls
        target.into_item, target.from_item = _into_item, classmethod(_from_item)
    return cls


def is_record(cls: type) -> bool:
    return _defines(cls, "into_item") and _defines(cls, "from_item")


def is_derived(cls: Any) -> bool:
    """Whether a class is a Record only through the decorator, so that its item is just its fields."""
    return (
        is_record(cls)
        and cls.into_item is _into_item
        and getattr(cls.from_item, "__func__", None) is _from_item
    )


def has_state_dict(cls: type) -> bool:
    return _defines(cls, "state_dict")


def loads_state_dict(cls: type) -> bool:
    return _defines(cls, "load_state_dict")


def fits_fields(cls: Any, names: list[Any]) -> bool:
    """Whether attributes of these names make a whole instance of a derived Record."""
    needed = {field.name for field in dataclasses.fields(cls) if field.init}
    return all(type(name) is str for name in names) and needed <= set(names) and can_hold(cls, names)


def _defines(cls: type, method: str) -> bool:
    # Not getattr(): a metaclass or a __getattr__ may answer to any name.
    for each in cls.__mro__:
        if method in (members := vars(each)):
            return isinstance(members[method], classmethod) or callable(members[method])
    return False


def _into_item(self: object, settings: PrecisionSettings) -> dict[str, Any]:
    return attributes(self)


def _from_item(cls: type[T], item: Any, device: Any) -> T:
    if not isinstance(item, dict) or not fits_fields(cls, list(item)):
        raise DeserializeError(f"the item does not hold the fields of {cls.__name__}")
    value = object.__new__(cls)
    assign(value, item)
    return value
