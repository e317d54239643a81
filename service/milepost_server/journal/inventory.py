"""Makes a project's table of objects say what the store holds."""

import contextlib
import dataclasses
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from milepost_core.engine.buffers import Buffer
from milepost_core.engine.reader import ChunkReader, ChunkSource
from milepost_core.engine.window import Attempt
from milepost_core.format.chunk import HEADER_BYTES, Bytes, Header, UnknownFormat
from milepost_core.format.root import Root
from milepost_core.protocol.errors import DeserializeError, IntegrityError
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.chunks import objects
from milepost_server.db.journal import gaps
from milepost_server.service import Service
from milepost_server.storage.store import Store, in_parallel
from milepost_server.usecases.chunks import StoredChunks


@dataclass(frozen=True, slots=True)
class _Found:
    digest: str
    suffix: str
    size: int
    base: str | None = None
    damaged_at: float | None = None
    format: int = 1


def take(service: Service, project: ProjectKey) -> None:
    mine = gaps.every_object(service.database, project)
    known = {
        (r.digest, r.suffix): _Found(r.digest, r.suffix, r.size, r.base, r.damaged_at, r.format) for r in mine
    }

    def examine(item: _Found) -> _Found:
        if (before := known.get((item.digest, item.suffix))) and before.size == item.size:
            return before
        key = objects.key_of(project, item.digest, item.suffix)
        if header := _header_of(service, key, item.digest, item.size):
            return dataclasses.replace(item, base=header.base, format=header.version)
        return dataclasses.replace(item, damaged_at=time.time())

    listed = [
        _Found(match[1], match[2], size)
        for key, size in service.store.listing(f"{project.uid}/")
        if size and (match := re.fullmatch(r"[0-9a-f]+/([0-9a-f]{64})/([0-9a-f]{16})", key))
    ]
    found = in_parallel(examine, listed)
    winners = _Choice(service.store, project).choose(found)
    quiet_at = time.time() + service.settings.url_ttl_secs
    rows = [
        dataclasses.asdict(item)
        | {"project_id": project.id, "writable_until": quiet_at, "chosen": True, "delete_after": None}
        | ({} if winners[item.digest] is item else _condemned(quiet_at + service.settings.gc_grace_secs))
        for item in found
    ]
    gaps.replace_objects(service.database, project, rows)


def fill_gaps(service: Service, project: ProjectKey) -> None:
    """Take up what has been put back. A manifest that has returned names more chunks to look for."""
    _adopt(service, project)
    for upload in gaps.unlisted(service.database, project):
        digests = chunks_named(service, project, upload.manifest)
        if gaps.UNLISTED in digests:  # a root that has returned names parts, which may have too
            gaps.relist(service.database, project, upload, digests)
            _adopt(service, project)
            digests = chunks_named(service, project, upload.manifest)
        gaps.relist(service.database, project, upload, digests)
    _adopt(service, project)


def _adopt(service: Service, project: ProjectKey) -> None:
    for digest in gaps.absent(service.database, project):
        for key, size in service.store.listing(objects.key_of(project, digest, "")):
            if header := _header_of(service, key, digest, size):
                gaps.adopt(service.database, project, header, key.rpartition("/")[2], size)


def chunks_named(service: Service, project: ProjectKey, manifest: str) -> set[str]:
    named = {manifest}
    with contextlib.suppress(IntegrityError, DeserializeError):
        reader = StoredChunks(service, project).manifests()
        if isinstance(stored := reader.read(manifest), Root):
            named.update(stored.parts)
        for part in reader.parts(stored.parts) if isinstance(stored, Root) else [stored]:
            named.update(chunk.digest for chunk in part.chunks)
        return named
    return {*named, gaps.UNLISTED}


def _header_of(service: Service, key: str, digest: str, size: int) -> Header | None:
    """None unless the object begins as one of that digest should."""
    head = service.store.get(key, min(size, HEADER_BYTES))
    try:
        header = Header.parse(np.frombuffer(head or b"", np.uint8))
    except UnknownFormat as error:
        header = error.header
    except IntegrityError:
        return None
    return header if header.digest == digest else None


def _condemned(delete_after: float) -> dict[str, Any]:
    return {"chosen": None, "damaged_at": None, "delete_after": delete_after}


class _Choice(ChunkSource):
    """A digest may have several objects: the losers of a race, or a damaged one and its replacement."""

    def __init__(self, store: Store, project: ProjectKey) -> None:
        self._store, self._project = store, project
        self._winners: dict[str, _Found] = {}

    def choose(self, found: Sequence[_Found]) -> dict[str, _Found]:
        # One stored alone comes first, as only that can be a base; and so bases are settled first.
        rivals = defaultdict(list)
        for item in sorted(found, key=lambda item: item.base is not None):
            rivals[item.digest].append(item)
            self._winners.setdefault(item.digest, item)
        for digest, candidates in rivals.items():
            if len(candidates) > 1:
                for candidate in candidates:
                    self._winners[digest] = candidate
                    with contextlib.suppress(IntegrityError, DeserializeError):
                        ChunkReader(self).read(digest)
                        break
        return self._winners

    def fetch(self, digest: str, buffer: Buffer, attempt: Attempt) -> Bytes:
        item = self._winners.get(digest)
        data = item and self._store.get(objects.key_of(self._project, digest, item.suffix))
        return np.frombuffer(data or b"", np.uint8)
