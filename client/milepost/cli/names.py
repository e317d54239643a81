"""The arguments that name runs and checkpoints, and their completion in a shell."""

import contextlib
import itertools
from typing import Annotated, TypeAlias

import typer

from milepost._client.projects import ProjectClient
from milepost.cli.remote import connect
from milepost.entry import reference
from milepost.errors import RecorderError
from milepost_core.protocol.catalog import Entry
from milepost_core.protocol.references import parse_checkpoint


def complete(incomplete: str) -> list[str]:
    choices = []
    with contextlib.suppress(RecorderError):
        service = connect().briefly()
        if "@" in incomplete and "/" not in incomplete:
            project = incomplete.partition("@")[0]
            choices = [f"{project}@{alias.name}" for alias in ProjectClient(service, project).aliases()]
        elif "@" in incomplete:
            address, _ = parse_checkpoint(incomplete.partition("@")[0])
            recent = list(itertools.islice(service.run(address).entries(newest_first=True, page=100), 100))
            tags = dict.fromkeys(f"tag:{tag}" for entry in recent for tag in entry.tags)
            choices = [f"{address}@{ref}" for ref in ("latest", "best", *tags, *(e.version for e in recent))]
        elif "/" in incomplete:
            project = incomplete.partition("/")[0]
            choices = [f"{project}/{run.name}" for run in ProjectClient(service, project).runs()]
        else:
            choices = [f"{p.name}/" for p in service.projects() if p.name.startswith(incomplete)]
            if len(choices) == 1:  # a shell would end the word there
                choices = complete(choices[0]) or choices
    return [choice for choice in choices if choice.startswith(incomplete)]


RunName: TypeAlias = Annotated[str, typer.Argument(metavar="PROJECT/RUN", autocompletion=complete)]
CheckpointName: TypeAlias = Annotated[
    str,
    typer.Argument(
        help="project/run@12, @latest, @tag:NAME, @best or @best:METRIC:max; or project@ALIAS.",
        autocompletion=complete,
    ),
]
Place: TypeAlias = Annotated[str | None, typer.Argument(metavar="[PROJECT[/RUN]]", autocompletion=complete)]


def spell(entry: Entry) -> str:
    return reference(entry) + f" (step {entry.step})" * (entry.step is not None)
