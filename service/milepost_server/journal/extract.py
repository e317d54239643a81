"""Reading a checkpoint from the store alone: no database is opened, and nothing in the store is changed."""

import contextlib
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from milepost_core.engine import loader
from milepost_core.engine.buffers import DEFAULT_BUDGET_BYTES, Buffer, Scratch
from milepost_core.engine.codec import Codec
from milepost_core.engine.reader import ChunkCache, ChunkSource, ManifestReader
from milepost_core.engine.window import Attempt
from milepost_core.files import layout
from milepost_core.files.folder import StagedFolder, writing
from milepost_core.files.globs import FileFilter
from milepost_core.format.chunk import Bytes, Header
from milepost_core.format.journal import Subject
from milepost_core.protocol.catalog import Selector
from milepost_core.protocol.errors import CheckpointNotFound, IntegrityError, InvalidRequest, RunNotFound
from milepost_core.protocol.references import Address
from milepost_server.journal.survey import audit_events, survey
from milepost_server.storage.store import Store

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Journaled:
    """A checkpoint as the journal describes it. `ranking` is the metric and mode of its run's retention."""

    run: str
    version: int
    name: str | None
    step: int | None
    tags: list[str]
    metrics: dict[str, float]
    full_bytes: int
    superseded: bool
    ranking: tuple[str | None, str | None]
    project_uid: str
    manifest: str


def checkpoints(store: Store, address: Address | None) -> tuple[list[Journaled], list[str]]:
    """Those of a run, or of all, that have not been deleted; and the keys of damaged journal entries."""
    accounts, found = survey(store, address.run if address else None), []

    def fields_of(subject: Subject) -> dict[str, Any]:
        return (accounts[subject].fields if subject in accounts else None) or {}

    for subject, account in accounts.items():
        if not (subject.run and subject.version and (entry := account.fields)):
            continue
        run = fields_of(subject._replace(version=0))
        # These are the names that recovery gives to what has lost its own journal entry.
        project_name = fields_of(Subject(subject.project)).get("name", f"recovered-{subject.project}")
        run_name = run.get("name", f"recovered-{subject.run}")
        ends = {each["number"]: each["last_version"] for each in run.get("attempts", [])}
        retention, metrics = run.get("retention", {}), entry.get("logged_metrics", {}) | entry["metrics"]
        found.append(
            Journaled(
                **{
                    name: entry[name]
                    for name in ("version", "name", "step", "tags", "full_bytes", "manifest")
                },
                run=f"{project_name}/{run_name}",
                metrics={name: float(value) for name, value in metrics.items()},
                superseded=entry["overtaken"] or subject.version > ends.get(entry["attempt"], math.inf),
                ranking=(retention.get("metric"), retention.get("mode")),
                project_uid=subject.project,
            )
        )
    damaged = [account.revisions[0][1] for account in accounts.values() if account.damaged]
    own = (each for each in found if address is None or each.run == str(address))
    return sorted(own, key=lambda each: (each.run, each.version)), damaged


def alias_target(store: Store, project: str, alias: str) -> str:
    """The checkpoint that the alias names after the last of its moves in the audit log."""
    accounts, target = survey(store, run=""), None
    for subject, account in accounts.items():
        if subject == Subject(subject.project) and (account.fields or {}).get("name") == project:
            for event in audit_events(accounts, subject.project):
                if event["action"].startswith("alias.") and event["subject"] == alias:
                    target = event["details"]["checkpoint"]
    if target is None:
        raise CheckpointNotFound(f"the store has no alias {project}@{alias}")
    return str(target)


def pick(own: list[Journaled], address: Address, selector: Selector) -> Journaled:
    """By the service's rules, except that a score which was only logged may not be in the journal."""
    if not own:
        raise RunNotFound(
            f"the store has no checkpoint of {address}; `milepost admin extract` lists those it has"
        )
    found = [
        each
        for each in own
        if selector.version in (None, each.version)
        and (selector.tag is None or selector.tag in each.tags)
        and (selector.version or selector.tag or not each.superseded)
    ]
    if selector.best:
        kept_by, kept_mode = own[0].ranking
        metric = selector.metric or kept_by
        if not metric or not (mode := selector.mode or (kept_mode if metric == kept_by else None)):
            raise InvalidRequest("say which is best, as in @best:METRIC:min or @best:METRIC:max")
        if unscored := [each.version for each in found if metric not in each.metrics]:
            raise InvalidRequest(
                f"the journal has no {metric} for {address}@{unscored[0]}, so it cannot tell which is best; "
                "name a version"
            )
        found = [each for each in found if not math.isnan(each.metrics[metric])]
        found.sort(key=lambda each: each.metrics[metric], reverse=mode == "min")
    if not found:
        raise CheckpointNotFound(f"the store has no such checkpoint of {address}")
    return sorted(found, key=lambda each: not each.superseded)[-1]


def write(store: Store, checkpoint: Journaled, folder: Path, only: FileFilter, overwrite: bool) -> None:
    source = _ListedChunks(store, checkpoint.project_uid)
    stem = layout.stem_of(checkpoint.run, checkpoint.version)
    view = ManifestReader(source).view(checkpoint.manifest)
    manifest = view.locate()
    only.check(view.file_names or [f"{stem}.safetensors"])
    layouts = layout.files_of(manifest, stem, only=only)
    if clashing := [each.name for each in layouts if each.name in view.clashing]:
        _log.warning(
            "ranks saved different files as %s; these are the lowest rank's", ", ".join(clashing[:5])
        )
    with (
        writing(folder),
        contextlib.closing(StagedFolder(folder, [each.name for each in layouts], overwrite)) as staged,
    ):
        loader.read(manifest, staged.targets(layouts), source, ChunkCache(), Scratch(DEFAULT_BUDGET_BYTES))
        staged.publish()


class _ListedChunks(ChunkSource):
    """A digest may have several objects: the losers of a race, or a damaged one and its replacement."""

    def __init__(self, store: Store, project_uid: str) -> None:
        self._store, self._project_uid = store, project_uid

    def fetch(self, digest: str, buffer: Buffer, attempt: Attempt) -> Bytes:
        if len(found := self._objects(digest)) > 1:
            found = [data for data, _ in self._sound(found, may_be_difference=True)] or found
        if not found:
            raise IntegrityError("the store does not have it")
        return found[0]

    def _objects(self, digest: str) -> list[Bytes]:
        keys = [key for key, _ in self._store.listing(f"{self._project_uid}/{digest}/")]
        return [np.frombuffer(data, np.uint8) for data in map(self._store.get, keys) if data]

    def _sound(self, objects: list[Bytes], may_be_difference: bool) -> Iterator[tuple[Bytes, Bytes]]:
        """Those that decode, with their raw bytes. One stored alone comes first: only that can be a base."""
        for is_difference in (False, True) if may_be_difference else (False,):
            for data in objects:
                with contextlib.suppress(IntegrityError):
                    if bool((header := Header.parse(data)).base) == is_difference:
                        bases = self._sound(self._objects(header.base), False) if header.base else iter(())
                        base = next((raw for _, raw in bases), None)
                        yield data, Codec().decode(data, Buffer(0).take(header.size), base)
