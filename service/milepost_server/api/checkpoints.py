"""Routes for a run's entries and their tags."""

import dataclasses
from typing import Annotated, Literal

import orjson
from fastapi import Depends, Path, Request, Response

from milepost_core.engine.tensors import detail_of
from milepost_core.protocol import wire
from milepost_core.protocol.catalog import Entry, EntryDetail, Mode, Page, Selector
from milepost_core.protocol.fields import Count, Label, MetricName, Name, Version
from milepost_core.protocol.following import EntryChange
from milepost_core.protocol.guards import Guards
from milepost_core.protocol.references import narrowed_by, parse_ref
from milepost_server.api import routing
from milepost_server.api.access import Caller
from milepost_server.api.routing import RUN, Cursor, Limit, answer, done
from milepost_server.db.catalog import entries, retention
from milepost_server.usecases.chunks import StoredChunks

router = routing.router("checkpoints")


_QUERY = {
    *("name", "tag", "step", "healthy", "superseded", "metric", "mode"),
    *("order", "around", "cursor", "limit", "tensor_names", "force"),
    *("keys", "file", "files", "exclude", "strip_prefix"),
}


async def _filters(
    request: Request,
    name: Label | None = None,
    tag: Name | None = None,
    step: Count | None = None,
    healthy: bool = False,
    superseded: bool = False,
) -> Selector:
    routing.refuse_other_parameters(request, _QUERY)
    return Selector(name=name, tag=tag, step=step, healthy=healthy, superseded=superseded)


Filters = Annotated[Selector, Depends(_filters)]


async def _selector(
    ref: Annotated[
        str,
        Path(description="A version, `latest`, `tag:NAME`, `best` or `best:METRIC:max`. Filters narrow it."),
    ],
    filters: Filters,
    metric: MetricName | None = None,
    mode: Mode | None = None,
) -> Selector:
    return narrowed_by(parse_ref(ref), dataclasses.replace(filters, metric=metric, mode=mode))


Ref = Annotated[Selector, Depends(_selector)]


@router.get(RUN + "/checkpoints", response_model=Page[Entry])
def list_checkpoints(
    caller: Caller,
    project: Name,
    run: Name,
    filters: Filters,
    order: Literal["oldest", "newest"] = "oldest",
    cursor: Cursor = None,
    limit: Limit = 100,
    around: Label | None = None,
) -> Response:
    """The entries that match. With `superseded`, also those that a resume or a rewind has left behind.

    With `around`, such as `a/b`, only those named `a`, `a/b`, or `a/b/` and more.
    """
    key = caller.run(project, run, "read")
    page = entries.listing(caller.database, key, filters, cursor, limit, order == "newest", around)
    # `answer` would walk every value, though only a metric can be one that JSON lacks.
    items = [vars(entry) | {"metrics": wire.plain(entry.metrics)} for entry in page.items]
    return Response(orjson.dumps({"items": items, "next": page.next}), media_type="application/json")


@router.get(RUN + "/checkpoints/{ref}", response_model=EntryDetail)
def get_checkpoint(
    caller: Caller, project: Name, run: Name, selector: Ref, tensor_names: bool = True
) -> Response:
    """One entry. `best` goes by the run's retention metric, or by `metric` and `mode`."""
    key = caller.run(project, run, "read")
    entry, manifest = entries.get(caller.database, key, selector)
    if not tensor_names:
        return answer(EntryDetail(**vars(entry)))
    return answer(
        detail_of(entry, StoredChunks(caller.service, key.project).manifests().view(manifest).outline)
    )


@router.patch(RUN + "/checkpoints/{ref}", response_model=Entry)
def update_checkpoint(caller: Caller, project: Name, run: Name, selector: Ref, body: EntryChange) -> Response:
    """Merge metrics and metadata into an entry. `best` and retention go by the new values at once."""
    with caller.changing(project, run) as key:
        entry, is_due = entries.update(caller.database, key, selector, body)
        if is_due:
            retention.catch_up(caller.database, key)
    return answer(entry)


@router.get(RUN + "/checkpoints/{ref}/guards", response_model=Guards)
def get_guards(caller: Caller, project: Name, run: Name, selector: Ref) -> Response:
    """All that `force` would override in deleting this entry."""
    return answer(entries.guards(caller.database, caller.run(project, run, "read"), selector))


@router.delete(RUN + "/checkpoints/{ref}", status_code=204)
def delete_checkpoint(
    caller: Caller, project: Name, run: Name, selector: Ref, force: bool = False
) -> Response:
    """Delete an entry. One that is tagged, or that a fork needs, takes `force`."""
    with caller.changing(project, run) as key:
        entries.delete(caller.database, key, selector, force)
    return done()


@router.put(RUN + "/checkpoints/{version}/tags/{tag}", response_model=Entry)
def add_tag(
    caller: Caller, project: Name, run: Name, version: Version, tag: Name, move: bool = False
) -> Response:
    """Tag an entry, which keeps it from retention. `move` takes the tag off the run's other entries."""
    with caller.changing(project, run) as key:
        return answer(entries.tag(caller.database, key, version, tag, move))


@router.delete(RUN + "/checkpoints/{version}/tags/{tag}", response_model=Entry)
def remove_tag(caller: Caller, project: Name, run: Name, version: Version, tag: Name) -> Response:
    """Take a tag off an entry, if it has it."""
    with caller.changing(project, run) as key:
        return answer(entries.untag(caller.database, key, version, tag))
