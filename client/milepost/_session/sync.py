"""Sends the spools that dead processes left behind."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass

from milepost._client.job import Job
from milepost._client.routes import ServiceClient
from milepost._queue.disk import Disk
from milepost._queue.spool import LOG, REFUSED, SAVE, Spool
from milepost._save.cache import Cache
from milepost._save.saver import Saver
from milepost._session.outbox import Outbox
from milepost.errors import RecorderError, RunNotFound
from milepost_core.protocol.catalog import VISITOR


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
    return [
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


def send(service: ServiceClient, disk: Disk) -> Iterator[RecorderError]:
    """Send all that belongs to this service, and yield the error of each run for which that fails."""
    for origin in {spool.origin.run_id: spool.origin for spool in Spool.every(disk)}.values():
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
    for spool in Spool.every(disk):
        if str(spool.origin.address) == run and spool.adopt():
            shutil.rmtree(spool.folder)
            spool.close()
