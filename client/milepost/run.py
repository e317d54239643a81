"""The run: a training job's name, settings and telemetry."""

import dataclasses
import functools
import secrets
import time
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any, Self, SupportsIndex

from milepost._client.settings import endpoint, is_offline
from milepost._session import provenance as origins
from milepost._session.connection import Connection, Mode
from milepost._session.outbox import Pending
from milepost._state.labels import document, flattened
from milepost._telemetry.queue import TelemetryQueue
from milepost._telemetry.scalars import capture, step_number
from milepost._telemetry.steps import StepRecord
from milepost.errors import InvalidRequest
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import (
    ProjectStats,
    Prune,
    Retention,
    Run,
    RunChange,
    RunSettings,
    Stats,
    Verdict,
)
from milepost_core.protocol.fields import MetricName, Version, printable
from milepost_core.protocol.references import Address
from milepost_core.protocol.telemetry import Analysis, Level, Message, MetricPoint, NewMessage, Thresholds

_MESSAGE_CHARACTERS = 65536


class ExperimentRun:
    """Opens a run, and creates it and its project if need be.

        with ExperimentRun("vision/resnet", config={"lr": 0.1}) as run:
            run.log_metrics(1, {"loss": 0.5})

    Args:
        name: `project/run`.
        url, token: By default MILEPOST_URL and MILEPOST_TOKEN, or else what `milepost login` saved.
        config: A dict, or a config object of any library, to merge into the run's config.
        retention: Which checkpoints to keep. By default the run keeps its rules, and a new run everything.
        parent: A checkpoint such as `project/run@12`, or an alias, which makes a new run a fork of it.
        mode: With "read", it creates and changes nothing, and every write raises `InvalidRequest`. With
            "attach", it visits a run that exists: it may log, tag and update, and never holds the run.
            With "offline", it touches no network, and keeps everything in the spool for `milepost sync`.
            MILEPOST_MODE=offline turns "write" into "offline".
        labels: Words to find the run by. They join those that it has.
        notes: Text for people, if the run has none yet.
        provenance: With False, or MILEPOST_PROVENANCE=off, the job's command, git commit and library
            versions are not recorded.

    Raises:
        RunNotFound: The run does not exist, and the mode is "read" or "attach".
        Conflict: The run exists, and is not a fork of `parent`.

    Any call that asks the service may also raise `AuthError` or `ServiceUnavailable`, and a wrong argument
    to any call raises `InvalidRequest`.
    """

    def __init__(
        self,
        name: str,
        *,
        url: str | None = None,
        token: str | None = None,
        config: Any = None,
        retention: Retention | None = None,
        parent: str | None = None,
        mode: Mode = "write",
        labels: Iterable[str] | None = None,
        notes: str | None = None,
        provenance: bool | None = None,
    ) -> None:
        address = Address.parse(name)
        given = {
            "config": None if config is None else document(config, "config"),
            "retention": retention,
            "parent": parent,
            "labels": _listed(labels),
            "notes": notes,
        }
        settings = wire.parse(RunSettings, given)
        mode = wire.parse(Mode, mode, "mode")
        if is_offline() and mode == "write":
            mode = "offline"
        if mode in ("read", "attach") and settings != RunSettings():
            raise InvalidRequest(
                f"mode={mode!r} leaves the run's settings alone, so it takes no config, retention or parent"
                + "; annotate changes its labels and notes" * (labels is not None or notes is not None)
            )
        if mode in ("write", "offline") and origins.is_wanted(
            wire.parse(bool | None, provenance, "provenance")
        ):
            settings = dataclasses.replace(settings, provenance=origins.collect())
        self.name = str(address)
        self._connection = Connection(
            address, None if mode == "offline" else endpoint(url, token), settings, mode
        )
        self._client = self._connection.client

    def __repr__(self) -> str:
        return f"ExperimentRun({self.name!r}, url={self._client.url!r})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._connection.close(error)

    # Logging. None of it waits for the network.

    def log_step(self, record: StepRecord) -> None:
        """Queue the `record` of one optimizer step, as in `run.log_step(StepRecord(step, norm, loss=loss))`.

        Raises the error of earlier telemetry that could not be stored, once.
        """
        if not isinstance(record, StepRecord):
            raise InvalidRequest(f"log_step takes a StepRecord, not a {type(record).__name__}")
        if queue := self._timeline(record.step):
            self._connection.note_training()
            queue.buffer.steps.append((record.step, record.grad_norm, record.grad_norm_clipped, record.loss))
            if queue.failures:
                queue.raise_failures()

    def log_metrics(self, step: SupportsIndex, values: Mapping[str, Any]) -> None:
        """Queue `values`, numbers or scalar tensors by name, at `step`. It raises as `log_step`.

        Nested dicts give names such as `dice/liver`, and None is left out.
        """
        if type(values) is not dict and not isinstance(values, Mapping):
            raise InvalidRequest(
                f"log_metrics takes a dict of numbers by name, not a {type(values).__name__}"
            )
        logged = (
            step_number(step),
            {_metric_name(name): capture(value, name) for name, value in flattened(values)},
        )
        if queue := self._timeline(logged[0]):
            queue.buffer.metrics.append(logged)
            if queue.failures:
                queue.raise_failures()

    def log_config(self, config: Any) -> None:
        """Merge a dict or a config object into the run's config. What JSON cannot hold becomes text."""
        self._connection.session().outbox.telemetry.buffer.configs.append(document(config, "config"))

    def log_info(self, message: object) -> None:
        """Queue `str(message)` for the run's messages."""
        self._log("info", message)

    def log_error(self, message: object) -> None:
        """As `log_info`, at the level "error". It does not change the run's state."""
        self._log("error", message)

    def flush(self, timeout: float | None = None) -> None:
        """Wait until all that has been logged is stored. After `timeout` seconds, raise `TimeoutError`."""
        if session := self._connection.unfinished():
            session.outbox.telemetry.flush(timeout)

    def pending(self) -> Pending:
        """What this process has yet to store, and why if it is held up. False when there is nothing."""
        return self._connection.unsent()

    # Reading. Each first sends what this process has logged.

    def steps(self, *, attempt: int | None = None, points: int | None = None) -> list[StepRecord]:
        """The step records of the run's history, in order of step.

        Args:
            attempt: Give all that this attempt logged instead, superseded or not.
            points: Thin the records to this many, keeping the extremes.
        """
        self.flush()
        return list(self._client.steps(StepRecord, attempt, points))

    def metrics(
        self, *, attempt: int | None = None, points: int | None = None
    ) -> dict[str, dict[int, float]]:
        """Each metric's values by step. The arguments are those of `steps`."""
        self.flush()
        found = {
            name: {
                point.step: point.value for point in self._client.metric(MetricPoint, name, attempt, points)
            }
            for name in self._client.metric_names()
        }
        return {name: values for name, values in found.items() if values}

    def messages(self) -> list[Message]:
        """The messages of all attempts, oldest first."""
        self.flush()
        return list(self._client.messages(Message))

    def analyze(self, *, window: int = 16, multiplier: float = 10.0, cap: float | None = None) -> Analysis:
        """Find spikes, faults in clipping, divergence, and the last healthy checkpoint.

        Args:
            window, multiplier: A spike is `multiplier` times the median of the `window` norms before it.
            cap: The norm that clipping should keep to.
        """
        thresholds = wire.parse(Thresholds, {"window": window, "multiplier": multiplier, "cap": cap})
        self.flush()
        return self._client.analysis(thresholds)

    def info(self) -> Run:
        """The run's state, config and retention, as the service has them now."""
        self.flush()
        return self._client.info()

    def forks(self) -> list[Run]:
        """The runs that were forked from this one, oldest first, in the projects that the token reaches."""
        return list(self._client.forks())

    def annotate(
        self,
        *,
        notes: str | None = None,
        labels: Iterable[str] | None = None,
        unlabel: Iterable[str] | None = None,
    ) -> None:
        """Replace the run's `notes`, add `labels`, and take those of `unlabel` off."""
        self._connection.check_writable()
        given = {"notes": notes, "add_labels": _listed(labels), "remove_labels": _listed(unlabel)}
        self._client.change(wire.parse(RunChange, given))

    def stats(self) -> Stats:
        """How many checkpoints the run has, and how many bytes they take."""
        return self._client.stats()

    def project_stats(self) -> ProjectStats:
        """As `stats`, for the whole project."""
        return self._client.project_stats(self._client.address.project)

    # The timeline, and the end.

    def prune(self, retention: Retention | None = None, *, dry_run: bool = False) -> list[Verdict]:
        """Delete the checkpoints that no rule keeps, and say why each stays or goes.

        Args:
            retention: Rules to apply this once, in place of the run's own.
            dry_run: Delete nothing.

        Raises:
            InvalidRequest: No checkpoint has a value for the metric of `retention`.
        """
        if not dry_run:
            self._connection.check_writable()
        wanted = wire.parse(Prune, {"retention": retention, "dry_run": dry_run})
        return self._client.prune(wanted)

    def rewind(self, version: int | None) -> None:
        """Make `version` the latest, or with None start over. What followed is superseded, not deleted.

        Raises:
            CheckpointNotFound: The run has no such version.
        """
        version = wire.parse(Version | None, version, "version")
        self._connection.check_may_hold("rewind")
        self._connection.session().outbox.catch_up()
        self._connection.join_attempt(self._connection.start_attempt(version, resumes=False).number)

    @property
    def cancelled(self) -> bool:
        """Whether this job should stop: the run was cancelled, rewound, deleted or taken over by another job.

        It turns true within a few seconds.
        """
        return self._connection.cancelled

    def finish(self) -> None:
        """Wait for all saves and telemetry. If this job holds the run, mark the run finished.

        Raises the error of whatever could not be stored. That stays in the spool, for `milepost sync`.
        """
        self._connection.close(None)

    def fail(self, reason: object) -> None:
        """As `finish`, but mark the run failed for `reason`, unless another live job holds it.

        An attached job only ends itself.
        """
        self._connection.check_writable()
        self._connection.close(str(reason))

    def _timeline(self, step: int) -> TelemetryQueue | None:
        connection = self._connection
        connection.logged_step = max(step, connection.logged_step or 0)
        return None if connection.follows else connection.session().outbox.telemetry

    def _log(self, level: Level, message: object) -> None:
        text = printable(str(message))
        messages = self._connection.session().outbox.telemetry.buffer.messages
        for start in range(0, max(len(text), 1), _MESSAGE_CHARACTERS):
            messages.append(
                NewMessage(
                    text[start : start + _MESSAGE_CHARACTERS], level, time.time(), secrets.token_hex(8)
                )
            )


def _listed(labels: object) -> object:
    if isinstance(labels, str):
        return [labels]
    return list(labels) if isinstance(labels, Iterable) and not isinstance(labels, Mapping) else labels


@functools.lru_cache(maxsize=1 << 16)
def _metric_name(name: str) -> str:
    checked: str = wire.parse(MetricName, name, "a metric's name")
    return checked
