"""`milepost token` and `milepost audit`."""

from typing import Annotated

import typer

from milepost.cli.remote import connect_to_project
from milepost.cli.terminal import AsJson, note, print_json, print_list, report
from milepost.cli.units import local_time, seconds
from milepost.errors import InvalidRequest
from milepost_core.protocol import wire
from milepost_core.protocol.tokens import Grant, NewToken, Role, Token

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
    also: Annotated[list[str] | None, typer.Option(help="PROJECT=ROLE: a role in another project.")] = None,
) -> None:
    """Make a token and print it. It cannot be shown again."""
    others = {other: given for other, _, given in (pair.rpartition("=") for pair in also or [])}
    if "" in others:
        raise InvalidRequest("--also takes PROJECT=ROLE, such as base-models=read")
    given = {"role": role, "name": name, "expires_in_secs": seconds(expires, "--expires"), "also": others}
    issued = connect_to_project(project).issue_token(wire.parse(NewToken, given))
    if as_json:
        print_json(issued)
    else:
        print(issued.token)
        note(f"This is {issued.role} token {issued.id} of project {project}. It will not be shown again.")


@app.command("list")
def list_tokens(project: str, as_json: AsJson = False) -> None:
    """List the tokens that have a role in a project."""
    tokens = list(connect_to_project(project).tokens())
    rows = [
        (t.id, t.role, t.name, local_time(t.created_at), local_time(t.expires_at), _state(t), t.project)
        for t in tokens
    ]
    print_list(as_json, tokens, ("ID", "ROLE", "NAME", "MADE", "EXPIRES", "STATE", "PROJECT"), rows)


@app.command()
def grant(project: str, token_id: str, role: Role = "read", as_json: AsJson = False) -> None:
    """Give a token of another project a role in this one."""
    token = connect_to_project(project).grant_role(_not_secret(token_id), Grant(role))
    report(as_json, token, f"Token {token.id} of project {token.project} has the {role} role in {project}.")


@app.command()
def revoke(project: str, token_id: str) -> None:
    """Revoke a token, by the id that `list` shows. One of another project loses only its role here."""
    connect_to_project(project).revoke_token(_not_secret(token_id))
    note(f"Revoked token {token_id}.")


def audit(project: str, as_json: AsJson = False) -> None:
    """List who deleted, rewound or changed what in a project, oldest first. It needs an admin token."""
    events = list(connect_to_project(project).audit_log())
    rows = [(local_time(e.at), e.by, e.action, e.subject, wire.dumps(e.details).decode()) for e in events]
    print_list(as_json, events, ("WHEN", "BY", "ACTION", "SUBJECT", "DETAILS"), rows)


def _not_secret(token_id: str) -> str:
    if token_id.startswith("mp_"):
        raise InvalidRequest("that is a token's secret; name it by the id that `milepost token list` shows")
    return token_id


def _state(token: Token) -> str:
    if token.revoked_at:
        return "revoked"
    return "expired" if token.expired else "active"
