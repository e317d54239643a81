"""Questions about a project's runs, and how they are written in a URL."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeAlias

import orjson

from milepost_core.protocol import wire
from milepost_core.protocol.catalog import RunState
from milepost_core.protocol.errors import InvalidRequest
from milepost_core.protocol.fields import Label, MetricName, at_most, brief

CONFIG = "config."
MAX_FILTERS = 50

# Which value of a metric stands for a run: its last, its lowest or its highest.
By: TypeAlias = Literal["last", "min", "max"]
Order: TypeAlias = Literal["asc", "desc"]

_PYTHON_WORDS = {"True": True, "False": False, "None": None}
# Other tools' ways to compare, such as `lr>0.1`, `{"lr": {"$gt": 0.1}}`, `lr[gt]=0.1` and `lr=>0.1`.
_OPERATOR = re.compile(r"[<>]|[!~]$|(?:\.\$|\[\$?|__)(?:[gl]te?|ne|eq|n?in|regex|exists)]?$")
_COMPARISON = re.compile(r"(?:[<>]=?|!?=)\s*-?\.?\d")


@dataclass(frozen=True)
class RunFilter:
    """A run matches if it has one of the states, all of the labels, and one of the values for each key."""

    states: list[RunState] = field(default_factory=list)
    labels: Annotated[list[Label], at_most(MAX_FILTERS)] = field(default_factory=list)
    config: Annotated[dict[str, Annotated[list[Any], at_most(MAX_FILTERS)]], at_most(MAX_FILTERS)] = field(
        default_factory=dict
    )
    diverged: bool | None = None

    def query(self) -> dict[str, Any]:
        config = {
            CONFIG + key: [wire.dumps(v).decode() for v in values] for key, values in self.config.items()
        }
        return {"state": self.states, "label": self.labels, "diverged": self.diverged, **config}


@dataclass(frozen=True)
class RunOrder:
    """By name, or by the metric `sort`. The lowest comes first, unless `by` is max or `order` says so."""

    sort: MetricName | None = None
    by: By | None = None
    order: Order | None = None

    def __post_init__(self) -> None:
        if self.by and not self.sort:
            raise InvalidRequest(f"to sort by the {self.by} value, name a metric as sort")

    @property
    def is_descending(self) -> bool:
        return self.order == "desc" if self.order else self.by == "max"


def leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A config's values by their dotted keys. A list is one value."""
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def readings(key: str, typed: str) -> list[Any]:
    """The values that somebody may mean by `key=typed`: what it says as JSON, and the text itself."""
    if _OPERATOR.search(key) or _COMPARISON.match(typed):
        given = brief(f"{key}={typed}" if typed else key)
        raise InvalidRequest(
            f"a setting can be compared only for equality, as in lr=0.01, and not as {given}"
        )
    found: list[Any] = [typed, *([_PYTHON_WORDS[typed]] if typed in _PYTHON_WORDS else [])]
    try:
        value = orjson.loads(typed)
    except ValueError:
        with contextlib.suppress(ValueError):  # such as .5 or inf
            found.append(wire.number(float(typed)))
        return found
    if isinstance(value, dict) and value:
        raise InvalidRequest(f"name the settings inside {key} one by one, as {key}.{next(iter(value))}")
    return [value, *found]
