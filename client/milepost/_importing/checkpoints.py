"""The checkpoints of a source: whether each is whole, which step it is from, and their order."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from blake3 import blake3

from milepost._importing import contents, names
from milepost._importing.contents import EPOCHS, GLOBAL_STEPS, STEPS, Facts
from milepost._importing.layout import STATE, Group
from milepost._importing.report import ImportReport
from milepost._importing.sources import Store
from milepost.errors import InvalidRequest
from milepost_core.files.source import Malformed
from milepost_core.format.members import check_names
from milepost_core.protocol.catalog import Entry

_UNFINISHED = re.compile(r"checkpoint-is-incomplete\.txt|.*\.(tmp|incomplete)")
_TEMPORARY = re.compile(r"te?mp[-_.].*|.*[-_.]te?mp(\.\w+)?|.*\.orbax-checkpoint-tmp.*")


class _NoCheckpoint(InvalidRequest):
    """It has the name of one, but nobody would resume from it."""


@dataclass(frozen=True)
class Checkpoint:
    group: Group
    # Of its files' paths, sizes and times, so that a later import knows it without reading it.
    stamp: str
    step: int | None
    step_from: str | None
    epoch: int | None
    facts: Facts
    # What it was in the run that `pull --all` wrote it from. Its `run` is that run's id.
    exported: Entry | None = None

    @property
    def is_final(self) -> bool:
        found = names.clues(self.group.name)
        is_root_model = self.group.is_folder and "/" not in self.group.path
        return self.group.is_above_others or (not found.is_earlier and (found.is_final or is_root_model))

    @property
    def place(self) -> list[int]:
        return place_of(self.step, self.epoch)

    def order(self) -> tuple[Any, ...]:
        """Of those without a step, a final model goes last, and the others first."""
        found = names.clues(self.group.name)
        goes_last = self.step is None and self.is_final
        rank = not found.is_companion, not found.is_earlier, self.is_final
        return goes_last, self.place, rank, names.natural(self.group.path)


def place_of(step: int | None, epoch: int | None) -> list[int]:
    return [-1 if each is None else each for each in (step, epoch)]


def stamp_of(store: Store, group: Group) -> str:
    files = [
        (path, store.files[path].size, store.files[path].stamp) for path in sorted(group.members.values())
    ]
    return blake3(json.dumps(files).encode()).hexdigest(16)


def examine(store: Store, groups: Iterable[Group], report: ImportReport) -> list[Checkpoint]:
    """Those that are whole. The others are reported."""
    found = []
    for group in groups:
        try:
            found.append(_checkpoint(store, group))
        except (InvalidRequest, Malformed, OSError) as error:
            report.leave_out(group.path, error, is_lost=not isinstance(error, _NoCheckpoint))
    return found


def warn_of_doubts(found: Sequence[Checkpoint], report: ImportReport) -> None:
    """`found` is in order."""
    if stepless := [each.group.name for each in found if each.step is None and not each.is_final]:
        report.warn(
            f"{len(stepless):,} checkpoint(s), such as {stepless[0]}, have no step in their names or "
            "contents. They are stored without one, by epoch and then by name, before any that have one"
        )
    steps = defaultdict(list)
    for each in found:
        if each.step is not None and not each.is_final and not names.clues(each.group.name).is_earlier:
            steps[posixpath.dirname(each.group.path)].append(each.step)
    reach = -1, ""
    for folder, own in steps.items():
        if own[0] <= reach[0]:
            report.warn(
                f"the steps of {reach[1]} and {folder} overlap. If those are separate runs, and not one that "
                "was restarted, import each into a run of its own"
            )
            break
        reach = own[-1], folder


def _checkpoint(store: Store, group: Group) -> Checkpoint:
    check_names([group.name])
    _check_whole(store, group)
    facts = _facts(store, group)
    named = names.clues(group.name)
    epoch = named.epoch if named.epoch is not None else facts.count(EPOCHS)
    # `model_3.pt` counts epochs if it says that it is from epoch 3, or from 2 counting from 0.
    counts_epochs = named.epoch is None and epoch is not None and named.number in (epoch, epoch + 1)
    # The folder `run_3` is not from step 3.
    is_titled = group.is_folder and not (named.is_plain or names.CHECKPOINT.search(group.name))
    sources = [
        (facts.count(GLOBAL_STEPS), "contents"),
        (named.step, "name"),
        (facts.count(STEPS), "contents"),
        (None if counts_epochs or is_titled else named.number, "name"),
    ]
    step, origin = next((each for each in sources if each[0] is not None), (None, None))
    return Checkpoint(group, stamp_of(store, group), step, origin, epoch, facts)


def _check_whole(store: Store, group: Group) -> None:
    check_names(list(group.members))
    if _TEMPORARY.fullmatch(group.name) or any(map(_UNFINISHED.fullmatch, group.members)):
        raise _NoCheckpoint("it is marked as temporary or unfinished")
    if not group.is_above_others and any(each.startswith(f"{group.path}/") for each in store.unreadable):
        raise InvalidRequest("a part of it cannot be read")
    shards = defaultdict(list)
    for name in group.members:
        if match := names.SHARD.search(name):
            shards[names.SHARD.sub("", name), int(match[2])].append(name)
    for (whole, count), present in shards.items():
        if len(present) < count:
            raise InvalidRequest(f"it has only {len(present)} of the {count} shards of {whole}")


def _facts(store: Store, group: Group) -> Facts:
    """Every file of weights is looked at, since any may have been cut short."""
    facts = Facts(lacks_tensors=True)
    if STATE in group.members:
        try:
            facts.note("global_step", json.loads(store.read(group.members[STATE])).get("global_step"))
        except (ValueError, AttributeError, RecursionError):
            raise InvalidRequest(f"its {STATE} is cut short or damaged") from None
    for name, path in group.members.items():
        if names.CHECKPOINT.search(name) or name.endswith(".bin") or not group.is_folder:
            with store.opened(path) as source:
                own = contents.facts_of(source, name, group.name)
            # An optimizer's own count starts anew when it is reset.
            if not (group.is_folder and names.clues(name).is_companion):
                facts.counts, facts.metrics = own.counts | facts.counts, own.metrics | facts.metrics
            facts.is_lightnings |= own.is_lightnings
            facts.lacks_tensors &= own.lacks_tensors
    if facts.lacks_tensors and not (
        group.is_folder or facts.counts or names.clues(group.name).position is not None
    ):
        raise _NoCheckpoint("it holds no tensors, and no step")
    return facts
