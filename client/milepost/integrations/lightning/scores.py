"""Which of the Trainer's metrics describe the checkpoint that is being saved."""

from collections.abc import Mapping
from typing import Any

from milepost.integrations._arguments import numbers


class Scores:
    """Lightning keeps a metric's last value for good, though the model that earned it has moved on."""

    def __init__(self) -> None:
        self._live: Mapping[str, Any] = {}
        self._earlier: Mapping[str, Any] = {}
        self.step: int | None = None

    def begin_batch(self, live: Mapping[str, Any]) -> None:
        """`live` is the Trainer's own dict. Asking for it during a save might wait for the other ranks."""
        self._live, self._earlier, self.step = live, dict(live), None

    def of(self, checkpoint: Mapping[str, Any], path: str) -> dict[str, Any]:
        """The value by which a ModelCheckpoint ranks this path, and what was logged since the batch began."""
        found = {
            state["monitor"]: state["best_k_models"][path]
            for state in checkpoint.get("callbacks", {}).values()
            if isinstance(state, dict) and state.get("monitor") and path in state.get("best_k_models", ())
        }
        if self.step is not None and self.step == checkpoint.get("global_step"):
            found |= {name: each for name, each in self._live.items() if each is not self._earlier.get(name)}
        return numbers(found)
