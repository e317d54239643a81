"""`milepost push`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from milepost._client import settings
from milepost._client.routes import ServiceClient
from milepost._progress import progress
from milepost._queue.disk import Disk
from milepost._save.cache import Cache
from milepost._save.saver import ClientSave, Saver
from milepost.cli.names import RunName, spell
from milepost.cli.remote import connect
from milepost.cli.terminal import AsJson, note, print_json, warn
from milepost.cli.units import size
from milepost_core.engine.driver import SaveRequest
from milepost_core.engine.tensors import detail_of
from milepost_core.files import local
from milepost_core.files.contents import UNKNOWN
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Labels
from milepost_core.protocol.references import Address, parse_metrics


def push(
    path: Annotated[Path, typer.Argument(help="A file or a folder.")],
    run: RunName,
    name: Annotated[str | None, typer.Option(help="A label.")] = None,
    step: int | None = None,
    tag: Annotated[list[str] | None, typer.Option(help="May be given several times.")] = None,
    metric: Annotated[list[str] | None, typer.Option(help="NAME=VALUE; may be given several times.")] = None,
    as_json: AsJson = False,
) -> None:
    """Store a file or a folder as a checkpoint, and make the run if it is new."""
    address, metrics = Address.parse(run), parse_metrics(metric or [])
    given = {"name": name, "step": step, "tags": tag or [], "metrics": metrics, "timestamp_secs": time.time()}
    labels = wire.parse(Labels, given)
    with local.reading(path) as files, progress(f"saving {path}", files.nbytes) as advance:
        found = connect().run(address).as_visitor().open()
        # Once the service has answered, the upload has the retry budget of a job.
        client = ServiceClient(settings.endpoint()).run(address).as_visitor(found.id)
        saver = Saver(Cache(Disk.configured()), found.parent)
        stored = ClientSave(client, saver, SaveRequest(labels)).save(files, advance)
    assert stored is not None
    entry = detail_of(stored, files)
    for notice in entry.warnings:
        warn(notice.detail)
    if as_json:
        print_json(entry)
        return
    for file in entry.files or []:
        # In a folder, files of other kinds are to be expected; a damaged one is not.
        if file.note and (entry.kind == "file" or file.note != UNKNOWN):
            note(f"{file.name}: {file.note}" + "; stored as plain bytes" * (file.format is None))
    sizes = f"{size(entry.full_bytes)} with {entry.num_tensors} tensor(s)"
    print(f"{spell(entry)}: {sizes}, which added {size(entry.stored_bytes)} to the store")
