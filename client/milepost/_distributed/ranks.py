"""The other processes of a torch.distributed job, if this is one."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from milepost.errors import RecorderError

_T = TypeVar("_T")
_R = TypeVar("_R")


def place() -> tuple[int, int] | None:
    """This process's rank and the world size, if it is part of a process group."""
    torch = sys.modules.get("torch")
    if torch is None or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def rank() -> int:
    return (place() or (0, 1))[0]


class Channel:
    """A way between the ranks for a background thread, while training uses its own. All must make it."""

    def __init__(self) -> None:
        self.rank, self.size = place() or (0, 1)
        self._world = _world()
        self.group = sys.modules["torch"].distributed.new_group(backend="gloo") if self.size > 1 else None

    def is_open(self) -> bool:
        return self._world is _world()


def together(work: Callable[[], _T]) -> list[_T]:
    """Every rank's result, in order of rank. All ranks must call this; if one raises, they all do."""
    return decide(work, lambda results: [list(results)] * len(results))


def in_step(work: Callable[[], _T]) -> _T:
    """This rank's own result, once all ranks have theirs. If one raises, they all do."""
    mine: list[_T] = []
    together(lambda: mine.append(work()))
    return mine[0]


def decide(
    work: Callable[[], _T], conclude: Callable[[Sequence[_T]], Sequence[_R]], channel: Channel | None = None
) -> _R:
    """Every rank works; rank 0 turns the results into an answer for each. If any raises, they all do."""
    me, size = (channel.rank, channel.size) if channel else place() or (0, 1)
    if size == 1:
        return conclude([work()])[0]
    distributed, group = sys.modules["torch"].distributed, channel and channel.group
    raised: list[Exception] = []

    def attempt(call: Callable[[], Any]) -> Any:
        try:
            return call()
        except Exception as error:
            raised.append(error)
            if isinstance(error, RecorderError):
                return type(error)(f"on rank {me}: {error}", error.code)
            return RecorderError(f"on rank {me}: {error!r}")

    result = attempt(work)
    results: Any = [None] * size if me == 0 else None
    answers, answer = None, list[Any]([None])
    try:
        distributed.gather_object(result, results, 0, group)
        if me == 0:
            failure = next((each for each in results if isinstance(each, RecorderError)), None)
            answers = failure or attempt(lambda: list(conclude(results)))
            answers = [answers] * size if isinstance(answers, RecorderError) else answers
        distributed.scatter_object_list(answer, answers, 0, group)
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise RecorderError(f"rank {me} has lost touch with the others: {cause}", "rank_lost") from error
    if isinstance(answer[0], RecorderError):
        # All must go the same way from here, so a rank's own error will do only if it is of the same kind.
        if raised and getattr(raised[0], "code", RecorderError.code) == answer[0].code:
            raise raised[0]
        raise answer[0]
    mine: _R = answer[0]
    return mine


def _world() -> Any:
    return sys.modules["torch"].distributed.group.WORLD if place() else None
