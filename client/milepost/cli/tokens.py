"""`milepost token`."""

from typing import Annotated

import typer

from milepost.cli.remote import connect
from milepost.cli.terminal import AsJson, note, print_json, print_table
from milepost.cli.units import local_time, seconds
from milepost.errors import InvalidRequest
from milepost_core.protocol import wire
from milepost_core.protocol.tokens import NewToken, Role, Token

app = typer.Typer(
    no_args_is_help=True, help="Make, list and revoke a project's tokens. These need an admin token."
)


@app.command()
def create(
    project: str,
    role: Role = "write",
    name: Annotated[str | None, typer.Option(help="What it is for.")] = None,
    expires: Annotated[str | None, typer.Option(help="How long it lasts, such as 12h or 30d.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make a token and print it. It cannot be shown again."""
    wanted = wire.parse(
        NewToken, {"role": role, "name": name, "expires_in_secs": seconds(expires, "--expires")}
    )
    issued = connect().issue_token(project, wanted)
    if as_json:
        print_json(issued)
    else:
        print(issued.token)
        note(f"This is {issued.role} token {issued.id} of project {project}. It will not be shown again.")


@app.command("list")
def list_tokens(project: str, as_json: AsJson = False) -> None:
    """List a project's tokens."""
    tokens = list(connect().tokens(project))
    if as_json:
        print_json(tokens)
    else:
        rows = [
            (t.id, t.role, t.name, local_time(t.created_at), local_time(t.expires_at), _state(t))
            for t in tokens
        ]
        print_table(("ID", "ROLE", "NAME", "MADE", "EXPIRES", "STATE"), rows)


@app.command()
def revoke(project: str, token_id: str) -> None:
    """Revoke a token, by the id that `list` shows."""
    if token_id.startswith("mp_"):
        raise InvalidRequest("that is a token's secret; revoke it by the id that `milepost token list` shows")
    connect().revoke_token(project, token_id)
    note(f"Revoked token {token_id}.")


def _state(token: Token) -> str:
    if token.revoked_at:
        return "revoked"
    return "expired" if token.expired else "active"
