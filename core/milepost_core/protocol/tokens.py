"""Access tokens."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from milepost_core.protocol.fields import Label, Seconds
from milepost_core.protocol.wire import Request

Role: TypeAlias = Literal["read", "write", "admin"]


@dataclass(frozen=True)
class NewToken(Request):
    role: Role
    name: Label | None = None
    expires_in_secs: Seconds | None = None


@dataclass(frozen=True)
class Token:
    id: str
    project: str
    role: Role
    name: str | None
    created_at: float
    expires_at: float | None
    revoked_at: float | None
    expired: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class IssuedToken(Token):
    """A new token with its secret, which is shown this once."""

    token: str = field(repr=False)
