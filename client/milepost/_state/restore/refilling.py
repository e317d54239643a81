"""Putting loaded values into a template's containers."""

import copy
from typing import Any

from milepost._state import containers
from milepost._state.instances import assign, attributes


def update(kind: str, template: Any, current: dict[Any, Any], loaded: dict[Any, Any], borrowed: bool) -> Any:
    """The template with these entries: itself if it can change or need not, else a new one of its class."""
    changed = {key: value for key, value in loaded.items() if key not in current or value is not current[key]}
    if not changed:
        return template
    if isinstance(template, tuple):
        rebuilt = tuple.__new__(type(template), (current | changed).values())
        assign(rebuilt, attributes(template))
        return rebuilt
    if kind in containers.OBJECTS:
        if borrowed or (kind == "dataclass" and template.__dataclass_params__.frozen):
            base: Any = containers.BASES[kind]
            template, changed = base.__new__(type(template)), current | changed
        assign(template, changed)
    else:
        template = copy.copy(template) if borrowed else template
        for key, value in changed.items():
            template[key] = value
    return template


def refill(template: Any, value: Any) -> Any:
    """Put loaded contents into the template's own container, since the program may hold on to that."""
    if isinstance(template, dict) and isinstance(value, dict):
        template.clear()
        for key, each in value.items():
            template[key] = each
    elif type(template) is type(value) and hasattr(template, "clear"):
        if getattr(template, "maxlen", None) != getattr(value, "maxlen", None):
            return value
        template.clear()
        (template.update if isinstance(template, set) else template.extend)(value)
    else:
        return value
    assign(
        template, {name: each for name, each in attributes(value).items() if hasattr(template, "__dict__")}
    )
    return template
