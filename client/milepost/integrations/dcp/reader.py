"""The StorageReader."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Unpack

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader

from milepost._integration import Label, RunHandle, Selectors, dtype_named, from_shards
from milepost.entry import reference
from milepost.errors import Conflict, DeserializeError, InvalidRequest
from milepost.integrations.dcp import names
from milepost.recorder import RemoteCheckpointRecorder
from milepost_core.format.tree import TENSOR, Item, Node


class MilepostStorageReader(StorageReader):
    """For torch's own `load`. It finds its `entry` at once, while an error is still an ordinary exception.

    `name`, `selectors` and the errors are those of `recorder.entry`.
    """

    def __init__(
        self, recorder: RemoteCheckpointRecorder, name: Label = None, **selectors: Unpack[Selectors]
    ) -> None:
        self._handle = RunHandle(recorder)
        self.entry, tree, self._tensors = self._handle.contents(name, selectors)
        self._items = dict(names.flatten(tree))

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None and os.fspath(checkpoint_id) != self.entry.name:
            raise InvalidRequest("give the checkpoint's name to MilepostStorageReader, not as checkpoint_id")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False  # an id alone names no run

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata({name: self._describe(item) for name, item in self._items.items()})

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return dataclasses.replace(plan, storage_data=reference(self.entry))

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len(found := sorted({plan.storage_data for plan in plans})) > 1:
            raise Conflict(f"the ranks have found different checkpoints, {found}; name one by its version")
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> torch.futures.Future[None]:
        self._refuse_unfilled(getattr(planner, "original_state_dict", {}))
        values = [item for item in plan.items if item.type is LoadItemType.BYTE_IO]
        if values and not isinstance(planner, DefaultLoadPlanner):
            raise DeserializeError("only a DefaultLoadPlanner can be given plain values without a pickle")
        targets = [
            (item, planner.resolve_tensor(item).detach())
            for item in plan.items
            if item.type is not LoadItemType.BYTE_IO
        ]
        shards = defaultdict(list)
        for item, target in targets:
            shards[item.storage_index.fqn].append((tuple(item.storage_offsets), target))
        template: dict[str, Any] = {
            item.storage_index.fqn: self._tensor_for(item, planner) for item in values
        }
        for name, parts in shards.items():
            node: Any = self._items[name]
            template[name] = from_shards(self._tensors[node.detail["index"]].shape, parts)

        tree = Node("dict", None, [self._items[name] for name in template], list(template))
        self._handle.load(reference(self.entry), tree=tree, into=template)
        for item, target in targets:
            planner.commit_tensor(item, target)
        for item in values:
            _assign(planner, item.dest_index.fqn, template[item.storage_index.fqn])
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    def _tensor_for(self, item: ReadItem, planner: Any) -> torch.Tensor | None:
        """An array that torch did not save is a plain value to a planner, yet must fill the model's own."""
        stored, own = self._items[item.storage_index.fqn], planner.state_dict.get(item.dest_index.fqn)
        is_array = isinstance(stored, Node) and stored.kind == TENSOR
        return own if is_array and isinstance(own, torch.Tensor) else None

    def _describe(self, item: Any) -> TensorStorageMetadata | BytesStorageMetadata:
        if not names.is_torch_tensor(item):
            return BytesStorageMetadata()
        # As one piece: however it is stored, only the chunks under a rank's own shard are fetched.
        stored = self._tensors[item.detail["index"]]
        dtype, size = (
            dtype_named(item.detail.get("dtype", stored.dtype)),
            torch.Size(stored.shape),
        )
        whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
        return TensorStorageMetadata(TensorProperties(dtype), size, [whole])

    def _refuse_unfilled(self, template: Mapping[Any, Any]) -> None:
        """A planner asks only for what its template has, so a fresh optimizer would silently stay fresh."""
        for empty in _empty_dicts(template, ""):
            if any(name.startswith(empty) for name in self._items):
                raise DeserializeError(
                    f"{empty[:-1]!r} is empty in the template but not in the entry, so none of it would "
                    "load. Make the template with get_state_dict, or use milepost.integrations.dcp.load"
                )


def _empty_dicts(value: Mapping[Any, Any], prefix: str) -> Iterator[str]:
    for key, inner in value.items():
        if isinstance(inner, Mapping):
            yield from _empty_dicts(inner, f"{prefix}{key}.") if inner else [f"{prefix}{key}."]


def _assign(planner: Any, name: str, value: Item) -> None:
    """What `load_bytes` does, less the unpickling."""
    place = planner.original_state_dict if planner.flatten_state_dict else planner.state_dict
    *parents, last = planner.mappings.get(name, [name])
    for key in parents:
        place = place[_own_key(place, key)]
    place[_own_key(place, last)] = value


def _own_key(container: Any, key: str | int) -> Any:
    """The planner has made text of the template's keys."""
    if not isinstance(container, Mapping) or key in container:
        return key
    return next(own for own in container if str(own) == key)
