"""Segments: the objects that hold the bucket's copy of a run's telemetry. docs/format.md has the layout."""

import re
import secrets
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import blake3
import msgpack
import zstandard

from milepost_core.protocol.errors import IntegrityError

PREFIX = "_milepost/telemetry/"

_MAGIC = b"MPTL\x01"
_KEY = re.compile(rf"{PREFIX}([0-9a-f]+)/([0-9a-f]+)/(\d{{15}})-[0-9a-f]+", re.ASCII)


@dataclass
class Segment:
    # Each is a series' name, an attempt, and packed points. A later point replaces an earlier of its step.
    series: list[tuple[str, int, bytes]] = field(default_factory=list)
    messages: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def joined(cls, segments: Iterable["Segment"]) -> "Segment":
        parts: dict[tuple[str, int], list[bytes]] = defaultdict(list)
        messages = []
        for segment in segments:
            messages += segment.messages
            for name, attempt, points in segment.series:
                parts[name, attempt].append(points)
        return cls([(*key, b"".join(points)) for key, points in parts.items()], messages)

    def pack(self) -> bytes:
        body = zstandard.compress(msgpack.packb(vars(self)))
        return _MAGIC + blake3.blake3(body).digest() + body

    @classmethod
    def unpack(cls, data: bytes) -> "Segment":
        head, body = data[: len(_MAGIC) + 32], data[len(_MAGIC) + 32 :]
        if head != _MAGIC + blake3.blake3(body).digest():
            raise IntegrityError("the segment is damaged, or was written by a newer Milepost")
        return cls(**msgpack.unpackb(zstandard.decompress(body)))


def new_key(project: str, run: str, number: int) -> str:
    return f"{PREFIX}{project}/{run}/{number:015d}-{secrets.token_hex(4)}"


def parse_key(key: str) -> tuple[str, str, int] | None:
    """The ids of its project and run, and its number."""
    match = _KEY.fullmatch(key)
    return (match[1], match[2], int(match[3])) if match else None
