"""Commands that change the catalog: `tag`, `rm`, `prune` and `rewind`."""

import dataclasses
import functools
import sys
from typing import Annotated

import typer

from milepost._client.job import new_id
from milepost.cli.names import CheckpointName, RunName, complete, spell
from milepost.cli.remote import connect, connect_to, connect_to_project, resolve
from milepost.cli.terminal import AsJson, Yes, confirm, note, print_json, print_table, report
from milepost.cli.units import seconds
from milepost.entry import reference
from milepost.errors import InvalidRequest, NotFound
from milepost_core.protocol.catalog import (
    Mode,
    NewAttempt,
    Prune,
    Retention,
)


def tag(
    checkpoint: CheckpointName,
    name: Annotated[str, typer.Argument(metavar="TAG")],
    move: Annotated[bool, typer.Option("--move", help="Take it off the run's other checkpoints.")] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Take it off this one.")] = False,
    as_json: AsJson = False,
) -> None:
    """Tag a checkpoint, which keeps it from retention."""
    if move and remove:
        raise InvalidRequest("pass --move or --remove, not both")
    client, found = resolve(checkpoint)
    if remove and name not in found.tags:
        raise NotFound(f"{spell(found)} has no tag {name}")
    entry = client.untag(found.version, name) if remove else client.tag(found.version, name, move)
    report(as_json, entry, f"{spell(entry)} has the tags: {' '.join(entry.tags) or '(none)'}")


def rm(
    target: Annotated[
        str,
        typer.Argument(
            help="project/run@REF for a checkpoint; project/run for a whole run.", autocompletion=complete
        ),
    ],
    force: Annotated[bool, typer.Option("--force", help="Even if it is tagged, or a fork needs it.")] = False,
    yes: Yes = False,
    as_json: AsJson = False,
    is_project: Annotated[bool, typer.Option("--project", help="The target is a whole project.")] = False,
) -> None:
    """Delete a checkpoint, or a run or a project with all that it holds."""
    if is_project:
        name = (project := connect_to_project(target)).name
        what = f"the project {name}, with its {project.project_stats(name).num_checkpoints} checkpoint(s)"
        delete = functools.partial(project.delete)
    elif "@" in target:
        client, entry = resolve(target)
        name, what = reference(entry), spell(entry)
        delete = functools.partial(client.delete_entry, entry.version)
        client.guards(entry.version).check(what, force)  # a refusal comes before the question
    else:
        client, name = connect_to(target), target
        what = f"the run {name}, with its {client.stats().num_checkpoints} checkpoint(s)"
        delete = functools.partial(client.delete)
    confirm(f"Delete {what} for good?", yes)
    delete(force)
    report(as_json, {"deleted": name}, f"Deleted {what}.")


def prune(
    run: RunName,
    keep_last: int | None = None,
    keep_best: int | None = None,
    metric: Annotated[str | None, typer.Option(help="For --keep-best; by default the run's own.")] = None,
    mode: Annotated[Mode | None, typer.Option(help="Which end of the metric is best.")] = None,
    keep_every_steps: int | None = None,
    keep_within: Annotated[str | None, typer.Option(help="A time, such as 12h or 7d.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would happen.")] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Delete the checkpoints that no rule keeps: the rules given here, or else the run's own."""
    if keep_best is None and (metric or mode):
        raise InvalidRequest("--metric and --mode go with --keep-best")
    client = connect_to(run)
    if keep_best is not None:
        own = client.info().retention
        metric = metric or own.metric
        if (mode := mode or (own.mode if metric == own.metric else None)) is None:
            raise InvalidRequest(f"say whether the best {metric} is --mode min or --mode max")
    within = seconds(keep_within, "--keep-within")
    given = Retention(keep_last, keep_best, metric, mode or "min", keep_every_steps, within)
    rules = None if given.keeps_everything() else given
    verdicts = client.prune(Prune(rules, dry_run=True))
    doomed = [verdict.version for verdict in verdicts if not verdict.keep]
    if not as_json:
        rows = [(v.version, v.step, "keep" if v.keep else "delete", "; ".join(v.reasons)) for v in verdicts]
        print_table(("VERSION", "STEP", "VERDICT", "WHY"), rows)
    if doomed and not dry_run:
        confirm(f"Delete {len(doomed)} checkpoint(s) of {run} for good?", yes)
        verdicts = client.prune(Prune(rules, only=doomed))
        note(f"Deleted {sum(not verdict.keep for verdict in verdicts)} checkpoint(s).")
    if as_json:
        print_json(verdicts)


def rewind(
    checkpoint: CheckpointName,
    healthy: Annotated[
        bool, typer.Option("--healthy", help="Go to the run's last healthy checkpoint.")
    ] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Make a checkpoint the latest. What came after it is superseded, not deleted."""
    if not healthy and "@" not in checkpoint:
        raise InvalidRequest(f"say where to: {checkpoint}@VERSION, or --healthy")
    found, selector = connect().checkpoint(checkpoint)
    client = found.as_visitor()
    entry = client.find(dataclasses.replace(selector, healthy=healthy))
    # It destroys nothing, so a script need not answer.
    confirm(f"Rewind to {spell(entry)}?", yes or not sys.stdin.isatty())
    attempt = client.start_attempt(NewAttempt(entry.version, id=new_id()))
    if as_json:
        print_json(attempt)
    else:
        print(f"Rewound to {spell(entry)}. The next resume starts there; a running job is told to stop.")
