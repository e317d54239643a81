"""Picking an offline run's entries, and judging them for retention, as the service does its own."""

import dataclasses
import math

import numpy as np

from milepost._session.offline.history import STEPS, History
from milepost._session.offline.ledger import Ledger, Save
from milepost.errors import CheckpointNotFound, InvalidRequest
from milepost_core.analysis import divergence, losses
from milepost_core.protocol.catalog import Cut, Entry, Retention, Selector, Verdict
from milepost_core.protocol.retention import Candidate, judge


def matching(ledger: Ledger, history: History, selector: Selector) -> list[Entry]:
    """Oldest first, superseded or not."""
    found = _healthy(ledger, history, suspected=False) if selector.healthy else ledger.entries()
    return [
        entry
        for entry in found
        if all(getattr(selector, key) in (None, getattr(entry, key)) for key in ("version", "name", "step"))
        and selector.tag in (None, *entry.tags)
    ]


def find(ledger: Ledger, history: History, selector: Selector) -> Entry:
    run, rules, found = ledger.header.address, ledger.retention, matching(ledger, history, selector)
    if selector.best:
        if (metric := selector.metric or rules.metric) is None:
            raise InvalidRequest(
                f"{run} has no retention metric, so say which is best: a metric, and min or max"
            )
        if (mode := selector.mode or (rules.mode if metric == rules.metric else None)) is None:
            raise InvalidRequest(f"say whether the best {metric} is the min or the max")
        scores = _scores(found, history, metric)
        found = [
            dataclasses.replace(entry, metrics=entry.metrics | {metric: scores[entry.version]})
            for entry in found
            if entry.version in scores
        ]
        found.sort(key=lambda entry: scores[entry.version], reverse=mode == "min")
    current = [entry for entry in found if selector.superseded or selector.version or not entry.superseded]
    if picked := current or (selector.tag and found):
        return picked[-1]
    if all(entry.superseded for entry in ledger.entries()):
        raise CheckpointNotFound(f"{run} has no checkpoint yet", "no_checkpoint_yet")
    sought = ", ".join(
        f"{key}={value!r}" for key, value in vars(selector).items() if value not in (None, False)
    )
    raise CheckpointNotFound(f"the spool of {run} has no checkpoint with {sought or 'step=0'}")


def cut_at(ledger: Ledger, save: Save) -> Cut:
    """Entries saved next, at the same step under other names, are parts of the same state, and stay."""
    last, names = save.entry, {save.entry.name}
    for entry in ledger.entries():
        if entry.version > last.version and entry.attempt == last.attempt:
            if last.step is None or entry.step != last.step or entry.name in names:
                break
            last = entry
            names.add(entry.name)
    return Cut(last.attempt, last.version, save.position)


def verdicts(ledger: Ledger, history: History, rules: Retention) -> list[Verdict]:
    """Only the service's clock may decide, so what the rules keep for a time is kept here for good."""
    entries, metric = ledger.entries(), rules.metric if rules.keep_best else None
    scores = _scores(entries, history, metric) if metric else {}
    awaiting = _awaiting(ledger, history, metric, scores) if metric else set()
    candidates = [
        Candidate(
            *(entry.version, entry.attempt, entry.step),
            created_at=math.inf,
            superseded_at=math.inf if entry.superseded else None,
            tagged=bool(entry.tags),
            damaged=False,
            score=scores.get(entry.version),
            name=entry.name,
            awaits_score=entry.version in awaiting,
        )
        for entry in entries
    ]
    healthy = [] if rules.keeps_everything() else _healthy(ledger, history, suspected=True)
    last_healthy = max((entry.version for entry in healthy if not entry.superseded), default=None)
    return judge(candidates, rules, last_healthy, now=0)[0]


def _awaiting(ledger: Ledger, history: History, metric: str, scores: dict[int, float]) -> set[int]:
    """The versions that may yet get a value: by an update, in any order, or by the log, in order of step."""
    unscored = [
        entry for entry in ledger.entries() if not (entry.version in scores or metric in entry.metrics)
    ]
    if any(edit.change and metric in edit.change.metrics for event in ledger.events for edit in event.edits):
        return {entry.version for entry in unscored}
    logged_to = history.series(metric)["step"][-1:].tolist()
    return {entry.version for entry in unscored if logged_to and (entry.step or 0) > logged_to[0]}


def _scores(entries: list[Entry], history: History, metric: str) -> dict[int, float]:
    """By version: the value saved with the entry, or else the one logged at its step. NaN is left out."""
    logged, found = history.series(metric), {}
    for entry in entries:
        at = int(np.searchsorted(logged["step"], entry.step or 0))
        if metric in entry.metrics:
            found[entry.version] = entry.metrics[metric]
        elif not entry.superseded and at < len(logged) and logged["step"][at] == entry.step:
            found[entry.version] = float(logged["values"][at, 0])
    return {version: value for version, value in found.items() if not math.isnan(value)}


def _healthy(ledger: Ledger, history: History, suspected: bool) -> list[Entry]:
    if not len(records := history.series(STEPS)):
        logged = {name: history.series(name) for name in history.names() if losses.is_training_loss(name)}
        if name := losses.pick({name: len(each) for name, each in logged.items()}):
            records = losses.as_records(logged[name])
    diverged = divergence.find(records, suspected=suspected)
    return [
        entry
        for entry in ledger.entries()
        if not entry.has_nan
        and not (diverged and (ledger.kept[entry.version].position or -1) >= diverged.step)
    ]
