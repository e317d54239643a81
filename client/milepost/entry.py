"""A checkpoint's entry in the catalog, as the recorder gives it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from milepost_core.engine.tensors import Snapshot, detail_of
from milepost_core.format.manifest import Manifest
from milepost_core.protocol.catalog import Entry, EntryDetail, FileInfo


def reference(entry: Entry) -> str:
    """Its name as people type it, such as `project/run@12`."""
    return f"{entry.run}@{entry.version}"


class CheckpointEntry(Entry):
    """What is known of a checkpoint without loading it. docs/client.md lists the fields."""

    def __init__(
        self, *, tensor_names: Sequence[str] = (), files: Sequence[FileInfo] = (), **fields: Any
    ) -> None:
        super().__init__(**fields)
        detail = EntryDetail(version=self.version, tensor_names=list(tensor_names), files=list(files))
        self._detail: Callable[[], EntryDetail] = lambda: detail

    @classmethod
    def _holding(cls, entry: Entry, contents: Manifest | Snapshot) -> "CheckpointEntry":
        return cls(**vars(detail_of(entry, contents)))

    @classmethod
    def _lazy(cls, entry: Entry, fetch: Callable[[], EntryDetail]) -> "CheckpointEntry":
        made = cls(**{name: getattr(entry, name) for name in cls.__dataclass_fields__})
        made._detail = functools.cache(fetch)
        return made

    @property
    def tensor_names(self) -> list[str]:
        """Dotted paths. For an entry that came from a list, the first use asks the service."""
        return self._detail().tensor_names or []

    @property
    def files(self) -> list[FileInfo]:
        """The files of a checkpoint that was made from files."""
        return [] if self.kind == "record" else self._detail().files or []

    def __reduce__(self) -> tuple[object, ...]:
        # With the names themselves, and not the connection that could fetch them: that holds the token.
        fields = {name: getattr(self, name) for name in (*self.__dataclass_fields__, "tensor_names", "files")}
        return functools.partial(CheckpointEntry, **fields), ()
