"""`milepost login`."""

import sys
from typing import Annotated

import typer

from milepost._client import settings
from milepost.cli.remote import connect
from milepost.errors import InvalidRequest


def login(
    url: Annotated[str, typer.Argument(help="The service's URL.")],
    token: Annotated[
        str | None, typer.Option(help="Without this, it is asked for, or read from stdin.")
    ] = None,
) -> None:
    """Check a token, and save it with the URL for this account's commands and jobs."""
    if token is None:
        token = (
            typer.prompt("Token", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.readline()
        )
    if not token.strip():
        raise InvalidRequest("no token was given")
    endpoint = settings.endpoint(url, token)
    next(connect(endpoint).projects(), None)
    print(f"Logged in to {endpoint.url}; the token is in {settings.remember_login(endpoint)}.")
