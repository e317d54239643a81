"""`load_from_checkpoint`, for the paths that mean a stored checkpoint."""

import os

from milepost._integration import RunHandle
from milepost.entry import reference
from milepost.integrations.lightning import claims, reading
from milepost.run import ExperimentRun


def find(path: object) -> tuple[RunHandle, str] | None:
    """A checkpoint, and a run through which to read it. None for what Lightning should open by itself."""
    if not isinstance(path, str | os.PathLike):
        return None
    if source := reading.named_by(text := os.fspath(path)):
        project, name = source.partition("/")[0], source.partition("@")[0]
        # A run that is open may have a URL and a token that the environment lacks.
        handles = [each.handle for each in claims.everyone if each.handle.address.project == project]
        handle = handles[-1] if handles else RunHandle(ExperimentRun(name, mode="read"))
        handle.recorder.wait()
        return handle, source
    if "://" in text or (paths := claims.owner(text)) is None:
        return None
    paths.handle.recorder.wait()
    return (paths.handle, reference(entry)) if (entry := paths.find(text)) else None
