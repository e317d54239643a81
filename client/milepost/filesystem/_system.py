"""fsspec's interface, over the tree of projects, runs and checkpoints."""

import contextlib
import contextvars
import errno
import functools
import math
import os
import posixpath
import shutil
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from glob import has_magic
from pathlib import Path
from typing import Any

from fsspec import AbstractFileSystem  # type: ignore[import-untyped]
from fsspec.callbacks import DEFAULT_CALLBACK  # type: ignore[import-untyped]
from fsspec.compression import compr  # type: ignore[import-untyped]
from fsspec.core import get_compression  # type: ignore[import-untyped]

from milepost._client import settings
from milepost._client.routes import ServiceClient
from milepost.errors import InvalidRequest
from milepost.filesystem import _storing
from milepost.filesystem._errors import refusal, translated
from milepost.filesystem._places import Place, lineage
from milepost.filesystem._reading import Reader
from milepost.filesystem._removing import Removal
from milepost.filesystem._tree import Info, Seen, Tree, is_folder
from milepost.filesystem._writing import Writer
from milepost_core.engine.tensors import Snapshot
from milepost_core.files import local
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Labels
from milepost_core.protocol.links import NewLink

# The options of `open`, `pipe` and `put` that describe the new checkpoint.
_LABELS = ("step", "tags", "metrics", "metadata")
_seen = contextvars.ContextVar[Seen]("seen")


@contextlib.contextmanager
def _one_version() -> Iterator[None]:
    """During the block, all the files of a path such as `run@latest` come from the same checkpoint."""
    token = _seen.set(_seen.get(Seen()))
    try:
        yield
    finally:
        _seen.reset(token)


@functools.lru_cache(maxsize=8)
def _service(endpoint: settings.Endpoint, retry_secs: float) -> ServiceClient:
    return ServiceClient(endpoint).within(retry_secs)


class MilepostFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """`milepost://project/run@12/FILE` is a checkpoint's file, and `milepost://project/run/NAME` the newest
    checkpoint of that name. A written file becomes a checkpoint when it is closed.

        with fsspec.open("milepost://vision/resnet/model.pt", "wb") as file:
            torch.save(model.state_dict(), file)

    Args:
        url, token: The service's, in place of the usual settings.

    Raises:
        OSError: The usual subclass, for a path that is missing, in the way or forbidden.
        ServiceUnavailable: It could not look. Even `exists` raises that.
    """

    protocol = "milepost"
    # How much `get` and `copy` read at a time: enough for several chunks to be on their way at once.
    blocksize = 32 << 20

    def __init__(self, url: str | None = None, token: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        # fsspec keeps its instances for good, so the settings are read at each call.
        self._endpoint = functools.partial(settings.endpoint, url, token)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        return "/".join(part for part in super()._strip_protocol(path).split("/") if part not in ("", "."))

    def to_dict(self, *, include_password: bool = True) -> dict[str, Any]:
        fields: dict[str, Any] = super().to_dict(include_password=include_password)
        if not include_password:
            fields["args"] = fields["args"][:1]
            fields.pop("token", None)
        return fields

    # Looking.

    def info(self, path: Any, **_: Any) -> Info:
        with self._at(path) as (tree, place):
            return tree.info(place)

    def ls(self, path: Any, detail: bool = True, **_: Any) -> list[Any]:
        with self._at(path) as (tree, place):
            if not (found := tree.below(place, 1, detail)) and not is_folder(own := tree.info(place)):
                found = {place.path: own}
        return list(found.values() if detail else found)

    def find(
        self, path: Any, maxdepth: int | None = None, withdirs: bool = False, detail: bool = False, **_: Any
    ) -> Any:
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        found: dict[str, Info] = {}
        with contextlib.suppress(FileNotFoundError), self._at(path) as (tree, place):
            own = tree.info(place)
            below = tree.below(place, maxdepth or math.inf, detail) if is_folder(own) else {}
            found = {place.path: own} | below if place.path else below
        found = {name: info for name, info in found.items() if withdirs or not is_folder(info)}
        return found if detail else list(found)

    # fsspec's own versions of the next four take any error to mean that nothing is there.

    def exists(self, path: Any, **_: Any) -> bool:
        return self._type(path) is not None

    def isdir(self, path: Any) -> bool:
        return self._type(path) == "directory"

    def isfile(self, path: Any) -> bool:
        return self._type(path) == "file"

    def walk(
        self,
        path: Any,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = None,
        **options: Any,
    ) -> Any:
        return super().walk(path, maxdepth, topdown, on_error or _raise_unless_missing, **options)

    def modified(self, path: Any) -> datetime:
        if "mtime" not in (info := self.info(path)):
            raise refusal(errno.EISDIR, info["name"], "only a checkpoint has a time")
        return datetime.fromtimestamp(info["mtime"], UTC)

    created = modified

    def sign(self, path: Any, expiration: int = 100, **_: Any) -> str:
        """A URL that gives this version of the file, without a token, for `expiration` seconds."""
        with self._at(path) as (tree, place), contextlib.ExitStack() as lease:
            checkpoint, file, _info = tree.open(place, lease)
            client, wanted = tree.client(place), NewLink(file=file.name, expires_in_secs=expiration)
            return f"{client.url}/{client.link(checkpoint.entry.version, wanted).path}"

    # Reading and writing.

    def open(
        self,
        path: Any,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Any = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        """To write, it also takes the checkpoint's `step`, `tags`, `metrics` and `metadata`."""
        if compression and "b" in mode and "r" not in mode:
            # fsspec's codecs leave the file under them open, and an unclosed file is not stored.
            options["codec"], compression = get_compression(self._strip_protocol(path), compression), None
        return super().open(path, mode, block_size, cache_options, compression, **options)

    def _open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | None = None,
        autocommit: bool = True,
        codec: str | None = None,
        **options: Any,
    ) -> Reader | Writer:
        if mode == "rb":
            with self._at(path) as (tree, place):
                return Reader(self, tree, place, block_size)
        if mode not in ("wb", "xb", "ab"):
            raise NotImplementedError(f"a checkpoint cannot be changed in place, as the mode {mode!r} would")
        store = self._storer(path, mode == "xb", options)
        with contextlib.ExitStack() as reading:
            earlier = None
            with contextlib.suppress(FileNotFoundError):
                earlier = reading.enter_context(self.open(path)) if mode == "ab" else None
            return Writer(path, store, autocommit, compr[codec] if codec else None, earlier)

    def cat_file(self, path: Any, start: int | None = None, end: int | None = None, **options: Any) -> bytes:
        with self.open(path, "rb", **options) as file:
            first, last, _ = slice(start, end).indices(file.size)
            file.seek(first)
            data: bytes = file.read(max(last - first, 0))
            return data

    def pipe_file(self, path: Any, value: Any, mode: str = "overwrite", **options: Any) -> None:
        with self.open(path, "xb" if mode == "create" else "wb", **options) as file:
            file.write(value)

    def put_file(
        self,
        lpath: Any,
        rpath: Any,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **options: Any,
    ) -> None:
        """A local file needs no temporary copy, unless it has to wait for a transaction."""
        if self._intrans or not os.path.isfile(lpath):
            super().put_file(lpath, rpath, callback, mode, **options)
            return
        store = self._storer(rpath := self._strip_protocol(rpath), mode == "create", options)
        callback.set_size(size := os.path.getsize(lpath))
        with local.reading(Path(lpath), name=posixpath.basename(rpath)) as file:
            store(file)
        callback.relative_update(size)

    get = _one_version()(AbstractFileSystem.get)
    cat = _one_version()(AbstractFileSystem.cat)

    # Folders.

    def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        if not exist_ok and self.exists(path):
            raise refusal(errno.EEXIST, self._strip_protocol(path))
        with self._at(path, writing=True) as (tree, place):
            _storing.make_folder(tree, place)

    def mkdir(self, path: Any, create_parents: bool = True, **_: Any) -> None:
        self.makedirs(path, exist_ok=True)

    def rmdir(self, path: Any) -> None:
        if not is_folder(info := self.info(path)):
            raise refusal(errno.ENOTDIR, info["name"])
        if self.ls(path, detail=False):
            raise refusal(errno.ENOTEMPTY, info["name"])

    # Copying, moving and removing.

    @_one_version()
    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **options: Any,
    ) -> None:
        """fsspec's default would skip the files of a checkpoint that is deleted meanwhile."""
        super().copy(path1, path2, recursive, maxdepth, on_error or "raise", **options)

    def cp_file(self, path1: Any, path2: Any, pairs: list[tuple[str, str]] | None = None, **_: Any) -> None:
        """With `pairs`, it only notes what it would copy."""
        if self.isdir(path1):
            return
        if pairs is not None:
            pairs.append((self._strip_protocol(path1), self._strip_protocol(path2)))
            return
        with self.open(path1) as source, self.open(path2, "wb", **source.labels) as target:
            shutil.copyfileobj(source, target, self.blocksize)

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any
    ) -> None:
        """fsspec's own would also remove what it has not copied, and what it has copied onto itself."""
        if self._strip_protocol(path1) == self._strip_protocol(path2):
            return
        if self._intrans:
            raise NotImplementedError("a move cannot wait for a transaction, since removing does not")
        pairs: list[tuple[str, str]] = []
        is_one_folder = not isinstance(path1, list) and not has_magic(str(path1)) and self.isdir(path1)
        self.copy(path1, path2, recursive or is_one_folder, maxdepth, pairs=pairs)
        moves, removal = {old: new for old, new in pairs if old != new}, Removal(self._tree())
        if len({*moves, *moves.values()}) < 2 * len(moves):
            raise refusal(errno.EINVAL, pairs[0][0], "the files would be moved onto one another")
        for old in moves:
            if self.info(old)["kind"] == "record":
                raise refusal(errno.EACCES, old, "a record cannot be moved, since its copy is only a file")
            removal.add(Place.parse(old))
        for old, new in moves.items():
            self.cp_file(old, new)
        removal.run()

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        """Delete every checkpoint of each name. If one is tagged or a fork needs it, nothing is deleted."""
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        paths, removal = set(), Removal(self._tree())
        for each in self._strip_protocol(path if isinstance(path, list) else [path]):
            if not has_magic(each) or self.exists(each):
                paths.add(each)
            elif matches := self.glob(each, maxdepth, detail=True):
                descends = recursive and maxdepth is None
                paths |= {name for name, info in matches.items() if descends or not is_folder(info)}
            else:
                raise refusal(errno.ENOENT, each)
        for each in sorted(paths):
            if not recursive or maxdepth or paths.isdisjoint(lineage(each)[:-1]):
                removal.add(_place(each), (maxdepth or math.inf) if recursive else 0)
        removal.run()

    def rm_file(self, path: Any) -> None:
        removal = Removal(self._tree())
        removal.add(_place(self._strip_protocol(path)))
        removal.run()

    def _tree(self) -> Tree:
        with translated(""):
            return Tree(_service(self._endpoint(), settings.retry_secs()), _seen.get(Seen()))

    @contextlib.contextmanager
    def _at(self, path: Any, writing: bool = False) -> Iterator[tuple[Tree, Place]]:
        with translated(path := self._strip_protocol(path)):
            tree = self._tree()
            yield tree, tree.resolved(Place.parse(path) if writing else _place(path))

    def _type(self, path: Any) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return str(self.info(path)["type"])
        return None

    def _storer(self, path: str, exclusive: bool, options: dict[str, Any]) -> Callable[[Snapshot], None]:
        """What can be refused is refused now, before the caller has written anything."""
        with self._at(path, writing=True) as (tree, place):
            _storing.check_file(tree, place, exclusive)
        given = {key: options[key] for key in _LABELS if key in options}
        labels = wire.parse(Labels, given | {"name": place.name})

        def store(file: Snapshot) -> None:
            with self._at(path) as (tree, place):
                if exclusive:
                    _storing.check_file(tree, place, exclusive)
                _storing.store(tree.client(place), file, labels)

        return store


def _place(path: str) -> Place:
    """Nothing can be at a path that breaks the rules for names."""
    try:
        return Place.parse(path)
    except InvalidRequest as error:
        raise refusal(errno.ENOENT, path, error) from None


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
