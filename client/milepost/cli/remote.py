"""How commands reach the service, a run and a checkpoint."""

import os

from milepost._client import settings
from milepost._client.projects import ProjectClient
from milepost._client.routes import RunClient, ServiceClient
from milepost._client.settings import Endpoint
from milepost_core.protocol.catalog import EntryDetail, Selector
from milepost_core.protocol.references import Address, narrowed_by, parse_alias, parse_checkpoint

# Somebody is waiting at a prompt, so unless told otherwise, give up sooner than a job would.
_RETRY_SECS = 5
_NOTHING = Selector()


def connect(endpoint: Endpoint | None = None) -> ServiceClient:
    service = ServiceClient(endpoint or settings.endpoint())
    return service if os.environ.get("MILEPOST_RETRY_SECS") else service.within(_RETRY_SECS)


def connect_to_project(name: str) -> ProjectClient:
    return ProjectClient(connect(), name.rstrip("/"))


def connect_to(run: str) -> RunClient:
    return connect().run(Address.parse(run))


def resolve(checkpoint: str, more: Selector = _NOTHING) -> tuple[RunClient, EntryDetail]:
    """A command resolves its checkpoint once, so that all of it is about one version."""
    if not parse_alias(checkpoint):  # a bad name is reported before a missing token
        parse_checkpoint(checkpoint)
    client, selector = connect().checkpoint(checkpoint)
    return client, client.find(narrowed_by(selector, more))
