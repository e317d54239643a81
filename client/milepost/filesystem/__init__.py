"""`milepost://` for fsspec, and so for every tool that takes a URL. docs/filesystem.md is the manual."""

from milepost.filesystem._system import MilepostFileSystem

__all__ = ["MilepostFileSystem"]
