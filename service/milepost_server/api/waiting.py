"""Long polling: lets a request wait for a change in the database, with no thread and no connection."""

import asyncio
import contextlib
import contextvars
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import anyio.to_thread

from milepost_core.protocol.errors import ServiceUnavailable
from milepost_server.db.database import Database, Topic

_T = TypeVar("_T")
# Gives the present mark of each of these keys, in one query. A mark changes whenever its subject does.
Probe: TypeAlias = Callable[[Sequence[Any]], Mapping[Any, Hashable]]

_PROBE_SECS = 0.1
# Hundreds of requests may wake at once, and must leave threads and connections for the others.
_THREADS = 8


@dataclass(eq=False)
class _Waiter:
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    mark: Hashable = None


class Waiting:
    """A change in this process wakes waiters at once. One probe for all finds those of other processes.

    PostgreSQL's LISTEN would not do: SQLite lacks it, and it does not pass through a pooler.
    """

    def __init__(self, database: Database, probes: Mapping[str, Probe]) -> None:
        """`probes` has one for each kind of topic."""
        self._probes = probes
        self._waiters: dict[Topic, set[_Waiter]] = {}
        self._threads = anyio.CapacityLimiter(_THREADS)
        self._prober: asyncio.Task[None] | None = None
        self._is_stopping = False
        database.on_change = self._notify

    async def wait(self, topic: Topic, secs: float, look: Callable[[], tuple[_T, Hashable]]) -> _T:
        """Call `look` now and after each change, and return its last answer.

        `look` gives an answer, with None if that is final, and otherwise with the topic's mark as it saw it.
        """
        deadline, waiter = asyncio.get_running_loop().time() + secs, _Waiter()
        self._waiters.setdefault(topic, set()).add(waiter)
        if self._prober is None or self._prober.done():
            self._prober = asyncio.create_task(self._keep_probing(), context=contextvars.Context())
        try:
            while True:
                waiter.woken.clear()
                answer, waiter.mark = await anyio.to_thread.run_sync(look, limiter=self._threads)
                if waiter.mark is not None and not self._is_stopping:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout_at(deadline):
                            await waiter.woken.wait()
                if waiter.mark is None or self._is_stopping or asyncio.get_running_loop().time() >= deadline:
                    return answer
                waiter.mark = None
        finally:
            self._waiters[topic].remove(waiter)
            if not self._waiters[topic]:
                del self._waiters[topic]

    def stop(self) -> None:
        """Answer every request that waits, now and from now on. A signal's handler may call it."""
        self._is_stopping = True
        for topic in list(self._waiters):
            self._notify(topic)

    def _notify(self, topic: Topic) -> None:
        """From any thread."""
        if self._prober and topic in self._waiters:
            self._prober.get_loop().call_soon_threadsafe(self._wake, topic)

    def _wake(self, topic: Topic) -> None:
        for waiter in self._waiters.get(topic, ()):
            waiter.woken.set()

    async def _keep_probing(self) -> None:
        while self._waiters:
            await asyncio.sleep(_PROBE_SECS)
            keys = defaultdict(list)
            for kind, key in self._waiters:
                keys[kind].append(key)
            for kind, asked in keys.items():
                marks: Mapping[Any, Hashable] = {}
                # Without marks, every waiter looks for itself, and so learns of the failure.
                with contextlib.suppress(ServiceUnavailable):
                    marks = await anyio.to_thread.run_sync(self._probes[kind], asked)
                for key in asked:
                    for waiter in self._waiters.get((kind, key), ()):
                        if waiter.mark not in (None, marks.get(key)):
                            waiter.woken.set()
