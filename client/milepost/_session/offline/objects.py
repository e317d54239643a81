"""The folder of one offline save. It has every object that the save needs, and no other save needs it."""

import contextlib
import fcntl
import functools
import os
import shutil
from collections.abc import Callable

import numpy as np

from milepost._session.offline.ledger import Ledger
from milepost.errors import IntegrityError
from milepost_core.engine import chunking, workers
from milepost_core.engine.buffers import Buffer, Pool
from milepost_core.engine.reader import ChunkReader, ChunkSource, ManifestReader
from milepost_core.engine.tensors import Snapshot, TensorSource
from milepost_core.engine.window import Attempt
from milepost_core.format.chunk import Bytes
from milepost_core.format.manifest import Manifest, Span, placements

_LOCK = "lock"
# Small tensors of this many chunks may be read in turn, besides the chunk that each thread is at.
_SHARED_CHUNKS = 8


class SaveFolder(ChunkSource):
    def __init__(self, ledger: Ledger, save_id: str) -> None:
        self.path = ledger.folder / "saves" / save_id
        self.manifests = ManifestReader(self)

    def fetch(self, digest: str, buffer: Buffer, attempt: Attempt) -> Bytes:
        try:
            with (self.path / digest).open("rb") as file:
                data = buffer.take(os.fstat(file.fileno()).st_size)
                return data[: file.readinto(data.data)]
        except OSError as error:
            raise IntegrityError(f"{self.path} does not give it: {error.strerror}") from error

    def exists(self) -> bool:
        return (self.path / _LOCK).exists()

    def create(self) -> None:
        self.path.parent.mkdir(exist_ok=True)
        (self.path / "parts").mkdir(parents=True, exist_ok=True)
        (self.path / _LOCK).touch()

    def hold(self) -> contextlib.ExitStack | None:
        """Keep it from being removed until the result is closed, or the process dies. None if it has gone."""
        with contextlib.ExitStack() as held, contextlib.suppress(FileNotFoundError):
            file = held.enter_context((self.path / _LOCK).open("rb"))
            fcntl.flock(file, fcntl.LOCK_SH)
            held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked child has the file open too
            if self.exists():
                return held.pop_all()
        return None

    def remove(self) -> None:
        """One that is held stays, until the next `sweep`."""
        with contextlib.suppress(OSError), (self.path / _LOCK).open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (self.path / _LOCK).unlink()
            file.close()  # NFS keeps a folder for as long as a file of it is open
            shutil.rmtree(self.path)

    def snapshot(self, manifest: Manifest) -> Snapshot:
        """The state that was saved, to be saved again. Its bytes are checked as they are read."""
        readers = Pool(lambda: ChunkReader(self))

        @functools.lru_cache(workers.cores() + _SHARED_CHUNKS)
        def raw(digest: str) -> Bytes:
            with readers.lend() as reader:
                return reader.read(digest).copy()

        def read(spans: list[tuple[Span, int]], offset: int, out: memoryview) -> None:
            target = np.frombuffer(out, np.uint8)
            for span, at in spans:
                if (start := max(at, offset)) < (end := min(at + span.length, offset + len(out))):
                    data = raw(manifest.chunks[span.chunk].digest)[span.offset :]
                    target[start - offset : end - offset] = data[start - at : end - at]

        tensors = [
            TensorSource(each.dtype, each.shape, functools.partial(read, list(placements(each))))
            for each in manifest.tensors
        ]
        state = Snapshot(manifest.tree, tensors, manifest.files, manifest.split or {})
        # A tensor that had a key of its own must again have the same one in every save.
        for index, (name, stored) in enumerate(
            zip(chunking.source_names(state), manifest.tensors, strict=True)
        ):
            if chunking.slot_of([stored.dtype, name]) != stored.slot:
                tensors[index] = TensorSource(
                    stored.dtype, stored.shape, tensors[index].read, key=stored.slot
                )
        return state


def sweep(ledger: Ledger, is_unwanted: Callable[[str], bool]) -> None:
    """Remove the folders of the saves whose ids pass that test."""
    for path in (ledger.folder / "saves").glob("*"):
        if is_unwanted(path.name):
            SaveFolder(ledger, path.name).remove()
