"""A file that is being written. It waits on the local disk, and is stored whole or not at all."""

import contextlib
import io
import logging
import os
import posixpath
import shutil
import sys
import tempfile
from collections.abc import Callable
from typing import IO, Any

from milepost_core.engine.tensors import Snapshot
from milepost_core.files.gathering import Input, gather
from milepost_core.files.source import Source

_log = logging.getLogger("milepost")


class Writer(io.BufferedIOBase):
    """`commit` and `discard` are what fsspec's transactions call.

    `compress` is one of fsspec's codecs, and `earlier` the file that this one appends to.
    """

    def __init__(
        self,
        path: str,
        store: Callable[[Snapshot], None],
        autocommit: bool,
        compress: Callable[..., IO[bytes]] | None,
        earlier: IO[bytes] | None,
    ) -> None:
        self.path, self.mode, self._store, self._autocommit = path, "wb", store, autocommit
        self._handling, self._has_failed = sys.exception(), False
        # It stays open until the file is stored or discarded. A codec may close the stream before that.
        self._draft = tempfile.TemporaryFile(prefix="milepost-", buffering=0)  # noqa: SIM115
        self._stream = open(self._draft.fileno(), "wb", closefd=False)  # noqa: SIM115
        self._sink: IO[bytes] = self._stream
        if earlier:
            shutil.copyfileobj(earlier, self._stream)
        if compress:
            self._sink = compress(self._stream, mode="w")

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._sink is self._stream

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._sink.seek(offset, whence)

    def tell(self) -> int:
        return self._sink.tell()

    def write(self, data: Any) -> int:
        view = memoryview(data)
        try:
            self._sink.write(view)
            self._stream.flush()  # or a forked child might write the same bytes again
        except BaseException:
            self._has_failed = True
            raise
        return view.nbytes

    def close(self) -> None:
        """`fsspec.open`, text files and pyarrow close a file when their block fails, and pass no error."""
        if self.closed:
            return
        if (error := sys.exception()) is not None and error is not self._handling:
            self._drop(f"it was closed during a {type(error).__name__}")
        elif self._autocommit:
            self.commit()
        else:
            self._finish()

    def commit(self) -> None:
        if self._draft.closed:
            return
        try:
            self._finish()
            if self._has_failed:
                raise OSError(f"milepost://{self.path} is not stored, because a write to it has failed")
            source = Source.of_descriptor(self._draft.fileno(), os.fstat(self._draft.fileno()).st_size)
            with contextlib.ExitStack() as scratch:
                self._store(gather([Input(posixpath.basename(self.path), source)], False, scratch))
        except PermissionError as error:  # Lightning swallows it
            _log.error("milepost: a file is not stored: %s", error)
            raise
        finally:
            self.discard()

    def discard(self) -> None:
        with self._draft, contextlib.suppress(OSError):
            self._finish()

    def _finish(self) -> None:
        super().close()
        self._handling = None
        try:
            with contextlib.closing(self._stream):
                self._sink.close()
        except BaseException:
            self._has_failed = True
            raise

    def _drop(self, cause: str) -> None:
        _log.warning("milepost: milepost://%s is not stored, because %s", self.path, cause)
        self.discard()

    def _dealloc_warn(self, _: object) -> None:
        """A text file that is dropped unclosed calls this, and then closes its buffer."""
        self.__del__()

    def __del__(self) -> None:
        if hasattr(self, "_sink") and not self._draft.closed:
            self._drop("it was never committed" if self.closed else "it was never closed")
