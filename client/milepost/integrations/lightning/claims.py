"""Which run stands behind a path, for `load_from_checkpoint`, which is given no plugin and no Trainer."""

import collections
import os
import warnings
from typing import TYPE_CHECKING, NamedTuple

from milepost.integrations.lightning.urls import absolute

if TYPE_CHECKING:
    from milepost.integrations.lightning.paths import Paths


class _Claim(NamedTuple):
    paths: "Paths"
    # The very string that ModelCheckpoint holds. It tells apart two runs that saved to one path.
    given: str
    # When the file at that path, if any, was written. The run's entry is newer than that one.
    modified: int | None


# These outlive the Trainers, as files would. The newest come last.
_claims: collections.defaultdict[str, list[_Claim]] = collections.defaultdict(list)
everyone: list["Paths"] = []


def claim(paths: "Paths", path: str) -> None:
    claims = _claims[absolute(path)]
    claims[:] = [*(each for each in claims if each.paths is not paths), _Claim(paths, path, _modified(path))]


def owner(path: str) -> "Paths | None":
    """Where to look for a path. None if the disk has the last word, or this process has no plugin."""
    modified = _modified(path)
    claims = [each for each in _claims.get(absolute(path), ()) if modified in (None, each.modified)]
    if not claims:
        return everyone[-1] if everyone and modified is None else None
    meant = [each.paths for each in claims if each.given is path] or [each.paths for each in claims]
    if len(runs := sorted({each.handle.run.name for each in meant})) > 1:
        warnings.warn(
            f"{' and '.join(runs)} have each saved {path}, and this is that of {meant[-1].handle.run.name}. "
            "To choose, pass milepost://PROJECT/RUN@VERSION, or give each run its own dirpath",
            stacklevel=2,
        )
    return meant[-1]


def _modified(path: str) -> int | None:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else None
