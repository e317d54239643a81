"""Checkpoints, telemetry and resuming for Lightning's Trainer. docs/lightning.md is the manual."""

from milepost._integration import require_version

require_version("lightning")

from milepost.integrations.lightning.checkpoints import MilepostCheckpointIO
from milepost.integrations.lightning.logger import MilepostLogger
from milepost.integrations.lightning.resuming import resume_path

__all__ = ["MilepostCheckpointIO", "MilepostLogger", "resume_path"]
