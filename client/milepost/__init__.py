"""Milepost's client: exact checkpoints and telemetry for training jobs."""

from milepost._importing import import_run
from milepost._state.precision import (
    DoublePrecisionSettings,
    FullPrecisionSettings,
    HalfPrecisionSettings,
    PrecisionSettings,
)
from milepost._state.record import Record, record
from milepost._state.rng import RngState
from milepost._telemetry.steps import StepRecord
from milepost.entry import CheckpointEntry
from milepost.errors import (
    AuthError,
    CheckpointNotFound,
    Conflict,
    DeserializeError,
    IntegrityError,
    InvalidRequest,
    NotFound,
    RecorderError,
    RunNotFound,
    ServiceUnavailable,
    SpoolFull,
    TooLarge,
    UnsupportedRecord,
)
from milepost.project import Project
from milepost.recorder import RemoteCheckpointRecorder
from milepost.references import download, export_run, link, load
from milepost.run import ExperimentRun
from milepost.signals import StopSignal
from milepost_core.protocol.catalog import Retention

# isort: split
from milepost import _stored_names  # noqa: F401

__all__ = [
    "AuthError",
    "CheckpointEntry",
    "CheckpointNotFound",
    "Conflict",
    "DeserializeError",
    "DoublePrecisionSettings",
    "ExperimentRun",
    "FullPrecisionSettings",
    "HalfPrecisionSettings",
    "IntegrityError",
    "InvalidRequest",
    "NotFound",
    "PrecisionSettings",
    "Project",
    "Record",
    "RecorderError",
    "RemoteCheckpointRecorder",
    "Retention",
    "RngState",
    "RunNotFound",
    "ServiceUnavailable",
    "SpoolFull",
    "StepRecord",
    "StopSignal",
    "TooLarge",
    "UnsupportedRecord",
    "download",
    "export_run",
    "import_run",
    "link",
    "load",
    "record",
]
