"""Runs the save pipeline inside the service, with the store in place of a client's cache."""

import contextlib
import time
from collections.abc import Sequence

from milepost_core.engine.deltas import Baseline
from milepost_core.engine.driver import MAX_BASELINES, OpenUpload, SaveDriver, SaveRequest
from milepost_core.engine.reader import ChunkCache
from milepost_core.engine.tensors import Snapshot, detail_of
from milepost_core.engine.workers import Buffer
from milepost_core.engine.writer import Encoded, Scratch
from milepost_core.files.gathering import Input, gather
from milepost_core.format.chunk import Bytes
from milepost_core.protocol.catalog import Entry, EntryDetail, Labels, Selector
from milepost_core.protocol.errors import Conflict, DeserializeError, IntegrityError, NotFound, RecorderError
from milepost_core.protocol.references import parse_checkpoint
from milepost_core.protocol.uploads import Commit, NewObject, Offer, OfferReply
from milepost_server.db.catalog import entries, runs
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.chunks import objects, uploads
from milepost_server.db.chunks.uploads import UploadKey
from milepost_server.db.paging import batches
from milepost_server.service import Service
from milepost_server.usecases import ingest
from milepost_server.usecases.chunks import StoredChunks


def save(
    service: Service, upload: UploadKey, inputs: Sequence[Input], labels: Labels, attempt: int | None
) -> EntryDetail:
    is_folder = len(inputs) > 1 or "/" in inputs[0].name
    with contextlib.ExitStack() as scratch:
        snapshot = gather(inputs, is_folder, scratch)
        return detail_of(_PlainSave(service, upload, SaveRequest(labels, attempt)).save(snapshot), snapshot)


class _PlainSave(SaveDriver):
    def __init__(self, service: Service, upload: UploadKey, request: SaveRequest) -> None:
        self._service, self._key, self._bases = service, upload, _Bases(service, upload.run)
        super().__init__(request, self._bases, Scratch(), resumable=False)

    def _open(self) -> OpenUpload:
        return _Upload(self._service, self._key)

    def _baselines(self, snapshot: Snapshot) -> Sequence[Baseline]:
        return self._bases.baselines


class _Upload:
    def __init__(self, service: Service, upload: UploadKey) -> None:
        self._service, self._upload = service, upload
        # The same request may be running beside this one, and have committed.
        self.entry = ingest.committed(service, upload)
        self._renew_at = 0.0

    def confirm(self) -> None:
        """`put` has done it."""

    def commit(self, wanted: Commit) -> Entry:
        return ingest.commit(self._service, self._upload, wanted)

    def close(self, abort: bool) -> None:
        if abort:
            with contextlib.suppress(RecorderError):
                uploads.abort(self._service.database, self._upload, self._service.settings.gc_grace_secs)

    def offer(self, digests: Sequence[str], bases: Sequence[str]) -> OfferReply:
        database, lease_secs = self._service.database, self._service.settings.lease_secs
        if time.monotonic() >= self._renew_at:
            uploads.open_or_renew(database, self._upload, lease_secs)
            self._renew_at = time.monotonic() + lease_secs / 4
        return uploads.offer(database, self._upload, Offer(list(digests), list(bases)))

    def put(self, encoded: Sequence[Encoded]) -> list[str]:
        service, settings = self._service, self._service.settings
        waiting = {item.digest: item for item in encoded}
        wanted = [NewObject(item.digest, len(item.data), "", item.base) for item in encoded]
        reserved, stored = uploads.reserve(service.database, self._upload, wanted, settings.url_ttl_secs)
        keys = {}
        for new, suffix in reserved:
            keys[suffix] = objects.key_of(self._upload.run.project, new.digest, suffix)
            service.store.put(keys[suffix], waiting.pop(new.digest).data.tobytes())
        self._take_back_if_lapsed(keys)
        uploads.confirm(service.database, self._upload, list(keys), settings.gc_grace_secs)
        return list(waiting.keys() - stored)

    def _take_back_if_lapsed(self, keys: dict[str, str]) -> None:
        """No URL's expiry bounds these writes, so a slow one may land after collection forgot its key."""
        with contextlib.suppress(Conflict):
            if not keys or uploads.pending(self._service.database, self._upload, list(keys)):
                return
        self._service.store.delete(list(keys.values()))
        raise uploads.incomplete("the store took too long")


class _Bases(ChunkCache):
    """The run's last saves, and those of their chunks that can be subtracted from."""

    def __init__(self, service: Service, run: RunKey) -> None:
        self._source = StoredChunks(service, run.project)
        self.baselines = []
        for owner, selector in _recent(service, run):
            with contextlib.suppress(NotFound, IntegrityError, DeserializeError):
                entry, digest = entries.get(service.database, owner, selector)
                self.baselines.append(
                    Baseline(self._source.manifest(digest), entry.version, entry.delta_from)
                )
        chunks = [chunk for baseline in self.baselines for chunk in baseline.chunks.values()]
        digests = list({digest for chunk in chunks for digest in (chunk.base, chunk.digest)})
        self._usable: set[str] = set()
        for batch in batches(digests):
            found = objects.locate(service.database, run.project, batch)
            self._usable.update(digest for digest in found if objects.can_be_base(found, digest))

    def has(self, digest: str) -> bool:
        return digest in self._usable

    def get(self, digest: str, buffer: Buffer) -> Bytes | None:
        return self._source.decode_base(digest, buffer)


def _recent(service: Service, run: RunKey) -> list[tuple[RunKey, Selector]]:
    """Newest first; or else a fork's parent."""
    recent = entries.listing(service.database, run, Selector(), None, MAX_BASELINES, newest_first=True).items
    if recent:
        return [(run, Selector(version=entry.version)) for entry in recent]
    if parent := runs.describe(service.database, run, service.settings.lease_secs).parent:
        address, selector = parse_checkpoint(parent)
        with contextlib.suppress(NotFound):
            if address.project == run.project.name:
                return [(runs.find(service.database, address), selector)]
    return []
