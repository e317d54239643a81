"""The types that a run and a recorder return, for annotations. A later release may add fields to them."""

from milepost._importing import Imported, ImportReport
from milepost._session.outbox import Pending
from milepost_core.engine.diff import Diff, Distance
from milepost_core.protocol.catalog import FileInfo, ProjectStats, Run, Stats, Verdict
from milepost_core.protocol.telemetry import Analysis, Divergence, Message, Spike

__all__ = [
    "Analysis",
    "Diff",
    "Distance",
    "Divergence",
    "FileInfo",
    "ImportReport",
    "Imported",
    "Message",
    "Pending",
    "ProjectStats",
    "Run",
    "Spike",
    "Stats",
    "Verdict",
]
