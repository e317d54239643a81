"""The arguments that name runs and checkpoints, and their completion in a shell."""

import contextlib
from typing import Annotated, TypeAlias

import typer

from milepost._client.routes import Link
from milepost._client.transport import project_path
from milepost.cli.remote import connect
from milepost.entry import reference
from milepost.errors import RecorderError
from milepost_core.protocol.catalog import Entry, Page, Project, Run
from milepost_core.protocol.references import parse_checkpoint


def complete(incomplete: str) -> list[str]:
    choices = []
    with contextlib.suppress(RecorderError):
        api = connect().briefly()
        if "@" in incomplete:
            address, _ = parse_checkpoint(incomplete.partition("@")[0])
            recent = Link(api, address).call(Page[Entry], "GET", "/checkpoints", order="newest").items
            tags = dict.fromkeys(f"tag:{tag}" for entry in recent for tag in entry.tags)
            choices = [f"{address}@{ref}" for ref in ("latest", "best", *tags, *(e.version for e in recent))]
        elif "/" in incomplete:
            project = incomplete.partition("/")[0]
            choices = [f"{project}/{run.name}" for run in api.pages(Run, f"{project_path(project)}/runs")]
        else:
            choices = [
                f"{p.name}/" for p in api.pages(Project, "/v1/projects") if p.name.startswith(incomplete)
            ]
            if len(choices) == 1:  # a shell would end the word there
                choices = complete(choices[0]) or choices
    return [choice for choice in choices if choice.startswith(incomplete)]


RunName: TypeAlias = Annotated[str, typer.Argument(metavar="PROJECT/RUN", autocompletion=complete)]
CheckpointName: TypeAlias = Annotated[
    str, typer.Argument(help="project/run@12, @latest, @best or @tag:NAME.", autocompletion=complete)
]
Place: TypeAlias = Annotated[str | None, typer.Argument(metavar="[PROJECT[/RUN]]", autocompletion=complete)]


def spell(entry: Entry) -> str:
    return reference(entry) + f" (step {entry.step})" * (entry.step is not None)
