"""Whether a framework that a checkpoint names is there to load it."""

import importlib


def can_import(name: str) -> bool:
    try:
        importlib.import_module(name)
    except ImportError:
        return False
    return True
