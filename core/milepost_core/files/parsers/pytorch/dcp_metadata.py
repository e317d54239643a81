"""The `.metadata` of torch.distributed.checkpoint: a pickle that says where each value and shard lies."""

import re
from typing import Any

from milepost_core.files.contents import Contents
from milepost_core.files.parsers.limits import check_depth, checked_count, checked_counts, checked_shape
from milepost_core.files.parsers.pytorch.pickles import (
    Call,
    attributes_of,
    entries_of,
    members_of,
    read_pickle,
)
from milepost_core.files.parsers.spill import Spill
from milepost_core.files.parsers.table import Table
from milepost_core.files.source import Malformed, Source
from milepost_core.format import dcp
from milepost_core.format.tree import Node

START = re.compile(rb"\x80.{1,16}torch\.distributed\.checkpoint\.metadata.{1,4}Metadata", re.DOTALL)

_DAMAGED = "its list of values is damaged"


def parse(file: Source, spill: Spill) -> Contents:
    table, pickle = Table(file.size), read_pickle(file)
    work = table.values
    fields = attributes_of(pickle.value, work)
    paths = entries_of(fields.get("planner_data"), work)
    entries = {}
    for name, described in entries_of(fields.get("state_dict_metadata"), work).items():
        path = [_key(key, table) for key in members_of(paths.get(name), work) or [name]]
        check_depth(len(path))
        size = attributes_of(described, work).get("size")
        entries[name] = dcp.Entry(path, None if size is None else checked_shape(_sizes(size)), [])
    places = fields.get("storage_data")
    assigned = (places.assigned or []) if isinstance(places, Call) else []
    for index, place in zip(assigned[::2], assigned[1::2], strict=True):
        match attributes_of(index, work), attributes_of(place, work):
            case _, {"transform_descriptors": transforms} if members_of(transforms, work):
                raise Malformed("its values were compressed or otherwise changed by an extension")
            case {"fqn": str(name), **rest}, {"relative_path": str(where), "offset": at} if name in entries:
                corner = () if rest.get("offset") is None else checked_counts(_sizes(rest["offset"]))
                work.spend(len(corner))
                entries[name].places.append((_key(where, table), checked_count(at), corner))
            case _:
                raise Malformed(_DAMAGED)
    if not fields.keys() >= {"state_dict_metadata", "storage_data"}:
        raise Malformed(_DAMAGED)
    return table.contents(dcp.METADATA, Node(dcp.INDEX, list(entries.values())), None, pickle.size)


def _key(value: Any, table: Table) -> Any:
    if type(value) is not str:
        return checked_count(value)
    if table.scalar(value) is not value:
        raise Malformed("a name is not UTF-8")
    return value


def _sizes(value: Any) -> Any:
    return value.args[0] if isinstance(value, Call) and value.name == "torch:Size" and value.args else value
