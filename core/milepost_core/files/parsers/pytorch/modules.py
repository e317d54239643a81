"""A pickled module's parameters, buffers and submodules, from which its `state_dict()` follows."""

import re
from typing import Any, NamedTuple

from milepost_core.files.parsers.archive import Archive
from milepost_core.files.parsers.limits import Allowance
from milepost_core.files.parsers.pytorch.pickles import Call, attributes_of, entries_of, members_of

# These keep their weights in packed objects, which only their own code can name.
_PACKING = ("torch.ao.nn.", "torch.nn.quantized.", "torch.nn.intrinsic.quantized.")
_SCRIPTED = "__torch__"
_DECLARATION = re.compile(
    r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\]$)?", re.MULTILINE
)


class Module(NamedTuple):
    tensors: dict[str, Any]
    children: dict[str, Any]


def pickled_module(call: Call, work: Allowance) -> Module | None:
    """Any class counts that has the attributes of `torch.nn.Module`."""
    state = attributes_of(call, work)
    if not {"_parameters", "_buffers", "_modules"} <= state.keys():
        return None
    if call.name.startswith(_PACKING) and not state.keys().isdisjoint(("_packed_params", "param")):
        return None
    parameters, buffers, children = (
        entries_of(state[name], work) for name in ("_parameters", "_buffers", "_modules")
    )
    for name in members_of(state.get("_non_persistent_buffers_set"), work):
        if type(name) is str:
            buffers.pop(name, None)
    return Module(parameters | buffers, children)


class ScriptClasses:
    """TorchScript pickles all attributes alike. Only the heads of its classes tell which are parameters."""

    def __init__(self, archive: Archive, folder: str, text: Allowance) -> None:
        self._archive, self._folder, self._text = archive, folder, text
        self._files: dict[str, dict[str, list[str]]] = {}

    def module(self, call: Call, work: Allowance) -> Module | None:
        path, _, cls = call.name.partition(":")
        if not path.startswith(_SCRIPTED) or (names := self._declared(path).get(cls)) is None:
            return None
        work.spend(len(names))
        state = attributes_of(call, work)
        # Otherwise it has a __getstate__ of its own.
        is_plain = isinstance(call.state, Call) and call.state.name == "builtins:dict"
        if not is_plain or not state.keys() >= set(names):
            return None
        children = {
            name: value
            for name, value in state.items()
            if isinstance(value, Call) and value.name.startswith(_SCRIPTED)
        }
        return Module({name: state[name] for name in names}, children)

    def _declared(self, path: str) -> dict[str, list[str]]:
        name = f"{self._folder}code/{path.replace('.', '/')}.py"
        if name in self._archive.members and name not in self._files:
            source = self._archive.open(name)
            self._text.spend(source.size)
            heads = _DECLARATION.findall(source.head(source.size).decode(errors="replace"))
            self._files[name] = {cls: "".join(lists).split('"')[1::2] for cls, *lists in heads}
        return self._files.get(name, {})
