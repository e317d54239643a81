"""A project's audit log."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

Action: TypeAlias = Literal[
    "alias.moved",
    "alias.removed",
    "checkpoint.deleted",
    "project.deleted",
    "run.deleted",
    "run.pruned",
    "run.rewound",
    "token.created",
    "token.granted",
    "token.revoked",
    "webhook.added",
    "webhook.removed",
]


@dataclass(frozen=True)
class AuditEvent:
    """`by` is the name of the token that did it, and `subject` the name or id of what it was done to."""

    number: int
    at: float
    by: str | None
    action: str
    subject: str
    details: dict[str, Any]
