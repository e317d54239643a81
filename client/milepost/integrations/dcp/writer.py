"""The StorageWriter."""

import dataclasses
import os
from collections import defaultdict
from typing import Any, Unpack

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult

from milepost._integration import Label, Refusal, RunHandle, from_shards
from milepost.entry import CheckpointEntry
from milepost.errors import Conflict, InvalidRequest, UnsupportedRecord
from milepost.integrations.dcp import names
from milepost.recorder import Description, RemoteCheckpointRecorder
from milepost_core.format.manifest import SHARDS
from milepost_core.format.tree import Node


class MilepostStorageWriter(StorageWriter):
    """For torch's own `save` and `async_save`. Afterwards, the coordinator's `entry` is the checkpoint.

    `name` and `description` are those of `recorder.record`.
    """

    def __init__(
        self, recorder: RemoteCheckpointRecorder, name: Label = None, **description: Unpack[Description]
    ) -> None:
        self._handle = RunHandle(recorder)
        self._handle.request(name, description)  # here, a wrong argument is an ordinary exception
        self.entry: CheckpointEntry | None = None
        self._name, self._description = name, description

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self.entry, self._name = None, checkpoint_id or self._name

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False  # an id alone names no run

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise InvalidRequest("with use_collectives=False, nobody could tell when the checkpoint is whole")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        self._handle.recorder.wait()
        return dataclasses.replace(plan, storage_data=self._handle.id)

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise InvalidRequest("the ranks have opened different runs; all must save to one")
        request = self._handle.request(self._name, self._description)
        return [
            dataclasses.replace(plan, storage_data=(request, rank, len(plans)))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        if getattr(planner, "_enable_plan_caching", False):
            raise InvalidRequest(
                "enable_plan_caching is not supported: a plan carries its save's id and labels"
            )
        self._request, rank, self._size = plan.storage_data
        try:
            values, shards = _gather(plan, planner)
            state = self._handle.snapshot(shards)
            assert isinstance(state.tree, Node)
            part = dataclasses.replace(state, tree=state.tree._replace(kind=SHARDS))
            self._handle.snapshot(values)  # it refuses what could not be stored, before that is pickled
            self._handle.send_part(part, self._request, rank + 1, self._size + 1)
        except Exception as error:
            self._handle.give_up(self._request, error)
            raise
        done: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        done.set_result([WriteResult(item.index, state.nbytes, values) for item in plan.items[:1]])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """The ranks' parts have only shards. The coordinator adds the first, which has the tree."""
        flat: dict[str, Any] = {}
        for each in results:
            flat |= each[0].storage_data if each else {}
        for name, stored in metadata.state_dict_metadata.items():
            if isinstance(stored, TensorStorageMetadata):
                nothing = torch.empty(0, dtype=stored.properties.dtype)
                flat[name] = from_shards(tuple(stored.size), [((0,), nothing)])
        state = self._handle.snapshot(flat)
        nested = dataclasses.replace(state, tree=names.nest(state.tree, metadata.planner_data or {}))
        self.entry = self._handle.send_part(nested, self._request, 0, self._size + 1)
        if self.entry is None:
            raise Conflict("not every rank's part has reached the service")


def _gather(plan: SavePlan, planner: SavePlanner) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the plan has this rank write, by name: its plain values, and its shards."""
    values, tensors, shards = {}, {}, defaultdict(list)
    for item in plan.items:
        name = item.index.fqn
        if item.tensor_data is not None:
            place = name, tuple(item.tensor_data.size)
            shards[place].append((tuple(item.tensor_data.chunk.offsets), planner.resolve_data(item)))
        elif isinstance(planner, DefaultSavePlanner):
            values[name] = planner.lookup_object(item.index)  # `resolve_data` would pickle it
        else:
            raise UnsupportedRecord(f"cannot store {name!r}: only a DefaultSavePlanner gives it unpickled")
    for (name, shape), parts in shards.items():
        try:
            tensors[name] = from_shards(shape, parts)
        except Refusal as refusal:
            raise UnsupportedRecord(f"cannot store {name!r}: {refusal}") from None
    return values, tensors
