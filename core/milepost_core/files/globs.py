"""Picking a checkpoint's files by name."""

import fnmatch
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from milepost_core.protocol import wire
from milepost_core.protocol.errors import NotFound

Globs = str | Iterable[str] | None


@dataclass(frozen=True)
class FileFilter:
    """A glob matches a file's whole name, or a folder that the file is in. Its `*` also matches `/`."""

    files: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()

    @classmethod
    def of(cls, files: Globs, exclude: Globs) -> "FileFilter":
        return cls(None if files is None else _globs(files, "files"), _globs(exclude or (), "exclude"))

    def __call__(self, name: str) -> bool:
        is_wanted = self.files is None or any(_matches(name, glob) for glob in self.files)
        return is_wanted and not any(_matches(name, glob) for glob in self.exclude)

    def check(self, names: Iterable[str]) -> None:
        """A glob of `files` that matches nothing is a mistake, and so is a choice that leaves nothing."""
        names = sorted(names)
        some = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
        for glob in self.files or ():
            if not any(_matches(name, glob) for name in names):
                raise NotFound(f"no file matches {glob!r}; the checkpoint has {some}", "file_not_found")
        if names and not any(map(self, names)):
            raise NotFound(f"the globs leave no file; the checkpoint has {some}", "file_not_found")


def listed(given: str | Iterable[str]) -> list[str]:
    """One glob or several, unchecked."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _globs(given: str | Iterable[str], what: str) -> tuple[str, ...]:
    return tuple(str(PurePosixPath(glob)) for glob in wire.parse(list[str], listed(given), what))


def _matches(name: str, glob: str) -> bool:
    path = PurePosixPath(name)
    # A name with brackets in it must match itself.
    return any(
        str(each) == glob or fnmatch.fnmatchcase(str(each), glob) for each in (path, *path.parents[:-1])
    )
