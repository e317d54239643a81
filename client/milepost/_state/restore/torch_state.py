"""What is particular about the state of torch's modules and optimizers."""

import re
from collections import OrderedDict
from typing import Any

from milepost._state import casts
from milepost._state.backends.torch import tensors as torch_tensors
from milepost._state.restore.mismatches import Mismatches
from milepost._state.restore.targets import Stored, Targets
from milepost_core.format import dtypes
from milepost_core.format.selection import Omitted
from milepost_core.format.tree import TENSOR, Item, Node, Path, children

# The names that torch.optim gives to state which, taken together, spans its parameter's shape. State under
# any other name may be factored, projected or flattened, so its shapes tell nothing.
_SPANNING = {
    *("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg"),
    *("grad_avg", "acc_delta", "sum", "ax", "eta", "mu", "mu_product", "prev", "step_size"),
    *("row_var", "col_var", "variance"),
}


def is_module(value: object) -> bool:
    torch = torch_tensors.imported()
    return torch is not None and isinstance(value, torch.nn.Module)


def is_module_state(value: object) -> bool:
    return isinstance(value, OrderedDict) and hasattr(value, "_metadata")


def is_optimizer_state(value: object) -> bool:
    return isinstance(value, dict) and "state" in value and "param_groups" in value


def is_extra_state(key: Any) -> bool:
    return isinstance(key, str) and key.rpartition(".")[2] == "_extra_state"


def check_cast(stored: Stored, tensor: Any, mismatches: Mismatches) -> None:
    """For a stored tensor that torch itself will cast to the dtype of `tensor`."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    if not casts.is_lossless(stored.dtype, dtype):
        problem = f"{stored.dtype} in the checkpoint, {dtype} in the template, which would lose information"
        mismatches.if_strict(stored.path, problem)


def check_optimizer(
    optimizer: Any, item: Item, path: Path, targets: Targets, mismatches: Mismatches
) -> dict[int, Any] | None:
    """The parameter of each state tensor, by the id of its node; None if the state is another optimizer's."""
    top = _entries(item)
    groups = [
        list(_entries(_entries(group).get("params")).values())
        for group in _entries(top.get("param_groups")).values()
    ]
    is_stock = type(optimizer).load_state_dict is torch_tensors.imported().optim.Optimizer.load_state_dict
    if "state" not in top or "param_groups" not in top:
        if is_stock:
            mismatches.unusable(path, "not the state of an optimizer")
        return None if is_stock else {}
    saved, given = (
        [len(group) for group in groups],
        [len(group["params"]) for group in optimizer.param_groups],
    )
    if saved != given:
        mismatches.unusable(path, f"groups of {saved} parameters in the checkpoint, {given} in the template")
        return None
    # A new release of torch may add a setting, and a scheduler adds some; another optimizer swaps several.
    settings = _entries(next(iter(_entries(top["param_groups"]).values()), None)).keys()
    lacking, foreign = optimizer.defaults.keys() - settings, settings - optimizer.param_groups[0].keys()
    if len(lacking) > 1 and any(
        not re.search("_lr$|_momentum$|^param_names$", str(name)) for name in foreign
    ):
        mismatches.unusable(
            path, f"the state of another kind of optimizer, without {', '.join(sorted(lacking))}"
        )
        return None
    states = _entries(top["state"])
    numbers = (number for group in groups for number in group)
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    owners, fits = {}, True
    for number, parameter in zip(numbers, parameters, strict=True):
        state = {} if isinstance(number, Node) else _entries(states.get(number))
        found = []
        for name, node in state.items():
            if isinstance(node, Node) and node.kind == TENSOR:
                stored = targets.stored(node, (*path, "state", number, name))
                if stored.shape and name != "step":
                    found.append(stored.shape)
                    owners[id(node)] = parameter
                    if is_stock and parameter.is_floating_point() and dtypes.is_float(stored.dtype):
                        check_cast(stored, parameter, mismatches)
        if (
            not found
            or not state.keys() <= _SPANNING
            or torch_tensors.imported().nn.parameter.is_lazy(parameter)
        ):
            continue
        if not _span(found, shape := tuple(parameter.shape)):
            mismatches.unusable(
                (*path, "state", number), f"state of shape {found[0]} for a parameter of {shape}"
            )
            fits = False
    return owners if fits else None


def _span(found: list[tuple[int, ...]], shape: tuple[int, ...]) -> bool:
    if any(len(each) != len(shape) for each in found):
        return False
    return all(size in sizes and set(sizes) <= {1, size} for size, *sizes in zip(shape, *found, strict=True))


def _entries(item: Item) -> dict[Any, Item]:
    """A node's items under its primitive keys, whether or not they were selected."""
    if isinstance(item, Omitted):
        item = item.detail
    if not isinstance(item, Node):
        return {}
    return {key: value for key, value in children(item) if not isinstance(key, Node)}
