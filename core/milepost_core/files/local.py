"""Reading a file or folder on this machine, to be saved."""

import contextlib
import os
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

from milepost_core.engine.tensors import Snapshot
from milepost_core.files.gathering import Input, gather
from milepost_core.files.source import Source
from milepost_core.protocol.errors import InvalidRequest


@contextlib.contextmanager
def reading(path: Path, part: Collection[str] | None = None, name: str = "") -> Iterator[Snapshot]:
    """Links are followed. A file that changes while it is being read makes the save fail.

    `part` names the files of a folder that this rank adds to a joint save. `name` renames a single file.
    """
    with contextlib.ExitStack() as scratch:
        with _explaining(path):
            if part is not None:
                inputs = [_input(path / each, each) for each in part]
            elif not path.is_dir():
                inputs = [_input(path, name or path.name)]
            elif not (inputs := list(_walk(path, "", ()))):
                raise InvalidRequest(f"{path} is an empty folder")
            snapshot = gather(inputs, part is not None or path.is_dir(), scratch, part is not None)
        yield snapshot


def listing(folder: Path) -> dict[str, tuple[int, int, int]]:
    """Each file's size, inode and time. Two processes that get equal listings see the same files."""
    with _explaining(folder):
        found = {each.name: (folder / each.name).stat() for each in _walk(folder, "", ())}
    return {name: (seen.st_size, seen.st_ino, seen.st_mtime_ns) for name, seen in found.items()}


@contextlib.contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidRequest(f"cannot read {error.filename or path}: {error.strerror or error}") from error


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[Input]:
    if (real := folder.resolve()) in above:
        raise InvalidRequest(f"{folder} links to a folder that holds it")
    paths = sorted(folder.iterdir())
    if prefix and not paths:
        yield _input(folder, prefix)
    for path in paths:
        if path.is_dir():
            yield from _walk(path, f"{prefix}{path.name}/", (*above, real))
        else:
            yield _input(path, prefix + path.name)


def _input(path: Path, name: str) -> Input:
    if name.endswith("/"):
        return Input(name, Source(0, lambda *_: None))
    if path.is_symlink() and not path.exists():
        raise InvalidRequest(f"{path} is a link that leads nowhere")
    path, seen = path.absolute(), path.stat()
    if not stat.S_ISREG(seen.st_mode):
        raise InvalidRequest(f"{path} is not a regular file")

    # Opened for each read, since a folder may have more files than a process may keep open.
    def read(offset: int, out: memoryview) -> None:
        try:
            with path.open("rb") as file:
                file.seek(offset)
                count, now = file.readinto(out), os.fstat(file.fileno())
        except OSError as error:
            raise InvalidRequest(f"cannot read {path}: {error.strerror}") from error
        if (count, now.st_ino, now.st_size, now.st_mtime_ns) != (
            len(out),
            seen.st_ino,
            seen.st_size,
            seen.st_mtime_ns,
        ):
            raise InvalidRequest(f"{path} changed while it was being saved")

    return Input(name, Source(seen.st_size, read), bool(seen.st_mode & stat.S_IXUSR))


def flush(path: Path) -> None:
    """A file's bytes, or a folder's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
