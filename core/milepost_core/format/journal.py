"""Journal entries: the copies of projects, runs and checkpoints' entries that the bucket holds."""

import bisect
import re
import secrets
from dataclasses import dataclass
from typing import Any, NamedTuple

import blake3
import orjson

from milepost_core.protocol import wire
from milepost_core.protocol.errors import IntegrityError, InvalidRequest

PREFIX = "_milepost/records/"

_MAGIC = b"MPRC 1 "
# Keys count down from this, so that a listing begins with the newest.
_TOP = 10**15 - 1
_KEY = re.compile(rf"{PREFIX}(\d{{15}})-([0-9a-f]+)-([0-9a-f]*)-(\d{{1,19}})-[0-9a-f]+", re.ASCII)


class Subject(NamedTuple):
    """A project's uid; for a run also the run's; and for an entry also its version.

    An event of the audit log has no run, and its number as the version.
    """

    project: str
    run: str = ""
    version: int = 0

    @property
    def is_event(self) -> bool:
        return bool(self.version) and not self.run

    def __str__(self) -> str:
        return f"{self.project}-{self.run}-{self.version}"


def new_key(subject: Subject, number: int) -> str:
    return f"{PREFIX}{_TOP - number:015d}-{subject}-{secrets.token_hex(4)}"


def parse_key(key: str) -> tuple[Subject, int] | None:
    match = _KEY.fullmatch(key)
    return (Subject(match[2], match[3], int(match[4])), _TOP - int(match[1])) if match else None


def pack(fields: dict[str, Any] | None) -> bytes:
    body = wire.dumps(fields)
    return _MAGIC + blake3.blake3(body).hexdigest().encode() + b"\n" + body


def unpack(data: bytes) -> dict[str, Any] | None:
    """A journal entry's fields, or None for a run that has been deleted."""
    head, _, body = data.partition(b"\n")
    if not head.endswith(b" " + blake3.blake3(body).hexdigest().encode()):
        raise IntegrityError("the journal entry is damaged")
    if not head.startswith(_MAGIC):
        raise InvalidRequest("the store was written by a newer Milepost")
    fields: dict[str, Any] | None = orjson.loads(body)
    return fields


@dataclass
class Account:
    """The journal entries of one subject, newest first, and the fields of the newest sound one."""

    revisions: list[tuple[int, str]]
    fields: dict[str, Any] | None = None
    deleted: bool = False
    # Whether a newer entry than that could not be read.
    damaged: bool = False

    def lacks(self, version: int) -> bool:
        """Of a run: whether that entry is known to have been deleted."""
        if self.fields is None or version > self.fields["last_version"]:
            return self.deleted
        ranges = self.fields["versions"]
        after = bisect.bisect_right(ranges, version, key=lambda each: each[0])
        return not after or version > ranges[after - 1][1]
