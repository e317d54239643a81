"""A checkpoint names a saved object's class by its module. Our classes keep the names that 0.1.0 stored."""

import milepost
from milepost import results
from milepost._state import classes

_MODULES = {
    "milepost.background.outbox": "Pending",
    "milepost.format.diff": "Diff Distance",
    "milepost.protocol.catalog": "FileInfo ProjectStats Retention Run Stats Verdict",
    "milepost.protocol.telemetry": "Analysis Divergence Message Spike StepRecord",
    "milepost.state.precision": (
        "DoublePrecisionSettings FullPrecisionSettings HalfPrecisionSettings PrecisionSettings"
    ),
    "milepost.state.rng": "RngState",
}
for _module, _names in _MODULES.items():
    for _name in _names.split():
        classes.register(getattr(milepost, _name, None) or getattr(results, _name), f"{_module}:{_name}")
