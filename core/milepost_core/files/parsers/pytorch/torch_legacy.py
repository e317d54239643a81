"""What torch.save wrote before PyTorch 1.6: five pickles, and then each storage's length and bytes."""

from milepost_core.files.contents import Contents
from milepost_core.files.parsers.pytorch.modules import pickled_module
from milepost_core.files.parsers.pytorch.pickles import Pickle, members_of, read_pickle
from milepost_core.files.parsers.pytorch.torch_values import TorchValues, storage_of
from milepost_core.files.parsers.spill import Spill
from milepost_core.files.parsers.table import Table
from milepost_core.files.source import Malformed, Source

_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_PROTOCOL = 1001
_LENGTH_BYTES = 8


def matches(head: bytes) -> bool:
    return head.startswith(b"\x80") and _MAGIC in head[:32]


def parse(file: Source, spill: Spill) -> Contents:
    table, pickles, at = Table(file.size), list[Pickle](), 0
    for _ in range(5):
        pickles.append(read_pickle(file.part(at, file.size - at)))
        at += pickles[-1].size
    # The third describes the machine, but storages are little-endian on any.
    _, protocol, _, saved, keys = pickles
    if type(protocol.value) is not int or protocol.value != _PROTOCOL:
        raise Malformed("its version is unknown")
    storages = {found.key: found for found in map(storage_of, reversed(saved.persistent)) if found}
    regions = {}
    for key in members_of(keys.value, table.values):
        if type(key) is not str or key not in storages:
            raise Malformed("a storage is of an unknown kind")
        if int.from_bytes(file.read(at, _LENGTH_BYTES), "little") != storages[key].length:
            raise Malformed("a storage is not of the length that its pickle gives")
        regions[key] = file.part(at + _LENGTH_BYTES, storages[key].nbytes)
        at += _LENGTH_BYTES + regions[key].size
    if regions.keys() != storages.keys():
        raise Malformed("it lacks a storage")
    tree = TorchValues(table, regions.__getitem__, pickled_module).item(saved.value)
    return table.contents("torch", tree, None, at)
