"""Commands that look: `ls`, `show`, `diff` and `du`."""

import itertools
from typing import Annotated

import typer

from milepost._client import download
from milepost.cli.finding import Diverged, RunLabels, Settings, States, print_runs, run_filter
from milepost.cli.names import CheckpointName, Place
from milepost.cli.remote import connect, connect_to, connect_to_project, resolve
from milepost.cli.terminal import AsJson, print_fields, print_json, print_list, print_table
from milepost.cli.units import local_time, size
from milepost.entry import reference
from milepost.errors import InvalidRequest
from milepost.recorder import RemoteCheckpointRecorder
from milepost.run import ExperimentRun
from milepost_core.engine.tensors import detail_of
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Entry, Selector, Stats
from milepost_core.protocol.references import Address
from milepost_core.protocol.search import By, Order, RunFilter, RunOrder

_ROWS_SHOWN = 30
_All = Annotated[bool, typer.Option("--all", "-a", help="Do not shorten long lists.")]


def ls(
    place: Place = None,
    superseded: Annotated[bool, typer.Option("--superseded", help="Also what a resume left behind.")] = False,
    tag: Annotated[str | None, typer.Option(help="Only checkpoints with this tag.")] = None,
    as_json: AsJson = False,
    state: States = None,
    label: RunLabels = None,
    config: Settings = None,
    diverged: Diverged = None,
    sort: Annotated[str | None, typer.Option(help="A metric to sort runs by.")] = None,
    by: Annotated[By | None, typer.Option(help="Which of its values; by default the last.")] = None,
    order: Annotated[Order | None, typer.Option(help="By default desc for max, and else asc.")] = None,
    metric: Annotated[list[str] | None, typer.Option(help="A metric to show for each run.")] = None,
    setting: Annotated[list[str] | None, typer.Option(help="A setting to show for each run.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The most runs to list.")] = None,
) -> None:
    """List the projects, a project's runs, or a run's checkpoints."""
    place = (place or "").rstrip("/")
    wanted, ordered = run_filter(state, label, config, diverged), RunOrder(sort, by, order)
    is_about_runs = (wanted, ordered) != (RunFilter(), RunOrder()) or metric or setting or limit
    if is_about_runs and ("/" in place or not place):
        raise InvalidRequest("those options pick and sort runs, so they go with `ls PROJECT`")
    if tag and "/" not in place:
        raise InvalidRequest("--tag picks checkpoints, so it goes with `ls PROJECT/RUN`")
    if "/" in place:
        entries = list(connect_to(place).entries(superseded=superseded, tag=tag))
        headings = ("VERSION", "STEP", "NAME", "SAVED", "SIZE", "ADDED", "KIND", "TAGS", "METRICS")
        print_list(as_json, entries, headings, list(map(_row, entries)))
    elif place:
        runs = list(
            itertools.islice(connect_to_project(place).runs(wanted, ordered, metric or [], limit), limit)
        )
        if as_json:
            print_json(runs)
        else:
            print_runs(runs, ordered, metric or [], setting or [])
    else:
        projects = list(connect().projects())
        print_list(
            as_json, projects, ("PROJECT", "MADE"), [(p.name, local_time(p.created_at)) for p in projects]
        )


def show(checkpoint: CheckpointName, everything: _All = False, as_json: AsJson = False) -> None:
    """Show a checkpoint, with its files and tensors."""
    client, found = resolve(checkpoint)
    with download.opened(client, Selector(version=found.version)) as opened:
        entry, tensors = detail_of(opened.entry, opened.view.outline), opened.view.outline.named_tensors()
    if as_json:
        described = [{"name": name, "dtype": t.dtype, "shape": t.shape} for name, t in tensors.items()]
        print_json({**vars(entry), "tensors": described})
        return
    print_fields(
        {
            "checkpoint": reference(entry),
            "name": entry.name,
            "step": entry.step,
            "saved": f"{local_time(entry.timestamp_secs)}, in attempt {entry.attempt}",
            "by": entry.created_by,
            "kind": _kind(entry),
            "size": f"{size(entry.full_bytes)}; it added {size(entry.stored_bytes)} to the store",
            "tags": " ".join(entry.tags) or None,
            "metrics": _metrics(entry),
            "metadata": wire.dumps(entry.metadata).decode() if entry.metadata else None,
        }
    )
    files = [(f.name, size(f.size), f.format or "plain bytes", f.note) for f in entry.files or []]
    shapes = [(name, t.dtype, list(t.shape), size(t.nbytes)) for name, t in tensors.items()]
    limit = None if everything else _ROWS_SHOWN
    if files:
        print()
        print_table(("FILE", "SIZE", "FORMAT", "NOTE"), files, limit)
    if shapes:
        print()
        print_table(("TENSOR", "DTYPE", "SHAPE", "SIZE"), shapes, limit)


def diff(
    before: CheckpointName,
    after: CheckpointName,
    distances: Annotated[
        bool, typer.Option("--distances", help="Read them, to see how far each moved.")
    ] = False,
    everything: _All = False,
    as_json: AsJson = False,
) -> None:
    """Show what became of each tensor and plain value. The second may be just @REF, for the same run."""
    _, old = resolve(before)
    _, new = resolve(old.run + after if after.startswith("@") else after)
    with ExperimentRun(old.run, mode="read") as run:
        result = RemoteCheckpointRecorder(run).diff(old, new, distances=distances)
    if as_json:
        print_json(result)
        return
    fates = {fate: getattr(result, fate) for fate in ("added", "removed", "reshaped", "changed", "unchanged")}
    print(", ".join(f"{len(names)} {fate}" for fate, names in fates.items()))
    if result.files:
        print_fields({"files differ": ", ".join(result.files)})
    rows = []
    for fate, names in list(fates.items())[:-1]:
        for name in names:
            moved = result.distances.get(name)
            told = f"{fate}, {' to '.join(result.dtypes[name])}" if name in result.dtypes else fate
            rows.append((name, told, moved and f"{moved.l2:.4g}", moved and f"{moved.max_abs:.4g}"))
    limit = None if everything else _ROWS_SHOWN
    if rows:
        columns = 4 if distances else 2
        headings = ("TENSOR", "FATE", "L2", "LARGEST")[:columns]
        print_table(headings, [row[:columns] for row in rows], limit)
    if result.values:
        print()
        print_table(("VALUE", "BEFORE", "AFTER"), [(n, *pair) for n, pair in result.values.items()], limit)


def du(place: Place = None, as_json: AsJson = False) -> None:
    """Show the bytes that projects or runs hold. Runs share chunks, so theirs may add up to more."""
    service, place = connect(), (place or "").rstrip("/")
    usage: dict[str, Stats] = {}
    if "/" in place:
        names, projects = [place], []
    elif place:
        names, projects = [f"{place}/{run.name}" for run in connect_to_project(place).runs()], [place]
    else:
        names, projects = [], [project.name for project in service.projects()]
    usage |= {name: service.run(Address.parse(name)).stats() for name in names}
    usage |= {name: service.project_stats(name) for name in projects}
    if as_json:
        print_json([{"name": name, **vars(stats)} for name, stats in usage.items()])
        return
    rows = [
        (name, s.num_full, s.num_delta, size(s.logical_bytes), size(s.stored_bytes), _share(s))
        for name, s in usage.items()
    ]
    print_table(("NAME", "FULL", "DELTA", "LOGICAL", "STORED", "SHARE"), rows)


def _row(entry: Entry) -> tuple[object, ...]:
    saved, tags = local_time(entry.timestamp_secs), " ".join(entry.tags) or None
    sizes = size(entry.full_bytes), size(entry.stored_bytes)
    return entry.version, entry.step, entry.name, saved, *sizes, _kind(entry), tags, _metrics(entry)


def _kind(entry: Entry) -> str:
    marks = {"superseded": entry.superseded, "DAMAGED": entry.damaged, "has NaN": entry.has_nan}
    storage = f"delta of {entry.delta_from}" if entry.is_delta() else "full"
    return ", ".join([entry.kind, storage, *(mark for mark, applies in marks.items() if applies)])


def _metrics(entry: Entry) -> str | None:
    return " ".join(f"{name}={value:.5g}" for name, value in entry.metrics.items()) or None


def _share(stats: Stats) -> str | None:
    return f"{stats.stored_bytes / stats.logical_bytes:.0%}" if stats.logical_bytes else None
