"""The history that a source's logs hold, with each metric under one name."""

import contextlib
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from milepost._importing import names
from milepost._importing.checkpoints import Checkpoint
from milepost._importing.layout import STATE, is_events
from milepost._importing.report import ImportReport
from milepost._importing.sources import Store, require
from milepost.errors import InvalidRequest
from milepost_core.analysis import reading
from milepost_core.analysis.history import History
from milepost_core.analysis.points import Points, in_order
from milepost_core.protocol import wire
from milepost_core.protocol.fields import MetricName

_TABLE = re.compile(r".*\.(csv|tsv|jsonl)", re.IGNORECASE)
_LOG = re.compile(r"(?<![a-z])(metrics?|loss(es)?|logs?|history|progress|scalars)(?![a-z])", re.IGNORECASE)
_SAMPLE_BYTES = 64 << 10
_SPLIT = re.compile(r"train|training|val|valid|validation|test|dev|eval([-_].*)?", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|eval|test)(?![a-z])", re.IGNORECASE)
# How the Trainer renames what it logs, for TensorBoard.
_TRAINERS = {"train/": "", "eval/": "eval_", "test/": "test_"}
# TensorBoard keeps 32 bits of a value.
_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Log:
    folder: str
    series: dict[str, Points]


def find(store: Store, within_checkpoints: Collection[str]) -> list[str]:
    """The paths of the logs. A source that is one file is taken for a log, whatever its name."""

    def is_log(path: str) -> bool:
        name = posixpath.basename(path)
        if name.startswith("."):
            return False
        if is_events(path) or name == STATE or (name == path and path not in within_checkpoints):
            return True
        return bool(_TABLE.fullmatch(name) and (_LOG.search(name) or _has_loss(store, path)))

    return sorted(filter(is_log, store.files), key=names.natural)


def read(store: Store, paths: Sequence[str], report: ImportReport) -> list[Log]:
    """In the order in which they overwrite each other: those with exact values come last."""
    states = [path for path in paths if posixpath.basename(path) == STATE]
    tables = [path for path in paths if not is_events(path) and posixpath.basename(path) != STATE]
    trainers = list(_tables(store, _newest_states(store, states), report))
    events = _events(store, list(filter(is_events, paths)), report)
    known = merged(trainers)
    return [*(_as_trainers(log, known) for log in events), *_tables(store, tables, report), *trainers]


def merged(logs: Iterable[Log]) -> dict[str, Points]:
    parts = defaultdict(list)
    for log in logs:
        for name, points in log.series.items():
            parts[name].append(points)
    return {name: in_order(np.concatenate(each)) for name, each in parts.items()}


def history_of(logs: Sequence[Log], report: ImportReport) -> History:
    series = merged(logs)
    disputed = {
        name
        for log in logs
        for name, points in log.series.items()
        if not agree(points, series[name][np.searchsorted(series[name]["step"], points["step"])]).all()
    }
    if disputed := disputed - {"epoch"}:
        report.warn(
            f"the logs disagree on {len(disputed):,} metric(s), such as {min(disputed)}, as they do after a "
            "restart or if they are of separate runs. The later log counts"
        )
    history = History.of(series, [])
    for warning in history.warnings:
        report.warn(warning)
    return history


def metrics_of(checkpoint: Checkpoint, logs: Sequence[Log]) -> dict[str, float]:
    """What was logged at its step. Where logs disagree, the one that lies nearest to it counts."""
    found: dict[str, float] = {}
    if (step := checkpoint.step) is not None:
        # Lightning logs a batch under the count before it, and saves under the count after it.
        steps = [step, step - 1] if checkpoint.facts.is_lightnings else [step]
        path = checkpoint.group.path
        for log in sorted(logs, key=lambda log: len(posixpath.commonpath([path, log.folder]))):
            for name, points in log.series.items():
                for at in np.searchsorted(points["step"], steps):
                    if at < len(points) and points["step"][at] in steps:
                        found[name] = float(points["values"][at, 0])
    facts = checkpoint.facts
    return found | facts.metrics if facts.is_lightnings else facts.metrics | found


def agree(ours: Points, theirs: Points) -> np.ndarray:
    """For each row of two series with the same steps."""
    close = np.isclose(ours["values"], theirs["values"], rtol=_TOLERANCE, atol=0, equal_nan=True)
    return np.asarray(close.all(axis=1))


def _has_loss(store: Store, path: str) -> bool:
    """A table of another name may be a large data set, so only its first rows are read."""
    with contextlib.suppress(InvalidRequest, OSError), store.opened(path) as source:
        head = source.head(_SAMPLE_BYTES)
        series, _ = reading.read_metrics(head if len(head) == source.size else head.rpartition(b"\n")[0])
        return any("loss" in name.lower() for name in series)
    return False


def _newest_states(store: Store, paths: Sequence[str]) -> list[str]:
    """Each of the Trainer's states repeats the log of the one before, so most need not be read closely."""
    newest: list[str] = []
    last: list[object] = []
    for path in paths:
        try:
            rows = list(json.loads(store.read(path), parse_constant=str)["log_history"])
        except (LookupError, TypeError):
            continue  # it has no log
        except (ValueError, RecursionError, OSError):
            rows = [path]  # the close reading says what is wrong
        if newest and rows[: len(last)] == last:
            newest.pop()
        newest.append(path)
        last = rows
    return newest


def _tables(store: Store, paths: Iterable[str], report: ImportReport) -> Iterator[Log]:
    for path in paths:
        try:
            series, warnings = reading.read_metrics(store.read(path))
        except (InvalidRequest, OSError) as error:
            report.leave_out(path, error, is_lost=False)
            continue
        for warning in warnings:
            report.warn(f"{path}: {warning}")
        folder, name = posixpath.split(path)
        # The `loss` of `val_log.csv` is not the training loss.
        held_out = None if "train" in name.lower() else _HELD_OUT.search(name)
        split = held_out[0] if held_out else "" if name == STATE else _split(folder)
        yield Log(folder, {_within(split, name): points for name, points in series.items()})


def _events(store: Store, paths: Sequence[str], report: ImportReport) -> list[Log]:
    if not paths:
        return []
    require("tensorboard", "tensorboard", f"unless the history is left out (--no-history), {paths[0]}")
    from milepost._importing import events

    folders = defaultdict(list)
    # The name of an event file has the time at which it was begun.
    for path in sorted(
        paths, key=lambda path: names.natural(posixpath.basename(path).partition("tfevents")[2])
    ):
        folders[posixpath.dirname(path)].append(path)
    found = {folder: events.read(store, files, report) for folder, files in folders.items()}
    # Folders such as `version_1` or `Jan05_10-30-00_host` continue each other; `actor` and `critic` do not.
    labels = defaultdict(set)
    for folder, series in found.items():
        for tag in series:
            labels[tag].add(_label(folder))
    logs = []
    for folder, series in found.items():
        named = {}
        for tag, points in series.items():
            try:
                named[wire.parse(MetricName, _name(tag, folder, len(labels[tag] - {""}) > 1), "a tag")] = (
                    points
                )
            except InvalidRequest as error:
                report.warn(f"a metric in {folder} is left out: {error}")
        logs.append(Log(folder, named))
    return logs


def _name(tag: str, folder: str, is_shared: bool) -> str:
    # `add_scalars("Loss", {"train": ...})` writes the tag `Loss` into the folder `Loss_train`.
    own, stem = posixpath.basename(folder), tag.replace("/", "_") + "_"
    if "/" in folder and own.startswith(stem):
        return f"{tag}/{own.removeprefix(stem)}"
    return _within(_split(folder) or (_label(folder) if is_shared else ""), tag)


def _label(folder: str) -> str:
    name = posixpath.basename(folder)
    return "" if "/" not in folder or re.search(r"\d", name) else name


def _split(folder: str) -> str:
    """Keras, for one, logs the same tags into the folders `train` and `validation`."""
    return next(filter(_SPLIT.fullmatch, reversed(folder.split("/")[1:])), "")


def _within(split: str, name: str) -> str:
    return f"{split}/{name}" if split and not name.startswith(split) else name


def _as_trainers(events: Log, known: Mapping[str, Points]) -> Log:
    """Events that repeat the Trainer's state get the names that it has there, and that its callback logs."""
    renamed = {
        next(
            (new + tag.removeprefix(old) for old, new in _TRAINERS.items() if tag.startswith(old)), tag
        ): points
        for tag, points in events.series.items()
    }
    for name in (renamed.keys() & known.keys()) - events.series.keys():
        _, ours, theirs = np.intersect1d(renamed[name]["step"], known[name]["step"], return_indices=True)
        if not len(ours) or agree(renamed[name][ours], known[name][theirs]).any():
            return Log(events.folder, renamed)
    return events
