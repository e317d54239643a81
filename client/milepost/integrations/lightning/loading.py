"""`load_from_checkpoint`, for the paths that mean a stored checkpoint."""

import os

from milepost._integration import RunHandle
from milepost.entry import reference
from milepost.integrations.lightning import claims, reading
from milepost.integrations.lightning.paths import Paths
from milepost.integrations.lightning.urls import is_elsewhere, is_url


def find(path: object) -> tuple[RunHandle, str] | None:
    """A checkpoint, and a run through which to read it. None for what Lightning should open by itself."""
    if not isinstance(path, str | os.PathLike):
        return None
    source = reading.named_by(text := os.fspath(path))
    if not source and (paths := _owner(text)):
        paths.handle.recorder.wait()
        if entry := paths.find(text):
            return paths.handle, reference(entry)
    if not (source := source or reading.stored_at(text)):
        return None
    project = source.partition("@")[0].partition("/")[0]
    # A run that is open may have a URL and a token that the environment lacks.
    handles = [each.handle for each in claims.everyone if each.handle.address.project == project]
    handle = handles[-1] if handles else RunHandle.reading(source)
    handle.recorder.wait()
    return handle, source


def _owner(path: str) -> Paths | None:
    if not is_url(path):
        return None if "://" in path else claims.owner(path)
    own = (each for each in reversed(claims.everyone) if not is_elsewhere(path, each.handle.run.name))
    return next(own, None)
