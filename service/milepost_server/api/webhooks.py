"""Routes for a project's webhooks. Their URLs are secrets, so all need the admin role."""

from fastapi import Request, Response

from milepost_core.protocol.catalog import Page
from milepost_core.protocol.fields import Id, Name
from milepost_core.protocol.webhooks import AddedWebhook, FailedDelivery, NewWebhook, Webhook
from milepost_server.api import routing
from milepost_server.api.access import Caller
from milepost_server.api.routing import PROJECT, Cursor, Limit, answer, done
from milepost_server.db import webhooks
from milepost_server.usecases.calling import allowed

router = routing.router("webhooks")


@router.post(PROJECT + "/webhooks", response_model=AddedWebhook, status_code=201)
def add_webhook(request: Request, caller: Caller, project: Name, body: NewWebhook) -> Response:
    """Have the service send the project's events to a URL, and make the project if it is new."""
    settings = caller.service.settings
    caller.bearer().require(project, "admin")
    allowed(body.url, settings.webhook_hosts)
    with caller.changing_project(project, "admin", create=True) as key:
        return answer(webhooks.add(caller.database, key, body, routing.public_url(request)), 201)


@router.get(PROJECT + "/webhooks", response_model=Page[Webhook])
def list_webhooks(caller: Caller, project: Name) -> Response:
    """The project's webhooks, without their secrets."""
    return answer(webhooks.listing(caller.database, caller.project(project, "admin")))


@router.get(PROJECT + "/webhooks/failures", response_model=Page[FailedDelivery])
def list_failed_deliveries(
    caller: Caller, project: Name, cursor: Cursor = None, limit: Limit = 100
) -> Response:
    """The messages that have been tried and have not arrived, oldest first."""
    return answer(webhooks.failures(caller.database, caller.project(project, "admin"), cursor, limit))


@router.delete(PROJECT + "/webhooks/{webhook_id}", status_code=204)
def remove_webhook(caller: Caller, project: Name, webhook_id: Id) -> Response:
    """Remove a webhook, with the messages that wait for it."""
    with caller.changing_project(project, "admin") as key:
        webhooks.remove(caller.database, key, webhook_id)
    return done()
