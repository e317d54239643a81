"""Saving and loading on all ranks at once. Every rank must make the same calls, in the same order."""

from concurrent.futures import Future
from typing import Any, Unpack

from milepost._catalog import Label, Selectors, selector
from milepost._distributed import ranks
from milepost._load import resuming
from milepost._save.joint import CollectiveSave
from milepost._state.capture.snapshot import snapshot
from milepost.entry import CheckpointEntry
from milepost.errors import RecorderError
from milepost.recorder import Description, RemoteCheckpointRecorder
from milepost_core.engine.tensors import Snapshot


def save(
    state: Any, recorder: RemoteCheckpointRecorder, name: Label = None, **description: Unpack[Description]
) -> CheckpointEntry:
    """Save the ranks' states as one entry, and return it once all of it is durable."""
    joint = _begin(state, recorder, name, description)
    return recorder._lazy(joint.deliver(joint.shards))


def async_save(
    state: Any, recorder: RemoteCheckpointRecorder, name: Label = None, **description: Unpack[Description]
) -> Future[CheckpointEntry]:
    """Wait for the save before, copy this rank's part, and return. The future resolves on the commit."""
    joint = _begin(state, recorder, name, description)
    outbox = recorder._connection.session().outbox
    # No rank's thread may start to wait for the others before all have made their copies.
    all_copied: Future[None] = Future()

    def deliver(copy: Snapshot) -> CheckpointEntry:
        all_copied.result()
        return recorder._lazy(joint.deliver(copy))

    try:
        future = ranks.in_step(lambda: outbox.run_later(joint.shards, joint.order, deliver))
    except BaseException as error:
        all_copied.set_exception(RecorderError(f"it was not begun: {error!r}"))
        raise
    all_copied.set_result(None)
    return future


def load(
    state: Any,
    recorder: RemoteCheckpointRecorder,
    name: Label = None,
    *,
    strict: bool = True,
    **selectors: Unpack[Selectors],
) -> CheckpointEntry:
    """Restore the same version into every rank's state, in place. Unlike `resume`, it starts no attempt."""
    return resuming.load_together(recorder._connection, state, selector(name, selectors), strict)


def _begin(
    state: Any, recorder: RemoteCheckpointRecorder, name: Label, description: Description
) -> CollectiveSave:
    return CollectiveSave(
        recorder._connection,
        lambda: recorder._order(name, description),
        lambda: snapshot(state, recorder.settings),
    )
