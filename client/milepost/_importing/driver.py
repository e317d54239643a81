"""An import from start to end: it plans all before it writes anything, so that a dry run is the same plan."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

from milepost._importing import checkpoints, layout, logs
from milepost._importing.checkpoints import Checkpoint
from milepost._importing.destination import Destination
from milepost._importing.exported import Export
from milepost._importing.report import Imported, ImportReport, Outcome
from milepost._importing.sources import Store
from milepost.errors import Conflict, NotFound
from milepost_core.protocol.catalog import Entry

# Checkpoints in the order of their import, each with the entry that an earlier import made of it.
_Found: TypeAlias = list[tuple[Checkpoint, Entry | None]]

_NAMED = 5


def bring_in(
    store: Store,
    run: Destination,
    report: ImportReport,
    history: bool,
    on_checkpoint: Callable[[Imported, int, int], object] | None,
) -> None:
    export = Export.find(store)
    if export:
        found_logs, report.logs = [], export.logs if history else []
        found = _listed_in(export, run, report)
        series, messages = (export.series(), export.messages()) if history else ({}, [])
    else:
        groups = layout.groups(store.files)
        found_logs = _logs(store, groups, report, history)
        found = _found_in(store, groups, run, report)
        whole = logs.history_of(found_logs, report)
        series, messages = {"": whole.steps, **whole.metrics}, []
    if not found and not report.logs:
        why = "; ".join(f"{each.path}: {each.reason}" for each in report.skipped[:_NAMED])
        raise NotFound(
            "the source has no checkpoint and no log that can be imported" + f" ({why})" * bool(why)
        )
    plan = [(checkpoint, _planned(store, checkpoint, entry, run)) for checkpoint, entry in found]
    report.checkpoints = [imported for _, imported in plan]
    news, disputed = run.news(series)
    if disputed:
        report.warn(f"{report.run} has other values for {', '.join(disputed[:_NAMED])}, and keeps its own")
    report.step_records = len(news.get("", ()))
    report.metrics = {name: len(points) for name, points in news.items() if name}
    _check_run(run, plan, report)

    if not report.dry_run:
        run.open(export.run if export else None)
        # The history goes first, since retention needs it to know the best and the last healthy checkpoint.
        run.log(news, messages)
    for number, (checkpoint, imported) in enumerate(plan, 1):
        if imported.outcome != "known" and not report.dry_run:
            entry = run.save(store, checkpoint, logs.metrics_of(checkpoint, found_logs))
            imported.outcome, imported.version = "superseded" if entry.superseded else "added", entry.version
        if on_checkpoint:
            on_checkpoint(imported, number, len(plan))
    if run.run:
        kept = run.versions()
        if gone := [each.path for each in report.checkpoints if each.version and each.version not in kept]:
            report.warn(
                f"{len(gone):,} imported checkpoint(s) have been deleted from {report.run}, by its retention "
                f"or by hand, and no import adds them again: {_listed(gone)}"
            )


def _logs(store: Store, groups: list[layout.Group], report: ImportReport, history: bool) -> list[logs.Log]:
    members = {path for group in groups for path in group.members.values()}
    paths = logs.find(store, members)
    for path in sorted(store.files.keys() - members - {*(paths if history else ())}):
        report.skip(path, "the history was not asked for" if path in paths else "not a checkpoint or a log")
    found = logs.read(store, paths if history else [], report)
    unread = {each.path for each in report.skipped}
    report.logs = [path for path in paths if history and path not in unread]
    return found


def _found_in(store: Store, groups: list[layout.Group], run: Destination, report: ImportReport) -> _Found:
    recalled = [(group, run.recall(group, checkpoints.stamp_of(store, group))) for group in groups]
    found: _Found = [known for _, known in recalled if known]
    unknown = checkpoints.examine(store, [group for group, known in recalled if not known], report)
    found += [(each, run.copy_of(store, each)) for each in unknown]
    found.sort(key=lambda pair: pair[0].order())
    if not all(entry for _, entry in found):
        checkpoints.warn_of_doubts([checkpoint for checkpoint, _ in found], report)
    return found


def _listed_in(export: Export, run: Destination, report: ImportReport) -> _Found:
    if run.run and run.run.id == export.run.id:
        raise Conflict(f"{export.root} was written from {report.run} itself; import it into a new run")
    found: _Found = []
    can_supersede, stale = run.can_supersede(), []
    for each in export.checkpoints(report):
        entry = run.made_of(each.stamp)
        if entry is None and run.is_behind(each) and not can_supersede:
            why = f"it must not become the latest, and {report.run} is in use; import into a new run"
            report.leave_out(each.group.path, why)
            continue
        if entry and each.exported and each.exported.superseded != entry.superseded:
            stale.append(each.group.path)
        found.append((each, entry))
    if stale:
        report.warn(
            f"{len(stale):,} checkpoint(s) are superseded in only one of the source and {report.run}, and "
            f"stay as they are. For an exact copy, import into a new run: {_listed(stale)}"
        )
    return found


def _planned(store: Store, checkpoint: Checkpoint, entry: Entry | None, run: Destination) -> Imported:
    outcome: Outcome = "known" if entry else "superseded" if run.is_behind(checkpoint) else "added"
    group, version = checkpoint.group, entry.version if entry else None
    size = store.size(group.members.values())
    return Imported(group.path, checkpoint.step, checkpoint.step_from, size, outcome, version)


def _check_run(
    destination: Destination, plan: list[tuple[Checkpoint, Imported]], report: ImportReport
) -> None:
    if (run := destination.run) is None:
        return
    outcomes = {each.outcome for each in report.checkpoints}
    if "added" in outcomes and run.state == "running":
        cause = f"a job is running in {report.run}, and would restart from an imported checkpoint"
        # A job may open its run and import into it, before it resumes.
        if destination.has_own_saves or run.attempt > 1:
            raise Conflict(f"{cause}. Import into another run, or once the job has ended")
        report.warn(cause)
    new = [each for each, done in plan if done.outcome == "superseded"]
    if behind := [each.group.path for each in new if not (each.exported and each.exported.superseded)]:
        report.warn(
            f"{report.run} has later state than {len(behind):,} new checkpoint(s). So that none of them "
            f"becomes its latest, they are stored as superseded, and load by version only: {_listed(behind)}"
        )
    if outcomes - {"known"} and not run.retention.keeps_everything():
        rules = ", ".join(
            f"{key}={value}"
            for key, value in dataclasses.asdict(run.retention).items()
            if value and key != "mode"
        )
        report.warn(
            f"the retention of {report.run} ({rules}) applies to imported checkpoints too, and deletes those "
            "that no rule keeps. To keep them all, import into a run without retention"
        )


def _listed(paths: list[str]) -> str:
    return ", ".join(paths[:_NAMED]) + f" and {len(paths) - _NAMED:,} more" * (len(paths) > _NAMED)
