"""An import from start to end: it plans all before it writes anything, so that a dry run is the same plan."""

import dataclasses
from collections.abc import Callable

from milepost._importing import checkpoints, layout, logs
from milepost._importing.checkpoints import Checkpoint
from milepost._importing.destination import Destination
from milepost._importing.report import Imported, ImportReport, Outcome
from milepost._importing.sources import Store
from milepost.errors import Conflict, NotFound
from milepost_core.protocol.catalog import Entry

_NAMED = 5


def bring_in(
    store: Store,
    run: Destination,
    report: ImportReport,
    history: bool,
    on_checkpoint: Callable[[Imported, int, int], object],
) -> None:
    groups = layout.groups(store.files)
    members = {path for group in groups for path in group.members.values()}
    log_paths = logs.find(store, members)
    for path in sorted(store.files.keys() - members - {*(log_paths if history else ())}):
        report.skip(
            path, "the history was not asked for" if path in log_paths else "not a checkpoint or a log"
        )
    found_logs = logs.read(store, log_paths if history else [], report)
    unread = {each.path for each in report.skipped}
    report.logs = [path for path in log_paths if history and path not in unread]

    plan = _plan(store, groups, run, report)
    if not plan and not report.logs:
        why = "; ".join(f"{each.path}: {each.reason}" for each in report.skipped[:_NAMED])
        raise NotFound(
            "the source has no checkpoint and no log that can be imported" + f" ({why})" * bool(why)
        )
    whole = logs.history_of(found_logs, report)
    news, disputed = run.news({"": whole.steps, **whole.metrics})
    if disputed:
        report.warn(f"{report.run} has other values for {', '.join(disputed[:_NAMED])}, and keeps its own")
    report.step_records = len(news.get("", ()))
    report.metrics = {name: len(points) for name, points in news.items() if name}
    _check_run(run, report)

    if not report.dry_run:
        run.open()
        # The history goes first, since retention needs it to know the best and the last healthy checkpoint.
        run.log(news)
    for number, (checkpoint, imported) in enumerate(plan, 1):
        if imported.outcome != "known" and not report.dry_run:
            entry = run.save(store, checkpoint, logs.metrics_of(checkpoint, found_logs))
            imported.outcome, imported.version = "superseded" if entry.superseded else "added", entry.version
        on_checkpoint(imported, number, len(plan))
    if run.run:
        kept = run.versions()
        if gone := [each.path for each in report.checkpoints if each.version and each.version not in kept]:
            report.warn(
                f"{len(gone):,} imported checkpoint(s) have been deleted from {report.run}, by its retention "
                f"or by hand, and no import adds them again: {_listed(gone)}"
            )


def _plan(
    store: Store, groups: list[layout.Group], run: Destination, report: ImportReport
) -> list[tuple[Checkpoint, Imported]]:
    recalled = [(group, run.recall(group, checkpoints.stamp_of(store, group))) for group in groups]
    found: list[tuple[Checkpoint, Entry | None]] = [known for _, known in recalled if known]
    unknown = checkpoints.examine(store, [group for group, known in recalled if not known], report)
    found += [(each, run.copy_of(store, each)) for each in unknown]
    found.sort(key=lambda pair: pair[0].order())
    if not all(entry for _, entry in found):
        checkpoints.warn_of_doubts([checkpoint for checkpoint, _ in found], report)
    for each, entry in found:
        outcome: Outcome = "known" if entry else "superseded" if run.is_behind(each) else "added"
        size = store.size(each.group.members.values())
        version = entry.version if entry else None
        report.checkpoints.append(
            Imported(each.group.path, each.step, each.step_from, size, outcome, version)
        )
    return list(zip((each for each, _ in found), report.checkpoints, strict=True))


def _check_run(destination: Destination, report: ImportReport) -> None:
    if (run := destination.run) is None:
        return
    outcomes = {each.outcome for each in report.checkpoints}
    if "added" in outcomes and run.state == "running":
        cause = f"a job is running in {report.run}, and would restart from an imported checkpoint"
        # A job may open its run and import into it, before it resumes.
        if destination.has_own_saves or run.attempt > 1:
            raise Conflict(f"{cause}. Import into another run, or once the job has ended")
        report.warn(cause)
    if behind := [each.path for each in report.checkpoints if each.outcome == "superseded"]:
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
