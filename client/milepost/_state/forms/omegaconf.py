"""OmegaConf's configs. Their nodes point back at their parents, so only the library can build one."""

import re
import sys
from typing import Any

from milepost._state.forms.form import Form, Parts

_FLAGS = ["readonly", "struct"]


class Config(Form):
    name = "omegaconf"
    is_structure = True

    def fits(self, cls: type) -> bool:
        library = sys.modules.get("omegaconf")
        return library is not None and cls in (library.DictConfig, library.ListConfig)

    def take_apart(self, value: Any) -> Parts:
        """Interpolations stay as they are, except in a part of a config, where they may point outside it."""
        is_root = value._get_parent() is None
        children = (
            sys.modules["omegaconf"].OmegaConf.to_container(value)
            if is_root
            else resolved(value, escape=True)
        )
        return Parts(children, [value._get_flag(name) for name in _FLAGS])

    def put_together(self, cls: Any, parts: Parts) -> Any:
        config = sys.modules["omegaconf"].OmegaConf.create(parts.children, flags={"allow_objects": True})
        config._set_flag(_FLAGS, parts.static)
        return config

    def children_like(self, template: Any, static: Any, own: Any) -> Any:
        """An option may have been None, or an interpolation, where it is a section now. So all is taken."""
        return type(own)()

    def refill(self, template: Any, parts: Parts) -> Any:
        library = sys.modules["omegaconf"]
        with library.flag_override(template, _FLAGS, False):
            if isinstance(parts.children, list):
                template[:] = parts.children
            for key, value in parts.children.items() if isinstance(parts.children, dict) else ():
                own = template._get_node(key)
                if (
                    isinstance(value, dict)
                    and library.OmegaConf.is_dict(own)
                    and isinstance(own._value(), dict)
                ):
                    self.refill(own, Parts(value))
                else:
                    template[key] = value
        return template


def resolved(config: Any, escape: bool = False) -> Any:
    """A config as plain containers. A value that is missing, or cannot be worked out, stays as its text."""
    library = sys.modules["omegaconf"]

    def value_at(key: Any, text: Any) -> Any:
        try:
            value = config[key]
        except library.errors.OmegaConfBaseException:
            return text
        if escape and isinstance(value, str):  # or it would be an interpolation when it is loaded
            return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
        return resolved(value, escape) if library.OmegaConf.is_config(value) else value

    texts = library.OmegaConf.to_container(config)
    if isinstance(texts, dict):
        return {key: value_at(key, text) for key, text in texts.items()}
    return [value_at(key, text) for key, text in enumerate(texts)]
