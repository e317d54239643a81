"""What a running service consists of, and how it is put together from its settings."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from milepost_core.protocol.errors import InvalidRequest
from milepost_server.db import installation
from milepost_server.db.database import Database
from milepost_server.disk import Disk
from milepost_server.journal.pairing import IDENTITY_KEY, Pairing
from milepost_server.settings import Settings
from milepost_server.storage.folder import FolderStore
from milepost_server.storage.own_urls import OwnUrls
from milepost_server.storage.store import Store


@dataclass(frozen=True)
class Service:
    settings: Settings
    database: Database
    store: Store
    pairing: Pairing
    urls: OwnUrls

    def check_ready(self) -> None:
        """Raise unless a save could succeed."""
        installation.check_writable(self.database)
        self.store.check(IDENTITY_KEY)
        self.pairing.require()
        self.require_room(0)

    @property
    def disks(self) -> list[Disk]:
        return [disk for disk in (self.database.disk, self.store.disk) if disk]

    def require_room(self, size: int) -> None:
        """For a save that will add this much to the store."""
        self.database.require_room()
        if self.store.disk:
            self.store.disk.require(size)


@contextlib.contextmanager
def assemble(settings: Settings, pair: bool = True) -> Iterator[Service]:
    """Connect, migrate, and check that the database and the store belong together."""
    try:
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidRequest(f"MILEPOST_DATA_DIR cannot be used: {error}") from error
    url = settings.database_url
    with contextlib.closing(
        Database(url.get_secret_value() if url else settings.data_dir / "milepost.db")
    ) as database:
        urls = OwnUrls(installation.install(database).signing_key)
        store = open_store(settings, urls)
        service = Service(settings, database, store, Pairing(database, store), urls)
        if pair:
            service.pairing.check()
        yield service


def open_store(settings: Settings, urls: OwnUrls, read_only: bool = False) -> Store:
    url = urlsplit(settings.storage_url or "")
    if url.scheme == "s3" and url.netloc:
        from milepost_server.storage.s3 import S3Store  # boto3 takes a while to import

        return S3Store(url.netloc, url.path.strip("/"), settings, read_only)
    if settings.s3_endpoint or settings.s3_public_endpoint:
        raise InvalidRequest("an S3 endpoint is set, so MILEPOST_STORAGE_URL must be s3://BUCKET/PREFIX")
    if settings.storage_url is None:
        return FolderStore(settings.data_dir / "blobs", urls, read_only)
    if url.scheme == "file" and not url.netloc and url.path.startswith("/"):
        return FolderStore(Path(url2pathname(url.path)), urls, read_only)
    raise InvalidRequest("MILEPOST_STORAGE_URL must be s3://BUCKET/PREFIX or file:///FOLDER")
