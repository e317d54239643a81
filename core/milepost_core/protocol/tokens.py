"""Access tokens."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, TypeAlias

from milepost_core.protocol.fields import Label, Name, Seconds, at_most
from milepost_core.protocol.wire import Request

Role: TypeAlias = Literal["read", "write", "admin"]


@dataclass(frozen=True)
class NewToken(Request):
    """`also` gives it roles in other projects. Whoever makes it must be an admin of each."""

    role: Role
    name: Label | None = None
    expires_in_secs: Seconds | None = None
    also: Annotated[dict[Name, Role], at_most(100)] = field(default_factory=dict)


@dataclass(frozen=True)
class Grant(Request):
    """The role in one project of a token that belongs to another."""

    role: Role


@dataclass(frozen=True)
class Token:
    """`project` is the one that it belongs to, and `role` its role in the one that was asked about."""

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
