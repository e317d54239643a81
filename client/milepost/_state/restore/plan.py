"""From an item tree and its tensors' bytes to live objects."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from milepost._state.classes import ClassFinder
from milepost._state.deferred import resolve
from milepost._state.restore.mismatches import Mismatches
from milepost._state.restore.targets import Targets
from milepost._state.restore.walker import Walker
from milepost_core.engine.tensors import Write
from milepost_core.format.boxes import Box
from milepost_core.format.dtypes import TensorInfo
from milepost_core.format.selection import select
from milepost_core.format.tree import Item


class Restore:
    """One load. Making it checks everything and changes nothing; then feed `sinks` and call `finish`."""

    # A writer for each tensor that is needed, by its place in the table. Any thread may call them.
    sinks: dict[int, Write]
    # Likewise for each shard of a sharded template.
    shard_sinks: dict[tuple[int, Box], Write]

    def __init__(
        self,
        tree: Item,
        tensors: Sequence[TensorInfo],
        *,
        into: Any = None,
        keys: str | Iterable[str] | None = None,
        device: Any = None,
        strict: bool = True,
        convert_records: bool = True,
        resuming: bool = False,
    ) -> None:
        classes, mismatches = ClassFinder(), Mismatches(strict, resuming)
        self._targets = Targets(tensors, strict)
        walker = Walker(self._targets, classes, mismatches, device, convert_records, resuming)
        self._result = walker.plan(tree if keys is None else select(tree, keys), into)
        self._last = walker.last
        mismatches.report()
        if classes.missing:
            warnings.warn(
                f"no matching class is loaded for {', '.join(classes.missing)}, so plain values stand in. "
                "Import the classes before loading, or pass a template as into=",
                stacklevel=3,
            )
        self.is_thread_bound, self.cuda_device = self._targets.is_thread_bound(), self._targets.cuda_device()
        sinks = self._targets.sinks().items()
        self.sinks = {index: write for (index, box), write in sinks if box is None}
        self.shard_sinks = {(index, box): write for (index, box), write in sinks if box is not None}

    def finish(self) -> Any:
        """The rebuilt tree. It is the template itself whenever that could be restored wholly in place."""
        self._targets.finish()
        result = resolve(self._result)
        for load in self._last:
            resolve(load)
        return result
