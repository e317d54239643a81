"""NumPy's arrays that are more than their bytes."""

import math
from typing import Any

import numpy as np

from milepost._state.forms.form import Form, Parts


class ArrayForm(Form):
    """Its static data is a dict, which has the array's `shape`."""

    def misfit(self, template: Any, static: Any) -> str | None:
        if static["shape"] != template.shape:
            return f"shape {static['shape']} in the checkpoint, {template.shape} in the template"
        return None

    def refill(self, template: Any, parts: Parts) -> Any:
        value = self.put_together(type(template), parts)
        if not template.flags.writeable or template.dtype != value.dtype:
            return value
        template[...] = value
        return template


class OfObjects(ArrayForm):
    """An array of Python objects, or of text of any length, is the list of its elements in C order."""

    name = "object_array"

    def fits(self, cls: type) -> bool:
        return cls is np.ndarray

    def take_apart(self, value: Any) -> Parts | None:
        is_text = value.dtype.kind == "T" and not hasattr(value.dtype, "na_object")
        if value.dtype.kind != "O" and not is_text:
            return None
        return Parts(list(value.flat), {"shape": value.shape, "text": is_text})

    def put_together(self, cls: Any, parts: Parts) -> Any:
        elements, static = parts
        if math.prod(static["shape"]) != len(elements):
            raise ValueError("the shape does not fit the elements")
        array = np.fromiter(elements, object, len(elements)).reshape(static["shape"])
        return array.astype("T") if static["text"] else array


class Masked(ArrayForm):
    name = "masked_array"

    def fits(self, cls: type) -> bool:
        return cls.__name__ == "MaskedArray" and cls is np.ma.MaskedArray  # NumPy imports `ma` when asked

    def take_apart(self, value: Any) -> Parts:
        static = {"shape": value.shape, "fill_value": value.fill_value, "hard_mask": value.hardmask}
        return Parts({"data": value.data, "mask": value.mask}, static)

    def put_together(self, cls: Any, parts: Parts) -> Any:
        children, static = parts
        return np.ma.MaskedArray(
            children["data"], children["mask"], fill_value=static["fill_value"], hard_mask=static["hard_mask"]
        )

    def refill(self, template: Any, parts: Parts) -> Any:
        # Assigning a masked array leaves the elements under its mask as they were.
        if template.flags.writeable and template.dtype == parts.children["data"].dtype:
            template.soften_mask().data[...] = parts.children["data"]
            template.fill_value = parts.static["fill_value"]
        return super().refill(template, parts)
