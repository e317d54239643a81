"""Every error that Milepost raises. `RecorderError` draws the tree."""

from milepost_core.protocol import errors as _errors
from milepost_core.protocol.errors import *  # noqa: F403

# The service shares these classes, but tracebacks and stored checkpoints name them by this module.
for _kind in _errors.BY_CODE.values():
    _kind.__module__ = __name__
