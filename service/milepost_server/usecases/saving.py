"""Runs the save pipeline inside the service, with the store in place of a client's cache."""

import contextlib
import math
import threading
import time
from collections.abc import Collection, Sequence

from milepost_core.engine.buffers import Buffer, Pool, Scratch
from milepost_core.engine.deltas import Baseline
from milepost_core.engine.driver import MAX_BASELINES, OpenUpload, SaveDriver, SaveRequest
from milepost_core.engine.reader import ChunkCache
from milepost_core.engine.tensors import Snapshot, detail_of
from milepost_core.engine.window import Attempt
from milepost_core.files.gathering import Input, gather
from milepost_core.format.chunk import FORMATS, Bytes
from milepost_core.protocol.catalog import Entry, EntryDetail, Labels, Selector
from milepost_core.protocol.errors import Conflict, DeserializeError, IntegrityError, NotFound, RecorderError
from milepost_core.protocol.references import parse_checkpoint
from milepost_core.protocol.uploads import Commit, NewObject, Offer, OfferReply, SignedPut, SignedPuts
from milepost_server.db.catalog import entries, runs
from milepost_server.db.catalog.runs import RunKey
from milepost_server.db.chunks import objects, uploads
from milepost_server.db.chunks.uploads import UploadKey
from milepost_server.db.paging import batches
from milepost_server.service import Service
from milepost_server.usecases import ingest
from milepost_server.usecases.chunks import StoredChunks

# The memory of one save, and the pipeline's share of it. The store's client makes copies besides.
ENCODING_BYTES, _PIPELINE_BYTES = 150 << 20, 100 << 20


def save(
    service: Service, upload: UploadKey, inputs: Sequence[Input], labels: Labels, attempt: int | None
) -> EntryDetail:
    is_folder = len(inputs) > 1 or "/" in inputs[0].name
    with contextlib.ExitStack() as scratch:
        snapshot = gather(inputs, is_folder, scratch)
        entry = _PlainSave(service, upload, SaveRequest(labels, attempt)).save(snapshot)
    assert entry is not None
    return detail_of(entry, snapshot)


class _PlainSave(SaveDriver):
    def __init__(self, service: Service, upload: UploadKey, request: SaveRequest) -> None:
        self._service, self._key, self._bases = service, upload, _Bases(service, upload.run)
        super().__init__(request, self._bases, Pool(lambda: Scratch(_PIPELINE_BYTES)), resumable=False)

    def _open(self) -> OpenUpload:
        return OwnUpload(self._service, self._key)

    def _baselines(self, snapshot: Snapshot) -> Sequence[Baseline]:
        return self._bases.baselines


class OwnUpload:
    """An upload whose objects the service writes itself."""

    formats: Collection[int] = FORMATS

    def __init__(self, service: Service, upload: UploadKey) -> None:
        self._service, self._upload = service, upload
        # The same request may be running beside this one, and have committed.
        self.entry = ingest.committed(service, upload)
        self._renew_at, self._renewing = 0.0, threading.Lock()

    def checksum(self, data: Bytes) -> str:
        """Nothing is signed, and the store's client adds a checksum of its own."""
        return ""

    def offer(self, digests: Sequence[str], bases: Sequence[str]) -> OfferReply:
        self._renew()
        return uploads.offer(self._service.database, self._upload, Offer(list(digests), list(bases)))

    def reserve(self, wanted: Sequence[NewObject]) -> SignedPuts:
        self._renew()
        service, project = self._service, self._upload.run.project
        reserved, stored = uploads.reserve(
            service.database, self._upload, wanted, service.settings.url_ttl_secs
        )
        puts = [
            SignedPut(suffix, new.digest, objects.key_of(project, new.digest, suffix), {})
            for new, suffix in reserved
        ]
        return SignedPuts(puts, [], stored)

    def put(self, new: NewObject, place: SignedPut, data: Bytes, attempt: Attempt) -> str:
        """No URL's expiry bounds this write, so a slow one may land after collection forgot its key."""
        attempt.may_be_doubled = False  # the slower of two would take back what the faster wrote
        self._renew()
        self._service.store.put(place.url, data.tobytes())
        with contextlib.suppress(Conflict):
            if uploads.pending(self._service.database, self._upload, [place.id]):
                return place.id
        self._service.store.delete([place.url])
        raise uploads.incomplete("the store took too long")

    def confirm(self, ids: Sequence[str]) -> Sequence[str]:
        uploads.confirm(self._service.database, self._upload, ids, self._service.settings.gc_grace_secs)
        return []

    def commit(self, wanted: Commit) -> Entry:
        return ingest.commit(self._service, self._upload, wanted)

    def close(self, failure: BaseException | None) -> None:
        with self._renewing:  # a thread that was left behind must not open it again
            self._renew_at = math.inf
        if failure:
            with contextlib.suppress(RecorderError):
                uploads.abort(self._service.database, self._upload, self._service.settings.gc_grace_secs)

    def _renew(self) -> None:
        with self._renewing:
            if time.monotonic() >= self._renew_at:
                lease_secs = self._service.settings.lease_secs
                uploads.open_or_renew(self._service.database, self._upload, lease_secs)
                self._renew_at = time.monotonic() + lease_secs / 4


class _Bases(ChunkCache):
    """The run's last saves, and those of their chunks that can be subtracted from."""

    def __init__(self, service: Service, run: RunKey) -> None:
        self._source = StoredChunks(service, run.project)
        self.baselines = []
        for owner, selector in _recent(service, run):
            with contextlib.suppress(NotFound, IntegrityError, DeserializeError):
                entry, digest = entries.get(service.database, owner, selector)
                self.baselines.append(
                    Baseline(self._source.manifests().view(digest).baseline, entry.version, entry.delta_from)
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
