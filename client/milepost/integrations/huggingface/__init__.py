"""Checkpoints, telemetry and resuming for the Trainer of transformers. docs/trainer.md is the manual."""

from milepost._integration import require_version

require_version("transformers")

from milepost.integrations.huggingface.callback import MilepostCallback
from milepost.integrations.huggingface.resuming import resume_path

__all__ = ["MilepostCallback", "resume_path"]
