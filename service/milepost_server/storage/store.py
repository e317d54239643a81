"""What the service needs of a store. Every method raises `ServiceUnavailable` if it could not look."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from milepost_core.engine import workers
from milepost_core.protocol.uploads import ChecksumKind
from milepost_server.disk import Disk

_T = TypeVar("_T")
_R = TypeVar("_R")


class Store(Protocol):
    # The checksum that this store is known to verify on a signed PUT.
    checksum: ChecksumKind
    # The local disk that it is on, if any.
    disk: Disk | None
    # Whether deleting has been seen to leave an old version behind, and so to free nothing.
    keeps_versions: bool

    def check(self, key: str) -> None:
        """Raise unless clients could write to it. `key` is one that should be there."""

    def sign_put(self, key: str, size: int, checksum: str, ttl_secs: int) -> tuple[str, dict[str, str]]:
        """A URL, and the headers to send, that accept only a body of this size and checksum."""

    def sign_get(self, key: str, ttl_secs: int) -> str: ...

    def sizes(self, keys: Sequence[str]) -> list[int | None]:
        """Each object's size, or None if it is not there."""

    def get(self, key: str, length: int | None = None) -> bytes | None:
        """The object, or its first bytes; None if it is not there."""

    def listing(self, prefix: str, limit: int | None = None) -> Iterator[tuple[str, int]]:
        """The keys in a folder, and their sizes. With a limit, the first in order of key."""

    def put(self, key: str, data: bytes) -> None: ...

    def delete(self, keys: Sequence[str]) -> list[str]:
        """Delete up to 1,000 objects. Returns the keys that are now gone, including any that never were."""

    def tidy(self) -> None:
        """Remove what a crash has left of unfinished writes."""


def in_parallel(call: Callable[[_T], _R], items: Sequence[_T], threads: int = 16) -> list[_R]:
    """For calls that mostly wait for a store."""
    results: list[Any] = [None] * len(items)

    def do(index: int) -> None:
        results[index] = call(items[index])

    workers.run(range(len(items)), lambda: do, threads)
    return results
