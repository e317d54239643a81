"""What a checkpoint's file says of itself. It reads headers and single numbers, and runs nothing."""

import contextlib
import ntpath
import re
from dataclasses import dataclass, field

import numpy as np
import orjson

from milepost.errors import InvalidRequest
from milepost_core.files import parsers
from milepost_core.files.contents import Contents
from milepost_core.files.parsers import archive
from milepost_core.files.parsers.pytorch import torch_zip
from milepost_core.files.parsers.spill import Spill
from milepost_core.files.parsers.table import Table
from milepost_core.files.source import Malformed, Source
from milepost_core.format import dtypes, tree
from milepost_core.format.tree import Item, Node

# The keys that count a whole run's steps; and those that may count within an epoch. The likeliest are first.
GLOBAL_STEPS = ("global_step", "global_steps", "num_updates", "completed_steps", "ss_steps")
STEPS = ("step", "steps", "iteration", "iter", "iter_num", "train_step", "current_step", "num_steps", "it")
EPOCHS = ("epoch", "current_epoch", "ss_epoch")
# Not the optimizer's or the config's dicts, whose "step" and "steps" mean other things.
_PROGRESS = ("meta", "metadata", "state", "train_state", "training_state", "trainer_state", "extra_state")
_METRIC = re.compile(r"(?!.*best).*(loss|acc|accuracy|score|reward|ppl|perplexity|f1)", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"([0-9]{1,18})(\.0)?")
_BROKEN = re.compile("cut short|damaged|checksum")


@dataclass
class Facts:
    """`counts` has the whole numbers under the keys for steps and epochs."""

    counts: dict[str, int] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    is_lightnings: bool = False
    lacks_tensors: bool = False

    def count(self, keys: tuple[str, ...]) -> int | None:
        return next((self.counts[key] for key in keys if key in self.counts), None)

    def note(self, key: object, value: object) -> None:
        if key in (*GLOBAL_STEPS, *STEPS, *EPOCHS):
            if match := _WHOLE_NUMBER.fullmatch(str(value)):
                self.counts.setdefault(str(key), int(match[1]))
        elif isinstance(key, str) and _METRIC.fullmatch(key) and isinstance(value, float):
            self.metrics.setdefault(key, value)


def facts_of(source: Source, name: str, checkpoint: str) -> Facts:
    """`checkpoint` names the file, or the folder that it is in. Raises `InvalidRequest` for a broken file."""
    with contextlib.ExitStack() as scratch:
        contents = _inspect(source, name, scratch)
        if not source.size or (contents.format is None and _BROKEN.search(contents.note or "")):
            raise InvalidRequest(f"{name} {contents.note if source.size else 'is empty'}")
        top = _entries(contents.tree)
        facts = Facts(
            is_lightnings="pytorch-lightning_version" in top,
            lacks_tensors=contents.format is not None and not contents.tensors,
        )
        for entries in (top, *(_entries(top.get(key)) for key in _PROGRESS)):
            for key, item in entries.items():
                if key in (*GLOBAL_STEPS, *STEPS, *EPOCHS) or _METRIC.fullmatch(key):
                    facts.note(key, _scalar(item, contents))
        if contents.format == "safetensors":
            header = orjson.loads(source.read(8, int.from_bytes(source.head(8), "little")))
            if isinstance(metadata := header.get("__metadata__"), dict):
                for key, text in metadata.items():
                    facts.note(key, text)
        # Each of Lightning's ModelCheckpoints keeps the score by which it ranks this file.
        for saver in map(_entries, _entries(top.get("callbacks")).values()):
            for path, item in _entries(saver.get("best_k_models")).items():
                monitor, score = saver.get("monitor"), _scalar(item, contents)
                if (
                    ntpath.basename(path) == checkpoint
                    and isinstance(monitor, str)
                    and isinstance(score, float)
                ):
                    facts.metrics[monitor] = score
        return facts


class _LazyArchive(archive.Archive):
    """Finding where a storage begins takes a read, which from a bucket is a request for each tensor."""

    def open(self, name: str) -> Source:
        opened = super().open
        if "/data/" not in name or name not in self.members:
            return opened(name)
        return Source(self.members[name].file_size, lambda at, out: opened(name).read_into(at, out))


def _inspect(source: Source, name: str, scratch: contextlib.ExitStack) -> Contents:
    if source.head(len(archive.MAGIC)) == archive.MAGIC and archive.archive_ends_at(source, source.size):
        # Whatever goes wrong here goes wrong again below, where it is put into words.
        with contextlib.suppress(
            Malformed, ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError
        ):
            opened = _LazyArchive(source, Spill(source.size, scratch))
            if folder := torch_zip.folder_of(opened):
                return torch_zip.parse(opened, folder, Table(source.size))
    return parsers.inspect(source, name, scratch)


def _entries(item: Item) -> dict[str, Item]:
    pairs = tree.children(item) if isinstance(item, Node) else ()
    return {key: value for key, value in pairs if isinstance(key, str)}


def _scalar(item: Item, contents: Contents) -> object:
    """A number may also be NumPy's, or a tensor of one element."""
    if not isinstance(item, Node):
        return item
    if item.kind == "numpy_scalar":
        dtype, data = item.detail["dtype"], item.detail["data"]
    elif item.kind == tree.TENSOR and set((found := contents.tensors[item.detail["index"]]).shape) <= {1}:
        dtype, data = found.dtype, Source(found.nbytes, found.read).head(found.nbytes)
    else:
        return None
    return np.frombuffer(data, dtypes.numpy_dtype(dtype))[0].item() if dtypes.is_numeric(dtype) else None
