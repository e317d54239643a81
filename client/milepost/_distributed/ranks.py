"""The processes of a job, and the few things that they do together, always on the thread that trains."""

import contextlib
import importlib
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from milepost.errors import RecorderError
from milepost_core.format.chunk import Bytes
from milepost_core.protocol.uploads import GIVEN_UP

_T = TypeVar("_T")
RANK_LOST = "rank_lost"


class World:
    """A lone process. In a subclass, every rank must make the same calls in the same order."""

    rank, size = 0, 1

    @property
    def place(self) -> tuple[int, int]:
        return self.rank, self.size

    def add(self, numbers: Sequence[int]) -> list[int]:
        """Each number's sum over the ranks, which must fit in 63 bits."""
        return list(numbers)

    def gather(self, value: _T) -> list[_T]:
        return [value]

    def broadcast(self, data: Bytes, source: int) -> None:
        """Fill an array with the source's, which has the same size."""

    def in_step(self, work: Callable[[], _T]) -> _T:
        """This rank's own result, once all ranks have theirs. If one raises, they all do."""
        if self.size == 1:
            return work()
        try:
            result = work()
        except Exception as error:
            self.add([1])
            # All must go the same way from here, so a rank's own error will do only if it is of that kind.
            first = self._first_failure(error)
            if getattr(error, "code", RecorderError.code) == first.code:
                raise
            raise first from error
        if self.add([0])[0]:
            raise self._first_failure(None)
        return result

    def together(self, work: Callable[[], _T]) -> list[_T]:
        """Every rank's result, in order of rank."""
        return self.gather(self.in_step(work))

    def first(self, work: Callable[[], _T]) -> _T:
        """Rank 0 does the work, and all get its result."""
        return self.together(lambda: [work()] if self.rank == 0 else [])[0][0]

    def _first_failure(self, own: Exception | None) -> RecorderError:
        told = None
        if isinstance(own, RecorderError):
            told = type(own)(f"on rank {self.rank}: {own}", own.code)
        elif own:
            told = RecorderError(f"on rank {self.rank}: {own!r}")
        # A cause comes before its consequences.
        return min(filter(None, self.gather(told)), key=lambda error: error.code in (GIVEN_UP, RANK_LOST))

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise RecorderError(
                f"rank {self.rank} has lost touch with the others: {cause}", RANK_LOST
            ) from error


class TorchWorld(World):
    """The default process group."""

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self._distributed = self._torch.distributed
        self.rank, self.size = self._distributed.get_rank(), self._distributed.get_world_size()

    def add(self, numbers: Sequence[int]) -> list[int]:
        sums = self._torch.tensor(list(numbers), dtype=self._torch.int64, device=self._device())
        with self._talking():
            self._distributed.all_reduce(sums)
            return list(sums.tolist())

    def gather(self, value: _T) -> list[_T]:
        values = [value] * self.size
        with self._talking():
            self._distributed.all_gather_object(values, value)
        return values

    def broadcast(self, data: Bytes, source: int) -> None:
        moved = (host := self._torch.from_numpy(data)).to(self._device())
        with self._talking():
            self._distributed.broadcast(moved, source)
            host.copy_(moved)

    def _device(self) -> str:
        """The configuration reads like "cpu:gloo,cuda:nccl"."""
        devices: list[str] = [
            each.partition(":")[0] for each in self._distributed.get_backend_config().split(",")
        ]
        return "cpu" if "cpu" in devices else devices[0]


class JaxWorld(World):
    """Everything travels as 32-bit words, since JAX may narrow anything wider."""

    def __init__(self) -> None:
        self._hosts = importlib.import_module("jax.experimental.multihost_utils")
        self.rank, self.size = sys.modules["jax"].process_index(), sys.modules["jax"].process_count()

    def add(self, numbers: Sequence[int]) -> list[int]:
        return list(self._stacked(np.array(numbers, np.int64).view(np.uint32)).view(np.int64).sum(0).tolist())

    def gather(self, value: _T) -> list[_T]:
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        longest = int(self._stacked(np.array([len(data)], np.uint32)).max())
        return [pickle.loads(row.tobytes()) for row in self._stacked(_words(data, longest))]

    def broadcast(self, data: Bytes, source: int) -> None:
        with self._talking():
            words = self._hosts.broadcast_one_to_all(_words(data, len(data)), self.rank == source)
        data[:] = np.asarray(words).view(np.uint8)[: len(data)]

    def _stacked(self, words: Any) -> Any:
        with self._talking():
            return np.ascontiguousarray(self._hosts.process_allgather(words))


def _words(data: Bytes, length: int) -> Any:
    """Padded to a power of two, since JAX compiles anew for every size."""
    return np.pad(data, (0, max(1 << (length - 1).bit_length(), 4) - len(data))).view(np.uint32)


def in_group() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.distributed.is_available() and torch.distributed.is_initialized()


def world() -> World:
    """This process's torch job, or else itself alone."""
    return TorchWorld() if in_group() and sys.modules["torch"].distributed.get_world_size() > 1 else World()


def rank() -> int:
    return world().rank
