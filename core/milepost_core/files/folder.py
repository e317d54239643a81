"""Writing a loaded checkpoint's files on this machine."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from milepost_core.engine.loader import Target
from milepost_core.engine.tensors import Write
from milepost_core.files.layout import Layout
from milepost_core.files.local import flush
from milepost_core.protocol.errors import InvalidRequest, RecorderError


@contextlib.contextmanager
def writing(folder: Path, advice: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, RecorderError):
            raise
        raise InvalidRequest(
            f"cannot write to {folder}: {error.strerror or error}{advice}", "cannot_write"
        ) from error


class StagedFolder:
    """Files being written in a hidden folder, to appear in a folder when all of them are whole."""

    def __init__(self, folder: Path, names: Sequence[str], overwrite: bool) -> None:
        self._folder, self._names = folder, names
        for name in names:
            target = folder / name
            way = [folder / parent for parent in Path(name).parents if parent.name]
            if name.endswith("/"):
                way.append(target)
            # A link on the way could lead outside the folder.
            if blocked := next((p for p in way if p.is_symlink() or (p.exists() and not p.is_dir())), None):
                raise InvalidRequest(f"{blocked} is in the way of a folder of the checkpoint")
            if not name.endswith("/") and target.is_dir():
                raise InvalidRequest(f"the folder {target} is in the way of a file of the checkpoint")
            if not name.endswith("/") and os.path.lexists(target) and not overwrite:
                raise InvalidRequest(f"{target} exists already", "file_exists")
        self._is_new = not folder.exists()
        home = folder.parent if self._is_new else folder
        home.mkdir(parents=True, exist_ok=True)
        self._hidden = Path(tempfile.mkdtemp(prefix=".milepost-", dir=home))
        self._drafts = self._hidden / "files"

    def draft(self, name: str, executable: bool = False) -> Path:
        """The empty file, or folder, that will take that name."""
        path = self._drafts / name
        (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            path.touch(0o777 if executable else 0o666, exist_ok=False)
        return path

    def targets(self, layouts: Sequence[Layout]) -> Iterator[Target]:
        """Begin the files, and give the spans that the load pipeline has to fill in."""
        for each in layouts:
            write = self._create(each.name, each.executable)
            for offset, segment in each.placed():
                if isinstance(segment, bytes):
                    write(offset, memoryview(segment))
                else:
                    yield segment, write, offset

    def _create(self, name: str, executable: bool) -> Write:
        path = self.draft(name, executable)

        def write(offset: int, data: memoryview) -> None:
            with path.open("r+b") as file:
                file.seek(offset)
                file.write(data)

        return write

    def publish(self) -> None:
        files = [name for name in self._names if not name.endswith("/")]
        for name in files:
            flush(self._drafts / name)
        if self._is_new:
            self._drafts.rename(self._folder)
            return
        for name in self._names:
            (self._folder / name.rpartition("/")[0]).mkdir(parents=True, exist_ok=True)
        for name in files:
            (self._drafts / name).replace(self._folder / name)

    def close(self) -> None:
        shutil.rmtree(self._hidden, ignore_errors=True)
