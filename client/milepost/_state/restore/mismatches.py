"""The ways in which a template and a checkpoint disagree, gathered so that one error lists them all."""

import warnings
from dataclasses import dataclass

from milepost._state import casts
from milepost._state.backends.live import LiveArray
from milepost._state.forms import registry
from milepost._state.nodes import where
from milepost._state.restore.targets import Stored
from milepost.errors import DeserializeError
from milepost_core.format.tree import Item, Node, Path

_MAX_LISTED = 20
_NOTHING = "no weight of the checkpoint matches the template, so there is nothing to resume from"


def describe(item: Item) -> str:
    if item is None:
        return "None"
    if form := registry.form_of(item):
        return f"a value of form {form.name!r}"
    return f"a value of kind {item.kind if isinstance(item, Node) else type(item).__name__!r}"


@dataclass
class Tally:
    wanted: int = 0
    loaded: int = 0


class Mismatches:
    def __init__(self, strict: bool, resuming: bool) -> None:
        self.strict, self._resuming = strict, resuming
        self._errors: list[str] = []
        self._skipped: list[str] = []
        self._missing: list[str] = []
        self._unused: list[str] = []
        # The weights of the template's modules; and its other tensors, which count if it has no modules.
        self.weights, self.tensors = Tally(), Tally()
        # How many modules will only tell what they take once they have loaded.
        self.undecided = 0

    def fatal(self, path: Path, problem: str) -> None:
        self._errors.append(f"{where(path)}: {problem}")

    def if_strict(self, path: Path, problem: str) -> None:
        """What strict=False asks to overlook."""
        if self.strict:
            self.fatal(path, problem)

    def unusable(self, path: Path, problem: str) -> None:
        """A value that is there but does not fit. With strict=False it is skipped, with a warning."""
        (self._errors if self.strict else self._skipped).append(f"{where(path)}: {problem}")

    def missing(self, path: Path) -> None:
        (self._errors if self.strict else self._missing).append(f"{where(path)}: missing from the checkpoint")

    def unused(self, path: Path, owner: str) -> None:
        problem = f"{where(path)}: in the checkpoint, but not in {owner}"
        (self._errors if self.strict else self._unused).append(problem)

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
        kinds = {
            "do not fit the template": self._skipped,
            "are missing from the checkpoint": self._missing,
            "are only in the checkpoint": self._unused,
        }
        if counts := ", ".join(f"{len(found)} {what}" for what, found in kinds.items() if found):
            details = f"these are not loaded: {counts}:{''.join(map(_listed, kinds.values()))}"
            tally = self.weights if self.weights.wanted or self.undecided else self.tensors
            if self._resuming and tally.wanted and not tally.loaded and not self.undecided:
                raise DeserializeError(f"{_NOTHING}; {details}")
            share = f"{tally.loaded} of {tally.wanted} weights are loaded, and " if tally.wanted else ""
            warnings.warn(share + details, stacklevel=4)

    def decide(self, path: Path, problems: list[str], took_weights: bool) -> None:
        """An `undecided` module has loaded by its own rules, and has left these out."""
        self.undecided -= 1
        self.weights.loaded += took_weights
        if self._resuming and not self.weights.loaded and not self.undecided:
            raise DeserializeError(f"{_NOTHING}; at {where(path)}:{_listed(problems)}")
        warn_of(path, problems)


def warn_of(path: Path, problems: list[str]) -> None:
    if problems:
        warnings.warn(
            f"{len(problems)} entries at {where(path)} are not loaded:{_listed(problems)}", stacklevel=2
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
