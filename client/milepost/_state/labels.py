"""Metrics, metadata and configs as training code holds them, turned into what the service stores."""

import dataclasses
import logging
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from milepost._state.forms import objects, omegaconf
from milepost._state.instances import attributes
from milepost.errors import InvalidRequest
from milepost_core.protocol import wire
from milepost_core.protocol.fields import MAX_DOCUMENT_BYTES, MAX_METRICS, MetricName, brief, printable

_log = logging.getLogger("milepost")
# An object that holds more values than this is not a config, and its cycles end here too.
_MAX_CONFIG_VALUES = 1000


def flattened(values: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[Any, Any]]:
    """Metrics under names such as `dice/liver`, without those that are None."""
    for key, value in values.items():
        name = f"{prefix}{key}" if prefix else key
        if type(value) is not float and isinstance(value, Mapping) and depth < wire.MAX_DEPTH:
            yield from flattened(_opened(value), f"{name}/", depth + 1)
        elif value is not None:
            yield name, value


def metrics(values: Any) -> dict[str, float]:
    """A checkpoint's metrics. One that cannot be stored is left out with a warning, and the save goes on."""
    if not isinstance(values, Mapping):
        raise InvalidRequest(f"metrics must be a dict of numbers by name, not {brief(values)}")
    kept: dict[str, float] = {}
    vectors: dict[str, float] = {}
    problems = []
    for key, value in flattened(_opened(values)):
        try:
            name = wire.parse(MetricName, key if isinstance(key, str) else str(key), "a metric's name")
            if isinstance(value, list | tuple) or (getattr(value, "ndim", 0) == 1 and len(value) != 1):
                vectors |= _numbered(name, value)
            else:
                kept[name] = wire.parse(float, value, f"metrics[{name!r}]")
        except Exception as error:  # a library may raise anything for a value that it cannot give
            problems.append(str(error) if isinstance(error, InvalidRequest) else f"{brief(key)}: {error}")
    # Retention may go by a single number, so those come first.
    found = [*kept.items(), *(each for each in vectors.items() if each[0] not in kept)]
    if len(found) > MAX_METRICS:
        problems.append(f"it can have {MAX_METRICS}, and {found[MAX_METRICS][0]!r} is the first of the rest")
    if problems:
        _log.warning("milepost: the checkpoint is saved without some metrics: %s", "; ".join(problems[:5]))
    return dict(found[:MAX_METRICS])


def metadata(values: Any) -> dict[str, Any]:
    """As `metrics`. It leaves out the entries that are too large or too deep."""
    entries = _opened(values, is_root=True)
    if not isinstance(entries, Mapping):
        return document(values, "metadata")
    kept: dict[str, Any] = {}
    room = MAX_DOCUMENT_BYTES
    for key, value in entries.items():
        try:
            entry = document({key: value}, "metadata")
            if (size := len(wire.dumps(entry))) > room:
                raise InvalidRequest("all the metadata must be at most 1 MiB as JSON")
        except Exception as error:
            _log.warning("milepost: the checkpoint is saved without metadata[%s]: %s", brief(key), error)
        else:
            kept |= entry
            room -= size
    return kept


def document(value: Any, where: str) -> dict[str, Any]:
    """A config object of any library, as JSON. What JSON cannot hold becomes text."""
    plain = wire.plain(_opened(value, is_root=True), where, lambda each: printable(str(each)), opened=_opened)
    checked: dict[str, Any] = wire.parse(wire.Document, plain, where)
    return checked


def _numbered(name: str, values: Any) -> dict[str, float]:
    listed = values[: MAX_METRICS + 1]
    listed = listed.tolist() if hasattr(listed, "tolist") else listed
    named = {f"{name}/{at}": each for at, each in enumerate(listed) if each is not None}
    checked: dict[str, float] = wire.parse(dict[MetricName, float], named, "metrics")
    return checked


def _opened(value: Any, is_root: bool = False) -> Any:
    """The entries of a config object, and any other value as it is."""
    cls = type(value)
    if omegaconf.Config().fits(cls):
        return omegaconf.resolved(value)
    is_known = isinstance(value, Mapping) or dataclasses.is_dataclass(cls) or hasattr(cls, "shape")
    if is_known or not objects.Object().fits(cls):
        return value
    if objects.is_mapping(cls):
        return {key: value[key] for key in value.keys()}  # noqa: SIM118
    if (pydantic := sys.modules.get("pydantic.main")) and isinstance(value, pydantic.BaseModel):
        return dict(value)
    if objects.declares_data(cls):
        return {name: each for name, each in attributes(value).items() if not name.startswith("_")}
    # A class with a text of its own may keep something out of it, as a secret does.
    has_text = any({"__repr__", "__str__"} & vars(each).keys() for each in cls.__mro__[:-1])
    return _public(value) if is_root or (not has_text and _is_small(value)) else value


def _public(value: object) -> dict[str, Any]:
    """Its settings, which a simple config often has as attributes of its class."""
    declared = {name: each for cls in reversed(type(value).__mro__) for name, each in vars(cls).items()}
    settings = {name: each for name, each in declared.items() if not hasattr(type(each), "__get__")}
    return {name: each for name, each in (settings | attributes(value)).items() if not name.startswith("_")}


def _is_small(value: object) -> bool:
    stack, count = [value], 0
    while stack and count <= _MAX_CONFIG_VALUES:
        each = stack.pop()
        inside: Any = (
            each.values() if isinstance(each, dict) else each if isinstance(each, list | tuple) else ()
        )
        if objects.Object().fits(type(each)):
            inside = _public(each).values()
        count += len(inside) + (
            math.prod(each.shape) if hasattr(type(each), "tolist") and hasattr(each, "shape") else 0
        )
        stack += inside if count <= _MAX_CONFIG_VALUES else ()
    return count <= _MAX_CONFIG_VALUES and bool(_public(value))
