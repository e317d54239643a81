"""Checkpoints that a framework writes and reads as a folder, on ranks that need not share a disk."""

import contextlib
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from milepost._integration import Label, RunHandle, ranks
from milepost.entry import CheckpointEntry, reference
from milepost.errors import DeserializeError
from milepost.recorder import Description
from milepost_core.protocol.catalog import Entry

_T = TypeVar("_T")
# DeepSpeed's files of one rank: its place among the data-parallel ranks, and among the model-parallel ones.
_ZERO_FILE = re.compile(
    r"(?P<tag>.*/)?(?:bf16_)?zero_pp_rank_(?P<rank>\d+)_mp_rank_(?P<slice>\d+)_(?P<kind>\w+)\.pt"
)


def save(
    handle: RunHandle,
    write: Callable[[Path], Path | None],
    parent: Label,
    name: Label,
    description: Description,
) -> Future[CheckpointEntry]:
    """`write` fills a temporary folder within `parent`, or returns another that it has filled instead."""
    with _temporary(parent) as folder:
        return handle.save_folder(write(folder) or folder, name, description)


def load(
    handle: RunHandle, entry: Entry, read: Callable[[Path], _T], parent: Label, resumes: bool = True
) -> _T:
    with _temporary(parent) as folder:
        fetch(handle, entry, folder, resumes)
        return read(folder)


def load_written(write: Callable[[Path], None], read: Callable[[Path], _T], parent: Label) -> _T:
    """As `load`, for files that the first rank on each disk makes by itself."""
    with _temporary(parent) as folder:
        leads = _leads_its_disk(world := ranks.world(), folder)
        world.in_step(lambda: write(folder) if leads else None)
        return read(folder)


def resume(
    handle: RunHandle, read: Callable[[Path], object], parent: Label, name: Label, healthy: bool, marker: str
) -> CheckpointEntry | None:
    """Go on from the newest folder that has a file whose name matches `marker`, a regular expression."""

    def fits(entry: Entry) -> bool:
        is_candidate = entry.kind == "folder" and (name is None or entry.name == str(name))
        return is_candidate and any(re.fullmatch(marker, each) for each in handle.file_names(entry))

    needs = "a folder that this integration has saved" + f" as {str(name)!r}" * (name is not None)
    if entry := handle.agreed_origin(healthy, fits, needs):
        load(handle, entry, read, parent)
    handle.go_on_from(entry)
    return handle.as_result(entry) if entry else None


def fetch(handle: RunHandle, entry: Entry, folder: Path, resumes: bool = True) -> set[str] | None:
    """Give every rank the files that it will read. The first rank on each disk gets all their names back.

    Of ZeRO's files a rank reads only its own, but wants to see the others, so those stay empty.
    """
    world, checkpoint = ranks.world(), reference(entry)
    names = world.first(lambda: handle.file_names(entry))
    owners = _zero_owners(checkpoint, names, world.size, resumes)
    leads = _leads_its_disk(world, folder)
    handle.load_files(checkpoint, folder, lambda name: leads and name not in owners, together=True)
    if owners:
        world.in_step(
            lambda: handle.load_files(checkpoint, folder, lambda name: owners.get(name) == world.rank)
        )
        world.in_step(lambda: _touch(folder, owners if leads else ()))
    return names if leads else None


def parent_of(scratch: Label) -> Path:
    return Path(scratch or tempfile.gettempdir()).absolute()


def _zero_owners(checkpoint: str, names: Collection[str], size: int, resumes: bool) -> dict[str, int]:
    found = [match for name in names if (match := _ZERO_FILE.fullmatch(name))]
    saved = {(match["rank"], match["slice"]) for match in found if match["kind"] == "optim_states"}
    if saved and len(saved) != size and resumes:
        raise DeserializeError(
            f"{checkpoint} has DeepSpeed's state of {len(saved)} ranks, and this job has {size}. Resume on "
            f"{len(saved)} ranks, or convert it: run `milepost pull {checkpoint} FOLDER`, then `python -m "
            f"deepspeed.checkpoint.ds_to_universal --input_folder FOLDER/{found[0]['tag'] or ''} "
            "--output_folder FOLDER/universal`, and load that tag with DeepSpeed's checkpoint.load_universal",
            "other_world_size",
        )
    # With model parallelism, the names do not say which rank a file is for.
    is_plain = len(saved) == size and len({match["slice"] for match in found}) == 1
    return {match[0]: int(match["rank"]) for match in found} if is_plain else {}


def _touch(folder: Path, names: Collection[str]) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def _leads_its_disk(world: ranks.World, folder: Path) -> bool:
    """The rank that makes a mark there first leads those that find it made."""
    mark = folder.parent / f".milepost-{world.first(lambda: secrets.token_hex(8))}"

    def make_mark() -> bool:
        with contextlib.suppress(FileExistsError):
            mark.mkdir()
            return True
        return False

    world.in_step(lambda: folder.parent.mkdir(parents=True, exist_ok=True))
    # Rank 0 goes first, since the chunks that ranks pass on are chosen from those that it loads.
    leads = world.in_step(lambda: world.rank == 0 and make_mark())
    if leads := world.in_step(lambda: leads or make_mark()):
        mark.rmdir()
    return leads


@contextlib.contextmanager
def _temporary(parent: Label) -> Iterator[Path]:
    """It has the same name on every rank, so ranks that share a disk share the folder."""
    world = ranks.world()
    folder = parent_of(parent) / f"milepost-{world.first(lambda: secrets.token_hex(8))}"
    try:
        world.in_step(lambda: folder.mkdir(0o700, parents=True, exist_ok=True))
        yield folder
        world.add([0])  # no rank may remove what another is still reading
    finally:
        shutil.rmtree(folder, ignore_errors=True)
