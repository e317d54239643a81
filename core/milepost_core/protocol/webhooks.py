"""Webhooks, and their deliveries that have failed."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, TypeAlias

from milepost_core.protocol.fields import Label, Rule
from milepost_core.protocol.wire import Request

EventType: TypeAlias = Literal[
    "checkpoint.saved", "run.diverged", "run.failed", "run.lost", "run.finished", "alias.moved"
]


@dataclass(frozen=True)
class NewWebhook(Request):
    """Without `events`, it gets all. A URL that the project has already keeps its id and its secret."""

    url: Label
    events: Annotated[list[EventType], Rule(len, "at least one event", minItems=1)] | None = None


@dataclass(frozen=True)
class Webhook:
    id: str
    url: str
    events: list[str]
    created_at: float
    created_by: str | None


@dataclass(frozen=True)
class AddedWebhook(Webhook):
    """A webhook with the secret that signs its messages, as Standard Webhooks specifies."""

    secret: str = field(repr=False)


@dataclass(frozen=True)
class FailedDelivery:
    """A message that has not arrived. `next_try_at` is null once the service has given up."""

    id: str
    webhook: str
    type: str
    created_at: float
    tries: int
    error: str
    next_try_at: float | None
