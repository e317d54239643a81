"""All that an integration may use beyond the public API."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from milepost._catalog import Label, Selectors, selector
from milepost._client import download
from milepost._client.routes import RunClient
from milepost._distributed import ranks
from milepost._distributed.joint import JointSave, PlannedSave
from milepost._load import driver, resuming
from milepost._session.connection import Connection
from milepost._state.backends.torch.tensors import dtype_named, from_shards
from milepost._state.capture.snapshot import snapshot
from milepost._state.nodes import Refusal
from milepost._versions import require_version
from milepost.entry import CheckpointEntry, reference
from milepost.errors import DeserializeError, InvalidRequest, RunNotFound, UnsupportedRecord
from milepost.recorder import Description, RemoteCheckpointRecorder
from milepost.run import ExperimentRun
from milepost_core.engine.driver import SaveRequest
from milepost_core.engine.tensors import Snapshot
from milepost_core.format.dtypes import TensorInfo
from milepost_core.format.tree import Item
from milepost_core.protocol.catalog import VISITOR, Entry, Selector

__all__ = [
    "Label",
    "Refusal",
    "RunHandle",
    "Selectors",
    "dtype_named",
    "from_shards",
    "is_storable",
    "ranks",
    "require_version",
]


def is_storable(value: object) -> bool:
    with contextlib.suppress(UnsupportedRecord):
        return bool(snapshot(value, None))
    return False


class RunHandle:
    """A run, as a framework needs it. `briefly` makes one short try, for calls beside the training loop."""

    def __init__(self, given: ExperimentRun | RemoteCheckpointRecorder) -> None:
        if not isinstance(given, ExperimentRun | RemoteCheckpointRecorder):
            raise InvalidRequest(f"pass an ExperimentRun or a RemoteCheckpointRecorder, not {given!r}")
        self.recorder = RemoteCheckpointRecorder(given) if isinstance(given, ExperimentRun) else given
        self.run, self.address, self.id = (
            self.recorder.run,
            self._client().address,
            self._connection.opened.id,
        )

    # Entries.

    def entries(self, name: str | None = None, briefly: bool = False) -> list[Entry]:
        return list(self._client(briefly).entries(name=name))

    def history(self, name: str) -> Iterator[Entry]:
        """The entries of that name, newest first, and then those of the run's ancestors."""
        yield from _up_to(self._client(), name, None)
        parent, seen = self._connection.opened.parent, set()
        while parent is not None and parent not in seen:  # a deleted run's name may have gone to its own fork
            seen.add(parent)
            client, picked = self._client().checkpoint(parent)
            try:
                parent = client.info().parent
            except RunNotFound:
                return
            yield from _up_to(client, name, picked.version)

    def file_names(self, entry: Entry) -> set[str]:
        client, picked = self._client().checkpoint(reference(entry))
        return {file.name for file in client.find(picked, tensor_names=True).files or []}

    def move_tag(self, entry: Entry, tag: str, briefly: bool = False) -> None:
        self._client(briefly).tag(entry.version, tag, move=True)

    def delete(self, entry: Entry, briefly: bool = False) -> None:
        self._client(briefly).delete_entry(entry.version)

    # Loading, from any run. A checkpoint is named as `project/run@12`.

    def load(self, checkpoint: str, **options: Any) -> tuple[Any, CheckpointEntry]:
        return driver.load(self._connection, *self._client().checkpoint(checkpoint), **options)

    def load_files(self, checkpoint: str, folder: Path) -> CheckpointEntry:
        return driver.load_files(self._connection, *self._client().checkpoint(checkpoint), folder, None, True)

    def contents(
        self, name: Label, selectors: Selectors
    ) -> tuple[CheckpointEntry, Item, Sequence[TensorInfo]]:
        """An entry, its tree as this rank should see it, and its table of tensors."""
        with download.opened(self._client(), selector(name, selectors)) as found:
            entry = CheckpointEntry._holding(found.entry, found.manifest)
        return entry, driver.own_tree(found.manifest), found.manifest.tensors

    # Resuming in two halves, for a framework that does the loading in between.

    def origin(self, healthy: bool, fits: Callable[[Entry], bool], needs: str) -> Entry | None:
        """The newest entry that `fits`. None only if the service says that the run has no checkpoint."""
        self._connection.session().outbox.catch_up()
        if (found := resuming.find_origin(self._connection, Selector(healthy=healthy))) is None:
            return None
        client, picked = self._client().checkpoint(found)
        newest, forked = client.find(picked), client.address != self.address
        for entry in itertools.chain([newest], _up_to(client, None, newest.version - 1)):
            if forked and entry.step != newest.step:
                break  # a fork starts from the state that it names, or not at all
            if not (healthy and (entry.has_nan or entry.damaged)) and fits(entry):
                return entry
        raise DeserializeError(f"cannot resume from {found} or anything before it: it takes {needs}")

    def go_on_from(self, loaded: Entry | None) -> None:
        """Start the next attempt. Every rank must call this, once it has loaded."""
        ranks.together(lambda: None)  # a rank that could not load never gets here
        resuming.start_attempt(self._connection, loaded, leader=0, catch_up=True)

    def note_stopping(self) -> None:
        """The framework has been told to stop, so a save that is not sent soon should go to the spool."""
        if session := self._connection.unfinished():
            session.outbox.urgency = "stopping"

    def follow(self) -> None:
        """Leave it to rank 0 to log, and to say how the run ends."""
        if self._connection.writable and not self._connection.follows:
            self._connection.follow(VISITOR, self._connection.job.attempt)

    # Saving and loading on all ranks at once.

    def request(self, name: Label, description: Description) -> SaveRequest:
        return self.recorder._request(name, description)

    def snapshot(self, state: Any) -> Snapshot:
        return snapshot(state, self.recorder.settings)

    def as_result(self, entry: Entry) -> CheckpointEntry:
        return self.recorder._lazy(entry)

    def joint_save(self, state: Any, name: Label, description: Description) -> JointSave:
        return JointSave(
            self._connection, lambda: self.request(name, description), lambda: self.snapshot(state)
        )

    def planned_save(self, request: SaveRequest, rank: int, size: int) -> PlannedSave:
        return PlannedSave(self._connection, request, rank, size)

    def joint_load(self, state: Any, name: Label, selectors: Selectors, strict: bool) -> CheckpointEntry:
        return resuming.load_together(self._connection, state, selector(name, selectors), strict)

    @property
    def _connection(self) -> Connection:
        return self.recorder.run._connection

    def _client(self, briefly: bool = False) -> RunClient:
        return self._connection.client.briefly() if briefly else self._connection.client


def _up_to(client: RunClient, name: str | None, last_version: int | None) -> Iterator[Entry]:
    found = client.entries(newest_first=True, name=name)
    return (entry for entry in found if last_version is None or entry.version <= last_version)
