"""The StorageWriter."""

import dataclasses
import os
from collections import defaultdict
from typing import Any, Unpack

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult

from milepost._catalog import Label
from milepost._distributed import metadata as shares
from milepost._distributed.metadata import Part, Share
from milepost._distributed.plan import Blueprint
from milepost._save.joint_upload import JointUpload
from milepost._state.backends.torch import tensors as torch_tensors
from milepost._state.capture.snapshot import snapshot
from milepost._state.nodes import Refusal
from milepost.entry import CheckpointEntry
from milepost.errors import InvalidRequest, UnsupportedRecord
from milepost.integrations.dcp import names
from milepost.recorder import Description, RemoteCheckpointRecorder
from milepost_core.format.manifest import Manifest
from milepost_core.format.tree import Node
from milepost_core.protocol.catalog import Entry

_NOTHING = Share(Node("dict", None, [], []), []), Part([], Manifest(None, [], [], 0), None)


class MilepostStorageWriter(StorageWriter):
    """For torch's own `save` and `async_save`. Afterwards, the coordinator's `entry` is the checkpoint."""

    def __init__(
        self, recorder: RemoteCheckpointRecorder, name: Label = None, **description: Unpack[Description]
    ) -> None:
        recorder._order(name, description)  # here, a wrong argument is an ordinary exception
        self.entry: CheckpointEntry | None = None
        self._recorder, self._name, self._description = recorder, name, description

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self.entry, self._name = None, checkpoint_id or self._name

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False  # an id alone names no run

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise InvalidRequest("with use_collectives=False, nobody could tell when the checkpoint is whole")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        self._recorder.wait()
        return dataclasses.replace(plan, storage_data=self._recorder._connection.opened.id)

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise InvalidRequest("the ranks have opened different runs; all must save to one")
        order = self._recorder._order(self._name, self._description)
        return [
            dataclasses.replace(plan, storage_data=(order, rank, len(plans)))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        if getattr(planner, "_enable_plan_caching", False):
            raise InvalidRequest(
                "enable_plan_caching is not supported: a plan carries its save's id and labels"
            )
        whole = snapshot(_gather(plan, planner), self._recorder.settings)
        share = Share.of(whole)
        self._upload = JointUpload(self._recorder._connection, *plan.storage_data)
        with self._upload:
            part = self._upload.send(share.picks(), shares.narrow(whole, share.picks()))
        # Only the coordinator will learn the version, and the others need none to make their next deltas.
        self._upload.remember(Entry(version=0, delta_from=part.delta_from), part.manifest.generation)
        done: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        done.set_result([WriteResult(item.index, whole.nbytes, (share, part)) for item in plan.items[:1]])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        sent = [each[0].storage_data if each else _NOTHING for each in results]
        blueprint = Blueprint([share for share, _ in sent])
        blueprint.tree, blueprint.ranks = names.nest(blueprint.tree, metadata.planner_data or {}), []
        with self._upload:
            entry = self._upload.commit(blueprint, [part for _, part in sent])
        self._upload.remember(entry, max(part.manifest.generation for _, part in sent))
        self.entry = self._recorder._lazy(entry)


def _gather(plan: SavePlan, planner: SavePlanner) -> dict[str, Any]:
    """What the plan has this rank write, by name."""
    state: dict[str, Any] = {}
    shards = defaultdict(list)
    for item in plan.items:
        name = item.index.fqn
        if item.tensor_data is not None:
            place = name, tuple(item.tensor_data.size)
            shards[place].append((tuple(item.tensor_data.chunk.offsets), planner.resolve_data(item)))
        elif isinstance(planner, DefaultSavePlanner):
            state[name] = planner.lookup_object(item.index)  # `resolve_data` would pickle it
        else:
            raise UnsupportedRecord(f"cannot store {name!r}: only a DefaultSavePlanner gives it unpickled")
    for (name, shape), parts in shards.items():
        try:
            state[name] = torch_tensors.from_shards(shape, parts)
        except Refusal as refusal:
            raise UnsupportedRecord(f"cannot store {name!r}: {refusal}") from None
    return state
