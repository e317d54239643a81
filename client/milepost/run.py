"""The run: a training job's name, settings and telemetry."""

import functools
import secrets
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Literal, Self, SupportsFloat, SupportsIndex

from milepost._client import history
from milepost._client.settings import endpoint
from milepost._session.connection import Connection
from milepost._session.outbox import Outbox, Pending
from milepost._session.session import printable
from milepost._telemetry.scalars import capture, step_number
from milepost._telemetry.steps import StepRecord
from milepost.errors import InvalidRequest
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import (
    Page,
    ProjectStats,
    Prune,
    Retention,
    Run,
    RunSettings,
    Stats,
    Verdict,
)
from milepost_core.protocol.fields import MetricName, Version
from milepost_core.protocol.references import Address
from milepost_core.protocol.telemetry import Analysis, Level, Message, NewMessage, Thresholds

_MESSAGE_CHARACTERS = 65536


class ExperimentRun:
    """Opens the run named `project/run`, and creates it if need be.

    `url` and `token` default to MILEPOST_URL and MILEPOST_TOKEN, then to the user's config folder.
    `mode="read"` creates and changes nothing. `parent="project/run@12"` makes a new run a fork.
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
        mode: Literal["write", "read"] = "write",
    ) -> None:
        address = Address.parse(name)
        given = {
            "config": None if config is None else _config(config),
            "retention": retention,
            "parent": parent,
        }
        settings = wire.parse(RunSettings, given)
        writing = wire.parse(Literal["write", "read"], mode, "mode") == "write"
        if not writing and settings != RunSettings():
            raise InvalidRequest("mode='read' changes nothing, so it takes no config, retention or parent")
        self.name = str(address)
        self._connection = Connection(address, endpoint(url, token), settings if writing else None)
        self._link = self._connection.link

    def __repr__(self) -> str:
        return f"ExperimentRun({self.name!r}, url={self._link.api.url!r})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._connection.close(error)

    # Logging. None of it waits for the network.

    def log_step(self, record: StepRecord) -> None:
        if not isinstance(record, StepRecord):
            raise InvalidRequest(f"log_step takes a StepRecord, not a {type(record).__name__}")
        if outbox := self._timeline(record.step):
            self._connection.job.trains = True
            outbox.journal.steps.append(
                (record.step, record.grad_norm, record.grad_norm_clipped, record.loss)
            )
            outbox.raise_log_failure()

    def log_metrics(self, step: SupportsIndex, values: Mapping[str, SupportsFloat]) -> None:
        if type(values) is not dict and not isinstance(values, Mapping):
            raise InvalidRequest(
                f"log_metrics takes a dict of numbers by name, not a {type(values).__name__}"
            )
        logged = (
            step_number(step),
            {_metric_name(name): capture(value, name) for name, value in values.items()},
        )
        if outbox := self._timeline(logged[0]):
            outbox.journal.metrics.append(logged)
            outbox.raise_log_failure()

    def log_config(self, config: Any) -> None:
        """Merge a dict, dataclass or Namespace into the run's config. What JSON cannot hold becomes text."""
        self._connection.session().outbox.journal.configs.append(_config(config))

    def log_info(self, message: object) -> None:
        self._log("info", message)

    def log_error(self, message: object) -> None:
        self._log("error", message)

    def flush(self, timeout: float | None = None) -> None:
        """Wait until all that has been logged is stored."""
        if session := self._connection.unfinished():
            session.outbox.flush(timeout)

    def pending(self) -> Pending:
        """What this process has yet to store, and why if it is held up. False when there is nothing."""
        return self._connection.pending()

    # Reading. Each first sends what this process has logged.

    def steps(self, *, attempt: int | None = None, points: int | None = None) -> list[StepRecord]:
        """The history, or all that one attempt logged. `points` thins it, keeping the extremes."""
        self.flush()
        return history.steps(self._link, attempt, points)

    def metrics(
        self, *, attempt: int | None = None, points: int | None = None
    ) -> dict[str, dict[int, float]]:
        """Each metric's values, by step."""
        self.flush()
        return history.metrics(self._link, attempt, points)

    def messages(self) -> list[Message]:
        self.flush()
        return list(self._link.api.pages(Message, f"{self._link.path}/messages"))

    def analyze(self, *, window: int = 16, multiplier: float = 10.0, cap: float | None = None) -> Analysis:
        """Spikes, checks on clipping, divergence, and the last healthy checkpoint."""
        thresholds = wire.parse(Thresholds, {"window": window, "multiplier": multiplier, "cap": cap})
        self.flush()
        return self._link.call(Analysis, "GET", "/steps/analysis", **vars(thresholds))

    def info(self) -> Run:
        """The run's state, config and retention, as the service has them now."""
        self.flush()
        return self._link.call(Run, "GET", "")

    def stats(self) -> Stats:
        return self._link.call(Stats, "GET", "/stats")

    def project_stats(self) -> ProjectStats:
        return self._link.api.call(ProjectStats, "GET", f"{self._link.project_path}/stats")

    # The timeline, and the end.

    def prune(self, retention: Retention | None = None, *, dry_run: bool = False) -> list[Verdict]:
        """Apply the run's retention now, or other rules this once. Says why each entry stays or goes."""
        if not dry_run:
            self._connection.check_writable()
        wanted = wire.parse(Prune, {"retention": retention, "dry_run": dry_run})
        return self._link.call(Page[Verdict], "POST", "/prune", wanted).items

    def rewind(self, version: int | None) -> None:
        """Make this version the latest, or with None start over. What followed is superseded, not deleted."""
        version = wire.parse(Version | None, version, "version")
        self._connection.session().outbox.catch_up()
        self._connection.join_attempt(self._connection.start_attempt(version, resumes=False).number)

    @property
    def cancelled(self) -> bool:
        """Whether this job should stop: the run was cancelled, rewound, deleted or taken over by another job.

        It turns true within a few seconds.
        """
        return self._connection.cancelled

    def finish(self) -> None:
        """Wait for all saves and telemetry, and raise if any is not stored. The holder ends the run."""
        self._connection.close(None)

    def fail(self, reason: object) -> None:
        """As `finish`, but mark the run failed, unless another job that is alive holds it."""
        self._connection.check_writable()
        self._connection.close(str(reason))

    def _timeline(self, step: int) -> Outbox | None:
        connection = self._connection
        connection.logged_step = max(step, connection.logged_step or 0)
        return None if connection.follows else connection.session().outbox

    def _log(self, level: Level, message: object) -> None:
        text = printable(str(message))
        messages = self._connection.session().outbox.journal.messages
        for start in range(0, max(len(text), 1), _MESSAGE_CHARACTERS):
            messages.append(
                NewMessage(
                    text[start : start + _MESSAGE_CHARACTERS], level, time.time(), secrets.token_hex(8)
                )
            )


@functools.lru_cache(maxsize=4096)
def _metric_name(name: str) -> str:
    checked: str = wire.parse(MetricName, name, "a metric's name")
    return checked


def _config(config: Any) -> dict[str, Any]:
    checked: dict[str, Any] = wire.parse(wire.Document, wire.plain(config, "config", other=str), "config")
    return checked
