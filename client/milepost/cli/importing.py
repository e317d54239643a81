"""`milepost import`."""

from typing import Annotated

import typer

from milepost._importing import Imported, ImportReport, import_run
from milepost._importing.report import legible
from milepost.cli.names import RunName
from milepost.cli.terminal import AsJson, note, print_json, print_table
from milepost.cli.units import size

_SKIPPED_SHOWN = 20


def import_(
    source: Annotated[str, typer.Argument(help="A folder, a file, or s3://bucket/prefix.")],
    run: RunName,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be added.")] = False,
    history: Annotated[bool, typer.Option(help="Read TensorBoard's events and other logs too.")] = True,
    as_json: AsJson = False,
) -> None:
    """Bring in old checkpoints, in order of step, and their history. A second run adds only what is new.

    Exits 1 if a checkpoint is left out, as one that is cut short is.
    """

    def show(done: Imported, number: int, total: int) -> None:
        if done.outcome != "known" and not dry_run:
            note(f"[{number}/{total}] {legible(done.path)} ({size(done.size)}) is {run}@{done.version}")

    report = import_run(source, run, dry_run=dry_run, history=history, on_checkpoint=show)
    if as_json:
        print_json(report)
    else:
        _print_report(report)
    if lost := [each.path for each in report.skipped if each.is_lost]:
        note(f"milepost: {len(lost):,} checkpoint(s), such as {lost[0]}, cannot be imported; keep the source")
        raise typer.Exit(1)


def _print_report(report: ImportReport) -> None:
    words = {
        "added": "would be added" if report.dry_run else "added",
        "superseded": "would be superseded" if report.dry_run else "superseded",
        "known": "imported before",
    }
    if report.checkpoints:
        print_table(
            ["CHECKPOINT", "STEP", "FROM", "SIZE", "VERSION", ""],
            [
                (c.path, c.step, c.step_from, size(c.size), c.version, words[c.outcome])
                for c in report.checkpoints
            ],
        )
    for each in report.skipped[:_SKIPPED_SHOWN]:
        print(f"skipped {each.path}: {each.reason}")
    if len(report.skipped) > _SKIPPED_SHOWN:
        print(f"... and {len(report.skipped) - _SKIPPED_SHOWN:,} more; --json lists them")
    known = sum(each.outcome == "known" for each in report.checkpoints)
    print(
        f"{'Would add' if report.dry_run else 'Added'} {len(report.checkpoints) - known:,} checkpoint(s), "
        f"{report.step_records:,} step record(s) and {sum(report.metrics.values()):,} value(s) of "
        f"{len(report.metrics):,} metric(s) to {report.run}"
    )
