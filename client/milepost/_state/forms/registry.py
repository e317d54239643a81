"""The forms. Supporting another kind of value takes one class, listed below."""

from typing import NamedTuple

from milepost._state.forms import arrays, generators, objects, omegaconf, tensors
from milepost._state.forms.form import Form, Parts
from milepost_core.format.tree import Item, Node

# The first that takes a value is its form.
FORMS: dict[str, Form] = {
    form.name: form
    for form in (
        tensors.Nested(),
        tensors.Subclass(),
        tensors.Sparse(),
        tensors.Quantized(),
        arrays.OfObjects(),
        arrays.Masked(),
        generators.Generator(),
        omegaconf.Config(),
        objects.Object(),
    )
}


class Opened(NamedTuple):
    form: Form
    parts: Parts


def open_value(value: object) -> Opened | None:
    for form in FORMS.values():
        if form.fits(type(value)) and (parts := form.take_apart(value)) is not None:
            return Opened(form, parts)
    return None


def open_array(value: object) -> Opened | None:
    """For an array that cannot be stored as its bytes. Its attributes alone would not do either."""
    opened = open_value(value)
    return None if opened is None or opened.form.is_structure else opened


def form_of(item: Item) -> Form | None:
    name = item.detail.get("form") if isinstance(item, Node) and type(item.detail) is dict else None
    return FORMS.get(name) if type(name) is str else None


def bare(item: Item) -> Item:
    """The container of a form's children, and any other item as it is."""
    if not isinstance(item, Node) or form_of(item) is None:
        return item
    kept = {name: each for name, each in item.detail.items() if name not in ("class", "form", "static")}
    return item._replace(detail=kept or None)
