"""Which files make up each checkpoint of a source, by their names alone."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from milepost._importing import names

STATE = "trainer_state.json"

_MODEL = re.compile(
    r"(model|(diffusion_)?pytorch_model|adapter_model|consolidated(\.\d+)?)\.(safetensors|bin|pth?)"
)
# Beside a model's weights, one of these shows that the folder is meant to be loaded as a whole.
_WITH_MODEL = re.compile(
    rf"(adapter_)?config\.json|.*\.index\.json|{re.escape(STATE)}"
    r"|(optimizer|optim|scheduler|scaler|training_args|rng_state|random_states)(_\d+)?\.(pth?|bin|pkl)"
)
# DeepSpeed's, torch.distributed.checkpoint's, Diffusers' and Orbax's folders.
_WHOLE = re.compile(r".*mp_rank_\d+_model_states\.pt|.*\.distcp|model_index\.json|_CHECKPOINT_METADATA")


@dataclass(frozen=True)
class Group:
    """`members` maps each name within the checkpoint to its path in the source."""

    path: str
    members: dict[str, str]
    is_folder: bool
    # It is a model in the folder that holds the other checkpoints, as training leaves it at its end.
    is_above_others: bool = False

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)


@dataclass
class _Folder:
    path: str
    files: list[str] = field(default_factory=list)
    folders: dict[str, "_Folder"] = field(default_factory=dict)

    def beneath(self) -> Iterator[str]:
        """The relative paths of all its files."""
        yield from self.files
        for name, folder in self.folders.items():
            yield from (f"{name}/{each}" for each in folder.beneath())

    def group(self, members: Iterable[str], is_above_others: bool = False) -> Group:
        return Group(self.path, {name: f"{self.path}/{name}" for name in members}, True, is_above_others)


def is_events(path: str) -> bool:
    return "tfevents" in posixpath.basename(path)


def groups(paths: Iterable[str]) -> list[Group]:
    top = _Folder("")
    for path in paths:
        *parents, name = path.split("/")
        folder = top
        for each in parents:
            folder = folder.folders.setdefault(each, _Folder(posixpath.join(folder.path, each)))
        folder.files.append(name)
    return [*_loose(top, top.files), *(group for folder in top.folders.values() for group in _within(folder))]


def _within(folder: _Folder) -> list[Group]:
    if _is_one_save(folder):
        return [folder.group(folder.beneath())]
    inner = [group for name, each in folder.folders.items() if name[0] != "." for group in _within(each)]
    has_model = any(_MODEL.fullmatch(names.SHARD.sub("", name)) for name in folder.files)
    if not (
        any(map(_WHOLE.fullmatch, folder.files))
        or (has_model and any(map(_WITH_MODEL.fullmatch, folder.files)))
    ):
        return [*inner, *_loose(folder, folder.files)]
    others = {name for name in folder.files if names.CHECKPOINT.search(name) and not _is_part(name)}
    # A folder such as `unet` or `2_Dense` is a part of the model. Any other is a checkpoint of its own.
    has_parts = bool({"model_index.json", "modules.json"} & {*folder.files})
    apart = [
        group
        for group in inner
        if not has_parts or any(map(_is_placed, group.path.removeprefix(folder.path).split("/")))
    ]
    has_others = bool(apart or others)
    # Logs grow, and the model must not seem to have changed with them.
    own = (name for name in (folder.files if has_others else folder.beneath()) if not is_events(name))
    model = folder.group(
        (name for name in own if name not in others and not name.startswith(".git/")), has_others
    )
    return [*apart, *_loose(folder, sorted(others)), model]


def _is_one_save(folder: _Folder) -> bool:
    """Whether its name is that of a checkpoint, and it is not a job's folder with a series of them."""
    name, weights = posixpath.basename(folder.path), list(filter(names.WEIGHTS.search, folder.beneath()))
    if not (weights and (_is_placed(name) or names.CHECKPOINT.search(name))):
        return False
    if name.isdigit() and any(path.endswith(".ckpt") for path in weights):  # a job's id, or a version
        return False
    parts = {part for path in weights for part in path.split("/") if _is_placed(part) and not _is_part(part)}
    # Accelerate numbers a job's second model, `model_1`, but leaves the first without a number.
    if any(_MODEL.fullmatch(each) for each in folder.files):
        parts = {part for part in parts if not re.match(r"(pytorch_)?model_\d\.", part)}
    own = names.clues(name)
    inner = {each.position for each in map(names.clues, parts)}
    # In the folder of a step, `model_0.pt` and `model_1.pt` are those of its ranks.
    is_of_step = re.fullmatch(r"((global_?)?step|iter|checkpoint)[-_=]?\d+", name)
    if is_of_step and inner == set(range(len(inner))) and all(names.clues(each).is_plain for each in parts):
        return True
    # An epoch's folder may hold the folder of a step.
    return inner <= {own.position} or (len(inner) == 1 and own.step is None and own.number is None)


def _is_part(name: str) -> bool:
    """Whether a file can only be a part of a checkpoint, whatever number it has."""
    whole = names.SHARD.sub("", name)
    return any(pattern.fullmatch(whole) for pattern in (_MODEL, _WITH_MODEL, _WHOLE)) or (
        "rank" in name and names.clues(name).step is None
    )


def _is_placed(name: str) -> bool:
    found = names.clues(name)
    return found.is_plain or found.step is not None or found.epoch is not None


def _loose(folder: _Folder, files: list[str]) -> Iterator[Group]:
    """Each file is a checkpoint, except that shards make one together."""
    shards = defaultdict(list)
    for name in files:
        if name.startswith(".") or not names.WEIGHTS.search(name):
            continue
        if names.SHARD.search(name):
            shards[names.SHARD.sub("", name)].append(name)
        elif names.CHECKPOINT.search(name) or _is_placed(name) or names.clues(name).is_final:
            path = posixpath.join(folder.path, name)
            yield Group(path, {name: path}, is_folder=False)
    for whole, parts in shards.items():
        parts += {f"{whole}.index.json"} & {*files}
        members = {name: posixpath.join(folder.path, name) for name in parts}
        yield Group(posixpath.join(folder.path, whole), members, is_folder=True)
