"""Commands that run the service's own code, which only the `server` extra can."""

import importlib.metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from milepost._client import settings
from milepost.cli.pulling import Exclude, Files
from milepost.cli.terminal import AsJson, note, print_json, print_table, report, warn
from milepost.cli.units import size
from milepost.errors import InvalidRequest
from milepost_core.files.globs import FileFilter

admin = typer.Typer(no_args_is_help=True, help="Maintenance. Run it with the service's own settings.")


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8470,
    workers: Annotated[int, typer.Option(min=1, max=256, help="How many processes answer requests.")] = 1,
) -> None:
    """Run the service: on SQLite and a local folder, unless MILEPOST_* variables say otherwise."""
    _commands().serve(host, port, workers, _announce)


@admin.command()
def gc(as_json: AsJson = False) -> None:
    """Apply retention and free what nothing needs. It is safe beside a running service."""
    done = _commands().gc()
    if as_json:
        print_json(done)
    else:
        print(
            "deleted {entries_deleted} checkpoint(s) and {objects_deleted} object(s), "
            "freeing {bytes_freed:,} bytes; "
            "{objects_waiting} object(s) wait for their URLs or the grace to expire".format(**done)
        )
        if kept := done["bytes_left_as_versions"]:
            note(f"The bucket keeps {kept:,} bytes as old versions, until a lifecycle rule expires them.")


@admin.command()
def scrub(
    project: Annotated[str | None, typer.Argument(help="By default, all.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Check sizes only, and read no chunk.")] = False,
    as_json: AsJson = False,
) -> None:
    """Read the store back, and name the checkpoints that lack a chunk. Exits with 1 if any does."""
    done = _commands().scrub(project, quick)
    lines = [f"{kind}: {key}" for kind in ("missing", "damaged") for key in done[kind]]
    lines += [f"needs a newer Milepost: {key}" for key in done["too_new"]]
    lines += [f"cannot be loaded whole: {name}" for name in done["checkpoints_hit"]]
    counts = {name: len(value) if isinstance(value, list) else value for name, value in done.items()}
    lines.append(
        "checked {chunks_checked:,} chunk(s): {missing} missing, {damaged} damaged, "
        "{checkpoints_hit} checkpoint(s) hit; wrote {records_rewritten} journal entries anew".format(**counts)
    )
    report(as_json, done, "\n".join(lines))
    if done["checkpoints_hit"]:
        note("Saving the same bytes again, in any run of the project, heals them.")
    if done["checkpoints_hit"] or done["too_new"]:
        raise typer.Exit(1)


@admin.command()
def recover(as_json: AsJson = False) -> None:
    """Rebuild an empty or restored database from the store. Exits with 1 if anything is not whole."""
    done = _commands().recover()
    lines = [f"damaged: {key}" for key in done["damaged_records"]]
    lines += [f"cannot be loaded whole: {name}" for name in done["checkpoints_hit"]]
    summary = "the database now has {projects} project(s), {runs} run(s) and {checkpoints} checkpoint(s)"
    unneeded = "the database knows all that the store holds; nothing was changed"
    report(as_json, done, "\n".join([*lines, summary.format(**done) if done["needed"] else unneeded]))
    if lines:
        raise typer.Exit(1)


@admin.command()
def copy(
    data_dir: Annotated[
        Path, typer.Argument(help="The data folder of the embedded service. Stop that first.")
    ],
    as_json: AsJson = False,
) -> None:
    """Copy an embedded installation into the PostgreSQL database and the store that the settings name."""
    done = _commands().copy(data_dir)
    report(
        as_json, done, "copied {objects:,} object(s) of {bytes:,} bytes, and {rows:,} row(s)".format(**done)
    )


@admin.command()
def extract(
    checkpoint: Annotated[
        str | None, typer.Argument(help="Such as project/run@12. Without one, list what the store has.")
    ] = None,
    folder: Annotated[Path, typer.Argument(help="Where its files go.")] = Path(),
    files: Files = None,
    exclude: Exclude = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Overwrite files that exist.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint's files from the store alone, with no service and no database. It only reads."""
    found, damaged = _commands().extract(checkpoint, folder, FileFilter.of(files, exclude), yes)
    for key in damaged:
        warn(f"the journal entry {key} is damaged, so what it describes may be missing or out of date")
    if as_json:
        print_json(found[0] if checkpoint else found)
    elif checkpoint:
        print(f"Wrote {found[0].run}@{found[0].version} to {folder}")
    else:
        rows = [
            (
                f"{e.run}@{e.version}",
                e.step,
                e.name,
                size(e.full_bytes),
                " ".join(e.tags),
                "superseded" * e.superseded,
            )
            for e in found
        ]
        print_table(("checkpoint", "step", "name", "size", "tags", ""), rows)


def _announce(url: str, token: str) -> None:
    try:
        settings.remember_local_server(url, token)
    except OSError as error:
        note(f"milepost: clients on this machine will need MILEPOST_URL and MILEPOST_TOKEN: {error}")


def _commands() -> Any:
    try:
        return importlib.metadata.entry_points(group="milepost.service")["commands"].load()
    except ModuleNotFoundError as error:
        raise InvalidRequest(
            f"this needs the service, and {error.name} is missing: install milepost[server]"
        ) from None
