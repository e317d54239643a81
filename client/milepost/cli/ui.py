"""`milepost ui`."""

import os
import sys
import webbrowser
from typing import Annotated
from urllib.parse import quote

import typer

from milepost.cli.names import Place
from milepost.cli.remote import connect
from milepost.cli.terminal import note


def ui(
    place: Place = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Print the link instead.")] = False,
) -> None:
    """Open the dashboard in a browser, signed in."""
    service = connect()
    # A ticket stands in for the token. In a fragment, it reaches no server's or proxy's log.
    ticket = service.issue_ticket()
    page = f"{service.url}/#/{quote((place or '').strip('/'))}"
    link = f"{page}?ticket={ticket}"
    if not no_browser and _has_screen() and webbrowser.open(link):
        note(f"Opened {page}")
    else:
        print(link)
        note("This link signs you in if you open it within a minute.")


def _has_screen() -> bool:
    """Without one, Python would start a text browser, which cannot run the page."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
