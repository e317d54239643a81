"""What the bearer of a token may do."""

import hmac
import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from milepost_core.protocol.errors import AuthError
from milepost_core.protocol.tokens import Role
from milepost_server.db import tokens
from milepost_server.db.database import Database

_RANKS: list[Role] = ["read", "write", "admin"]


@dataclass(frozen=True)
class Bearer:
    """What a token may do. By default it is the service's own admin token, which reaches every project."""

    # Its role in each project that it reaches, its own first.
    roles: Mapping[str, Role] | None = None
    # No role counts for more than this.
    ceiling: Role = "admin"
    token_id: str | None = None
    # What the records of its deeds call it.
    name: str = "admin"

    @classmethod
    def of(cls, found: tokens.Found | None) -> "Bearer":
        if found is None:
            raise AuthError("the service does not know this token")
        token, roles = found
        if token.revoked_at is not None:
            raise AuthError("this token has been revoked")
        if token.expired:
            raise AuthError("this token has expired")
        return cls(roles, "admin", token.id, token.name or token.id)

    def require(self, project: str, role: Role) -> None:
        # Decided before anything is looked up, so that the answer does not show what exists.
        if self.roles is not None and project not in self.roles:
            raise AuthError(f"this token is for project {', '.join(self.roles)}, not {project}", "forbidden")
        own = min(self.ceiling, self.roles[project] if self.roles else "admin", key=_RANKS.index)
        if _RANKS.index(own) < _RANKS.index(role):
            raise AuthError(f"this needs a token with the {role} role, not {own}", "forbidden")

    def oversees(self, project: str) -> bool:
        """Whether its token is an admin's, whatever the ceiling. It may then read an admin's lists."""
        return self.roles is None or self.roles.get(project) == "admin"

    @property
    def is_operator(self) -> bool:
        return self.roles is None and self.ceiling == "admin"


def new_secret() -> str:
    return f"mp_{secrets.token_urlsafe(32)}"


def authenticate(database: Database, admin_token: str, secret: str) -> Bearer:
    if hmac.compare_digest(secret.encode(), admin_token.encode()):
        return Bearer()
    return Bearer.of(tokens.by_secret(database, secret))
