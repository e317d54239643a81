"""All that an integration may use beyond the public API."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from milepost._catalog import Label, Selectors, selector
from milepost._client import download
from milepost._client.routes import RunClient, ServiceClient
from milepost._client.settings import endpoint
from milepost._distributed import joint, ranks
from milepost._load import driver, resuming
from milepost._session.connection import Connection
from milepost._state.backends.torch.tensors import dtype_named, from_shards
from milepost._state.capture.snapshot import snapshot
from milepost._state.instances import is_rebuildable
from milepost._state.labels import flattened
from milepost._state.nodes import Refusal
from milepost._versions import require_version
from milepost.entry import CheckpointEntry, reference
from milepost.errors import DeserializeError, InvalidRequest, RecorderError, RunNotFound, UnsupportedRecord
from milepost.recorder import Description, RemoteCheckpointRecorder
from milepost.run import ExperimentRun
from milepost_core.engine.driver import SaveRequest
from milepost_core.engine.tensors import Snapshot
from milepost_core.files import local
from milepost_core.files.local import listing
from milepost_core.format.dtypes import TensorInfo
from milepost_core.format.tree import Item, Node
from milepost_core.protocol.catalog import VISITOR, Entry, EntryDetail, Selector

__all__ = [
    "Label",
    "Refusal",
    "RunHandle",
    "Selectors",
    "dtype_named",
    "flattened",
    "from_shards",
    "is_rebuildable",
    "is_storable",
    "listing",
    "ranks",
    "require_version",
]


def is_storable(value: object, plain: bool = False) -> bool:
    """With `plain`, nothing in it may be stored through `state_dict()` or `into_item()`."""
    with contextlib.suppress(UnsupportedRecord):
        return bool(snapshot(value, None, convert_records=not plain))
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

    @classmethod
    def reading(cls, checkpoint: str) -> "RunHandle":
        """The run of a checkpoint, which may be named by an alias, opened for reading."""
        client, _ = ServiceClient(endpoint(None, None)).checkpoint(checkpoint)
        return cls(ExperimentRun(str(client.address), mode="read"))

    @property
    def writable(self) -> bool:
        return self._connection.writable

    # Entries.

    def entries(self, name: str | None = None, briefly: bool = False) -> list[Entry]:
        return list(self._client(briefly).entries(name=name))

    def history(self, name: str | None) -> Iterator[Entry]:
        """The entries of that name, or of any, newest first, and then those of the run's ancestors."""
        yield from _up_to(self._client(), name, None)
        parent, seen = None if self._connection.mode == "offline" else self._connection.opened.parent, set()
        while parent is not None and parent not in seen:  # a deleted run's name may have gone to its own fork
            seen.add(parent)
            client, picked = self._client().checkpoint(parent)
            try:
                parent = client.info().parent
            except RunNotFound:
                return
            yield from _up_to(client, name, picked.version)

    def file_names(self, entry: Entry) -> set[str]:
        with download.opened(*self._client().checkpoint(reference(entry)), files=lambda _: False) as found:
            return found.view.file_names

    def move_tag(self, entry: Entry, tag: str, briefly: bool = False) -> None:
        self._client(briefly).tag(entry.version, tag, move=True)

    def delete(self, entry: Entry, briefly: bool = False) -> None:
        self._client(briefly).delete_entry(entry.version)

    # Loading, from any run. A checkpoint is named as `project/run@12`.

    def load(self, checkpoint: str, **options: Any) -> tuple[Any, CheckpointEntry]:
        return driver.load(self._connection, *self._client().checkpoint(checkpoint), **options)

    def load_files(
        self, checkpoint: str, folder: Path, only: Callable[[str], bool] | None = None, together: bool = False
    ) -> CheckpointEntry:
        world = ranks.world() if together else ranks.World()
        return driver.load_files(
            self._connection, *self._client().checkpoint(checkpoint), folder, None, True, only, world
        )

    def find(self, checkpoint: str) -> Entry:
        client, picked = self._client().checkpoint(checkpoint)
        return client.find(picked)

    def keys(self, checkpoint: str) -> list[Any]:
        """Those of the dict that it loads as."""
        with download.opened(*self._client().checkpoint(checkpoint), ranks.world().place) as found:
            tree = found.view.outline.tree
        if not isinstance(tree, Node) or tree.keys is None:
            raise DeserializeError(f"{checkpoint} was not saved as a dict, which is what this strategy loads")
        return tree.keys

    def contents(
        self, name: Label, selectors: Selectors
    ) -> tuple[CheckpointEntry, Item, Sequence[TensorInfo]]:
        """An entry, its tree as this rank should see it, and its table of tensors."""
        place = ranks.world().place
        with download.opened(self._client(), selector(name, selectors), place) as found:
            return (
                self.as_result(found.entry),
                driver.tree_for(found.view, place[1]),
                found.view.outline.tensors,
            )

    # Resuming in two halves, for a framework that does the loading in between.

    def catch_up(self) -> None:
        """Send what this machine holds for the run, so that the service's answers are complete."""
        if self.writable:
            self._connection.session().outbox.catch_up()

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

    def agreed_origin(self, healthy: bool, fits: Callable[[Entry], bool], needs: str) -> Entry | None:
        """As `origin`, once every rank has sent what its machine holds of an earlier job's saves."""
        resuming.catch_up_together(self._connection, world := ranks.world())
        return world.first(lambda: self.origin(healthy, fits, needs))

    def go_on_from(self, loaded: Entry | None) -> None:
        """Start the next attempt. Every rank must call this, once it has loaded."""
        # A rank that could not load never gets here. Another may have saved since it did.
        resuming.catch_up_together(self._connection, world := ranks.world())
        resuming.start_attempt(self._connection, world, loaded, leader=0)

    def note_stopping(self) -> None:
        """The framework has been told to stop, so a save that is not sent soon should go to the spool."""
        if session := self._connection.unfinished():
            session.outbox.urgency = "stopping"

    def rejoin(self) -> None:
        """Go on in the attempt that processes spawned by this one have started, if any."""
        with contextlib.suppress(RecorderError):  # then the next heartbeat does it
            if self._connection.writable:
                self._connection.session().heartbeat.beat()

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
        return CheckpointEntry._lazy(entry, functools.partial(_detail, self._client(), reference(entry)))

    def joint_save(self, state: Any, name: Label, description: Description) -> CheckpointEntry:
        world = ranks.world()
        return self.recorder._save(*self.recorder._part(world, state, name, description), world)

    def joint_save_later(self, state: Any, name: Label, description: Description) -> Future[CheckpointEntry]:
        world = ranks.world()
        return self.recorder._save_later(*self.recorder._part(world, state, name, description), world)

    def save_folder(
        self, folder: Path, name: Label, description: Description, stale: Mapping[str, object] | None = None
    ) -> Future[CheckpointEntry]:
        """Every rank adds its files, but for those that are still as in the `listing` that is `stale`."""
        if (world := ranks.world()).size == 1:
            return self.recorder.record_files_async(folder, name, **description)
        request = joint.agree(world, self.id, lambda: self.request(name, description))
        names = joint.own_files(world, folder, stale or {})
        with contextlib.ExitStack() as reading:
            files = joint.checked(world, lambda: reading.enter_context(local.reading(folder, names)))
            return self.recorder._save_later(request, files, world)

    def send_part(
        self, state: Snapshot, request: SaveRequest, number: int, count: int
    ) -> CheckpointEntry | None:
        """For a framework that has planned the save, and knows by itself when all parts are sent."""
        return self._connection.session().outbox.saves.send_part(state, joint.as_part(request, number, count))

    def give_up(self, request: SaveRequest, error: Exception) -> None:
        with contextlib.suppress(RecorderError):
            self._client(briefly=True).give_up(request.id, str(error))

    def joint_load(self, state: Any, name: Label, selectors: Selectors, strict: bool) -> CheckpointEntry:
        return resuming.load_together(self._connection, state, selector(name, selectors), strict)

    @property
    def _connection(self) -> Connection:
        return self.recorder.run._connection

    def _client(self, briefly: bool = False) -> RunClient:
        return self._connection.client.briefly() if briefly else self._connection.client


def _detail(client: RunClient, checkpoint: str) -> EntryDetail:
    client, picked = client.checkpoint(checkpoint)
    return client.find(picked, tensor_names=True)


def _up_to(client: RunClient, name: str | None, last_version: int | None) -> Iterator[Entry]:
    found = client.entries(newest_first=True, name=name)
    return (entry for entry in found if last_version is None or entry.version <= last_version)
