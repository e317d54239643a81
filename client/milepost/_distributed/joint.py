"""What the ranks settle before each sends its own part of a save: one id, and that the parts fit together.

While all is well they exchange only a few sums, so this takes no longer on a thousand ranks than on two.
"""

import dataclasses
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from milepost._distributed.ranks import World
from milepost.errors import InvalidRequest, TooLarge, UnsupportedRecord
from milepost_core.engine.deltas import Policy
from milepost_core.engine.driver import SaveRequest
from milepost_core.engine.tensors import Snapshot
from milepost_core.engine.writer import check_limits
from milepost_core.files import local
from milepost_core.format import manifest, members, summaries
from milepost_core.format.summaries import MODULUS, SplitTensor, number_for
from milepost_core.protocol.catalog import OFFLINE_PREFIX
from milepost_core.protocol.uploads import MAX_PARTS, Part

# To find which tensor is at fault, the balances are added up in this many sets of names.
_SETS = 1 << 14
ONE_SPOOL = (
    "Offline, the ranks of a run must share one spool: set MILEPOST_CACHE_DIR to a folder that all see"
)


def agree(world: World, run_id: str, describe: Callable[[], SaveRequest]) -> SaveRequest:
    """This rank's request, under the id that all share."""
    request = world.in_step(describe)
    if world.size == 1:
        return request
    purpose = run_id, request.labels.name, request.labels.step
    total, *words = world.add([number_for(*purpose), *(secrets.randbits(32) for _ in range(4))])
    if total != number_for(*purpose) * world.size:
        first, *others = world.gather(purpose)
        rank, other = next(each for each in enumerate(others, 1) if each[1] != first)
        if other[0] != first[0]:
            hint = f". {ONE_SPOOL}" * run_id.startswith(OFFLINE_PREFIX)
            raise InvalidRequest(
                f"rank {rank} has opened another run than rank 0; all must save to one{hint}"
            )
        raise InvalidRequest(f"rank {rank} is saving another name or step than rank 0")
    return as_part(
        dataclasses.replace(request, id="".join(f"{word % 2**32:08x}" for word in words)), *world.place
    )


def as_part(request: SaveRequest, number: int, count: int) -> SaveRequest:
    if count > MAX_PARTS:
        raise TooLarge(f"a save may have {MAX_PARTS:,} parts, and this has {count:,}")
    policy = Policy(request.policy.full_every, request.policy.threshold_bytes // count)
    return dataclasses.replace(request, policy=policy, part=Part(number, count))


def checked(world: World, take: Callable[[], Snapshot]) -> Snapshot:
    """This rank's snapshot, once it is known that the ranks' shards make whole tensors, within the limits."""

    def take_and_check() -> tuple[Snapshot, list[SplitTensor]]:
        check_limits(own := take())
        return own, list(summaries.split_tensors(own.tree, own.tensors, own.split))

    own, tensors = world.in_step(take_and_check)
    balances = [tensor.balance(world.rank) for tensor in tensors]
    boxes = {(tensor.layout, box) for tensor in tensors for box in tensor.boxes.values()}
    files = own.files.members if own.files else []
    # Replicas count once, so of a record only rank 0's view is added up.
    is_shard = {index for index, of in own.split.items() if of.group == 0}
    counted = (each for index, each in enumerate(own.tensors) if index in is_shard or not world.rank)
    size = sum(member.size for member in files) if own.files else sum(each.nbytes for each in counted)
    balance, box_count, file_count, size, outside = world.add(
        [sum(balances) % MODULUS, len(boxes), len(files), size, len(own.elsewhere)]
    )
    if balance % MODULUS:
        world.in_step(lambda: _refuse(_unbalanced(world, tensors, balances)))
    if outside:
        world.in_step(lambda: _refuse(_unheld(world, tensors, own)))
    summaries.check_boxes(box_count)
    members.check_count(file_count)
    manifest.check_size(size)
    return own


def own_files(world: World, folder: Path, stale: Mapping[str, object]) -> list[str]:
    """The names of the files that this rank adds. Ranks that see the same folder divide it by size.

    It leaves out those that are as in the listing `stale`: another rank's disk may have a newer namesake.
    """
    world.add([0])  # every rank has written its files
    listed = world.in_step(lambda: local.listing(folder) if folder.exists() else {})
    seen = {name: each for name, each in listed.items() if each != stale.get(name)}
    views = world.gather(
        number_for(sorted((name.encode(errors="replace"), *each) for name, each in seen.items()))
    )
    if set(views) == {number_for([])}:
        raise InvalidRequest(f"no rank has any file in {folder}")
    peers = [rank for rank, view in enumerate(views) if view == views[world.rank]]
    # The order ignores small changes of size, so that a file stays with the rank that has cached its bases.
    by_size = sorted(seen, key=lambda name: (-seen[name][0].bit_length(), len(name), name))
    return by_size[peers.index(world.rank) :: len(peers)]


def _unbalanced(world: World, tensors: Sequence[SplitTensor], balances: Sequence[int]) -> list[SplitTensor]:
    places, sums = [number_for(tensor.name) % _SETS for tensor in tensors], [0] * _SETS
    for place, balance in zip(places, balances, strict=True):
        sums[place] = (sums[place] + balance) % MODULUS
    sums = world.add(sums)
    return [tensor for tensor, place in zip(tensors, places, strict=True) if sums[place] % MODULUS]


def _unheld(world: World, tensors: Sequence[SplitTensor], own: Snapshot) -> list[SplitTensor]:
    """A tensor that only ranks outside its mesh save would balance, at nothing."""
    keys = [number_for(tensor.name, tensor.dtype, tensor.layout) for tensor in tensors]
    mine = {key: tensor for key, tensor in zip(keys, tensors, strict=True) if tensor.place in own.elsewhere}
    # Ranks with the same tensors elsewhere send one list between them.
    views = world.gather(number_for(sorted(mine)))
    lists = world.gather(list(mine) if views.index(views[world.rank]) == world.rank else [])
    asked = sorted({key for each in lists for key in each})
    held = set(keys) - mine.keys()
    holders = dict(zip(asked, world.add([key in held for key in asked]), strict=True))
    return [tensor for key, tensor in mine.items() if not holders[key]]


def _refuse(tensors: Sequence[SplitTensor]) -> None:
    if tensors:
        raise UnsupportedRecord(
            f"cannot store {tensors[0].name!r}: the ranks' shards do not make up its shape, "
            f"{tensors[0].layout.shape}. Every rank that has a shard of it must save it, under that name"
        )
