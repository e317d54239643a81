"""The ways in which a template and a checkpoint disagree, gathered so that one error lists them all."""

import warnings

from milepost._state import casts
from milepost._state.backends.live import LiveArray
from milepost._state.nodes import where
from milepost._state.restore.targets import Stored
from milepost.errors import DeserializeError
from milepost_core.format.tree import Item, Node, Path

_MAX_LISTED = 20


def describe(item: Item) -> str:
    if item is None:
        return "None"
    return f"a value of kind {item.kind if isinstance(item, Node) else type(item).__name__!r}"


class Mismatches:
    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self._errors: list[str] = []
        self._skipped: list[str] = []

    def fatal(self, path: Path, problem: str) -> None:
        self._errors.append(f"{where(path)}: {problem}")

    def if_strict(self, path: Path, problem: str) -> None:
        """What strict=False asks to overlook."""
        if self.strict:
            self.fatal(path, problem)

    def unusable(self, path: Path, problem: str) -> None:
        """A value that is there but does not fit. With strict=False it is skipped, with a warning."""
        (self._errors if self.strict else self._skipped).append(f"{where(path)}: {problem}")

    def fits(self, stored: Stored, array: LiveArray) -> bool:
        """Whether a stored tensor can be written into an array, noting whatever is wrong."""
        types = f"{stored.dtype} in the checkpoint, {array.dtype} in the template"
        if stored.shape != array.shape:
            self.unusable(stored.path, shapes(stored, array.shape))
        elif same_type(stored, array):
            return True
        elif stored.dtype == array.dtype:
            self.unusable(stored.path, "its fields differ from the template's")
        elif not (casts.is_number(stored.dtype) and casts.is_number(array.dtype)):
            self.unusable(stored.path, types)
        else:
            if not casts.is_lossless(stored.dtype, array.dtype):
                self.if_strict(stored.path, f"{types}, which would lose information")
            return True
        return False

    def report(self) -> None:
        if self._errors:
            raise DeserializeError(f"the checkpoint does not fit the template:{_listed(self._errors)}")
        if self._skipped:
            warnings.warn(
                f"these do not fit the template and are not loaded:{_listed(self._skipped)}", stacklevel=4
            )


def shapes(stored: Stored, shape: tuple[int, ...]) -> str:
    return f"shape {stored.shape} in the checkpoint, {shape} in the template"


def same_type(stored: Stored, array: LiveArray) -> bool:
    # Structured types of one size share a name, and differ only in their layout.
    structured = stored.dtype.startswith("V")
    return stored.dtype == array.dtype and not (
        structured and stored.detail.get("layout") != array.detail.get("layout")
    )


def _listed(problems: list[str]) -> str:
    more = [f"and {len(problems) - _MAX_LISTED} more"] if len(problems) > _MAX_LISTED else []
    return "".join(f"\n  {line}" for line in problems[:_MAX_LISTED] + more)
