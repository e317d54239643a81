"""What the service needs of a store. Every method raises `ServiceUnavailable` if it could not look."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from milepost_core.protocol.uploads import ChecksumKind

_T = TypeVar("_T")
_R = TypeVar("_R")


class Store(Protocol):
    # The checksum that this store is known to verify on a signed PUT.
    checksum: ChecksumKind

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
    if len(items) < 2:
        return list(map(call, items))
    with ThreadPoolExecutor(threads, "store") as pool:
        return [
            result
            for start in range(0, len(items), 1000)
            for result in pool.map(call, items[start : start + 1000])
        ]
