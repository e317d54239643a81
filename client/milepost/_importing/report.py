"""What an import has done, or in a dry run would do."""

import logging
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

_log = logging.getLogger("milepost")

Outcome: TypeAlias = Literal["added", "superseded", "known"]


@dataclass
class Imported:
    """One checkpoint of the source. `step_from` says where its step was found.

    It is `added` to the run's history, stored as `superseded` because the run has later state, or `known`
    from an earlier import. A new one has no `version` in a dry run.
    """

    path: str
    step: int | None
    step_from: str | None
    size: int
    outcome: Outcome
    version: int | None = None


@dataclass(frozen=True)
class Skipped:
    """With `is_lost`, it is a checkpoint, or may hold some, that the run has not been given."""

    path: str
    reason: str
    is_lost: bool = False


@dataclass
class ImportReport:
    """`step_records` and `metrics` count the records and values that were new to the run."""

    run: str
    dry_run: bool
    checkpoints: list[Imported] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)
    step_records: int = 0
    metrics: dict[str, int] = field(default_factory=dict)
    skipped: list[Skipped] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def skip(self, path: str, reason: object) -> None:
        self.skipped.append(Skipped(legible(path), legible(reason)))

    def leave_out(self, path: str, reason: object, is_lost: bool = True) -> None:
        """As `skip`, with a warning, for what the user is likely to have wanted."""
        self.skipped.append(Skipped(legible(path), legible(reason), is_lost))
        self.warn(f"{path} is left out: {reason}")

    def warn(self, text: str) -> None:
        """It is logged at once, so that there is time to stop the import."""
        self.warnings.append(legible(text))
        _log.warning("milepost: warning: %s", self.warnings[-1])


def legible(value: object) -> str:
    """Names come from other people's files, and must not be able to steer a terminal."""
    return text if (text := str(value)).isprintable() else repr(text)[1:-1]
