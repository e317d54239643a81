"""The zip that torch.save writes: a pickle, and a member for each storage that it names."""

from milepost_core.files.contents import Contents
from milepost_core.files.parsers.archive import MAGIC, Archive, archive_ends_at
from milepost_core.files.parsers.limits import MAX_TENSORS
from milepost_core.files.parsers.pytorch.modules import ScriptClasses, pickled_module
from milepost_core.files.parsers.pytorch.pickles import read_pickle
from milepost_core.files.parsers.pytorch.torch_values import TorchValues
from milepost_core.files.parsers.spill import Spill
from milepost_core.files.parsers.table import Table
from milepost_core.files.source import Malformed, Source
from milepost_core.format.members import DISTCP, PARTLY
from milepost_core.format.tree import Item, Node

_PICKLE = "data.pkl"


def folder_of(archive: Archive) -> str | None:
    """The folder that holds everything in a torch archive, slash included; None for another zip."""
    folder = next(iter(archive.members), "").partition("/")[0] + "/"
    return folder if folder + _PICKLE in archive.members else None


def parse(archive: Archive, folder: str, table: Table) -> Contents:
    has_constants = any(name.startswith(f"{folder}constants/") for name in archive.members)
    note = f"{PARTLY}the tensors that are constants of its code are not listed" if has_constants else None
    return table.contents("torch", _value(archive, folder, table), note, archive.end)


def parse_several(file: Source, end: int, spill: Spill, is_distcp: bool) -> Contents:
    """Archives in a row, as torch.distributed.checkpoint writes them. They are found from the end."""
    if file.part(end, file.size - end).head(len(MAGIC)) == MAGIC:
        raise Malformed("its last archive is cut short")
    table, values, start = Table(file.size), dict[int, Item](), end
    while start:
        if not archive_ends_at(file, start):
            raise Malformed("it is cut short, or holds something other than torch's archives")
        archive = Archive(file.part(0, start), spill)
        if not 0 <= archive.start < start or (folder := folder_of(archive)) is None:
            raise Malformed("it holds something other than torch's archives")
        if len(values) == MAX_TENSORS:
            raise Malformed(f"it holds more than {MAX_TENSORS:,} values")
        start = archive.start
        values[start] = _value(archive, folder, table)
    offsets = sorted(values)
    tree = Node("list", {"offsets": offsets} if is_distcp else None, [values[at] for at in offsets])
    return table.contents(DISTCP if is_distcp else "torch", tree, None, end)


def _value(archive: Archive, folder: str, table: Table) -> Item:
    order = (
        archive.open(folder + "byteorder").head(8) if folder + "byteorder" in archive.members else b"little"
    )
    if order not in (b"little", b"big"):
        raise Malformed("its byte order is unknown")
    is_script = folder + "constants.pkl" in archive.members
    values = TorchValues(
        table,
        lambda key: archive.open(f"{folder}data/{key}"),
        ScriptClasses(archive, folder, table.text).module if is_script else pickled_module,
        big_endian=order == b"big",
    )
    return values.item(read_pickle(archive.open(folder + _PICKLE)).value)
