"""The folder that the cache and the spool share, and its bound, which all processes keep together."""

import contextlib
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from milepost._client import settings
from milepost._queue.locks import FileLock

DRAFT_SUFFIX = ".draft"

_warned: dict[Path, object] = {}
_log = logging.getLogger("milepost")


class NoRoom(OSError):
    pass


@dataclass(frozen=True)
class Disk:
    root: Path
    limit: int
    # A spool that was copied from another machine, in place of this one's own.
    other_spools: Path | None = None

    @classmethod
    def configured(cls) -> "Disk":
        return cls(settings.cache_dir(), settings.cache_bytes())

    @property
    def chunks(self) -> Path:
        return self.root / "chunks"

    @property
    def spools(self) -> Path:
        return self.other_spools or self.root / "spool"

    def problem(self) -> str | None:
        """Why the folder cannot be used, if it cannot."""
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.root / "usage"), tempfile.TemporaryFile(dir=self.root, buffering=0) as file:
                file.write(b"probe")
                os.fsync(file.fileno())  # a network file system reports a quota only now
        except OSError as error:
            return (
                "this account has no home folder"
                if self.root == settings.NO_HOME
                else f"{self.root}: {error.strerror}"
            )
        return None

    def check(self) -> None:
        """Warn now, and not in the first outage."""
        if cause := self.problem():
            self.warn_once(
                f"the cache folder cannot be used ({cause}). Every save will be full, and none can wait on "
                "disk during an outage. Set MILEPOST_CACHE_DIR to a local folder"
            )

    def warn_once(self, message: str) -> None:
        if _warned.setdefault(self.root, mine := object()) is mine:
            _log.warning("milepost: %s", message)

    def empty_cache(self) -> None:
        shutil.rmtree(self.chunks, ignore_errors=True)

    @contextlib.contextmanager
    def creating(self, path: Path, size: int, keep_free: int = 0) -> Iterator[BinaryIO]:
        """Write a file of a known size, which appears whole or not at all. Cached chunks make way for it."""
        draft = path.with_name(f"{secrets.token_hex(8)}{DRAFT_SUFFIX}")
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with open(draft, "xb") as file:
                with FileLock(self.root / "usage") as lock:
                    self._reserve(lock.descriptor, size, keep_free)
                    file.truncate(size)  # so that a recount sees it from now on
                _allocate(file, size)
                yield file
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def _reserve(self, ledger: int, size: int, keep_free: int) -> None:
        """The ledger may count too much, and never too little. When it shows no room, count the files."""
        noted = os.pread(ledger, 8, 0)
        used = int.from_bytes(noted) if len(noted) == 8 else self.limit + 1
        short_of_disk = size + keep_free - shutil.disk_usage(self.root).free
        if used + size > self.limit or short_of_disk > 0:
            cached = sorted(_files(self.chunks))
            spooled = sum(length for _, length, _ in _files(self.spools))
            used = spooled + sum(length for _, length, _ in cached)
            if spooled + size > self.limit:
                raise NoRoom(f"{spooled + size:,} bytes would pass MILEPOST_CACHE_BYTES, {self.limit:,}")
            if short_of_disk > used - spooled:
                raise NoRoom("the disk is full")
            # A little more than needed, so that the next file does not mean another count.
            target = min(self.limit - size, used - short_of_disk) - self.limit // 64
            for _, length, path in cached if used + size > self.limit or short_of_disk > 0 else []:
                if used <= target:
                    break
                Path(path).unlink(missing_ok=True)
                used -= length
        os.pwrite(ledger, (used + size).to_bytes(8), 0)


def _allocate(file: BinaryIO, size: int) -> None:
    """Writing into blocks that are already the file's is cheaper."""
    with contextlib.suppress(AttributeError, OSError):  # a full disk will show when it is written
        os.posix_fallocate(file.fileno(), 0, size)


def _files(folder: Path) -> Iterator[tuple[int, int, str]]:
    """When each file was last used, its size and its path."""
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(path := os.path.join(parent, name))
                yield status.st_mtime_ns, status.st_size, path
