"""What a checkpoint's contents add to its entry."""

from milepost.format import tree
from milepost.format.manifest import Manifest
from milepost.format.tensors import Snapshot
from milepost.protocol.catalog import Entry, EntryDetail


def detail_of(entry: Entry, contents: Manifest | Snapshot) -> EntryDetail:
    files = contents.files.describe() if contents.files else []
    return EntryDetail(**vars(entry), tensor_names=list(tree.tensor_indexes(contents.tree)), files=files)
