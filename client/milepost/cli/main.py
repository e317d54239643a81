"""Puts the commands together, and turns errors into one line and an exit code."""

import importlib.metadata
import sys
from typing import Annotated

import typer

from milepost.cli import (
    aliases,
    changing,
    finding,
    following,
    importing,
    listing,
    login,
    moving,
    pulling,
    quota,
    service,
    spool,
    telemetry,
    tokens,
    ui,
    webhooks,
)
from milepost.errors import AuthError, InvalidRequest, NotFound, RecorderError, ServiceUnavailable
from milepost_core.engine import codec

# 1 is for a check that fails, and 2 also for a command line that does not parse.
_EXIT_CODES = {InvalidRequest: 2, NotFound: 3, AuthError: 4, ServiceUnavailable: 5, RecorderError: 6}

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(service.serve)
app.command()(login.login)
app.command()(ui.ui)
app.command()(listing.ls)
app.command()(listing.show)
app.command()(finding.info)
app.command()(finding.best)
app.command()(finding.annotate)
app.command()(moving.push)
app.command()(pulling.pull)
app.command()(pulling.link)
app.command("import")(importing.import_)
app.command()(following.follow)
app.command()(following.update)
app.command()(listing.diff)
app.command()(listing.du)
app.command()(quota.quota)
app.command()(changing.tag)
app.command()(changing.rm)
app.command()(changing.prune)
app.command()(changing.rewind)
app.command()(telemetry.analyze)
app.command()(telemetry.export)
app.command()(spool.sync)
app.command()(tokens.audit)
app.add_typer(aliases.app, name="alias")
app.add_typer(webhooks.app, name="webhook")
app.add_typer(tokens.app, name="token")
app.add_typer(service.admin, name="admin")


def _show_version(asked: bool) -> None:
    if asked:
        print(importlib.metadata.version("milepost"))
        print(f"codec: {codec.describe()}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, help="Show the version, and the codec in use."),
    ] = False,
) -> None:
    """Checkpoint storage for ML training. MILEPOST_URL and MILEPOST_TOKEN choose the service."""


def main() -> None:
    try:
        app(prog_name="milepost")
    except RecorderError as error:
        print("milepost:", *str(error).split(), file=sys.stderr)
        sys.exit(next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)))
    except OSError as error:  # such as a full disk under standard output
        print(f"milepost: {error}", file=sys.stderr)
        sys.exit(_EXIT_CODES[RecorderError])
