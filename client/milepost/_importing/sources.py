"""Where an import reads from, and the kind that is a folder on this machine."""

import abc
import contextlib
import importlib.util
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from milepost._importing.report import ImportReport
from milepost.errors import InvalidRequest, NotFound
from milepost_core.files.source import Source


@dataclass(frozen=True)
class File:
    """`stamp` changes whenever its bytes do."""

    size: int
    modified_at: float
    stamp: str


class Store(abc.ABC):
    """Its files go by relative paths that begin with the source's own name, which may hold a step."""

    files: dict[str, File]
    unreadable: tuple[str, ...] = ()

    @abc.abstractmethod
    def opened(self, path: str) -> contextlib.AbstractContextManager[Source]:
        """For reading a few ranges of a file."""

    @abc.abstractmethod
    def current(self, path: str) -> File:
        """The file as it is now."""

    @abc.abstractmethod
    def _place(self, path: str, target: Path) -> None: ...

    @contextlib.contextmanager
    def fetched(self, members: Mapping[str, str]) -> Iterator[Path]:
        """A temporary folder that has, under each of these names, the file at its path."""
        with tempfile.TemporaryDirectory(prefix="milepost-import-") as folder:
            for name, path in members.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                self._place(path, Path(folder, name))
            yield Path(folder)

    def size(self, paths: Iterable[str]) -> int:
        return sum(self.files[path].size for path in paths)

    def read(self, path: str) -> bytes:
        with self.opened(path) as source:
            return source.head(source.size)


class Folder(Store):
    """Links are followed, except those that only give their neighbour a second name."""

    def __init__(self, given: str, report: ImportReport) -> None:
        root = Path(os.path.abspath(os.path.expanduser(given)))
        if not given or not root.exists():
            raise NotFound(f"there is no folder or file {given}")
        self._parent, self._report, self.files = root.parent, report, {}
        self._walk(root, root.name, ())

    @contextlib.contextmanager
    def opened(self, path: str) -> Iterator[Source]:
        with (self._parent / path).open("rb") as file:
            yield Source.of_descriptor(file.fileno(), self.files[path].size)

    def current(self, path: str) -> File:
        return _file((self._parent / path).stat())

    def _place(self, path: str, target: Path) -> None:
        target.symlink_to(self._parent / path)

    def _walk(self, place: Path, path: str, above: tuple[Path, ...]) -> None:
        try:
            if stat.S_ISREG((seen := place.stat()).st_mode):
                self.files[path] = _file(seen)
                return
            inner = sorted(place.iterdir())
        except OSError as error:
            # A socket, or a link to nothing, holds no checkpoint.
            is_lost = not isinstance(error, FileNotFoundError | NotADirectoryError)
            self._report.leave_out(path, f"it cannot be read: {error.strerror}", is_lost)
            self.unreadable += (path,)
            return
        above = (*above, place.resolve())
        for each in inner:
            if each.is_symlink() and _is_alias(each, above):
                self._report.skip(f"{path}/{each.name}", f"it is a link to {os.readlink(each)}")
            else:
                self._walk(each, f"{path}/{each.name}", above)


def _is_alias(link: Path, above: tuple[Path, ...]) -> bool:
    """Such as `latest`, `last.ckpt`, or a loop. Any other link may be a part of a checkpoint."""
    target = Path(os.path.realpath(link))
    if link.is_dir():
        return target.parent == above[-1] or any(each.is_relative_to(target) for each in above)
    return target.parent == above[-1] and link.suffix == target.suffix and target.exists()


def require(library: str, extra: str, purpose: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise InvalidRequest(f"{purpose} needs {library}: pip install 'milepost[{extra}]'", "missing_extra")


def _file(seen: os.stat_result) -> File:
    return File(seen.st_size, seen.st_mtime, str(seen.st_mtime_ns))
