"""Loading a checkpoint into objects, or into files."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from milepost._client import download
from milepost._client.routes import RunClient
from milepost._distributed import ranks
from milepost._load.folder import StagedFolder
from milepost._progress import progress
from milepost._session.connection import Connection
from milepost._state.backends.torch.memory import PinnedWorkbench
from milepost._state.nodes import where
from milepost._state.restore.plan import Restore
from milepost._state.rng import is_rng_state
from milepost.entry import CheckpointEntry, reference
from milepost.errors import DeserializeError, InvalidRequest
from milepost_core.engine import loader
from milepost_core.engine.buffers import Pool
from milepost_core.files import layout
from milepost_core.files.layout import Layout
from milepost_core.format import variants
from milepost_core.format.manifest import Manifest
from milepost_core.format.tree import Item, Node, children
from milepost_core.protocol.catalog import Selector


def load(
    connection: Connection,
    client: RunClient,
    selector: Selector,
    tree: Item = None,
    stage: Callable[[Callable[[], Any]], Any] = lambda work: work(),
    **options: Any,
) -> tuple[Any, CheckpointEntry]:
    """`tree` stands in for the checkpoint's own, and `options` are those of `Restore`.

    `stage` runs each stage. Ranks take them in step, since their objects' methods may talk to each other.
    """
    with contextlib.ExitStack() as lease:
        checkpoint = stage(lambda: lease.enter_context(download.opened(client, selector)))
        manifest, entry = checkpoint.manifest, checkpoint.entry
        if manifest.files and not any(member.format for member in manifest.files.members):
            raise DeserializeError(f"{reference(entry)} is plain bytes with no known tensors; use load_files")
        restore = stage(lambda: Restore(tree or own_tree(manifest), manifest.tensors, **options))
        wanted = [
            *loader.into_tensors(manifest, restore.sinks),
            *loader.into_boxes(manifest, restore.shard_sinks),
        ]
        size = sum(span.length for span, _, _ in wanted)
        with progress(f"loading {reference(entry)}", size) as advance:
            stage(lambda: _read(connection, checkpoint, wanted, advance, restore))
    _remember(connection, client, checkpoint)
    return stage(restore.finish), CheckpointEntry._holding(entry, manifest)


def own_tree(manifest: Manifest) -> Item:
    """The tree as this rank saved it, if there are as many ranks as then; otherwise the shared one."""
    tree, saved = manifest.tree, manifest.ranks
    rank, size = ranks.place() or (0, 1)
    if len(saved) == size:
        return variants.apply(tree, saved[rank])
    # An RngState has a warning of its own, for a rank that it cannot serve.
    generators = (
        [(key,) for key, value in children(tree) if is_rng_state(value)] if isinstance(tree, Node) else []
    )
    paths = (path[:1] for own in saved for path in variants.replaced(tree, own))
    if parts := sorted({where(path) for path in paths if path not in generators}):
        warnings.warn(
            f"{len(saved)} ranks saved different values in {', '.join(parts)}. "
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
) -> CheckpointEntry:
    with download.opened(client, selector) as checkpoint:
        manifest, entry = checkpoint.manifest, checkpoint.entry
        layouts = layout.files_of(manifest, f"{client.address.run}-{entry.version}", keys)
        try:
            with (
                contextlib.closing(
                    StagedFolder(folder, [each.name for each in layouts], overwrite)
                ) as staged,
                progress(f"loading {reference(entry)}", sum(each.size for each in layouts)) as advance,
            ):
                _read(connection, checkpoint, _targets(layouts, staged), advance)
                staged.publish()
        except OSError as error:
            raise InvalidRequest(
                f"cannot write to {folder}: {error.strerror or error}", "cannot_write"
            ) from error
    _remember(connection, client, checkpoint)
    return CheckpointEntry._holding(entry, manifest)


def _read(
    connection: Connection,
    checkpoint: download.Checkpoint,
    wanted: Iterable[loader.Target],
    advance: Callable[[int], None],
    restore: Restore | None = None,
) -> None:
    """It works in the memory that the last save has left, and lets go of it: few jobs load twice."""
    saver, device = connection.saver, restore and restore.cuda_device
    with saver.scratch.lend() as scratch:
        loader.read(
            checkpoint.manifest,
            wanted,
            checkpoint.source,
            saver.cache,
            scratch,
            advance,
            is_thread_bound=bool(restore and restore.is_thread_bound),
            workbenches=None if device is None else Pool(lambda: PinnedWorkbench(device)),
        )
    saver.free_memory()


def _targets(layouts: Sequence[Layout], staged: StagedFolder) -> Iterator[loader.Target]:
    for each in layouts:
        write = staged.create(each.name, each.executable)
        for offset, segment in each.placed():
            if isinstance(segment, bytes):
                write(offset, memoryview(segment))
            else:
                yield segment, write, offset


def _remember(connection: Connection, client: RunClient, checkpoint: download.Checkpoint) -> None:
    """Later saves make deltas against what was loaded. Chunks are shared only within a project."""
    if connection.writable and client.address.project == connection.client.address.project:
        connection.saver.remember(checkpoint.manifest, checkpoint.entry)
