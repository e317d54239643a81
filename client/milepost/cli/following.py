"""`milepost follow` and `milepost update`."""

import contextlib
import json
import shlex
import subprocess
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from milepost.cli.names import CheckpointName, complete, spell
from milepost.cli.remote import connect_to, resolve
from milepost.cli.terminal import AsJson, note, report
from milepost.cli.units import seconds
from milepost.entry import reference
from milepost.errors import InvalidRequest
from milepost.project import Project
from milepost.recorder import RemoteCheckpointRecorder
from milepost.run import ExperimentRun
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Entry
from milepost_core.protocol.following import EntryChange
from milepost_core.protocol.references import parse_alias, parse_metrics


def follow(
    run: Annotated[
        str, typer.Argument(metavar="PROJECT/RUN", help="Or PROJECT@ALIAS.", autocompletion=complete)
    ],
    name: Annotated[str | None, typer.Option(help="Only checkpoints with this label.")] = None,
    after: Annotated[int, typer.Option(help="Only versions after this one.")] = 0,
    command: Annotated[
        str | None, typer.Option("--exec", help="Run this for each, with project/run@N as its last argument.")
    ] = None,
    hold: Annotated[
        bool, typer.Option("--hold", help="Keep each from retention until it is printed and --exec is done.")
    ] = False,
    timeout: Annotated[str | None, typer.Option(help="Fail if none comes for this long, such as 2h.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, one line for each.")] = False,
) -> None:
    """Print a run's checkpoints as they commit, until the run has ended; or those that an alias moves to."""
    secs, words = seconds(timeout, "--timeout"), _words(command or "")

    def handle(entries: Iterable[Entry]) -> None:
        for entry in entries:
            print(wire.dumps(entry).decode() if as_json else spell(entry), flush=True)
            if words and (status := subprocess.call([*words, reference(entry)])):
                note(f"milepost: {words[0]} failed on {spell(entry)}, with exit status {status}")
                raise typer.Exit(1)

    if alias := parse_alias(run):
        if name or after or hold:
            raise InvalidRequest("--name, --after and --hold go with a run, and not with an alias")
        handle(Project(alias[0]).follow_alias(alias[1], timeout=secs))
        return
    # Once the service has answered, the follower has the retry budget of a job.
    connect_to(run).info()
    with ExperimentRun(run, mode="read") as opened:
        entries = RemoteCheckpointRecorder(opened).follow(name, after=after, hold=hold, timeout=secs)
        with contextlib.closing(entries):
            handle(entries)
        note(f"{run} has ended: {opened.info().state}.")


def update(
    checkpoint: CheckpointName,
    metric: Annotated[list[str] | None, typer.Option(help="NAME=VALUE; may be given several times.")] = None,
    metadata: Annotated[
        list[str] | None, typer.Option(help="KEY=VALUE, as JSON or else as text; may be given several times.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Merge metrics and metadata into a checkpoint's entry, for @best and retention too."""
    if not (metric or metadata):
        raise InvalidRequest("say what to add: --metric NAME=VALUE, or --metadata KEY=VALUE")
    given = {"metrics": parse_metrics(metric or []), "metadata": dict(map(_pair, metadata or []))}
    wanted = wire.parse(EntryChange, given)
    client, found = resolve(checkpoint)
    entry = client.update(found.version, wanted)
    report(as_json, entry, f"Updated {spell(entry)}.")


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError as error:
        raise InvalidRequest(f"--exec is not a command line: {error}") from None


def _pair(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise InvalidRequest(f"metadata is given as KEY=VALUE, not {text!r}")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value
