"""How chunks travel between a client and the store. docs/api.md gives the order of the calls."""

import base64
import hashlib
from dataclasses import dataclass, field
from typing import Annotated, Literal, TypeAlias

from zlib_ng import zlib_ng

from milepost_core.protocol.catalog import Entry, Labels, Position
from milepost_core.protocol.fields import (
    MAX_BATCH,
    Count,
    Digest,
    Id,
    Rule,
    Seconds,
    Text,
    Version,
    at_most,
    between,
)
from milepost_core.protocol.wire import Request

MAX_OBJECT_BYTES = 129 << 20
MAX_PARTS = 65_536
# The code of the error that the ranks of a joint save get once it cannot be completed.
GIVEN_UP = "save_given_up"

ChecksumKind: TypeAlias = Literal["crc32", "md5"]
PartNumber: TypeAlias = Annotated[int, between(0, MAX_PARTS - 1)]
Digests: TypeAlias = Annotated[list[Digest], at_most(MAX_BATCH)]


def checksum(kind: ChecksumKind, data: bytes | memoryview) -> str:
    """The checksum that the store verifies on arrival, in base64 as S3 has it."""
    value = (
        zlib_ng.crc32(data).to_bytes(4)
        if kind == "crc32"
        else hashlib.md5(data, usedforsecurity=False).digest()
    )
    return base64.b64encode(value).decode()


@dataclass(frozen=True)
class Upload:
    """An open upload, or with `entry` one that has been committed."""

    checksum: ChecksumKind
    lease_secs: Seconds
    entry: Entry | None
    # The chunk formats that the service can take.
    formats: list[int] = field(default_factory=lambda: [1])


@dataclass(frozen=True)
class Offer(Request):
    """Chunks that the checkpoint will name, and those that the client could subtract from them."""

    digests: Digests
    bases: Digests = field(default_factory=list)


@dataclass(frozen=True)
class OfferReply:
    """Which offered chunks must be sent, which are stored as differences (and from what), and
    which of the bases can be used."""

    missing: list[Digest]
    differences: dict[Digest, Digest]
    bases: list[Digest]


@dataclass(frozen=True)
class NewObject(Request):
    digest: Digest
    size: Annotated[int, between(1, MAX_OBJECT_BYTES)]
    checksum: Annotated[
        str,
        Rule(
            lambda text: len(text) in (8, 24) and text.isascii() and base64.b64decode(text, validate=True),
            "a CRC32 or MD5 in base64",
        ),
    ]
    base: Digest | None = None
    format: Annotated[int, between(1, 2)] = 1


@dataclass(frozen=True)
class NewObjects(Request):
    objects: Annotated[list[NewObject], at_most(MAX_BATCH)]


@dataclass(frozen=True)
class SignedPut:
    """Where to PUT an object. A relative `url` is relative to the service's own."""

    id: Id
    digest: Digest
    url: str
    headers: dict[str, str]


@dataclass(frozen=True)
class SignedPuts:
    """`refused` names differences that must be sent alone instead; `stored`, chunks that need no sending."""

    puts: list[SignedPut]
    refused: list[Digest]
    stored: list[Digest]


@dataclass(frozen=True)
class Confirmation(Request):
    ids: Annotated[list[Id], at_most(MAX_BATCH)]


@dataclass(frozen=True)
class Confirmed:
    """`absent` holds the ids of objects that the store does not have."""

    absent: list[Id]


@dataclass(frozen=True, kw_only=True)
class Commit(Labels):
    """Makes the upload an entry. Without `attempt`, it joins the run's current one.

    `logged_step` places an entry that has no `step` in the telemetry. `inherited` is for a save that
    another process left in the spool: if the run has saved later state since, it is superseded. `contact_at`
    tells what came since: it is the service's time when the job last heard from it before making this save.
    """

    manifest: Digest
    attempt: Version | None = None
    delta_from: Version | None = None
    logged_step: Count | None = None
    inherited: bool = False
    contact_at: Seconds | None = None
    only_at: Position | None = None


@dataclass(frozen=True)
class Part:
    """One rank's place in a joint save."""

    number: int
    count: int


@dataclass(frozen=True, kw_only=True)
class PartCommit(Commit):
    """One of `count` parts. The last to arrive makes the upload an entry, with the labels of part 0."""

    count: Annotated[int, between(2, MAX_PARTS)]


@dataclass(frozen=True)
class PartFailure(Request):
    """Why a part will never arrive. The other ranks are told."""

    reason: Text


@dataclass(frozen=True)
class Progress:
    """How far a joint save has come: its entry, or else the first few of the parts that are `missing`.

    `activity` changes whenever a rank gets on with its part.
    """

    entry: Entry | None
    missing: list[int] = field(default_factory=list)
    missing_count: int = 0
    activity: float = 0.0
    lease_secs: Seconds = 0.0

    def describe_missing(self) -> str:
        if not self.missing:
            return "its commit"
        more = self.missing_count - len(self.missing)
        ranks = ", ".join(map(str, self.missing)) + f" and {more:,} more" * bool(more)
        return f"the parts of ranks {ranks}" if self.missing_count > 1 else f"the part of rank {ranks}"


@dataclass(frozen=True)
class ChunkList(Request):
    """`formats` are the chunk formats that the client reads. The service recodes an object of any other."""

    digests: Digests
    formats: Annotated[list[int], at_most(256)] = field(default_factory=lambda: [1])


@dataclass(frozen=True)
class Locations:
    """Signed URLs for chunks and for the bases that they need. A chunk that the project lacks is left out."""

    urls: dict[Digest, str]


@dataclass(frozen=True)
class Inspection:
    """Whether the chunk decoded when the service tried it."""

    sound: bool
