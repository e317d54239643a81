"""Expiring links to a checkpoint's files, for tools that can send no header."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NewLink:
    file: str | None = None
    expires_in_secs: int = 3600


@dataclass(frozen=True)
class Link:
    url: str
    expires_at: float
