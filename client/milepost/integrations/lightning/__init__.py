"""Checkpoints, telemetry and resuming for Lightning's Trainer. docs/lightning.md is the manual."""

import sys

from milepost._integration import require_version

if sys.modules.get("lightning"):  # the program uses it, so a newer pytorch_lightning would be of no help
    require_version("lightning")

from milepost.integrations.lightning import patches
from milepost.integrations.lightning.checkpoints import MilepostCheckpointIO
from milepost.integrations.lightning.logger import MilepostLogger
from milepost.integrations.lightning.resuming import resume_path

__all__ = ["MilepostCheckpointIO", "MilepostLogger", "resume_path"]

patches.install()
