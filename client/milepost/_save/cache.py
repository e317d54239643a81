"""Raw chunks on the local disk, as the bases of later differences. Losing any of it loses nothing."""

import contextlib
import errno
import logging
import os
from dataclasses import dataclass

from milepost._queue.disk import Disk, NoRoom
from milepost_core.engine.buffers import Buffer
from milepost_core.engine.reader import ChunkCache
from milepost_core.format.chunk import MAX_CHUNK_BYTES, Bytes, digest_of

# The cache is a convenience, and must never be what fills a disk.
_KEEP_FREE_BYTES = 2 << 30
_log = logging.getLogger("milepost")


@dataclass(frozen=True)
class Cache(ChunkCache):
    disk: Disk
    # A command that reads once has no use for bases.
    filling: bool = True

    def read_only(self) -> "Cache":
        return Cache(self.disk, filling=False)

    def is_empty(self) -> bool:
        with contextlib.suppress(OSError), os.scandir(self.disk.chunks) as files:
            return not any(files)
        return True

    def has(self, digest: str) -> bool:
        return os.path.exists(self.disk.chunks / digest)

    def get(self, digest: str, buffer: Buffer) -> Bytes | None:
        path = self.disk.chunks / digest
        with contextlib.suppress(OSError), path.open("rb") as file:
            raw = buffer.take(min(os.fstat(file.fileno()).st_size, MAX_CHUNK_BYTES))
            if file.readinto(raw.data) == len(raw) and digest_of(raw) == digest:
                os.utime(path)
                return raw
            path.unlink()
        return None

    def wants(self, digest: str) -> bool:
        try:
            os.utime(self.disk.chunks / digest)
        except OSError:
            return self.filling and self.disk.limit > 0
        return False

    def add(self, digest: str, raw: Bytes) -> None:
        try:
            if len(raw) <= self.disk.limit:
                with self.disk.creating(self.disk.chunks / digest, len(raw), _KEEP_FREE_BYTES) as file:
                    file.write(raw.data)
        except OSError as error:
            _log.debug("milepost: a chunk was not cached: %s", error)
            # A purge of the folder, or a spool that needs the room, soon passes.
            if error.errno not in (None, errno.ENOENT) or (
                isinstance(error, NoRoom) and not any(self.disk.spools.glob("*/*.save"))
            ):
                self.disk.warn_once(
                    f"the cache in {self.disk.root} takes no more ({error}), so saves will store fewer "
                    "differences. Make room, or set MILEPOST_CACHE_DIR"
                )
