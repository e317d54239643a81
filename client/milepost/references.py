"""Reading checkpoints by name, such as `project/run@best`, with no run to open.

A reference is `project/run` and then `@12`, `@latest`, `@tag:NAME`, `@best` or `@best:METRIC:max`; or it is
an alias, such as `project@production`. Each function takes `url` and `token` as `ExperimentRun` does, and
needs only a token that may read.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Unpack

from milepost._catalog import Label, Selectors, selector
from milepost._client.routes import ServiceClient
from milepost._client.settings import endpoint
from milepost._load import downloads, driver, exporting
from milepost._load.exporting import Choice, Format
from milepost._session.connection import Connection
from milepost_core.files.globs import FileFilter, Globs
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import RunSettings, Selector
from milepost_core.protocol.links import NewLink
from milepost_core.protocol.references import Address, narrowed_by


def load(
    reference: str,
    device: Any = None,
    *,
    keys: Globs = None,
    into: Any = None,
    strict: bool = True,
    name: Label = None,
    url: str | None = None,
    token: str | None = None,
    **selectors: Unpack[Selectors],
) -> Any:
    """As `RemoteCheckpointRecorder.load`, whose arguments and errors it has.

    milepost.load("vision/resnet@best", into={"model": model})
    """
    with _opened(reference, selector(name, selectors), url, token) as (connection, picked):
        options = {"device": device, "keys": keys, "into": into, "strict": strict}
        return driver.load(connection, connection.client, picked, **options)[0]


def download(
    reference: str,
    *,
    files: Globs = None,
    exclude: Globs = None,
    name: Label = None,
    url: str | None = None,
    token: str | None = None,
    **selectors: Unpack[Selectors],
) -> Path:
    """A cached folder with a checkpoint's files. Each is fetched once for all processes on the machine.

        AutoModel.from_pretrained(milepost.download("nlp/tuned@best", exclude=["optimizer.pt"]))

    Args:
        files, exclude: Globs over file names. A record is one safetensors file.
        name, selectors: These narrow the reference, as for `RemoteCheckpointRecorder.entry`.

    Raises:
        NotFound: There is no such checkpoint, or a glob of `files` matches nothing.
    """
    only = FileFilter.of(files, exclude)
    with _opened(reference, selector(name, selectors), url, token) as (connection, picked):
        return downloads.folder_for(connection, connection.client, picked, only)


def link(
    reference: str,
    file: str | None = None,
    *,
    expires_in_secs: float = NewLink.expires_in_secs,
    url: str | None = None,
    token: str | None = None,
) -> str:
    """A URL that gives one file of a checkpoint, or else all of it, to anyone, until it expires.

    It stays with the version that the reference means now, and ends early if the token is revoked.

    Raises:
        NotFound: There is no such checkpoint or file.
    """
    wanted = wire.parse(NewLink, {"file": file, "expires_in_secs": expires_in_secs})
    with _opened(reference, Selector(), url, token) as (connection, picked):
        return connection.client.link(connection.client.find(picked).version, wanted).url


def export_run(
    run: str,
    folder: str | os.PathLike[str],
    *,
    keys: Globs = None,
    files: Globs = None,
    exclude: Globs = None,
    strip_prefix: str | None = None,
    format: Format | None = None,
    url: str | None = None,
    token: str | None = None,
) -> dict[int, Path]:
    """Write a run's checkpoints, settings and history into a folder. Returns each version's own folder.

    A second call writes only the checkpoints that are new. The options are those of `load_files`.

    Raises:
        IntegrityError: A checkpoint is damaged. All the others have been written.
    """
    choice = Choice.of(keys, files, exclude, strip_prefix, format)
    with _opened(str(Address.parse(run)), Selector(), url, token) as (connection, _):
        connection.saver.cache = connection.saver.cache.read_only()
        return {entry.version: path for entry, path in exporting.write_run(connection, Path(folder), choice)}


@contextlib.contextmanager
def _opened(
    reference: str, more: Selector, url: str | None, token: str | None
) -> Iterator[tuple[Connection, Selector]]:
    service = endpoint(url, token)
    client, picked = ServiceClient(service).checkpoint(wire.parse(str, reference, "the reference"))
    connection = Connection(client.address, service, RunSettings(), "read")
    try:
        yield connection, narrowed_by(picked, more)
    finally:
        connection.close(None)
