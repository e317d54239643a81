"""The recorder: saves and loads the checkpoints of a run."""

import copy
import os
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self, SupportsFloat, TypedDict, Unpack

from milepost._catalog import Catalogue, Label, Selectors, label, selector
from milepost._load import driver as loading
from milepost._load import resuming
from milepost._progress import progress
from milepost._save.saver import Order
from milepost._state.capture.snapshot import snapshot
from milepost._state.precision import PrecisionSettings, as_settings
from milepost.entry import CheckpointEntry
from milepost.errors import InvalidRequest, UnsupportedRecord
from milepost.run import ExperimentRun
from milepost_core.engine.chunking import source_names
from milepost_core.engine.deltas import Policy
from milepost_core.engine.tensors import Snapshot, SplitSource
from milepost_core.files import local
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Labels
from milepost_core.protocol.fields import Count, Version


class Description(TypedDict, total=False):
    """What may be said about a checkpoint when saving it. `timestamp_secs` defaults to now."""

    step: int | None
    tags: Iterable[str] | None
    metrics: Mapping[str, SupportsFloat] | None
    metadata: Mapping[str, Any] | None
    timestamp_secs: float | None


class RemoteCheckpointRecorder(Catalogue):
    """Without a run, it opens the one that MILEPOST_RUN names.

    Every `full_every`-th save of the same tensors is full, as is one of at most `delta_threshold_bytes`;
    the others store differences. Both are hints, and neither affects what loads.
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
        """Save a record, and return its entry once it is durable."""
        return self._save(self._order(name, description), self._snapshot(record))

    def save_item(self, item: Any, name: Label = None, **description: Unpack[Description]) -> CheckpointEntry:
        """As `record`, for plain items: it converts no `Record` and calls no `state_dict()`."""
        return self._save(self._order(name, description), self._snapshot(item, convert_records=False))

    def record_async(
        self, record: Any, name: Label = None, **description: Unpack[Description]
    ) -> Future[CheckpointEntry]:
        """Copy the record and return. The future resolves when the service has committed it."""
        order, live = self._order(name, description), self._snapshot(record)
        return self._connection.session().outbox.save_later(live, order)

    def record_files(
        self, path: str | os.PathLike[str], name: Label = None, **description: Unpack[Description]
    ) -> CheckpointEntry:
        """Save a file or a folder as one checkpoint. It comes back byte for byte."""
        order = self._order(name, description)
        with local.reading(Path(path)) as files:
            return self._save(order, files)

    def record_files_async(
        self, path: str | os.PathLike[str], name: Label = None, **description: Unpack[Description]
    ) -> Future[CheckpointEntry]:
        """Copy the files into memory and return; they may then be changed or deleted."""
        order = self._order(name, description)
        with local.reading(Path(path)) as files:
            return self._connection.session().outbox.save_later(files, order)

    def wait(self, timeout: float | None = None) -> None:
        """Wait until every background save is committed, and raise the first failure not raised before."""
        if session := self._connection.unfinished():
            session.outbox.wait_for_saves(timeout)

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
        """The record of the newest entry that matches.

        `keys` are globs over tensor names. `into` is a template to restore in place. With either, only
        what is needed is fetched.
        """
        options = {"device": device, "keys": keys, "into": into, "strict": strict}
        return loading.load(self._connection, self._link, selector(name, selectors), **options)[0]

    def load_item(self, name: Label = None, **selectors: Unpack[Selectors]) -> Any:
        """As `load`, but a `Record` stays the item that it was turned into."""
        return loading.load(self._connection, self._link, selector(name, selectors), convert_records=False)[0]

    def load_files(
        self,
        folder: str | os.PathLike[str],
        name: Label = None,
        *,
        keys: str | Iterable[str] | None = None,
        overwrite: bool = False,
        **selectors: Unpack[Selectors],
    ) -> CheckpointEntry:
        """Write a checkpoint's files into a folder, whole or not at all, and return its entry.

        A record, or the tensors that `keys` picks, are written as one safetensors file.
        """
        return loading.load_files(self._connection, selector(name, selectors), Path(folder), keys, overwrite)

    def resume(
        self, into: Any, *, name: Label = None, healthy: bool = False, strict: bool = True
    ) -> CheckpointEntry | None:
        """Restore the latest checkpoint (else the fork's parent), and continue the run from there.

        Returns None only when the run has no checkpoint at all. Every rank of a process group must call it.
        """
        return resuming.resume(self._connection, into, selector(name, {"healthy": healthy}), strict)

    def _order(self, name: Label, description: Description) -> Order:
        if unknown := description.keys() - Description.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self._connection.check_writable()
        given: dict[str, Any] = {key: value for key, value in description.items() if value is not None}
        if isinstance(tags := given.get("tags"), Iterable):
            given["tags"] = [tags] if isinstance(tags, str) else list(tags)
        given["metadata"] = wire.plain(given.get("metadata", {}), "metadata")
        labels = wire.parse(Labels, {"name": label(name), "timestamp_secs": time.time(), **given})
        job = self._connection.job
        job.trains = True
        return Order(labels, job.attempt, self._policy, self._connection.logged_step, job.stamp())

    def _snapshot(self, record: Any, convert_records: bool = True) -> Snapshot:
        state = snapshot(record, self.settings, convert_records=convert_records)
        for index, tensor in enumerate(state.tensors):
            if isinstance(tensor, SplitSource):
                raise UnsupportedRecord(
                    f"cannot store {source_names(state)[index]!r}: it is a DTensor, whose other shards "
                    "are on other ranks. Call milepost.integrations.dcp.save or async_save on every rank"
                )
        return state

    def _save(self, order: Order, state: Snapshot) -> CheckpointEntry:
        with progress(f"saving {self.run.name}", state.nbytes) as advance:
            return self._connection.session().outbox.save(state, order, advance)
