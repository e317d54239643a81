"""Lines of JSON, each with a digest, which are on the disk once they are written."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from milepost._queue.disk import DRAFT_SUFFIX
from milepost.errors import IntegrityError, RecorderError, SpoolFull
from milepost_core.files.local import flush
from milepost_core.format.chunk import digest_of

_DIGEST_DIGITS = 16


def decode(line: bytes, path: Path) -> Any:
    digest, _, body = line.removesuffix(b"\n").partition(b" ")
    if digest != digest_of(body)[:_DIGEST_DIGITS].encode():
        raise IntegrityError(f"{path} is damaged")
    return orjson.loads(body)


def append(path: Path, body: bytes) -> None:
    with path.open("ab") as file:
        file.write(b"%s %s\n" % (digest_of(body)[:_DIGEST_DIGITS].encode(), body))
        file.flush()
        os.fsync(file.fileno())


def create(path: Path, body: bytes) -> bool:
    """Write a file of one line, unless there is one. Unlike a lock, a link holds across machines."""
    draft = path.with_name(f"{secrets.token_hex(8)}{DRAFT_SUFFIX}")
    try:
        append(draft, body)
        os.link(draft, path)
    except FileExistsError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    flush(path.parent)
    return True


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Offline there is nowhere else for the bytes to go, so the caller must hear of a failure at once."""
    try:
        yield
    except OSError as error:
        if isinstance(error, RecorderError):
            raise
        raise SpoolFull(
            f"an offline run keeps everything in {folder}, which cannot take more: {error}. Make room with "
            "`milepost sync` or Retention(keep_last=...), or set MILEPOST_CACHE_DIR or MILEPOST_CACHE_BYTES"
        ) from error
