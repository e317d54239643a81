"""torch's tensors that are more than their elements, taken apart as `torch.save` does it."""

from typing import Any

from milepost._state import casts
from milepost._state.backends.torch.tensors import imported
from milepost._state.forms.form import Form, Parts
from milepost._state.instances import assign, attributes
from milepost._state.nodes import Refusal
from milepost_core.format.tree import SPARSE_PARTS

# The child that holds the elements of a subclass which has some. No attribute can have this name.
_ELEMENTS = "data"


class TensorForm(Form):
    """Its static data is a dict, which has the tensor's `shape` and `dtype`."""

    def fits(self, cls: type) -> bool:
        return (torch := imported()) is not None and cls in (torch.Tensor, torch.nn.Parameter)

    def misfit(self, template: Any, static: Any) -> str | None:
        return misfit(template, static)

    def refill(self, template: Any, parts: Parts) -> Any:
        with imported().no_grad():
            return template.copy_(self.put_together(type(template), parts))


class Sparse(TensorForm):
    name = "sparse_tensor"

    def take_apart(self, value: Any) -> Parts | None:
        tensor, layout = value.detach(), _layout(value)
        if layout == "sparse_coo":
            # `coalesce` would add up duplicates, in an order that changes the rounding of what follows.
            children = {"indices": tensor._indices(), "values": tensor._values()}
            return Parts(children, _static(value, layout=layout, coalesced=tensor.is_coalesced()))
        if layout in SPARSE_PARTS:
            children = {name: getattr(tensor, name)() for name in SPARSE_PARTS[layout]}
            return Parts(children, _static(value, layout=layout))
        return None

    def put_together(self, cls: Any, parts: Parts) -> Any:
        torch, (children, static) = imported(), parts
        # With an index out of bounds, torch would later write outside the tensor's memory.
        checked = {"size": static["shape"], "check_invariants": True, "device": children["values"].device}
        if static["layout"] == "sparse_coo":
            given = children["indices"], children["values"]
            tensor = torch.sparse_coo_tensor(*given, is_coalesced=static["coalesced"], **checked)
        else:
            pieces = [children[name] for name in SPARSE_PARTS[static["layout"]]]
            tensor = torch.sparse_compressed_tensor(*pieces, layout=vars(torch)[static["layout"]], **checked)
        return _presented(cls, tensor, static)

    def misfit(self, template: Any, static: Any) -> str | None:
        if static["layout"] != _layout(template):
            return f"{static['layout']} in the checkpoint, {_layout(template)} in the template"
        return super().misfit(template, static)

    def refill(self, template: Any, parts: Parts) -> Any:
        value = self.put_together(type(template), parts)
        with imported().no_grad():
            return (template if template.is_sparse else template.resize_as_sparse_(value)).copy_(value)


class Quantized(TensorForm):
    name = "quantized_tensor"

    def take_apart(self, value: Any) -> Parts | None:
        if not value.is_quantized:
            return None
        torch = imported()
        if value.dtype not in (torch.qint8, torch.quint8, torch.qint32):
            raise Refusal(f"torch cannot rebuild a {value.dtype} tensor from its parts", "Store dequantize()")
        children = {"int_repr": value.int_repr()}
        if value.qscheme() == torch.per_tensor_affine:
            return Parts(children, _static(value, scale=value.q_scale(), zero_point=value.q_zero_point()))
        children |= {"scales": value.q_per_channel_scales(), "zero_points": value.q_per_channel_zero_points()}
        return Parts(children, _static(value, axis=value.q_per_channel_axis()))

    def put_together(self, cls: Any, parts: Parts) -> Any:
        torch, (children, static) = imported(), parts
        if "axis" in static:
            given = children["int_repr"], children["scales"], children["zero_points"], static["axis"]
            return _presented(cls, torch._make_per_channel_quantized_tensor(*given), static)
        tensor = torch._make_per_tensor_quantized_tensor(
            children["int_repr"], static["scale"], static["zero_point"]
        )
        return _presented(cls, tensor, static)


class Nested(TensorForm):
    name = "nested_tensor"

    def fits(self, cls: type) -> bool:
        return (torch := imported()) is not None and issubclass(cls, torch.Tensor)

    def take_apart(self, value: Any) -> Parts | None:
        if not value.is_nested:
            return None
        return Parts(list(value.detach().unbind()), _static(value, jagged=_layout(value) == "jagged"))

    def put_together(self, cls: Any, parts: Parts) -> Any:
        torch = imported()
        layout = torch.jagged if parts.static["jagged"] else torch.strided
        return torch.nested.nested_tensor(
            parts.children, layout=layout, requires_grad=parts.static["requires_grad"]
        )

    def refill(self, template: Any, parts: Parts) -> Any:
        return self.put_together(type(template), parts)


class Subclass(TensorForm):
    """Its attributes, and its elements unless it is a wrapper, which has only the tensors in those."""

    name = "tensor_subclass"

    def fits(self, cls: type) -> bool:
        torch = imported()
        return (
            torch is not None
            and issubclass(cls, torch.Tensor)
            and not super().fits(cls)
            and not issubclass(cls, torch.nn.parameter.UninitializedTensorMixin)
            and not cls.__module__.startswith("torch.distributed.")
            and not any("__del__" in vars(each) for each in cls.__mro__)
        )

    def take_apart(self, value: Any) -> Parts | None:
        torch, children = imported(), attributes(value)
        with torch._C.DisableTorchFunctionSubclass():
            if _is_wrapper(value):
                return Parts(children, _static(value, strides=value.stride()))
            return Parts({_ELEMENTS: value.as_subclass(torch.Tensor).detach(), **children}, _static(value))

    def put_together(self, cls: Any, parts: Parts) -> Any:
        torch, children, static = imported(), dict(parts.children), parts.static
        if "strides" in static:
            inner = [each for each in children.values() if isinstance(each, torch.Tensor)]
            tensor = torch.Tensor._make_wrapper_subclass(
                cls,
                static["shape"],
                strides=static["strides"],
                dtype=static["dtype"],
                device=inner[0].device if inner else "cpu",
                requires_grad=static["requires_grad"],
            )
        else:
            tensor = torch.Tensor._make_subclass(cls, children.pop(_ELEMENTS), static["requires_grad"])
        assign(tensor, children)
        return tensor

    def misfit(self, template: Any, static: Any) -> str | None:
        if ("strides" in static) != _is_wrapper(template):
            return f"another kind of tensor in the checkpoint, a {type(template).__name__} in the template"
        return super().misfit(template, static)

    def refill(self, template: Any, parts: Parts) -> Any:
        torch, children = imported(), dict(parts.children)
        if "strides" not in parts.static:
            with torch.no_grad(), torch._C.DisableTorchFunctionSubclass():
                template.copy_(children.pop(_ELEMENTS))
        assign(template, children)
        return template


def misfit(template: Any, static: dict[str, Any]) -> str | None:
    """Why a tensor with this static data cannot be copied into the template without loss."""
    own = _static(template)
    if static["shape"] != own["shape"]:
        return f"shape {static['shape']} in the checkpoint, {own['shape']} in the template"
    stored, wanted = (str(each["dtype"]).removeprefix("torch.") for each in (static, own))
    if stored != wanted and not (casts.is_number(stored) and casts.is_lossless(stored, wanted)):
        return f"{stored} in the checkpoint, {wanted} in the template"
    return None


def _is_wrapper(tensor: Any) -> bool:
    return (
        type(tensor).__torch_dispatch__ is not imported().Tensor.__torch_dispatch__ and not tensor.data_ptr()
    )


def _layout(tensor: Any) -> str:
    return str(tensor.layout).removeprefix("torch.")


def _static(tensor: Any, **more: Any) -> dict[str, Any]:
    shape = (tensor.size(0),) if tensor.is_nested else tuple(tensor.shape)
    return {"shape": shape, "dtype": tensor.dtype, "requires_grad": tensor.requires_grad, **more}


def _presented(cls: type, tensor: Any, static: dict[str, Any]) -> Any:
    if cls is imported().nn.Parameter:
        return cls(tensor, static["requires_grad"])
    return tensor.requires_grad_(static["requires_grad"])
