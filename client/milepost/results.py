"""The types that a run and a recorder return, for annotations. A later release may add fields to them."""

from milepost.background.outbox import Pending
from milepost.format.diff import Diff, Distance
from milepost.protocol.catalog import FileInfo, ProjectStats, Run, Stats, Verdict
from milepost.protocol.telemetry import Analysis, Divergence, Message, Spike

__all__ = [
    "Analysis",
    "Diff",
    "Distance",
    "Divergence",
    "FileInfo",
    "Message",
    "Pending",
    "ProjectStats",
    "Run",
    "Spike",
    "Stats",
    "Verdict",
]
