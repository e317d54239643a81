"""The spool: what could not be sent yet, on disk. Each writer has a folder, locked while it lives."""

import contextlib
import errno
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import blake3
import orjson

from milepost._queue.disk import DRAFT_SUFFIX, Disk
from milepost._queue.locks import FileLock
from milepost.errors import IntegrityError, SpoolFull
from milepost_core.files.local import flush
from milepost_core.protocol import wire
from milepost_core.protocol.references import Address

SAVE, LOG, REFUSED = ".save", ".log", ".refused"
# In place of the service's URL, for a run that is open offline.
OFFLINE_URL = "offline"

# A version byte follows. Only a part of a joint save needs 2, which keeps it from older releases.
_MAGIC, _VERSIONS = b"MPSP", (1, 2)
_DIGEST_BYTES = 32
_ORIGIN, _LOCK = "run.json", "lock"
_ABANDONED_SECS = 86400


@dataclass(frozen=True)
class Origin:
    """The run that a folder is for, and when its writer began, by the service's clock. Never the token."""

    url: str
    address: Address
    run_id: str
    contact_at: float = 0.0
    # The writer's machine. On a shared home, its lock may mean nothing on another.
    host: str | None = None


class Spool:
    """One folder. It exists from the first write until it is closed empty.

    Others may remove it meanwhile: a purge of old files, or a process on another machine that has sent it.
    """

    def __init__(self, disk: Disk, origin: Origin, folder: Path | None = None) -> None:
        self.origin, self.root = origin, disk.spools
        self.folder = folder or disk.spools / f"{time.time_ns():020d}-{secrets.token_hex(4)}"
        self._disk = disk
        self._ownership: FileLock | None = None
        self._unsynced: set[Path] = set()
        self._lock = threading.Lock()

    @classmethod
    def every(cls, disk: Disk) -> list["Spool"]:
        """All folders, oldest first, whether or not their writers live."""
        found = []
        for path in sorted(disk.spools.glob(f"*/{_ORIGIN}")):
            with contextlib.suppress(OSError, ValueError):  # it is being made or removed
                found.append(cls(disk, wire.parse(Origin, orjson.loads(path.read_bytes())), path.parent))
        return sorted(found, key=lambda spool: spool.origin.contact_at)

    @property
    def is_usable(self) -> bool:
        return self._disk.problem() is None

    def adopt(self) -> bool:
        """Take the folder over, unless a living process has it."""
        lock = FileLock(self.folder / _LOCK)
        with contextlib.suppress(OSError):
            if lock.acquire(wait=False):
                self._ownership = lock
                is_dead = self.origin.host in (None, socket.gethostname())
                for draft in self.files(DRAFT_SUFFIX):
                    if is_dead or time.time() - draft.stat().st_mtime > _ABANDONED_SECS:
                        draft.unlink()
        return self._ownership is not None

    def requeue_refused_saves(self) -> None:
        """What made the service refuse them, such as a quota, may have been mended since."""
        if self.adopt():
            try:
                for path in self.files(REFUSED):
                    if path.stem.endswith(SAVE):
                        path.rename(path.with_suffix(""))
            finally:
                self.close()

    def files(self, *suffixes: str) -> list[Path]:
        """In the order in which they were made."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return sorted(path for path in self.folder.iterdir() if path.suffix in suffixes)
        return []

    def size(self) -> int:
        total = 0
        for path in self.files(SAVE, LOG, REFUSED):
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
        return total

    def progress(self) -> int | None:
        """A value that changes whenever the folder's owner gets on with sending it."""
        with contextlib.suppress(OSError):
            return (self.folder / _ORIGIN).stat().st_mtime_ns
        return None

    def tend(self, has_progressed: bool) -> None:
        """Keep the folder where others will find it, and show them that it is being sent."""
        with contextlib.suppress(OSError):
            if self._ownership and self.files(SAVE, LOG):
                self._claim(only_if_owned=True)
                if has_progressed:
                    os.utime(self.folder / _ORIGIN)

    def write(
        self,
        number: int,
        suffix: str,
        body: Callable[[], tuple[int, Iterable[bytes | memoryview]]],
        version: int,
    ) -> Path:
        """Store a body, which is a size and the parts, with a digest that `open_body` will check."""
        path = self.folder / f"{number:012d}{suffix}"
        try:
            try:
                self._write(path, version, *body())
            except OSError as error:
                if error.errno in (errno.EDQUOT, errno.ENOSPC):  # a user's quota shows in no free space
                    self._disk.empty_cache()
                elif error.errno != errno.ENOENT:
                    raise
                self._write(path, version, *body())
        except OSError as error:
            raise SpoolFull(
                f"the spool in {self.root} cannot take {body()[0]:,} bytes more: {error}"
            ) from error
        with self._lock:
            self._unsynced |= {path, self.folder, self.folder / _ORIGIN, self.root}
        return path

    def sync(self) -> None:
        """Make the files survive a loss of power. Not part of `write`, which training may wait for."""
        with self._lock:
            paths, self._unsynced = self._unsynced, set()
        for path in paths:
            with contextlib.suppress(OSError):  # sent and removed meanwhile
                flush(path)

    def close(self) -> None:
        """Leave the folder to whoever comes next, or remove it if nothing is left in it."""
        self.sync()
        with self._lock:
            if self._ownership:
                if not self.files(SAVE, LOG, REFUSED):
                    self._remove()
                self._ownership.release()
                self._ownership = None

    def _write(self, path: Path, version: int, size: int, parts: Iterable[bytes | memoryview]) -> None:
        digest = blake3.blake3()
        self._claim()
        with self._disk.creating(path, len(_MAGIC) + 1 + size + _DIGEST_BYTES) as file:
            file.write(_MAGIC + bytes([version]))
            for part in parts:
                digest.update(part)
                file.write(part)
            file.write(digest.digest())
        self._claim()

    def _claim(self, only_if_owned: bool = False) -> None:
        """Make the folder, its lock and its origin, or whichever of them has gone."""
        with self._lock:
            if only_if_owned and not self._ownership:
                return
            if self._ownership and not (self.folder / _LOCK).exists():
                self._ownership.release()
                self._ownership = None
            if self._ownership is None:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                # It is locked before it says whose it is, so that nobody adopts it in between.
                lock = FileLock(self.folder / _LOCK)
                self._ownership = lock if lock.acquire(wait=False) else None
            if not (origin := self.folder / _ORIGIN).exists() or not origin.stat().st_size:
                origin.write_bytes(wire.dumps(self.origin))

    def _remove(self) -> None:
        """File by file, so that what a writer on another machine has just added stays."""
        for name in (_ORIGIN, _LOCK):
            with contextlib.suppress(OSError):
                (self.folder / name).unlink()
        with contextlib.suppress(OSError):
            if any(self.folder.iterdir()):
                (self.folder / _ORIGIN).write_bytes(wire.dumps(self.origin))
            else:
                self.folder.rmdir()


def open_body(path: Path, on_part: Callable[[], None] = lambda: None) -> tuple[BinaryIO, int]:
    """A spooled file, checked and positioned at its body, and the body's size."""
    with contextlib.ExitStack() as on_error:
        file = on_error.enter_context(path.open("rb"))
        size = left = os.fstat(file.fileno()).st_size - len(_MAGIC) - 1 - _DIGEST_BYTES
        if file.read(len(_MAGIC) + 1) not in [_MAGIC + bytes([version]) for version in _VERSIONS]:
            raise IntegrityError(f"{path} is damaged, or was written by a newer Milepost")
        digest = blake3.blake3()
        while left > 0 and (part := file.read(min(left, 1 << 20))):
            digest.update(part)
            left -= len(part)
            on_part()
        if file.read() != digest.digest():
            raise IntegrityError(f"{path} is damaged")
        file.seek(len(_MAGIC) + 1)
        on_error.pop_all()
    return file, size
