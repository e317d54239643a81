"""The types of results, for annotations. A later release may add fields to them."""

from milepost._importing import Imported, ImportReport
from milepost._session.outbox import Pending
from milepost_core.engine.diff import Diff, Distance
from milepost_core.protocol.aliases import Alias, AliasMove
from milepost_core.protocol.audit import AuditEvent
from milepost_core.protocol.catalog import (
    FileInfo,
    MetricSummary,
    ProjectStats,
    Provenance,
    Run,
    Stats,
    Verdict,
)
from milepost_core.protocol.telemetry import Analysis, Divergence, Message, Spike
from milepost_core.protocol.webhooks import AddedWebhook, FailedDelivery, Webhook

__all__ = [
    "AddedWebhook",
    "Alias",
    "AliasMove",
    "Analysis",
    "AuditEvent",
    "Diff",
    "Distance",
    "Divergence",
    "FailedDelivery",
    "FileInfo",
    "ImportReport",
    "Imported",
    "Message",
    "MetricSummary",
    "Pending",
    "ProjectStats",
    "Provenance",
    "Run",
    "Spike",
    "Stats",
    "Verdict",
    "Webhook",
]
