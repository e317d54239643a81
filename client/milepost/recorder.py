"""The recorder: saves and loads the checkpoints of a run."""

import contextlib
import copy
import os
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from milepost._catalog import Catalog, Label, Selectors, label, selector
from milepost._distributed import joint
from milepost._distributed.ranks import JaxWorld, World
from milepost._load import driver, resuming
from milepost._load.exporting import Choice, Format, write_checkpoint
from milepost._progress import progress
from milepost._state import labels
from milepost._state.capture.snapshot import snapshot
from milepost._state.precision import PrecisionSettings, as_settings
from milepost._state.restore.contents import world_of
from milepost.entry import CheckpointEntry
from milepost.errors import InvalidRequest, RecorderError, UnsupportedRecord
from milepost.run import ExperimentRun
from milepost_core.engine.chunking import source_names
from milepost_core.engine.deltas import Policy
from milepost_core.engine.driver import SaveRequest
from milepost_core.engine.tensors import Snapshot
from milepost_core.files import local
from milepost_core.files.globs import Globs
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Labels
from milepost_core.protocol.fields import Count, Version

_ALONE = World()


class Description(TypedDict, total=False):
    """What may be said about a checkpoint when saving it. `timestamp_secs` defaults to now."""

    step: int | None
    tags: Iterable[str] | None
    metrics: Mapping[str, Any] | None
    metadata: Mapping[str, Any] | None
    timestamp_secs: float | None


class RemoteCheckpointRecorder(Catalog):
    """Saves and loads the checkpoints of a run.

        recorder = RemoteCheckpointRecorder(run)
        recorder.record({"model": model}, step=100)
        recorder.load(into={"model": model})

    Args:
        run: By default, it opens the one that MILEPOST_RUN names.
        settings: The precision in which to store floats. By default each tensor keeps its own.
        full_every: One save in this many is full, and the others store differences.
        delta_threshold_bytes: A save of at most this size is full. Neither hint affects what loads.

    Any call that asks the service may raise `AuthError` or `ServiceUnavailable`, and a wrong argument to
    any call raises `InvalidRequest`.
    """

    def __init__(
        self,
        run: ExperimentRun | None = None,
        *,
        settings: PrecisionSettings | None = None,
        full_every: int = 10,
        delta_threshold_bytes: int = 1 << 20,
    ) -> None:
        self.settings = as_settings(settings)
        self._policy = Policy(
            wire.parse(Version, full_every, "full_every"),
            wire.parse(Count, delta_threshold_bytes, "delta_threshold_bytes"),
        )
        if run is None and os.environ.get("MILEPOST_RUN"):
            run = ExperimentRun(os.environ["MILEPOST_RUN"])
        if not isinstance(run, ExperimentRun):
            raise InvalidRequest("pass an ExperimentRun('project/run'), or pass none and set MILEPOST_RUN")
        self.run = run
        super().__init__(run._connection)

    def __repr__(self) -> str:
        return f"RemoteCheckpointRecorder({self.run!r}, settings={self.settings!r})"

    def __deepcopy__(self, memo: object) -> Self:
        return copy.copy(self)

    @staticmethod
    def file_extension() -> str:
        """The format in which a record downloads."""
        return "safetensors"

    def record(self, record: Any, name: Label = None, **description: Unpack[Description]) -> CheckpointEntry:
        """Save a record, and return its entry once it is durable.

            entry = recorder.record({"model": model, "optimizer": optimizer}, step=100, metrics={"loss": 0.2})

        If it has JAX arrays that span processes, every process must make the call, and saves its own shards.

        Args:
            record: Tensors, containers, plain values, `Record`s and objects with `state_dict()`.
            name: A label to find it by.
            description: `step`, `tags`, `metrics` (numbers by name), `metadata` (JSON) and `timestamp_secs`.
                A metric or an entry of the metadata that cannot be stored is left out, with a warning.

        Raises:
            UnsupportedRecord: A value cannot be stored exactly. The message gives its path.
            TooLarge: The save would pass the project's quota.
        """
        if isinstance(world := world_of(record), JaxWorld):
            return self._save(*self._part(world, record, name, description), world)
        return self._save(self._request(name, description), self._snapshot(record))

    def save_item(self, item: Any, name: Label = None, **description: Unpack[Description]) -> CheckpointEntry:
        """As `record`, for plain items: it converts no `Record` and calls no `state_dict()`."""
        return self._save(self._request(name, description), self._snapshot(item, convert_records=False))

    def record_async(
        self, record: Any, name: Label = None, **description: Unpack[Description]
    ) -> Future[CheckpointEntry]:
        """As `record`, but copy the record and return. The future resolves on the commit.

            recorder.record_async({"model": model}, step=step)

        An outage does not fail the save, which then waits in the spool.

        Raises:
            SpoolFull: The save before it can be neither sent nor spooled.
            RecorderError: An earlier background save has failed. This save is then not made.
        """
        if isinstance(world := world_of(record), JaxWorld):
            return self._save_later(*self._part(world, record, name, description), world)
        return self._save_later(self._request(name, description), self._snapshot(record))

    def record_files(
        self, path: str | os.PathLike[str], name: Label = None, **description: Unpack[Description]
    ) -> CheckpointEntry:
        """As `record`, for the file or folder at `path`, which comes back byte for byte.

        Raises:
            InvalidRequest: A file cannot be read, or changes during the save.
        """
        request = self._request(name, description)
        with local.reading(Path(path)) as files:
            return self._save(request, files)

    def record_files_async(
        self, path: str | os.PathLike[str], name: Label = None, **description: Unpack[Description]
    ) -> Future[CheckpointEntry]:
        """As `record_async`, for files. Once it returns, they may be changed or deleted."""
        request = self._request(name, description)
        with local.reading(Path(path)) as files:
            return self._save_later(request, files)

    def wait(self, timeout: float | None = None) -> None:
        """Wait until every background save is committed, and raise the first failure not raised before.

        Raises:
            TimeoutError: `timeout` seconds have passed. The saves go on.
        """
        if session := self._connection.unfinished():
            session.outbox.saves.wait(timeout)

    def load(
        self,
        name: Label = None,
        device: Any = None,
        *,
        keys: str | Iterable[str] | None = None,
        into: Any = None,
        strict: bool = True,
        **selectors: Unpack[Selectors],
    ) -> Any:
        """The record of the newest entry that matches. Only what `keys` or `into` needs is fetched.

            weights = recorder.load(best=("acc", "max"), keys="model.*")

        Args:
            name, selectors: As for `entry`.
            device: Where to put new tensors. With "numpy", they load as arrays.
            keys: Globs over tensor names.
            into: A template to restore in place.
            strict: With False, what does not fit the template is skipped, with a warning.

        Raises:
            CheckpointNotFound: No entry matches.
            DeserializeError: The checkpoint does not fit the template or the keys.
            IntegrityError: Stored bytes are missing or damaged.
        """
        options = {"device": device, "keys": keys, "into": into, "strict": strict}
        return driver.load(self._connection, self._client, selector(name, selectors), **options)[0]

    def load_item(self, name: Label = None, **selectors: Unpack[Selectors]) -> Any:
        """As `load`, but a `Record` stays the item that it was turned into."""
        return driver.load(self._connection, self._client, selector(name, selectors), convert_records=False)[
            0
        ]

    def load_files(
        self,
        folder: str | os.PathLike[str],
        name: Label = None,
        *,
        keys: str | Iterable[str] | None = None,
        files: Globs = None,
        exclude: Globs = None,
        strip_prefix: str | None = None,
        format: Format | None = None,
        overwrite: bool = False,
        **selectors: Unpack[Selectors],
    ) -> CheckpointEntry:
        """Write a checkpoint's files into a folder, whole or not at all, and return its entry.

        A record, or the tensors that `keys` picks, are written as one file. The other arguments and the
        errors are those of `load`.

        Args:
            files, exclude: Globs over the names of saved files.
            strip_prefix: Take this, such as "model.", off the names that have it.
            format: Write one "safetensors" or "torch" file. A record is safetensors by default.

        Raises:
            NotFound: A glob of `files` matches no file.
            InvalidRequest: The folder cannot be written, or a file exists and `overwrite` is False.
        """
        picked, choice = selector(name, selectors), Choice.of(keys, files, exclude, strip_prefix, format)
        return write_checkpoint(self._connection, self._client, picked, Path(folder), choice, overwrite)

    def resume(
        self, into: Any, *, name: Label = None, healthy: bool = False, strict: bool = True
    ) -> CheckpointEntry | None:
        """Restore the latest checkpoint, or else the fork's parent, and continue the run from there.

            entry = recorder.resume({"model": model, "optimizer": optimizer, "rng": RngState()})
            first_step = entry.step + 1 if entry else 0

        It returns None only when the run has no checkpoint at all. Every rank of a process group must call
        it. It raises as `load` does, and then starts no attempt.

        Args:
            into: The objects to restore in place.
            name: Go on from the latest entry of this name.
            healthy: Go on from the last healthy checkpoint.
            strict: As for `load`. Even with False, it raises if no weight matches.
        """
        return resuming.resume(self._connection, into, selector(name, {"healthy": healthy}), strict)

    def _request(self, name: Label, description: Description) -> SaveRequest:
        if unknown := description.keys() - Description.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self._connection.check_writable()
        given: dict[str, Any] = {key: value for key, value in description.items() if value is not None}
        if isinstance(tags := given.get("tags"), Iterable):
            given["tags"] = [tags] if isinstance(tags, str) else list(tags)
        given["metrics"] = labels.metrics(given.get("metrics", {}))
        given["metadata"] = labels.metadata(given.get("metadata", {}))
        checked = wire.parse(Labels, {"name": label(name), "timestamp_secs": time.time(), **given})
        job, attempt = self._connection.job, self._connection.note_training()
        return SaveRequest(checked, attempt, self._policy, self._connection.logged_step, job.stamp())

    def _snapshot(self, record: Any, convert_records: bool = True) -> Snapshot:
        state = snapshot(record, self.settings, convert_records=convert_records)
        if state.split:
            raise UnsupportedRecord(
                f"cannot store {source_names(state)[min(state.split)]!r}: other ranks have shards of it. "
                "For a DTensor, call milepost.integrations.dcp.save or async_save on every rank"
            )
        return state

    def _part(
        self, world: World, record: Any, name: Label, description: Description
    ) -> tuple[SaveRequest, Snapshot]:
        """The request is checked first: `state_dict()` may talk to other ranks, so all must call it."""
        request = joint.agree(world, self._connection.opened.id, lambda: self._request(name, description))
        return request, joint.checked(world, lambda: snapshot(record, self.settings))

    def _save(self, request: SaveRequest, state: Snapshot, world: World = _ALONE) -> CheckpointEntry:
        outbox = self._connection.session().outbox
        try:
            with progress(f"saving {self.run.name}", state.nbytes) as advance:
                return world.in_step(lambda: outbox.saves.save(state, request, advance))
        except RecorderError as error:
            # Only a job that is stopping spools a blocking save, so otherwise the rest will never arrive.
            if request.part and not outbox.is_stopping:
                with contextlib.suppress(RecorderError):
                    self._client.briefly().give_up(request.id, str(error))
            raise

    def _save_later(
        self, request: SaveRequest, live: Snapshot, world: World = _ALONE
    ) -> Future[CheckpointEntry]:
        return self._connection.session().outbox.saves.save_later(live, request, world)
