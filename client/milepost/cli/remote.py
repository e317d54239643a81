"""How commands reach the service, a run and a checkpoint."""

import os

from milepost._client import settings as config
from milepost._client.routes import Link
from milepost._client.transport import Api
from milepost_core.protocol.catalog import EntryDetail
from milepost_core.protocol.references import Address, parse_checkpoint

# Somebody is waiting at a prompt, so unless told otherwise, give up sooner than a job would.
_PATIENCE_SECS = 5


def connect(endpoint: config.Endpoint | None = None) -> Api:
    api = Api(endpoint or config.endpoint())
    return api if os.environ.get("MILEPOST_RETRY_SECS") else api.within(_PATIENCE_SECS)


def link_to(run: str) -> Link:
    return Link(connect(), Address.parse(run))


def resolve(checkpoint: str) -> tuple[Link, EntryDetail]:
    """Once, so that all of a command is about one version."""
    address, selector = parse_checkpoint(checkpoint)
    link = Link(connect(), address)
    return link, link.find(selector)
