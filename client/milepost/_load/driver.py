"""Loading a checkpoint into objects, or into files."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from milepost._client import download
from milepost._client.routes import RunClient
from milepost._distributed import ranks
from milepost._distributed.ranks import World
from milepost._load import sharing
from milepost._load.fitting import fitted
from milepost._progress import progress
from milepost._session.connection import Connection
from milepost._state.backends.torch.memory import PinnedWorkbench
from milepost._state.nodes import where
from milepost._state.restore.contents import world_of
from milepost._state.restore.plan import Restore
from milepost._state.rng import is_rng_state
from milepost.entry import CheckpointEntry, reference
from milepost.errors import DeserializeError
from milepost_core.engine import loader
from milepost_core.engine.buffers import Pool, Workbench
from milepost_core.engine.reader import ChunkSource
from milepost_core.files import layout
from milepost_core.files.folder import StagedFolder, writing
from milepost_core.files.globs import FileFilter
from milepost_core.files.layout import Layout
from milepost_core.format.manifest import Manifest
from milepost_core.format.members import Files
from milepost_core.format.tree import Item, Node, children
from milepost_core.format.views import JointView, View
from milepost_core.protocol.catalog import Entry, Selector

# As `keys`, it converts saved files, and allows no part of them to be missing.
WHOLE = ("*",)
_ALONE = World()
_log = logging.getLogger("milepost")


def load(
    connection: Connection,
    client: RunClient,
    selector: Selector,
    tree: Item = None,
    together: bool = False,
    **options: Any,
) -> tuple[Any, CheckpointEntry]:
    """`tree` stands in for the checkpoint's own, and `options` are those of `Restore`.

    Ranks that load `together` take each stage in step, since their objects' methods may talk to each other.
    """
    place = (world := world_of(options.get("into"))).place
    world = world if together else World()
    with contextlib.ExitStack() as lease:
        checkpoint = world.in_step(lambda: lease.enter_context(download.opened(client, selector, place)))
        view, entry = checkpoint.view, checkpoint.entry

        def plan() -> Restore:
            item = tree or tree_for(view, place[1])
            if files := view.outline.files:
                _check_files(files, entry, options.get("strict", True) and options.get("keys") is None)
                item = fitted(item, files, options.get("device"), options.get("into"))
            return Restore(item, view.outline.tensors, **options)

        restore = world.in_step(plan)
        boxes = [*((index, None) for index in restore.sinks), *restore.shard_sinks]
        manifest = world.in_step(lambda: view.locate(boxes))
        wanted = [
            *loader.into_tensors(manifest, restore.sinks),
            *loader.into_boxes(manifest, restore.shard_sinks),
        ]
        size = sum(span.length for span, _, _ in wanted)
        with progress(f"loading {reference(entry)}", size) as advance:
            _read(connection, world, manifest, checkpoint.source, wanted, advance, restore)
    _remember(connection, client, checkpoint)
    return world.in_step(restore.finish), _entry_of(client, checkpoint)


def _check_files(files: Files, entry: Entry, needs_all: bool) -> None:
    """Some of a file, or of a set of shards, must not pass for the whole."""
    gaps = files.gaps()
    if not any(member.format for member in files.members):
        why = f" ({gaps[0]})" if gaps else ""
        raise DeserializeError(
            f"{reference(entry)} is plain bytes with no known tensors{why}; use load_files"
        )
    if needs_all and (broken := next((gap for gap in gaps if gap.kind == "broken"), None)):
        raise DeserializeError(
            f"{reference(entry)} cannot be loaded whole ({broken}); "
            "use load_files, or strict=False for the rest"
        )
    if gaps:
        message = f"{reference(entry)} does not load in full ({'; '.join(map(str, gaps[:3]))})"
        if all(gap.kind == "unread" for gap in gaps):
            _log.warning("milepost: %s", message)
        else:
            warnings.warn(message, stacklevel=2)


def tree_for(view: View, size: int) -> Item:
    """The view's tree, with a warning if it has one of several values that the ranks saved."""
    tree = view.outline.tree
    entries = list(children(tree)) if isinstance(tree, Node) else []
    # An RngState has a warning of its own, for a rank that it cannot serve.
    paths = [
        [entries[at][0] for at in own]
        for own in view.differing
        if not (own and is_rng_state(entries[own[0]][1]))
    ]
    if places := sorted(where(tuple(path)) for path in paths):
        warnings.warn(
            f"{view.ranks} ranks saved different values in {', '.join(places)}. "
            f"With {size} now, each gets those of the lowest rank that had them",
            stacklevel=2,
        )
    return tree


def load_files(
    connection: Connection,
    client: RunClient,
    selector: Selector,
    folder: Path,
    keys: str | Iterable[str] | None,
    overwrite: bool,
    only: Callable[[str], bool] | None = None,
    world: World = _ALONE,
    prefix: str | None = None,
) -> CheckpointEntry:
    """With `only`, it writes the files whose names pass. The ranks of a `world` load together."""
    with contextlib.ExitStack() as stack, writing(folder):

        def prepare() -> tuple[download.Checkpoint, list[Layout], StagedFolder | None]:
            found = stack.enter_context(download.opened(client, selector, ranks.world().place, only))
            layouts = layouts_of(found, keys, prefix, only)
            with writing(folder):
                staged = StagedFolder(folder, [each.name for each in layouts], overwrite) if layouts else None
            return found, layouts, staged and stack.enter_context(contextlib.closing(staged))

        checkpoint, layouts, staged = world.in_step(prepare)
        write_files(connection, checkpoint, layouts, staged, world)
    _remember(connection, client, checkpoint)
    return _entry_of(client, checkpoint)


def layouts_of(
    found: download.Checkpoint,
    keys: str | Iterable[str] | None = None,
    prefix: str | None = None,
    only: Callable[[str], bool] | None = None,
) -> list[Layout]:
    manifest, stem = found.manifest, layout.stem_of(found.entry.run, found.entry.version)
    is_converted = layout.is_converted(manifest, keys, prefix)
    if manifest.files and is_converted:
        _check_files(manifest.files, found.entry, needs_all=keys is None or keys is WHOLE)
    if isinstance(only, FileFilter):
        only.check([f"{stem}.safetensors"] if is_converted else found.view.file_names)
    layouts = layout.files_of(manifest, stem, keys, prefix, only or bool)
    if clashing := [each.name for each in layouts if each.name in found.view.clashing]:
        message = f"ranks saved different files as {', '.join(clashing[:5])}; these are the lowest rank's"
        warnings.warn(message, stacklevel=2)
    return layouts


def write_files(
    connection: Connection,
    found: download.Checkpoint,
    layouts: Sequence[Layout],
    staged: StagedFolder | None,
    world: World = _ALONE,
) -> None:
    with progress(f"loading {reference(found.entry)}", sum(each.size for each in layouts)) as advance:
        wanted = staged.targets(layouts) if staged else iter(())
        _read(connection, world, found.manifest, found.source, wanted, advance)
        world.in_step(staged.publish if staged else lambda: None)


def _read(
    connection: Connection,
    world: World,
    manifest: Manifest,
    source: ChunkSource,
    wanted: Iterable[loader.Target],
    advance: Callable[[int], None],
    restore: Restore | None = None,
) -> None:
    """It works in the memory that the last save has left, and lets go of it: few jobs load twice."""
    saver, device = connection.saver, restore and restore.cuda_device
    is_thread_bound = bool(restore and restore.is_thread_bound)
    benches: Pool[Workbench] | None = None if device is None else Pool(lambda: PinnedWorkbench(device))

    def read(targets: Iterable[loader.Target], source: ChunkSource) -> None:
        with saver.scratch.lend() as scratch:
            loader.read(manifest, targets, source, saver.cache, scratch, advance, is_thread_bound, benches)

    sharing.read_together(world, manifest, wanted, source, saver.cache, read)
    saver.free_memory()


def _entry_of(client: RunClient, checkpoint: download.Checkpoint) -> CheckpointEntry:
    """The reader of a joint save may have seen only some of its names."""
    entry = checkpoint.entry
    if isinstance(checkpoint.view, JointView):
        return CheckpointEntry._lazy(
            entry, functools.partial(client.find, Selector(version=entry.version), True)
        )
    return CheckpointEntry._holding(entry, checkpoint.view.baseline)


def _remember(connection: Connection, client: RunClient, checkpoint: download.Checkpoint) -> None:
    """Later saves make deltas against what was loaded. Chunks are shared only within a project."""
    if connection.writable and client.address.project == connection.client.address.project:
        connection.saver.remember(
            checkpoint.view.baseline, checkpoint.entry.version, checkpoint.entry.delta_from
        )
