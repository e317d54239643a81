"""Modules among the hyperparameters, such as a loss. A constructor needs the module, and not its state."""

from typing import Any

from torch import nn

from milepost import PrecisionSettings, record
from milepost._integration import is_rebuildable

# How the text begins that stands for a value that cannot return.
LOST = "<not stored: "
# Of what `nn.Module.__init__` sets, these are stored. The rest is hooks, which vary with torch's version.
_STATE = {"training", "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"}
_MACHINERY = vars(nn.Module()).keys() - _STATE


def attributes_of(module: nn.Module) -> dict[str, Any] | None:
    """None unless they and its class are all there is to it."""
    found = {name: value for name, value in vars(module).items() if name not in _MACHINERY}
    has_hooks = any(vars(module).get(name) for name in _MACHINERY)
    return found if _fits(type(module), found) and not has_hooks else None


@record(name="milepost.lightning:Module")
class StoredModule:
    """It loads as the module. As with a dataclass, the class must be imported, and none of its code runs."""

    def __init__(self, cls: type, attributes: dict[str, Any]) -> None:
        self._item = {"class": cls, "attributes": attributes}

    def into_item(self, settings: PrecisionSettings) -> dict[str, Any]:
        return self._item

    @classmethod
    def from_item(cls, item: dict[str, Any], device: Any) -> Any:
        kind, attributes = item["class"], item["attributes"]
        if not isinstance(kind, type) or not _fits(kind, attributes):  # no error, since a resume needs none
            return f"{LOST}a {kind}, whose class is not imported or does not fit>"
        module: nn.Module = object.__new__(kind)
        vars(module).update(vars(nn.Module()) | attributes)
        return module


def _fits(cls: type, attributes: dict[str, Any]) -> bool:
    """A checkpoint may add no hook, and replace no method."""
    is_data = not any(
        name in _MACHINERY or name == "_compiled_call_impl" or callable(getattr(cls, name, None))
        for name in attributes
    )
    return issubclass(cls, nn.Module) and is_rebuildable(cls, object) and is_data
