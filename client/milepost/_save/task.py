"""A background save as a task in a queue, and its form in the spool."""

import contextlib
import dataclasses
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgpack
import orjson

from milepost._queue import spool
from milepost._queue.spool import Spool
from milepost._queue.task import Task
from milepost.errors import IntegrityError
from milepost_core.engine.buffers import Buffer
from milepost_core.engine.driver import SaveRequest
from milepost_core.engine.tensors import Snapshot, TensorSource
from milepost_core.format import dtypes, tree
from milepost_core.format.chunk import Bytes
from milepost_core.format.manifest import unpack_split
from milepost_core.format.members import Files
from milepost_core.protocol import wire

_PART_BYTES = 4 << 20


class SaveTask(Task):
    """It can move from memory to the spool even while it is being sent."""

    suffix = spool.SAVE

    def __init__(self, folder: Spool, source: tuple[SaveRequest, Snapshot] | Path) -> None:
        self.request = None if isinstance(source, Path) else source[0]
        self.version = 2 if self.request and self.request.part else 1
        self._spooled: _SpooledSave | None = None
        # It guards where the bytes are, and the counts of threads that are reading the spool and the memory.
        self._moving, self._readers = threading.Condition(), {"memory": 0, "spool": 0}
        if isinstance(source, Path):
            super().__init__(folder, f"the save in {source}", source)
            self._staged = None
        else:
            super().__init__(folder, str(source[0]))
            self._staged = source

    def contents(self, on_part: Callable[[], None]) -> tuple[SaveRequest, Snapshot]:
        with self._moving:
            request, snapshot = self._staged or self._from_spool(on_part)
        movable = snapshot.reading_from(
            (functools.partial(self._read, index), tensor.lend and functools.partial(self._lend, index))
            for index, tensor in enumerate(snapshot.tensors)
        )
        return dataclasses.replace(request, inherited=self.inherited), movable

    def dispose(self, delivered: bool) -> None:
        super().dispose(delivered)
        self._leave_memory()
        self.close()

    def close(self) -> None:
        with self._moving:
            self._moving.wait_for(lambda: not self._readers["spool"])
            if self._spooled:
                self._spooled.file.close()
                self._spooled = None

    def _read(self, index: int, offset: int, out: memoryview) -> None:
        with self._holding(index) as tensor:
            tensor.read(offset, out)

    @contextlib.contextmanager
    def _lend(self, index: int) -> Iterator[Bytes | None]:
        with self._holding(index) as tensor, (tensor.lend or contextlib.nullcontext)() as memory:
            yield memory

    @contextlib.contextmanager
    def _holding(self, index: int) -> Iterator[TensorSource]:
        with self._moving:
            place = "memory" if self._staged else "spool"
            tensor = (self._staged or self._from_spool())[1].tensors[index]
            self._readers[place] += 1
        try:
            yield tensor
        finally:
            with self._moving:
                self._readers[place] -= 1
                self._moving.notify_all()

    def _from_spool(self, on_part: Callable[[], None] = lambda: None) -> tuple[SaveRequest, Snapshot]:
        assert self.path is not None
        self._spooled = self._spooled or _SpooledSave(spool.open_body(self.path, on_part)[0])
        return self._spooled.request, self._spooled.snapshot

    def _leave_memory(self) -> None:
        """Once this returns, the next save may overwrite the memory."""
        with self._moving:
            self._staged = None
            self._moving.wait_for(lambda: not self._readers["memory"])

    def _body(self) -> tuple[int, Iterable[bytes | memoryview]]:
        assert self._staged is not None
        request, snapshot = self._staged
        table = [(tensor.dtype, tensor.shape, tensor.frozen, tensor.key) for tensor in snapshot.tensors]
        head = msgpack.packb(
            {
                "order": wire.dumps(request),
                "tree": snapshot.tree,
                "tensors": table,
                "files": snapshot.files and snapshot.files.pack(),
                "split": list(snapshot.split.items()),
            }
        )
        head = len(head).to_bytes(8, "little") + head
        return len(head) + snapshot.nbytes, itertools.chain([head], _tensor_bytes(snapshot))


def _tensor_bytes(snapshot: Snapshot) -> Iterator[memoryview]:
    buffer = Buffer(_PART_BYTES)
    for tensor in snapshot.tensors:
        size, itemsize = tensor.nbytes, dtypes.itemsize(tensor.dtype)
        step = max(_PART_BYTES // itemsize, 1) * itemsize
        for offset in range(0, size, step):
            tensor.read(offset, part := buffer.take(min(step, size - offset)).data)
            yield part


class _SpooledSave:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        head = msgpack.unpackb(file.read(int.from_bytes(file.read(8), "little")))
        self.request = wire.parse(SaveRequest, orjson.loads(head["order"]))
        tensors, start = [], file.tell()
        for dtype, shape, frozen, key in head["tensors"]:
            tensors.append(
                TensorSource(dtype, tuple(shape), functools.partial(self._read, start), frozen, key)
            )
            start += tensors[-1].nbytes
        files = head["files"] and Files.unpack(head["files"], [tensor.nbytes for tensor in tensors])
        self.snapshot = Snapshot(
            tree.parse(head["tree"], len(tensors)),
            tensors,
            files,
            unpack_split(head.get("split", ()), tensors),
        )

    def _read(self, start: int, offset: int, out: memoryview) -> None:
        if os.preadv(self.file.fileno(), [out], start + offset) != len(out):
            raise IntegrityError(f"{self.file.name} has been cut short")
