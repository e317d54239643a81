"""The routes of saving and loading, answered from the folders of an offline run's saves."""

import abc
import contextlib
import copy
import dataclasses
import os
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import numpy as np

from milepost._client.http import Reply
from milepost._client.job import Job, new_id
from milepost._client.routes import RunClient
from milepost._client.settings import Endpoint
from milepost._queue.disk import Disk
from milepost._queue.spool import OFFLINE_URL
from milepost._session.offline import lines
from milepost._session.offline.history import History
from milepost._session.offline.ledger import Event, Ledger, Save
from milepost._session.offline.objects import SaveFolder
from milepost.errors import CheckpointNotFound, Conflict, IntegrityError, InvalidRequest
from milepost_core.engine.buffers import Buffer
from milepost_core.engine.codec import Codec, Elements, encoded_bound
from milepost_core.engine.window import Attempt
from milepost_core.files.local import flush
from milepost_core.format import summaries
from milepost_core.format.chunk import FORMATS, digest_of
from milepost_core.format.manifest import Manifest
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Entry, Labels, Lease, Prune, Selector
from milepost_core.protocol.references import Address
from milepost_core.protocol.uploads import (
    GIVEN_UP,
    Commit,
    Confirmed,
    Locations,
    NewObject,
    Offer,
    OfferReply,
    Part,
    Progress,
    SignedPut,
    SignedPuts,
    Upload,
)

# Nothing here runs out. It is how long a rank waits for another's part before it reports that.
_LEASE_SECS = 120
_FAILURE = "failure"


class OfflineTransfers(RunClient, abc.ABC):
    """A "URL" is a save's id and a digest. A route that no method here answers raises, and sends nothing."""

    job: Job

    def __init__(self, disk: Disk, ledger: Ledger, job: Job) -> None:
        super().__init__(Endpoint(OFFLINE_URL, token=""))
        self.address, self.job = ledger.header.address, job
        self.disk, self.ledger, self.history = disk, ledger, History(ledger)
        # The uploads and leases of this process, each with the id of the save that it holds.
        self._held: dict[str, tuple[str, contextlib.ExitStack]] = {}

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": {}}

    def run(self, address: Address, job: Job | None = None) -> RunClient:
        if address != self.address:
            self._refuse(f"reading {address}")
        other = copy.copy(self)
        other.job = job or self.job
        return other

    def _prepare(self, method: str, path: str, body: Any, query: dict[str, Any]) -> NoReturn:
        self._refuse(f"this call ({method} {path})")

    def _refuse(self, what: str) -> NoReturn:
        raise InvalidRequest(f"{self.address} is open offline, and {what} needs the service", "offline")

    def signed(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        attempt: Attempt,
        body: memoryview | None = None,
        into: Buffer | None = None,
        on_part: Callable[[], None] = lambda: None,
    ) -> Reply:
        attempt.may_be_doubled = False
        save_id, digest = url.split("/")
        if body is None:
            return Reply(200, self._folder(save_id).fetch(digest, into or Buffer(0), attempt).data)
        self._put(self._folder(save_id), digest, body)
        on_part()
        return Reply(200, memoryview(b""))

    # Saving. No object is a difference, so that no save depends on another.

    def open_upload(self, upload: str) -> Upload:
        if (entry := self._committed(upload)) is None and upload not in self._held:
            with lines.writing(self.ledger.folder):
                self._folder(upload).create()
                if held := self._folder(upload).hold():
                    self._held[upload] = upload, held
        return Upload("crc32", _LEASE_SECS, entry, list(FORMATS))

    def offer(self, upload: str, offer: Offer, part: int | None = None) -> OfferReply:
        folder = self._folder(upload).path
        return OfferReply([digest for digest in offer.digests if not (folder / digest).exists()], {}, [])

    def sign_puts(self, upload: str, objects: list[NewObject], part: int | None = None) -> SignedPuts:
        puts = [
            SignedPut(new.digest, new.digest, f"{upload}/{new.digest}", {}) for new in objects if not new.base
        ]
        return SignedPuts(puts, [new.digest for new in objects if new.base], [])

    def confirm(self, upload: str, ids: list[str]) -> Confirmed:
        return Confirmed([])

    def commit(self, upload: str, wanted: Commit) -> Entry:
        manifest = self._complete(upload, wanted.manifest)
        return self._publish(upload, wanted, any(tensor.has_nan for tensor in manifest.tensors))

    def commit_part(self, upload: str, part: Part, wanted: Commit) -> Progress:
        summary = summaries.summarize(self._complete(upload, wanted.manifest), part.number)
        with lines.writing(path := self._folder(upload).path / "parts"):
            lines.create(path / f"{part.number}-of-{part.count}", wire.dumps([wanted, summary.hex()]))
        self._release(upload)
        return self.parts(upload)

    def parts(self, upload: str) -> Progress:
        """Whichever rank first sees all the parts commits them."""
        folder = self._folder(upload)
        if entry := self._committed(upload):
            return Progress(entry)
        try:
            if (failure := folder.path / _FAILURE).exists():
                raise Conflict(lines.decode(failure.read_bytes(), failure), GIVEN_UP)
            paths = {int(path.name.split("-")[0]): path for path in folder.path.glob("parts/*-of-*")}
            count = max((int(path.name.split("-")[-1]) for path in paths.values()), default=1)
            if missing := [number for number in range(count) if number not in paths]:
                return Progress(None, missing[:8], len(missing), folder.path.stat().st_mtime, _LEASE_SECS)
            parts = [lines.decode(paths[number].read_bytes(), paths[number]) for number in range(count)]
        except FileNotFoundError:
            if entry := self._committed(upload):  # and retention has deleted it already
                return Progress(entry)
            raise Conflict(f"{folder.path} has been removed", GIVEN_UP) from None
        root, totals = summaries.make_root(
            (each["manifest"], bytes.fromhex(summary)) for each, summary in parts
        )
        digest = digest_of(raw := np.frombuffer(root.pack(), np.uint8))
        out = np.empty(encoded_bound(len(raw)), np.uint8)
        self._put(folder, digest, Codec().encode(raw, digest, Elements(), out).data)
        wanted = dataclasses.replace(wire.parse(Commit, parts[0][0]), manifest=digest)
        return Progress(self._publish(upload, wanted, totals.has_nan))

    def give_up(self, upload: str, reason: str) -> None:
        self._release(upload)
        with contextlib.suppress(OSError):
            lines.create(self._folder(upload).path / _FAILURE, wire.dumps(f"the save was given up {reason}"))

    def abort(self, upload: str) -> None:
        self._release(upload)
        if not self._committed(upload):
            self._folder(upload).remove()

    # Loading.

    def take_lease(self, selector: Selector) -> Lease:
        entry = self.find(selector)
        save = self.ledger.kept.get(entry.version)
        if not (save and (held := self._folder(save.id).hold())):
            raise self._gone(entry)
        self._held[lease := new_id()] = save.id, held
        urls = {digest: f"{save.id}/{digest}" for digest in os.listdir(self._folder(save.id).path)}
        plain = Entry(**{name: getattr(entry, name) for name in Entry.__dataclass_fields__})
        return Lease(lease, plain, save.manifest, _LEASE_SECS, urls)

    def sign_gets(self, digests: list[str]) -> Locations:
        held = [save_id for save_id, _ in list(self._held.values())]
        return Locations(
            {
                digest: f"{save_id}/{digest}"
                for save_id in held
                for digest in digests
                if (self._folder(save_id).path / digest).exists()
            }
        )

    def renew_lease(self, lease: str) -> None:
        pass

    def end_lease(self, lease: str) -> None:
        self._release(lease)

    def _gone(self, entry: Entry) -> CheckpointNotFound:
        where = (
            "has been sent, and only the service has it now" if entry.is_stored() else "has left the spool"
        )
        return CheckpointNotFound(f"{self.address}@{entry.version} {where}")

    def _folder(self, save_id: str) -> SaveFolder:
        return SaveFolder(self.ledger, save_id)

    def _release(self, key: str) -> None:
        if held := self._held.pop(key, None):
            held[1].close()

    def _put(self, folder: SaveFolder, digest: str, data: memoryview) -> None:
        with lines.writing(self.disk.spools), self.disk.creating(folder.path / digest, len(data)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def _complete(self, upload: str, digest: str) -> Manifest:
        folder = self._folder(upload)
        with contextlib.suppress(IntegrityError):
            manifest = folder.manifests.read(digest)
            assert isinstance(manifest, Manifest)
            if folder.exists() and all((folder.path / each.digest).exists() for each in manifest.chunks):
                return manifest
        self._release(upload)
        raise Conflict(f"files of {folder.path} were removed while it was written", "upload_incomplete")

    def _committed(self, upload: str) -> Entry | None:
        save = self.ledger.refresh().saves.get(upload)
        return self._described(save) if save else None

    @abc.abstractmethod
    def _described(self, save: Save) -> Entry:
        """As it is now or, if it has been deleted, as it was."""

    def _publish(self, upload: str, wanted: Commit, has_nan: bool) -> Entry:
        """Retention deletes nothing until the objects, their names and the event are all on the disk."""
        folder, ledger = self._folder(upload), self.ledger
        outline = folder.manifests.view(wanted.manifest).outline
        with lines.writing(ledger.folder):
            for path in (folder.path, folder.path.parent, ledger.folder):
                flush(path)
            stored_bytes = sum(path.stat().st_size for path in folder.path.glob("?" * len(wanted.manifest)))
        given: dict[str, Any] = {name: getattr(wanted, name) for name in Labels.__dataclass_fields__}
        given["tags"] = sorted(set(wanted.tags))
        entry = Entry(
            **given,
            version=0,
            run=str(self.address),
            kind=outline.kind,
            full_bytes=outline.full_bytes,
            stored_bytes=stored_bytes,
            num_tensors=len(outline.named_tensors()),
            has_nan=has_nan,
            created_at=time.time(),
        )
        position = wanted.logged_step if wanted.step is None else wanted.step
        position = self.history.last_step() if position is None else position

        def numbered() -> Event | None:
            placed = dataclasses.replace(
                entry, version=ledger.last_version + 1, attempt=wanted.attempt or ledger.attempt
            )
            return (
                None
                if upload in ledger.saves
                else Event(self.job.id, save=Save(upload, placed, wanted.manifest, position))
            )

        ledger.add(numbered)
        self._release(upload)
        if not ledger.retention.keeps_everything():
            self.prune(Prune())
        return self._described(ledger.saves[upload])
