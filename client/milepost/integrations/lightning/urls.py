"""Lightning's paths, which may be local or `milepost://` URLs."""

import os
from pathlib import Path

SCHEME = "milepost://"


def is_url(path: object) -> bool:
    return str(path).startswith(SCHEME)


def absolute(path: str | Path) -> str:
    if is_url(path):
        return SCHEME + os.path.normpath(str(path).removeprefix(SCHEME))
    return os.path.abspath(path)


def name_of(path: str | Path) -> str:
    """What the checkpoint at a path is called: by all of a URL that follows the run, or by its file."""
    return absolute(path).split("/", 4)[-1] if is_url(path) else os.path.basename(path)


def is_elsewhere(path: object, run: str) -> bool:
    """Whether it is a URL that is not of this run, and so is left to the filesystem."""
    return is_url(path) and not f"{path}/".startswith(f"{SCHEME}{run}/")


def if_local(folder: str | Path) -> str | None:
    return None if is_url(folder) else os.path.abspath(folder)
