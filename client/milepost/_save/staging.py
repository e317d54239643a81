"""The one copy of a state that a background save works from."""

import contextlib
import functools
from typing import Any

import numpy as np

from milepost._state.backends.torch.memory import Pinned
from milepost._state.backends.torch.tensors import CudaTensor
from milepost_core.engine import workers
from milepost_core.engine.tensors import Lend, Read, Snapshot
from milepost_core.format import dtypes
from milepost_core.format.chunk import Bytes

_TASK_BYTES = 32 << 20
_ALIGNMENT = 64
# Pinning is slow, so a state that gains a few values should still fit.
_SPARE_BYTES = 1 << 20


class Staging:
    """Memory that is reused from save to save: touching fresh pages would cost more than the copy."""

    def __init__(self) -> None:
        self._memory: Bytes = np.empty(0, np.uint8)
        self._pinned: Pinned | None = None

    def copy(self, live: Snapshot) -> Snapshot:
        """The result is valid until the next call."""
        sizes = [tensor.nbytes for tensor in live.tensors]
        starts = np.cumsum([0, *(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]).tolist()
        on_cuda = [CudaTensor.behind(tensor.read) for tensor in live.tensors]
        memory = self._take(starts[-1], next((each.device for each in on_cuda if each), None))
        tasks: list[list[tuple[Read, int, Bytes]]] = [[]]
        direct: list[tuple[CudaTensor, memoryview]] = []
        staged: list[tuple[Read, Lend]] = []
        task_bytes = 0
        for tensor, cuda, start, size in zip(live.tensors, on_cuda, starts, sizes, strict=False):
            data = memory[start : start + size]
            staged.append((functools.partial(_read, data), functools.partial(contextlib.nullcontext, data)))
            if cuda:
                direct.append((cuda, data.data))
                continue
            itemsize = dtypes.itemsize(tensor.dtype)
            step = max(_TASK_BYTES // itemsize, 1) * itemsize
            for offset in range(0, size, step):
                if task_bytes >= _TASK_BYTES:
                    tasks.append([])
                    task_bytes = 0
                tasks[-1].append((tensor.read, offset, data[offset : offset + step]))
                task_bytes += min(step, size - offset)
        try:
            with CudaTensor.copying(direct):
                workers.run(tasks, lambda: _copy, live.threads)
        except BaseException:
            self._let_go()  # after an interrupt, a worker may still be writing to it
            raise
        return live.reading_from(staged)

    def _take(self, size: int, device: Any) -> Bytes:
        if device is not None and (self._pinned is None or size > len(self._memory)):
            self._let_go()  # the old memory goes first
            self._pinned = Pinned(size + _SPARE_BYTES, device)
            self._memory = self._pinned.memory
        elif size > len(self._memory):
            self._memory, self._pinned = np.empty(size, np.uint8), None
        return self._memory

    def _let_go(self) -> None:
        self._memory, self._pinned = np.empty(0, np.uint8), None


def _copy(task: list[tuple[Read, int, Bytes]]) -> None:
    for read, offset, out in task:
        read(offset, out.data)


def _read(data: Bytes, offset: int, out: memoryview) -> None:
    np.copyto(np.frombuffer(out, np.uint8), data[offset : offset + len(out)])
