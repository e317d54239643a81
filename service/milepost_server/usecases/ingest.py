"""The steps of an upload that involve both the catalog and the store. No transaction spans store I/O."""

import logging
from collections.abc import Sequence

from milepost_core.format.chunk import FORMATS
from milepost_core.format.manifest import Manifest
from milepost_core.format.root import Root
from milepost_core.protocol.catalog import Entry
from milepost_core.protocol.errors import IntegrityError, InvalidRequest, RecorderError
from milepost_core.protocol.uploads import Commit, Confirmed, NewObject, SignedPut, SignedPuts, Upload
from milepost_server.db.catalog import commits, retention
from milepost_server.db.chunks import objects, uploads
from milepost_server.db.chunks.uploads import UploadKey
from milepost_server.journal import writer
from milepost_server.service import Service
from milepost_server.usecases.chunks import StoredChunks

_log = logging.getLogger(__name__)


def committed(service: Service, upload: UploadKey) -> Entry | None:
    """The answer to a repeated request, whose first try may have ended before writing the journal."""
    if (entry := commits.committed(service.database, upload)) is not None:
        writer.flush(service, upload.run.id)
    return entry


def open_upload(service: Service, upload: UploadKey) -> Upload:
    lease_secs = service.settings.lease_secs
    if (entry := committed(service, upload)) is None:
        service.require_room(0)
        uploads.open_or_renew(service.database, upload, lease_secs)
    return Upload(service.store.checksum, lease_secs, entry, list(FORMATS))


def sign(service: Service, upload: UploadKey, wanted: Sequence[NewObject], part: int | None) -> SignedPuts:
    ttl_secs = service.settings.url_ttl_secs
    service.require_room(sum(new.size for new in wanted))
    puts = []
    reserved, stored = uploads.reserve(service.database, upload, wanted, ttl_secs, reuse=True, part=part)
    for new, suffix in reserved:
        key = objects.key_of(upload.run.project, new.digest, suffix)
        puts.append(
            SignedPut(suffix, new.digest, *service.store.sign_put(key, new.size, new.checksum, ttl_secs))
        )
    settled = {*stored, *(put.digest for put in puts)}
    return SignedPuts(puts, [new.digest for new in wanted if new.digest not in settled], stored)


def confirm(service: Service, upload: UploadKey, ids: Sequence[str]) -> Confirmed:
    pending = uploads.pending(service.database, upload, ids)
    sizes = service.store.sizes([item.key for item in pending])
    there = {item.suffix for item, size in zip(pending, sizes, strict=True) if size == item.size}
    uploads.confirm(service.database, upload, there, service.settings.gc_grace_secs)
    return Confirmed([item.suffix for item in pending if item.suffix not in there])


def commit(service: Service, upload: UploadKey, wanted: Commit) -> Entry:
    if (entry := committed(service, upload)) is not None:
        return entry
    manifest = uploaded_manifest(service, upload, wanted.manifest)
    if not isinstance(manifest, Manifest) or manifest.split is not None:
        raise InvalidRequest("the manifest is of a joint save; commit each of its parts instead")
    digests = [wanted.manifest, *{chunk.digest for chunk in manifest.chunks}]
    checked_id, _ = uploads.check_complete(service.database, upload, digests)
    contents = commits.Contents(
        kind=manifest.kind,
        full_bytes=manifest.full_bytes,
        num_tensors=len(manifest.named_tensors()),
        has_nan=any(tensor.has_nan for tensor in manifest.tensors),
    )
    return publish(service, upload, checked_id, wanted, contents)


def uploaded_manifest(service: Service, upload: UploadKey, digest: str) -> Manifest | Root:
    try:
        return StoredChunks(service, upload.run.project).manifests().read(digest)
    except IntegrityError as error:
        raise uploads.incomplete(f"the manifest cannot be read ({error})") from error


def publish(
    service: Service, upload: UploadKey, checked_id: int, wanted: Commit, contents: commits.Contents
) -> Entry:
    database, lease_secs = service.database, service.settings.lease_secs
    entry, retention_is_due = commits.commit(database, upload, checked_id, wanted, contents, lease_secs)
    try:
        if retention_is_due:
            entry.warnings.extend(retention.after_commit(database, upload.run, entry.version))
    except RecorderError as error:  # the entry is safe, and collection will see that retention is due
        _log.warning("retention for %s must wait: %s", upload.run, error)
    writer.flush(service, upload.run.id)
    return entry
