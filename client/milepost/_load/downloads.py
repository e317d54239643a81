"""The folders that `milepost.download` gives, which all processes of an account on a machine share."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import blake3

from milepost._client import download
from milepost._client.routes import RunClient
from milepost._load import driver
from milepost._queue.locks import FileLock
from milepost._session.connection import Connection
from milepost_core.files import layout
from milepost_core.files.folder import StagedFolder, writing
from milepost_core.files.globs import FileFilter
from milepost_core.files.layout import Layout
from milepost_core.protocol.catalog import Selector

# Every file gets this time, the start of 2000, so that one which has been written to since stands out.
_UNTOUCHED_NS = 946_684_800 * 10**9
# A process that has been given a folder gets this long to read it.
_SPARED_SECS = 3600
_ADVICE = ". Set MILEPOST_CACHE_DIR to a local folder with room"


def folder_for(connection: Connection, client: RunClient, selector: Selector, only: FileFilter) -> Path:
    """A checkpoint has a home, and in that a folder for each choice of files. These share their files."""
    disk = connection.saver.cache.disk
    root = disk.root / "downloads"
    with download.opened(client, selector, files=only) as found, writing(root, _ADVICE):
        entry = found.entry
        layouts = driver.layouts_of(found, only=only)
        # The time tells a checkpoint from one of the same name in another service, or in a deleted run.
        home = (
            root
            / f"{layout.stem_of(entry.run, entry.version)}-{_digest([entry.run, repr(entry.created_at)])}"
        )
        folder = home / _digest(each.name for each in layouts)
        disk.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        root.mkdir(exist_ok=True)
        with _lock(home):
            folder.mkdir(parents=True, exist_ok=True)
            os.utime(home)
            if missing := [
                each for each in layouts if not _is_intact(folder, each) and not _link(folder, each)
            ]:
                _evict(root, home, disk.limit - sum(each.size for each in missing))
                _fetch(connection, found, folder, missing)
                os.utime(home)
    return folder


def _fetch(
    connection: Connection, found: download.Checkpoint, folder: Path, missing: Sequence[Layout]
) -> None:
    own = {name.partition("/")[0] for name in found.view.file_names}
    for draft in folder.glob(".milepost-*"):  # left by a process that was killed
        if draft.name not in own:
            shutil.rmtree(draft)
    with contextlib.closing(StagedFolder(folder, [each.name for each in missing], overwrite=True)) as staged:
        driver.write_files(connection, found, missing, staged)
    for each in missing:
        os.utime(folder / each.name, ns=(time.time_ns(), _UNTOUCHED_NS))


def _is_intact(folder: Path, file: Layout) -> bool:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        status = (folder / file.name).stat()
        return file.name.endswith("/") or (status.st_size, status.st_mtime_ns) == (file.size, _UNTOUCHED_NS)
    return False


def _link(folder: Path, file: Layout) -> bool:
    """Take the file from another folder of the same checkpoint, if one has it."""
    for other in folder.parent.iterdir():
        if not file.name.endswith("/") and _is_intact(other, file):
            (target := folder / file.name).parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # some file systems have no hard links
                target.hardlink_to(other / file.name)
                return True
    return False


def _evict(root: Path, own: Path, room: int) -> None:
    """Delete the checkpoints that were asked for longest ago, until the others fit into `room`."""
    homes = []
    for home in root.iterdir():
        with contextlib.suppress(FileNotFoundError):  # another process is at work on it
            if home.is_dir():
                files = {each.st_ino: each.st_size for each in map(Path.lstat, home.rglob("*"))}
                homes.append((home.stat().st_mtime, sum(files.values()), home))
    used = sum(size for _, size, _ in homes)
    for _, size, home in sorted(homes):
        if used > room and home != own and (lock := _lock(home)).acquire(wait=False):
            try:
                if home.exists() and home.stat().st_mtime < time.time() - _SPARED_SECS:
                    shutil.rmtree(home)
                    used -= size
            finally:
                lock.release()


def _lock(home: Path) -> FileLock:
    """The file outlives its folder, since another process may be waiting on it."""
    return FileLock(home.with_name(f"{home.name}.lock"))


def _digest(parts: Iterable[str]) -> str:
    return blake3.blake3("\n".join(parts).encode()).hexdigest(8)
