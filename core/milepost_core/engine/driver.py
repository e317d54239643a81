"""The one way to save: open an upload, send the chunks, and commit the manifest.

A lone process, the ranks of a joint save, `milepost push` and the service's plain uploads all use it.
"""

import abc
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from milepost_core.engine import deltas
from milepost_core.engine.buffers import Pool, Scratch
from milepost_core.engine.deltas import Baseline, Policy
from milepost_core.engine.reader import ChunkCache
from milepost_core.engine.sending import ChunkSink
from milepost_core.engine.tensors import Snapshot
from milepost_core.engine.writer import check_limits, write_chunks
from milepost_core.format.manifest import Manifest
from milepost_core.protocol.catalog import Entry, Labels
from milepost_core.protocol.errors import Conflict, ServiceUnavailable
from milepost_core.protocol.retry import repeating
from milepost_core.protocol.uploads import Commit, Part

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
    # Set if other ranks send their parts under the same id.
    part: Part | None = None

    def __str__(self) -> str:
        return self.labels.describe()


class OpenUpload(ChunkSink, Protocol):
    """An upload whose lease is kept until it is closed."""

    # Set if an earlier try has committed it.
    entry: Entry | None

    def commit(self, wanted: Commit) -> Entry | None:
        """None if it is a part, and others have yet to arrive."""

    def close(self, failure: BaseException | None) -> None:
        """After a failure, the upload is given up."""


class SaveDriver(abc.ABC):
    """Drives one save. A subclass says where the chunks go, and which earlier saves it may be a delta of.

    A `resumable` upload stays open through an outage, so that the next try finds its chunks.
    """

    def __init__(
        self, request: SaveRequest, cache: ChunkCache, scratch: Pool[Scratch], resumable: bool
    ) -> None:
        self.request, self._cache, self._scratch, self._resumable = request, cache, scratch, resumable
        # Any thread calls it with the bytes that are done, or with 0 while others are on their way.
        self.advance: Callable[[int], None] = lambda _: None

    @abc.abstractmethod
    def _open(self) -> OpenUpload: ...

    @abc.abstractmethod
    def _baselines(self, snapshot: Snapshot) -> Sequence[Baseline]:
        """Newest first."""

    def _commit(self, upload: OpenUpload, manifest: Manifest, wanted: Commit) -> Entry | None:
        return upload.commit(wanted)

    def save(self, snapshot: Snapshot, advance: Callable[[int], None] = lambda _: None) -> Entry | None:
        """None for a part that was not the last. It starts again if the lease runs out or a chunk is lost."""
        self.advance = advance
        opened: list[OpenUpload] = []

        def once() -> Entry | None:
            if opened:
                opened.pop().close(None)
            opened.append(upload := self._open())
            return upload.entry or self._send(snapshot, upload)

        failure = None
        try:
            return repeating(once, Conflict, "upload_incomplete")
        except BaseException as error:
            failure = None if self._resumable and isinstance(error, ServiceUnavailable) else error
            raise
        finally:
            if opened:
                opened.pop().close(failure)
            del failure  # it would keep this frame, and so the snapshot, until the next garbage collection

    def _send(self, snapshot: Snapshot, upload: OpenUpload) -> Entry | None:
        request, cache = self.request, self._cache
        check_limits(snapshot)
        plan = deltas.plan(snapshot, self._baselines(snapshot), request.policy, cache)
        with self._scratch.lend() as scratch:
            manifest, digest = write_chunks(
                snapshot, plan, upload, cache, scratch, self.advance, request.part
            )
        wanted = Commit(
            **vars(request.labels),
            manifest=digest,
            attempt=request.attempt,
            delta_from=plan.delta_from or None,
            logged_step=request.logged_step,
            inherited=request.inherited,
            contact_at=request.contact_at,
        )
        return self._commit(upload, manifest, wanted)
