"""A note of each run that this machine has seen with checkpoints, which no offline job may start afresh."""

import contextlib
import secrets
from dataclasses import dataclass
from pathlib import Path

import orjson

from milepost._queue.disk import DRAFT_SUFFIX, Disk
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import OFFLINE_PREFIX
from milepost_core.protocol.references import Address


@dataclass(frozen=True)
class Sighting:
    """The run's id, its attempt, and its last version."""

    run_id: str
    attempt: int
    version: int

    @property
    def is_offline(self) -> bool:
        return self.run_id.startswith(OFFLINE_PREFIX)


def path_of(disk: Disk, run: Address) -> Path:
    return disk.root / "runs" / run.project / run.run


def read(disk: Disk, run: Address) -> Sighting | None:
    with contextlib.suppress(OSError, ValueError):
        return wire.parse(Sighting, orjson.loads(path_of(disk, run).read_bytes()))
    return None


def note(disk: Disk, run: Address, seen: Sighting | None) -> None:
    """A job does not need its cache folder, so a failure is no error."""
    path = path_of(disk, run)
    with contextlib.suppress(OSError):
        if seen is None:
            path.unlink()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace(path, wire.dumps(seen))


def replace(path: Path, data: bytes) -> None:
    """Readers see the old bytes or the new."""
    draft = path.with_name(f".{secrets.token_hex(8)}{DRAFT_SUFFIX}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
