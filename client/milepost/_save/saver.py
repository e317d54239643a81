"""The client's side of the save driver, and what a process keeps from one save to the next."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Sequence

from milepost._client import download, settings
from milepost._client.routes import RunClient
from milepost._client.upload import Uploader
from milepost._save.cache import Cache
from milepost._telemetry.queue import TelemetryQueue
from milepost.entry import reference
from milepost.errors import DeserializeError, IntegrityError, NotFound
from milepost_core.engine.buffers import Pool, Scratch
from milepost_core.engine.deltas import Baseline
from milepost_core.engine.driver import MAX_BASELINES, OpenUpload, SaveDriver, SaveRequest
from milepost_core.engine.tensors import Snapshot
from milepost_core.format.manifest import Manifest
from milepost_core.protocol.catalog import Entry, Selector
from milepost_core.protocol.uploads import Commit, Part

_log = logging.getLogger("milepost")


class Saver:
    """The earlier saves that the next may be a delta of, the cache of their chunks, and scratch memory."""

    def __init__(self, cache: Cache, parent: str | None) -> None:
        self.cache, self._parent = cache, parent
        self.scratch = Pool(functools.partial(Scratch, settings.buffer_bytes()))
        # Newest first. The list is replaced and never changed, so threads need no lock.
        self._baselines: list[Baseline] = []
        self._recalled = False
        self._warned_of: set[str] = set()

    def __reduce__(self) -> tuple[object, ...]:
        return Saver, (self.cache, self._parent)

    def free_memory(self) -> None:
        self.scratch.clear()

    def remember(self, manifest: Manifest, version: int, delta_from: int | None) -> None:
        """The next save of these tensors will follow this checkpoint, which was just saved or loaded."""
        self._recalled = True
        new = Baseline(manifest, version, delta_from)
        self._baselines = [new, *(old for old in self._baselines if not new.replaces(old))][:MAX_BASELINES]

    def baselines(self, client: RunClient, may_be_delta: bool, part: Part | None) -> list[Baseline]:
        """A process that has neither saved nor loaded may still have the run's last bases in its cache."""
        if not self._recalled and may_be_delta and not self.cache.is_empty():
            recent = list(itertools.islice(client.entries(True, MAX_BASELINES), MAX_BASELINES))
            sources = [(client, Selector(version=entry.version)) for entry in reversed(recent)]
            if not recent and self._parent and self._parent.startswith(f"{client.address.project}/"):
                sources = [client.checkpoint(self._parent)]
            for source in sources:
                with (
                    contextlib.suppress(NotFound, IntegrityError, DeserializeError),
                    download.opened(*source, (part.number, part.count) if part else None) as old,
                ):
                    self.remember(old.view.baseline, old.entry.version, old.entry.delta_from)
            self._recalled = True
        return self._baselines

    def joined(self, entry: Entry) -> None:
        """A part is remembered when it has been sent, which is before its save has a version."""
        for baseline in self._baselines:
            baseline.full_version = baseline.full_version or entry.delta_from or entry.version
        self.report(entry)

    def report(self, entry: Entry) -> None:
        """Tell the user what the service said of a save: that it is superseded, and each warning once."""
        if entry.superseded:
            _log.warning("milepost: %s is superseded: the run has moved on since", reference(entry))
        for notice in entry.warnings:
            if notice.code not in self._warned_of:
                self._warned_of.add(notice.code)
                _log.warning("milepost: %s", notice.detail)


class ClientSave(SaveDriver):
    """A save by way of signed URLs. It commits after the `telemetry` that was logged before it."""

    def __init__(
        self,
        client: RunClient,
        saver: Saver,
        request: SaveRequest,
        telemetry: TelemetryQueue | None = None,
        resumable: bool = False,
    ) -> None:
        super().__init__(request, saver.cache, saver.scratch, resumable)
        self._client, self._saver, self._telemetry = client, saver, telemetry

    def _open(self) -> OpenUpload:
        return Uploader(self._client, self.request.id, self.request.part, lambda: self.advance(0))

    def _baselines(self, snapshot: Snapshot) -> Sequence[Baseline]:
        may_be_delta = snapshot.nbytes > self.request.policy.threshold_bytes
        return self._saver.baselines(self._client, may_be_delta, self.request.part)

    def _commit(self, upload: OpenUpload, manifest: Manifest, wanted: Commit) -> Entry | None:
        if self._telemetry:
            self._telemetry.settle()
        entry = upload.commit(wanted)
        self._saver.remember(manifest, entry.version if entry else 0, wanted.delta_from)
        if entry and self._client.job:
            self._client.job.note_time(entry.created_at)
        return entry
