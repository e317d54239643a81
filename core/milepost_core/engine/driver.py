"""The one way to save: open an upload, send the chunks, and commit the manifest.

A lone process, the ranks of a joint save, `milepost push` and the service's plain uploads all use it.
"""

import abc
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from milepost_core.engine import deltas
from milepost_core.engine.buffers import Pool, Scratch
from milepost_core.engine.deltas import Baseline, Policy
from milepost_core.engine.reader import ChunkCache
from milepost_core.engine.sending import ChunkSink
from milepost_core.engine.tensors import Snapshot
from milepost_core.engine.writer import write_chunks, write_manifest
from milepost_core.format.manifest import Manifest
from milepost_core.protocol.catalog import Entry, Labels
from milepost_core.protocol.errors import Conflict, ServiceUnavailable
from milepost_core.protocol.retry import repeating
from milepost_core.protocol.uploads import Commit

_T = TypeVar("_T")
# A job may keep a few kinds of record in one run, such as a model and an optimizer.
MAX_BASELINES = 4


@dataclass(frozen=True)
class SaveRequest:
    """All that a save is, besides its state. The same id never makes two entries. Spools store the fields."""

    labels: Labels
    attempt: int | None = None
    policy: Policy = field(default_factory=Policy)
    logged_step: int | None = None
    contact_at: float | None = None
    inherited: bool = False
    id: str = field(default_factory=lambda: secrets.token_hex(16))

    def __str__(self) -> str:
        name, step = self.labels.name, self.labels.step
        return "the save" + f" {name!r}" * bool(name) + f" at step {step}" * (step is not None)


class OpenUpload(ChunkSink, Protocol):
    """An upload whose lease is kept until it is closed."""

    # Set if an earlier try has committed it.
    entry: Entry | None

    def commit(self, wanted: Commit) -> Entry: ...

    def close(self, abort: bool) -> None: ...


class SaveDriver(abc.ABC):
    """Drives one save. A subclass says where the chunks go, and which earlier saves it may be a delta of.

    A `resumable` upload stays open through an outage, so that the next try finds its chunks.
    """

    def __init__(
        self, request: SaveRequest, cache: ChunkCache, scratch: Pool[Scratch], resumable: bool
    ) -> None:
        self.request, self._cache, self._scratch, self._resumable = request, cache, scratch, resumable
        self._opened: OpenUpload | None = None
        # The manifest of the chunks that this writer has sent, and its digest if it has been stored too.
        self.sent: Manifest | None = None
        self._sent_digest: str | None = None
        # Any thread calls it with the bytes that are done, or with 0 while others are on their way.
        self.advance: Callable[[int], None] = lambda _: None

    @abc.abstractmethod
    def _open(self) -> OpenUpload: ...

    @abc.abstractmethod
    def _baselines(self, snapshot: Snapshot) -> Sequence[Baseline]:
        """Newest first."""

    def save(self, snapshot: Snapshot, advance: Callable[[int], None] = lambda _: None) -> Entry:
        """The whole of a save that has one writer."""
        self.advance = advance
        return self.run(lambda: self._upload().entry or self.commit(*self.send(snapshot)))

    def run(self, steps: Callable[[], _T]) -> _T:
        """Make calls of `send` and `commit`, again if the lease runs out or a chunk is found damaged."""

        def once() -> _T:
            self._close(abort=False)
            return steps()

        abort = False
        try:
            return repeating(once, Conflict, "upload_incomplete")
        except BaseException as error:
            abort = not (self._resumable and isinstance(error, ServiceUnavailable))
            raise
        finally:
            self._close(abort)

    def send(self, snapshot: Snapshot, writer: str | None = None) -> tuple[Manifest, int | None]:
        """Store the chunks. Returns their manifest, and the version that they are a delta of.

        A `writer` is one of several, whose manifests the one that commits puts together.
        """
        upload, cache, is_alone = self._upload(), self._cache, writer is None
        plan = deltas.plan(snapshot, self._baselines(snapshot), self.request.policy, cache, writer or "")
        with self._scratch.lend() as scratch:
            self.sent, self._sent_digest = write_chunks(
                snapshot, plan, upload, cache, scratch, self.advance, is_alone
            )
        return self.sent, plan.delta_from

    def commit(self, manifest: Manifest, delta_from: int | None) -> Entry:
        request, upload = self.request, self._upload()
        if manifest is not self.sent or (digest := self._sent_digest) is None:
            with self._scratch.lend() as scratch:
                digest = write_manifest(manifest, upload, scratch)
        wanted = Commit(
            **vars(request.labels),
            manifest=digest,
            attempt=request.attempt,
            delta_from=delta_from,
            logged_step=request.logged_step,
            inherited=request.inherited,
            contact_at=request.contact_at,
        )
        return upload.commit(wanted)

    def _upload(self) -> OpenUpload:
        self._opened = self._opened or self._open()
        return self._opened

    def _close(self, abort: bool) -> None:
        upload, self._opened = self._opened, None
        if upload:
            upload.close(abort)
