"""`milepost quota`."""

from typing import Annotated

import typer

from milepost._client.settings import parse_size
from milepost.cli.remote import connect
from milepost.cli.terminal import AsJson, report
from milepost.cli.units import size
from milepost.errors import NotFound
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Quota
from milepost_core.protocol.fields import Name


def quota(
    project: str,
    limit: Annotated[str | None, typer.Argument(help="Such as 500GB or 2TiB, or none.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show how much a project may store. With the service's admin token, set it."""
    service, project = connect(), wire.parse(Name, project, "the project")
    if limit is not None:
        count = None if limit.strip().lower() == "none" else parse_size(limit, "the quota")
        service.set_quota(project, wire.parse(Quota, {"quota_bytes": count}))
    found = next((each for each in service.projects() if each.name == project), None)
    if found is None:
        raise NotFound(f"this token reaches no project {project}", "project_not_found")
    allowed = "has no quota" if found.quota_bytes is None else f"may hold {size(found.quota_bytes)}"
    report(as_json, found, f"{project} holds {size(found.used_bytes)}, and {allowed}")
