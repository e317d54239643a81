"""A store in a local folder. The service answers its signed URLs itself."""

import contextlib
import heapq
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from zlib_ng import zlib_ng

from milepost_core.files.local import flush
from milepost_core.format import journal
from milepost_core.protocol.errors import ServiceUnavailable
from milepost_core.protocol.uploads import ChecksumKind
from milepost_server.disk import Disk
from milepost_server.storage.own_urls import OwnUrls

_ABANDONED_SECS = 3600


@contextlib.contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ServiceUnavailable(f"the storage folder is not usable: {error}") from error


class FolderStore:
    checksum: ChecksumKind = "crc32"
    keeps_versions = False

    def __init__(self, root: Path, urls: OwnUrls, read_only: bool = False) -> None:
        self._root, self._urls = root, urls
        self._staging, self._own = root / ".tmp", root / "_milepost"
        with _reaching():
            if read_only:
                self._own.stat()
            else:
                self._staging.mkdir(parents=True, exist_ok=True)
                self._own.mkdir(exist_ok=True)
                flush(root.parent)
        self._disk = Disk(self._own)
        self.disk: Disk | None = self._disk

    def check(self, key: str) -> None:
        self.receive(key).close()

    def sign_put(self, key: str, size: int, checksum: str, ttl_secs: int) -> tuple[str, dict[str, str]]:
        return self._urls.sign("blobs", "PUT", key, ttl_secs, size=size, checksum=checksum), {}

    def sign_get(self, key: str, ttl_secs: int) -> str:
        return self._urls.sign("blobs", "GET", key, ttl_secs)

    def path(self, key: str) -> Path:
        return self._root / key

    def sizes(self, keys: Sequence[str]) -> list[int | None]:
        with _reaching():
            return [self._size(key) for key in keys]

    def get(self, key: str, length: int | None = None) -> bytes | None:
        with _reaching():
            try:
                with self.path(key).open("rb") as file:
                    return file.read(length)
            except FileNotFoundError:
                self._own.stat()
                return None

    def listing(self, prefix: str, limit: int | None = None) -> Iterator[tuple[str, int]]:
        with _reaching():
            self._own.stat()
            keys = self._walk(prefix)
            for key in keys if limit is None else heapq.nsmallest(limit, keys):
                if (size := self._size(key)) is not None:
                    yield key, size

    def put(self, key: str, data: bytes) -> None:
        with contextlib.closing(self.receive(key, len(data))) as incoming:
            incoming.write([data])
            incoming.keep()

    def receive(self, key: str, size: int = 0) -> "Incoming":
        # A delete is acknowledged only once the journal has it, so the journal may use the last room.
        if key.startswith(journal.PREFIX):
            self._disk.make_room()
        elif size:
            self._disk.require(size)
        with _reaching():
            return Incoming(self._staging / secrets.token_hex(16), self._root, self.path(key))

    def delete(self, keys: Sequence[str]) -> list[str]:
        with _reaching():
            for key in keys:
                self.path(key).unlink(missing_ok=True)
                if not key.startswith("_"):
                    with contextlib.suppress(OSError):  # another object of the same digest is there
                        self.path(key).parent.rmdir()
        return list(keys)

    def tidy(self) -> None:
        with _reaching():
            for path in self._staging.iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if time.time() - path.stat().st_mtime > _ABANDONED_SECS:
                        path.unlink()

    def _walk(self, prefix: str) -> Iterator[str]:
        with contextlib.suppress(FileNotFoundError), os.scandir(self._root / prefix) as found:
            for each in found:
                if not each.name.startswith("."):
                    yield from self._walk(f"{prefix}{each.name}/") if each.is_dir() else [prefix + each.name]

    def _size(self, key: str) -> int | None:
        try:
            return self.path(key).stat().st_size
        except FileNotFoundError:
            self._own.stat()  # a volume that has gone is not an object that has gone
            return None


class Incoming:
    """An object being written. It appears under its key whole and durable, or not at all."""

    def __init__(self, temporary: Path, root: Path, target: Path) -> None:
        self._temporary, self._root, self._target = temporary, root, target
        self._file = temporary.open("xb")
        self.crc32 = 0

    def write(self, parts: Iterable[bytes]) -> None:
        with _reaching():
            for part in parts:
                self.crc32 = zlib_ng.crc32(part, self.crc32)
                self._file.write(part)

    def keep(self) -> None:
        with _reaching():
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()
            self._target.parent.mkdir(parents=True, exist_ok=True)
            self._temporary.replace(self._target)
            for folder in self._target.relative_to(self._root).parents:
                flush(self._root / folder)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        self._temporary.unlink(missing_ok=True)
