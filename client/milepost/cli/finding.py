"""What `ls PROJECT` and `best` share, and commands on a run as a whole: `info` and `annotate`."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

import typer

from milepost.cli.names import RunName, spell
from milepost.cli.remote import connect_to, connect_to_project
from milepost.cli.terminal import AsJson, print_fields, print_json, print_table, report
from milepost.cli.units import local_time
from milepost.errors import InvalidRequest
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Mode, Provenance, Run, RunChange
from milepost_core.protocol.search import RunFilter, RunOrder, leaves, readings

States: TypeAlias = Annotated[list[str] | None, typer.Option("--state", help="Only runs in this state.")]
RunLabels: TypeAlias = Annotated[list[str] | None, typer.Option("--label", help="Only runs with this label.")]
Settings: TypeAlias = Annotated[
    list[str] | None, typer.Option("--config", help="KEY=VALUE: only runs with this setting.")
]
Diverged: TypeAlias = Annotated[
    bool | None, typer.Option("--diverged/--not-diverged", help="Only runs that have, or have not, diverged.")
]


def run_filter(states: States, labels: RunLabels, settings: Settings, diverged: Diverged) -> RunFilter:
    config: dict[str, list[Any]] = defaultdict(list)
    for pair in settings or []:
        key, equals, typed = pair.partition("=")
        config[key.strip()] += readings(key.strip(), typed.strip())
        if not (key and equals):
            raise InvalidRequest(f"a setting is given as KEY=VALUE, not {pair!r}")
    given = {"states": states or [], "labels": labels or [], "config": config, "diverged": diverged}
    return wire.parse(RunFilter, given)


def print_runs(runs: Sequence[Run], order: RunOrder, metrics: Sequence[str], settings: Sequence[str]) -> None:
    """A metric's column has its last value, and that of the sort the value that was sorted by."""
    columns = [(order.sort, order.by or "last")] if order.sort else []
    columns = list(dict.fromkeys([*columns, *((metric, "last") for metric in metrics)]))
    rows = []
    for run in runs:
        config = dict(leaves(run.config))
        state = run.state + f", diverged at {run.diverged_step}" * (run.diverged_step is not None)
        values = [
            f"{getattr(run.metrics[name], by):.6g}" if name in run.metrics else None for name, by in columns
        ]
        shown = [_setting(config[key]) if key in config else None for key in settings]
        about = (f"{run.project}/{run.name}", state, run.attempt, local_time(run.heartbeat_at))
        rows.append((*about, *values, *shown, ", ".join(run.labels) or None, run.reason))
    named = [name if by == "last" else f"{by} {name}" for name, by in columns]
    print_table(("RUN", "STATE", "ATTEMPT", "SEEN", *named, *settings, "LABELS", "REASON"), rows)


def best(
    project: str,
    metric: Annotated[str, typer.Option(help="What to rank checkpoints by.")],
    mode: Annotated[Mode, typer.Option(help="Which end of the metric is best.")],
    state: States = None,
    label: RunLabels = None,
    config: Settings = None,
    diverged: Diverged = None,
    as_json: AsJson = False,
) -> None:
    """Name the best checkpoint of a project, or of the runs that match."""
    entry = connect_to_project(project).best(run_filter(state, label, config, diverged), metric, mode)
    report(as_json, entry, f"{spell(entry)}: {entry.metrics[metric]}")


def info(run: RunName, as_json: AsJson = False) -> None:
    """Show a run: its state, labels and notes, where it came from, and its forks."""
    client = connect_to(run)
    found, forks = client.info(), [f"{fork.project}/{fork.name}" for fork in client.forks()]
    if as_json:
        print_json({**vars(found), "forks": forks, "attempts": list(client.attempts())})
        return
    origin = found.provenance or Provenance()
    commit = origin.git_commit and origin.git_commit + f" on {origin.git_branch}" * bool(origin.git_branch)
    print_fields(
        {
            "run": run,
            "state": found.state + f": {found.reason}" * bool(found.reason),
            "diverged at": found.diverged_step,
            "made": str(local_time(found.created_at)) + f", by {found.created_by}" * bool(found.created_by),
            "labels": ", ".join(found.labels) or None,
            "notes": found.notes or None,
            "config": wire.dumps(found.config).decode() if found.config else None,
            "fork of": found.parent,
            "forks": " ".join(forks) or None,
            "command": shlex.join(origin.command) or None,
            "git commit": commit and commit + ", with uncommitted changes" * bool(origin.git_dirty),
            "versions": ", ".join(f"{name} {version}" for name, version in origin.versions.items()) or None,
        }
    )


def annotate(
    run: RunName,
    notes: Annotated[str | None, typer.Option(help="Text that replaces the run's notes.")] = None,
    label: Annotated[list[str] | None, typer.Option(help="A label to add.")] = None,
    unlabel: Annotated[list[str] | None, typer.Option(help="A label to take off.")] = None,
    as_json: AsJson = False,
) -> None:
    """Change a run's notes or labels."""
    wanted = wire.parse(RunChange, {"notes": notes, "add_labels": label, "remove_labels": unlabel})
    if wanted == RunChange():
        raise InvalidRequest("say what to change: --notes TEXT, --label LABEL or --unlabel LABEL")
    (client := connect_to(run).as_visitor()).change(wanted)
    report(as_json, client.info(), f"Changed {run}.")


def _setting(value: object) -> str:
    return value if isinstance(value, str) else wire.dumps(value).decode()
