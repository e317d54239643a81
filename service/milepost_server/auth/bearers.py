"""What the bearer of a token may do."""

import hmac
import secrets
from dataclasses import dataclass

from milepost_core.protocol.errors import AuthError
from milepost_core.protocol.tokens import Role, Token
from milepost_server.db import tokens
from milepost_server.db.database import Database

_RANKS: list[Role] = ["read", "write", "admin"]


@dataclass(frozen=True)
class Bearer:
    """What a token may do. The service's own admin token has no project, and reaches them all."""

    project: str | None
    role: Role
    token_id: str | None = None

    @classmethod
    def of(cls, token: Token | None) -> "Bearer":
        if token is None:
            raise AuthError("the service does not know this token")
        if token.revoked_at is not None:
            raise AuthError("this token has been revoked")
        if token.expired:
            raise AuthError("this token has expired")
        return cls(token.project, token.role, token.id)

    def require(self, project: str, role: Role) -> None:
        # Decided before anything is looked up, so that the answer does not show what exists.
        if self.project not in (None, project):
            raise AuthError(f"this token is for project {self.project}, not {project}", "forbidden")
        if _RANKS.index(self.role) < _RANKS.index(role):
            raise AuthError(f"this needs a token with the {role} role, not {self.role}", "forbidden")


def new_secret() -> str:
    return f"mp_{secrets.token_urlsafe(32)}"


def authenticate(database: Database, admin_token: str, secret: str) -> Bearer:
    if hmac.compare_digest(secret.encode(), admin_token.encode()):
        return Bearer(None, "admin")
    return Bearer.of(tokens.by_secret(database, secret))
