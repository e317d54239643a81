"""Expiring links to a checkpoint's files, for tools that can send no header."""

from dataclasses import dataclass

from milepost_core.protocol.errors import InvalidRequest
from milepost_core.protocol.fields import Seconds
from milepost_core.protocol.wire import Request

_MAX_SECS = 7 * 86400


@dataclass(frozen=True)
class NewLink(Request):
    """Without a `file`, the link gives what a download of the whole checkpoint would."""

    file: str | None = None
    expires_in_secs: Seconds = 3600

    def __post_init__(self) -> None:
        if not 1 <= self.expires_in_secs <= _MAX_SECS:
            raise InvalidRequest(f"a link lasts from 1 second to 7 days, not {self.expires_in_secs} seconds")


@dataclass(frozen=True)
class Link:
    """`path` is relative to the service's URL, for a caller whose proxy gives the service another."""

    url: str
    path: str
    expires_at: float
