"""Webhooks, and the queue of their messages. A message is queued in the transaction that causes it."""

import base64
import datetime
import html
import secrets
import time
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlsplit

import sqlalchemy as sa

from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Page
from milepost_core.protocol.errors import NotFound, TooLarge
from milepost_core.protocol.webhooks import AddedWebhook, EventType, FailedDelivery, NewWebhook, Webhook
from milepost_server.db import audit
from milepost_server.db.catalog.projects import ProjectKey, require_living
from milepost_server.db.database import PROJECT, Database
from milepost_server.db.paging import page
from milepost_server.db.tables import deliveries, webhooks

_MAX_WEBHOOKS = 50
# Far longer than a try takes. If the process that took a message dies, another sends it after this long.
_CLAIM_SECS = 30
_FAILURES_KEPT_SECS = 30 * 86400
# These go ahead of whatever else waits for a slow receiver.
_URGENT = ("run.diverged", "run.lost")
_OF_PROJECT = sa.select(webhooks).filter_by(project_id=sa.bindparam("project_id"))


@dataclass(frozen=True)
class Message:
    """`text` is for people, and `data` for programs. The link leads to the page of the `run`."""

    text: str
    run: str
    data: dict[str, Any]


def add(database: Database, project: ProjectKey, wanted: NewWebhook, service_url: str) -> AddedWebhook:
    events = [each for each in typing.get_args(EventType) if wanted.events is None or each in wanted.events]
    with database.shared(project.id, PROJECT) as sql:
        require_living(sql, project)
        others = sql.execute(_OF_PROJECT, {"project_id": project.id}).all()
        change: Any = sa.update(webhooks).filter_by(project_id=project.id, url=wanted.url)
        if all(each.url != wanted.url for each in others):
            if len(others) >= _MAX_WEBHOOKS:
                raise TooLarge(
                    f"project {project.name} has {_MAX_WEBHOOKS} webhooks, which is all that it may"
                )
            change = sa.insert(webhooks).values(
                uid=secrets.token_hex(6),
                project_id=project.id,
                url=wanted.url,
                secret=f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}",
                created_at=time.time(),
                created_by=project.actor,
            )
        row = sql.execute(change.values(events=events, service_url=service_url).returning(webhooks)).one()
        # The rest of the URL may be a secret, as Slack's are.
        audit.record(sql, project, "webhook.added", row.uid, host=urlsplit(row.url).hostname, events=events)
    return AddedWebhook(**vars(_describe(row)), secret=row.secret)


def listing(database: Database, project: ProjectKey) -> Page[Webhook]:
    with database.read() as sql:
        rows = sql.execute(_OF_PROJECT.order_by(webhooks.c.id), {"project_id": project.id})
        return Page(list(map(_describe, rows)), None)


def remove(database: Database, project: ProjectKey, uid: str) -> None:
    """It takes the project alone, since a writer may be about to queue a message for it."""
    with database.exclusive(project.id) as sql:
        own = sa.delete(webhooks).filter_by(project_id=project.id, uid=uid)
        if (url := sql.scalar(own.returning(webhooks.c.url))) is None:
            raise NotFound(f"project {project.name} has no webhook {uid}", "webhook_not_found")
        audit.record(sql, project, "webhook.removed", uid, host=urlsplit(url).hostname)


def failures(database: Database, project: ProjectKey, cursor: int | None, limit: int) -> Page[FailedDelivery]:
    query = (
        sa.select(*deliveries.c["id", "uid", "type", "created_at", "tries", "error", "due_at"])
        .add_columns(webhooks.c.uid.label("webhook"))
        .join(webhooks)
        .where(webhooks.c.project_id == project.id, deliveries.c.error.is_not(None))
    )
    with database.read() as sql:
        rows, following = page(sql, query, deliveries.c.id, cursor, limit)
    found = [FailedDelivery(r.uid, r.webhook, r.type, r.created_at, r.tries, r.error, r.due_at) for r in rows]
    return Page(found, following)


def emit(sql: sa.Connection, project: ProjectKey, kind: EventType, make: Callable[[], Message]) -> None:
    """`make` is called only if a webhook wants the event."""
    if hooks := [row for row in sql.execute(_OF_PROJECT, {"project_id": project.id}) if kind in row.events]:
        message, now = make(), time.time()
        shared = {"type": kind, "created_at": now, "due_at": 0 if kind in _URGENT else now, "tries": 0}
        rows = [
            shared
            | {
                "uid": f"msg_{secrets.token_hex(12)}",
                "webhook_id": hook.id,
                "body": _body(project, kind, message, hook.service_url, now),
            }
            for hook in hooks
        ]
        sql.execute(sa.insert(deliveries), rows)


def with_work(database: Database) -> Sequence[int]:
    """The ids of the webhooks that have a message due."""
    due = sa.select(deliveries.c.webhook_id + 0).where(deliveries.c.due_at <= time.time())
    with database.glance() as sql:
        return sql.scalars(due.distinct()).all()


def claim(database: Database, webhook_id: int) -> tuple[Any, Any] | None:
    """The webhook, and its message that has been due longest, which no other process will take meanwhile."""
    now = time.time()
    due = sa.select(deliveries.c.id).filter_by(webhook_id=webhook_id).where(deliveries.c.due_at <= now)
    first = due.order_by(deliveries.c.due_at, deliveries.c.id).limit(1).with_for_update(skip_locked=True)
    take = sa.update(deliveries).values(due_at=now + _CLAIM_SECS, tries=deliveries.c.tries + 1)
    with database.write() as sql:
        if (delivery_id := sql.scalar(first)) is None:
            return None
        delivery = sql.execute(take.filter_by(id=delivery_id).returning(deliveries)).one()
        return sql.execute(sa.select(webhooks).filter_by(id=webhook_id)).one(), delivery


def settle(database: Database, delivery_id: int, error: str | None, next_try_at: float | None) -> None:
    failed = sa.update(deliveries).values(error=error, due_at=next_try_at)
    with database.write() as sql:
        sql.execute((failed if error else sa.delete(deliveries)).where(deliveries.c.id == delivery_id))


def forget_old_failures(database: Database) -> None:
    old = deliveries.c.due_at.is_(None), deliveries.c.created_at < time.time() - _FAILURES_KEPT_SECS
    with database.write() as sql:
        sql.execute(sa.delete(deliveries).where(*old))


def _body(project: ProjectKey, kind: EventType, message: Message, service_url: str, now: float) -> bytes:
    """Standard Webhooks' fields, and beside them Slack's. Slack takes `<`, `>` and `&` for markup."""
    link = f"{service_url}/#/{quote(project.name, safe='')}/{quote(message.run, safe='')}"
    data = {"project": project.name, "run": f"{project.name}/{message.run}", "link": link, **message.data}
    return wire.dumps(
        {
            "type": kind,
            "timestamp": datetime.datetime.fromtimestamp(now, datetime.UTC).isoformat(),
            "data": data,
            "text": html.escape(f"{message.text} {link}", quote=False),
            "mrkdwn": False,
        }
    )


def _describe(row: Any) -> Webhook:
    return Webhook(row.uid, row.url, row.events, row.created_at, row.created_by)
