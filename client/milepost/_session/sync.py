"""Sends the spools that dead processes left behind, and those of offline runs."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from milepost._client.job import Job
from milepost._client.routes import RunClient, ServiceClient
from milepost._queue import sightings
from milepost._queue.disk import Disk
from milepost._queue.locks import FileLock
from milepost._queue.spool import LOG, OFFLINE_URL, REFUSED, SAVE, Spool
from milepost._save.cache import Cache
from milepost._save.saver import Saver
from milepost._session.offline.ledger import Ledger, folders_in, home_of
from milepost._session.offline.receipts import Receipts
from milepost._session.offline.replay import Replay
from milepost._session.outbox import Outbox
from milepost.errors import Conflict, IntegrityError, RecorderError, RunNotFound
from milepost_core.protocol.catalog import VISITOR
from milepost_core.protocol.references import Address

_log = logging.getLogger("milepost")


@dataclass(frozen=True)
class Waiting:
    """One folder of the spool. `refused` counts files that are damaged, or that the service rejects."""

    run: str
    url: str
    saves: int
    telemetry_batches: int
    refused: int
    bytes: int
    folder: str


def waiting(disk: Disk) -> list[Waiting]:
    offline = []
    for folder in folders_in(disk.spools):
        try:
            if Receipts.of(ledger := Ledger(folder)).has_unsent(ledger):
                offline.append(describe(ledger))
        except IntegrityError:
            offline.append(
                Waiting(_run_of(folder), OFFLINE_URL, 0, 0, refused=1, bytes=0, folder=str(folder))
            )
    return offline + [
        Waiting(
            str(spool.origin.address),
            spool.origin.url,
            saves=len(spool.files(SAVE)),
            telemetry_batches=len(spool.files(LOG)),
            refused=len(spool.files(REFUSED)),
            bytes=spool.size(),
            folder=str(spool.folder),
        )
        for spool in Spool.every(disk)
        if spool.files(SAVE, LOG, REFUSED)
    ]


def describe(ledger: Ledger) -> Waiting:
    sent = Receipts.of(ledger)
    saves = sent.unsent_saves(ledger)
    refused = sum(save.id in sent.refused for save in saves)
    return Waiting(
        str(ledger.header.address),
        OFFLINE_URL,
        saves=len(saves) - refused,
        telemetry_batches=sent.unsent_batches(ledger),
        refused=refused,
        bytes=sum(save.entry.stored_bytes for save in saves),
        folder=str(ledger.folder),
    )


def send_offline(
    service: ServiceClient, disk: Disk, only: str | None, target: Address | None
) -> Iterator[RecorderError]:
    """Send the offline runs, or `only` one, and yield the errors. `target` is another name for it."""
    ledgers = []
    for folder in folders_in(disk.spools):
        try:
            ledgers.append(Ledger(folder))
        except IntegrityError as error:
            if only in (None, _run_of(folder)):
                yield error
    # A fork's parent may be among the others.
    for ledger in sorted(ledgers, key=lambda each: each.header.parent is not None):
        if only in (None, str(run := ledger.header.address)):
            try:
                yield from _replay(service, ledger, target)
            except RecorderError as error:
                yield type(error)(f"the offline run {run} is not sent in full: {error}", error.code)


def send_before_opening(client: RunClient, disk: Disk) -> None:
    """An online job goes on from what was saved offline, so that must arrive before the job holds the run."""
    for folder in folders_in(home_of(disk, client.address)):
        try:
            if Receipts.of(ledger := Ledger(folder)).has_unsent(ledger):
                _log.warning("milepost: %s has run offline, and that is sent first", client.address)
            for error in _replay(client, ledger, None):
                _log.error("milepost: %s", error)
        except (Conflict, IntegrityError) as error:
            _log.error("milepost: this job goes on without what %s saved offline: %s", client.address, error)


def _replay(service: ServiceClient, ledger: Ledger, target: Address | None) -> Iterator[RecorderError]:
    """The lock only spares the ranks of a job from all sending the same bytes."""
    with contextlib.ExitStack() as turn:
        with contextlib.suppress(OSError):
            turn.enter_context(FileLock(ledger.folder / "sending"))
        if target or Receipts.of(ledger).has_unsent(ledger.refresh()):
            yield from Replay(service, ledger, Cache(Disk.configured()), target).send()


def _run_of(folder: Path) -> str:
    """For a folder that cannot be read."""
    return "/".join(folder.parts[-3:-1])


def send(service: ServiceClient, disk: Disk, only: str | None = None) -> Iterator[RecorderError]:
    """Send what online jobs left for this service, and yield the error of each run for which that fails."""
    for origin in {spool.origin.run_id: spool.origin for spool in Spool.every(disk)}.values():
        if only not in (None, str(origin.address)):
            continue
        try:
            run = service.run(origin.address).info()
            if run.id != origin.run_id:
                raise RunNotFound(f"the run of that name at {service.url} is another one")
            for spool in Spool.every(disk):
                if spool.origin.run_id == run.id:
                    spool.requeue_refused_saves()
            job = Job(VISITOR, run.id)
            Outbox(service.run(origin.address, job), job, Saver(Cache(disk), run.parent)).close()
        except RecorderError as error:
            yield type(error)(f"{origin.address}, spooled for {origin.url}: {error}", error.code)


def discard(disk: Disk, run: str) -> None:
    for folder in list(folders_in(disk.spools)):
        with contextlib.suppress(IntegrityError):
            if str(address := (ledger := Ledger(folder)).header.address) != run:
                continue
            # The machine must go on knowing of the run's checkpoints, if the service has any.
            seen = sightings.read(disk, address)
            if seen and seen.run_id == ledger.header.id and not Receipts.of(ledger).versions:
                sightings.note(disk, address, ledger.base)
            shutil.rmtree(folder)
        if _run_of(folder) == run:
            shutil.rmtree(folder, ignore_errors=True)
    for spool in Spool.every(disk):
        if str(spool.origin.address) == run and spool.adopt():
            shutil.rmtree(spool.folder)
            spool.close()
