"""`milepost alias`."""

from typing import Annotated, Any, TypeAlias

import typer

from milepost._client.job import new_id
from milepost._client.projects import ProjectClient
from milepost.cli.names import CheckpointName
from milepost.cli.remote import connect_to_project
from milepost.cli.terminal import AsJson, note, print_list, report
from milepost.cli.units import local_time
from milepost.errors import InvalidRequest
from milepost_core.protocol import wire
from milepost_core.protocol.aliases import AliasChange
from milepost_core.protocol.references import parse_alias

app = typer.Typer(no_args_is_help=True, help="Names such as vision@production, each for one checkpoint.")

_Alias: TypeAlias = Annotated[str, typer.Argument(metavar="PROJECT@ALIAS")]
_Expected: TypeAlias = Annotated[
    str | None, typer.Option(help="Only if it names this checkpoint now or, with none, does not exist.")
]


@app.command("set")
def set_alias(
    alias: _Alias, checkpoint: CheckpointName, expected: _Expected = None, as_json: AsJson = False
) -> None:
    """Make or move an alias."""
    _move(alias, as_json, checkpoint=checkpoint, expected=expected)


@app.command()
def rollback(alias: _Alias, expected: _Expected = None, as_json: AsJson = False) -> None:
    """Move an alias to the checkpoint that it named before its last move."""
    _move(alias, as_json, rollback=True, expected=expected)


@app.command()
def remove(alias: _Alias, expected: _Expected = None) -> None:
    """Remove an alias. Retention may then delete its checkpoint."""
    client, name = _connect(alias)
    client.remove_alias(name, expected)
    note(f"Removed {alias}.")


@app.command("list")
def list_aliases(project: str, as_json: AsJson = False) -> None:
    """List a project's aliases."""
    found = list(connect_to_project(project).aliases())
    rows = [(each.name, each.checkpoint, local_time(each.moved_at), each.moved_by) for each in found]
    print_list(as_json, found, ("ALIAS", "CHECKPOINT", "MOVED", "BY"), rows)


@app.command()
def history(alias: _Alias, as_json: AsJson = False) -> None:
    """List an alias's moves, oldest first."""
    client, name = _connect(alias)
    moves = list(client.alias_history(name))
    rows = [(local_time(each.moved_at), each.moved_by, each.previous, each.checkpoint) for each in moves]
    print_list(as_json, moves, ("WHEN", "BY", "FROM", "TO"), rows)


def _move(alias: str, as_json: bool, **change: Any) -> None:
    client, name = _connect(alias)
    moved = client.move_alias(name, wire.parse(AliasChange, {**change, "id": new_id()}))
    report(as_json, moved, f"{alias} names {moved.checkpoint}.")


def _connect(alias: str) -> tuple[ProjectClient, str]:
    if not (parsed := parse_alias(alias)):
        raise InvalidRequest(f"an alias is named as in vision@production, not {alias!r}")
    return connect_to_project(parsed[0]), parsed[1]
