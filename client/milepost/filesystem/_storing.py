"""Where a file may be written, and saving it there as a checkpoint."""

import contextlib
import dataclasses
import errno
import functools
import itertools
import logging
import posixpath

from milepost._client import download
from milepost._client.routes import RunClient
from milepost._queue.disk import Disk
from milepost._save.cache import Cache
from milepost._save.saver import ClientSave, Saver
from milepost.errors import DeserializeError, IntegrityError, NotFound, RunNotFound
from milepost.filesystem._errors import read_only, refusal
from milepost.filesystem._places import Place
from milepost.filesystem._tree import SIZE_KEY, Tree
from milepost_core.engine.driver import SaveRequest
from milepost_core.engine.tensors import Snapshot
from milepost_core.protocol.catalog import Entry, Labels, Selector

# How many of the newest checkpoints are searched for one that a new file resembles.
_RECENT = 500
_log = logging.getLogger("milepost")


def check_file(tree: Tree, place: Place, exclusive: bool) -> None:
    """Raise unless a file may be written there."""
    if place.ref:
        raise read_only(place.path)
    if not place.name:
        raise refusal(errno.EISDIR, place.path, "a file's path is milepost://PROJECT/RUN/NAME")
    with contextlib.suppress(RunNotFound):
        at, entry = next(tree.enclosing(place), (None, None))
        if entry is None:
            if tree.entries_below(place):
                raise refusal(errno.EISDIR, place.path)
        elif at != place:
            raise _in_the_way(place, entry)
        elif entry.kind == "folder" or exclusive:
            raise refusal(errno.EEXIST if exclusive else errno.EISDIR, place.path)


def make_folder(tree: Tree, place: Place) -> None:
    """Make its run, which also shows that the token may write. Other folders exist only by their files."""
    if place.ref:
        raise read_only(place.path)
    if place.run:
        tree.client(place).as_visitor().open()
        for at, entry in tree.enclosing(place):
            is_file = at == place and entry.kind != "folder"
            raise refusal(errno.EEXIST, place.path) if is_file else _in_the_way(place, entry)


def _in_the_way(place: Place, entry: Entry) -> OSError:
    return read_only(place.path) if entry.kind == "folder" else refusal(errno.ENOTDIR, place.path)


def store(client: RunClient, file: Snapshot, labels: Labels) -> None:
    """The writer is a visitor, so it never holds the run."""
    assert file.files
    run = client.as_visitor().open()
    client, saver = client.as_visitor(run.id), Saver(Cache(Disk.configured()), run.parent)
    metadata = labels.metadata | {SIZE_KEY: file.files.members[0].size}
    request = SaveRequest(dataclasses.replace(labels, metadata=metadata))
    if file.nbytes > request.policy.threshold_bytes:
        for version in _forerunners(client, labels, file.nbytes):
            with (
                contextlib.suppress(NotFound, IntegrityError, DeserializeError),
                download.opened(client, Selector(version=version)) as old,
            ):
                saver.remember(old.view.baseline, version, old.entry.delta_from)
    entry = ClientSave(client, saver, request).save(file)
    assert entry
    saver.report(entry)
    if not run.retention.keeps_everything() and labels.step is None and not labels.tags:
        _warn_of_retention(entry.run)


def _forerunners(client: RunClient, labels: Labels, size: int) -> list[int]:
    """The newest file of a like size and, last since it is preferred, the newest that has a like name too.

    A tool may write many small files between two checkpoints, or several large ones of the same shapes.
    """

    def is_namesake(entry: Entry) -> bool:
        return posixpath.basename(entry.name or "") == posixpath.basename(labels.name or "")

    recent = itertools.islice(client.entries(True, _RECENT), _RECENT)
    alike = [each for each in recent if each.kind == "file" and size / 4 <= each.full_bytes <= size * 4]
    # An optimizer's file is often within a few times the size of the model's.
    alike.sort(key=lambda each: abs(each.full_bytes - size) > size / 100)
    picked = [*alike[:1], *itertools.islice(filter(is_namesake, alike), 1)]
    return list(dict.fromkeys(each.version for each in picked))


@functools.cache
def _warn_of_retention(run: str) -> None:
    _log.warning(
        "milepost: %s has retention rules, and each file written to it counts as one checkpoint. They may "
        "delete some files of a folder, or older checkpoints to make way. Give such files a run of their own",
        run,
    )
