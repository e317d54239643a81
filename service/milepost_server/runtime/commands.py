"""What `milepost serve` and `milepost admin` do. The command line finds this through an entry point."""

import contextlib
import dataclasses
import logging
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from milepost_core.files.globs import FileFilter
from milepost_core.protocol.catalog import Selector
from milepost_core.protocol.errors import InvalidRequest
from milepost_core.protocol.references import parse_alias, parse_checkpoint
from milepost_server.auth.admin import admin_token
from milepost_server.jobs import background, collect, copying
from milepost_server.jobs import scrub as scrubbing
from milepost_server.journal import extract as extraction
from milepost_server.journal import recover as recovery
from milepost_server.journal.extract import Journaled
from milepost_server.runtime import logs, server
from milepost_server.service import assemble, open_store
from milepost_server.settings import Settings
from milepost_server.storage.own_urls import OwnUrls

_log = logging.getLogger(__name__)


def serve(host: str, port: int, workers: int, announce: Callable[[str, str], None]) -> None:
    """Serve until a signal ends it. `announce` gets the URL for this machine, and the admin token."""
    settings = Settings.from_environment()
    with contextlib.closing(_bind(host, port)) as listener, contextlib.ExitStack() as connections:
        # Also before workers start, so that a bad setting is one error and the database migrates once.
        service = connections.enter_context(assemble(settings))
        token = admin_token(settings)
        logs.configure(settings, token)
        listener.listen(server.BACKLOG)
        reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        url = f"http://{f'[{reachable}]' if ':' in reachable else reachable}:{listener.getsockname()[1]}"
        announce(url, token)
        _log.info(
            "Milepost is serving at %s, with its data in %s", url, settings.storage_url or settings.data_dir
        )
        if workers == 1:
            server.run(service, token, listener)
        else:
            # The workers take this process's choice, and do not each probe the store.
            agreed = settings.model_copy(update={"s3_checksum": service.store.checksum})
            server.supervise(workers, agreed, token, listener)
        background.finish(service)
        _log.info("Milepost has stopped")


def gc() -> dict[str, Any]:
    with assemble(Settings.from_environment(), pair=False) as service:
        return dataclasses.asdict(collect.collect(service))


def scrub(project: str | None, quick: bool) -> dict[str, Any]:
    with assemble(Settings.from_environment()) as service:
        return dataclasses.asdict(scrubbing.scrub(service, project, quick))


def recover() -> dict[str, Any]:
    with assemble(Settings.from_environment(), pair=False) as service:
        return dataclasses.asdict(recovery.recover(service))


def extract(
    checkpoint: str | None, folder: Path, only: FileFilter, overwrite: bool
) -> tuple[list[Journaled], list[str]]:
    """The checkpoint that it wrote, or without one all that there are; and the damaged journal entries."""
    # It signs no URL, and so needs no key.
    store = open_store(Settings.from_environment(), OwnUrls(""), read_only=True)
    if checkpoint and (alias := parse_alias(checkpoint)):
        checkpoint = extraction.alias_target(store, *alias)
    address, selector = parse_checkpoint(checkpoint) if checkpoint else (None, Selector())
    found, damaged = extraction.checkpoints(store, address)
    if address:
        found = [extraction.pick(found, address, selector)]
        extraction.write(store, found[0], folder, only, overwrite)
    return found, damaged


def copy(data_dir: Path) -> dict[str, Any]:
    settings = Settings.from_environment()
    if not (data_dir / "milepost.db").is_file():
        raise InvalidRequest(f"{data_dir} is not the data folder of an embedded installation")
    if not (settings.storage_url and settings.database_url):
        raise InvalidRequest("set MILEPOST_DATABASE_URL and MILEPOST_STORAGE_URL to where the copy should go")
    embedded = dict.fromkeys(("database_url", "storage_url", "s3_endpoint", "s3_public_endpoint"))
    with (
        assemble(settings.model_copy(update=embedded | {"data_dir": data_dir})) as source,
        assemble(settings, pair=False) as target,
    ):
        if target.database.is_sqlite:
            raise InvalidRequest(
                "MILEPOST_DATABASE_URL must name PostgreSQL; SQLite's file can simply be copied"
            )
        return dataclasses.asdict(copying.copy(source, target))


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP
    )
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InvalidRequest(f"cannot listen on {host}:{port}: {error.strerror}") from error
    return listener
