"""Sharded state, in the manner of torch.distributed.checkpoint. docs/distributed.md has the limits."""

from milepost._integration import require_version

require_version("torch")

from milepost.integrations.dcp.reader import MilepostStorageReader
from milepost.integrations.dcp.wrappers import async_save, async_save_files, load, save
from milepost.integrations.dcp.writer import MilepostStorageWriter

__all__ = ["MilepostStorageReader", "MilepostStorageWriter", "async_save", "async_save_files", "load", "save"]
