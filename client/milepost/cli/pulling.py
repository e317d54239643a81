"""`milepost pull` and `milepost link`."""

from pathlib import Path
from typing import Annotated, TypeAlias

import typer

from milepost import references
from milepost._client import settings
from milepost._load import exporting
from milepost._load.exporting import Choice, Format
from milepost._session.connection import Connection
from milepost.cli.names import CheckpointName, spell
from milepost.cli.remote import connect_to, resolve
from milepost.cli.terminal import AsJson, Yes, confirm, print_json, report
from milepost.cli.units import seconds
from milepost.errors import InvalidRequest
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Mode, RunSettings, Selector
from milepost_core.protocol.links import NewLink

Files: TypeAlias = Annotated[list[str] | None, typer.Option("--files", help="Only these files, by glob.")]
Exclude: TypeAlias = Annotated[list[str] | None, typer.Option("--exclude", help="Not these files, by glob.")]


def pull(
    checkpoint: CheckpointName,
    folder: Annotated[Path, typer.Argument(help="Where its files go.")] = Path(),
    keys: Annotated[
        list[str] | None, typer.Option("--keys", help="Only these tensors, by glob, as one file.")
    ] = None,
    yes: Yes = False,
    as_json: AsJson = False,
    files: Files = None,
    exclude: Exclude = None,
    strip_prefix: Annotated[
        str | None, typer.Option(help="To take off the tensors' names, such as model.")
    ] = None,
    form: Annotated[Format | None, typer.Option("--format", help="Write one file of this format.")] = None,
    name: Annotated[str | None, typer.Option(help="Pick among the checkpoints with this label.")] = None,
    metric: Annotated[str | None, typer.Option(help="For @best; by default the run's own.")] = None,
    mode: Annotated[Mode | None, typer.Option(help="Which end of the metric is best.")] = None,
    whole_run: Annotated[
        bool, typer.Option("--all", help="All of the run's checkpoints, with its settings and history.")
    ] = False,
) -> None:
    """Write a checkpoint's files into a folder. A record becomes a safetensors file."""
    more = wire.parse(Selector, {"name": name, "metric": metric, "mode": mode})
    if whole_run:
        if "@" in checkpoint or more != Selector():
            raise InvalidRequest("--all takes a run, such as project/run, and no choice of a checkpoint")
        connect_to(checkpoint).info()  # with the patience of somebody at a prompt
        written = references.export_run(
            checkpoint,
            folder,
            keys=keys,
            files=files,
            exclude=exclude,
            strip_prefix=strip_prefix,
            format=form,
        )
        listed = [{"version": version, "folder": str(path)} for version, path in written.items()]
        report(as_json, listed, f"{folder} has {len(written)} checkpoint(s) of {checkpoint}, and its history")
        return
    if (metric or mode) and "@best" not in checkpoint:
        raise InvalidRequest("--metric and --mode say which checkpoint is best, so they go with @best")
    choice = Choice.of(keys, files, exclude, strip_prefix, form)
    client, found = resolve(checkpoint, more)
    connection = Connection(client.address, settings.endpoint(), RunSettings(), "read")
    connection.saver.cache = connection.saver.cache.read_only()
    picked = Selector(version=found.version)
    try:
        entry = exporting.write_checkpoint(connection, connection.client, picked, folder, choice, yes)
    except InvalidRequest as error:
        if error.code != "file_exists":
            raise
        confirm(f"{error}. Overwrite it, and any others?", yes)
        entry = exporting.write_checkpoint(connection, connection.client, picked, folder, choice, True)
    finally:
        connection.close(None)
    if as_json:
        print_json({**vars(found), "tensor_names": entry.tensor_names, "files": entry.files})
    else:
        print(f"Wrote {spell(entry)} to {folder}")


def link(
    checkpoint: CheckpointName,
    file: Annotated[str | None, typer.Argument(help="One of its files. By default, all of it.")] = None,
    expires: Annotated[str, typer.Option(help="How long it lasts, up to 7d.")] = "1h",
    as_json: AsJson = False,
) -> None:
    """Print a URL that downloads a checkpoint or one of its files, and needs no token."""
    wanted = wire.parse(NewLink, {"file": file, "expires_in_secs": seconds(expires, "--expires")})
    client, found = resolve(checkpoint)
    made = client.link(found.version, wanted)
    report(as_json, made, made.url)
