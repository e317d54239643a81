"""Taking the parts of a joint save, and committing it when the last has arrived."""

import dataclasses
import logging

from milepost_core.engine.buffers import Scratch
from milepost_core.engine.writer import write_manifest
from milepost_core.format import summaries, tree
from milepost_core.format.manifest import Manifest, check_size
from milepost_core.format.root import Root
from milepost_core.format.views import JointView
from milepost_core.protocol.catalog import Entry
from milepost_core.protocol.errors import Conflict, InvalidRequest, RecorderError, ServiceUnavailable
from milepost_core.protocol.uploads import GIVEN_UP, PartCommit, Progress
from milepost_server.db.catalog import commits, joint_saves
from milepost_server.db.catalog.projects import ProjectKey
from milepost_server.db.chunks import uploads
from milepost_server.db.chunks.uploads import UploadKey
from milepost_server.service import Service
from milepost_server.usecases import ingest
from milepost_server.usecases.chunks import StoredChunks
from milepost_server.usecases.saving import OwnUpload

_log = logging.getLogger(__name__)


def add_part(service: Service, upload: UploadKey, number: int, wanted: PartCommit) -> Progress:
    """Each part is checked as it arrives, so that the last one has little more to do than the others."""
    if (entry := ingest.committed(service, upload)) is not None:
        return Progress(entry)
    part = ingest.uploaded_manifest(service, upload, wanted.manifest)
    if not isinstance(part, Manifest) or part.split is None:
        raise InvalidRequest("the manifest is not that of a part")
    digests = [wanted.manifest, *{chunk.digest for chunk in part.chunks}]
    joint_saves.add_part(service.database, upload, number, wanted, digests, summaries.summarize(part, number))
    seen = progress(service, upload)
    return seen if seen.entry or seen.missing else Progress(_finish(service, upload))


def progress(service: Service, upload: UploadKey) -> Progress:
    if seen := joint_saves.progress(service.database, upload):
        return dataclasses.replace(seen, lease_secs=service.settings.lease_secs)
    if (entry := ingest.committed(service, upload)) is None:
        raise Conflict(f"the service has no part of upload {upload.request_id}", GIVEN_UP)
    return Progress(entry)


def give_up(service: Service, upload: UploadKey, reason: str) -> None:
    if text := joint_saves.give_up(service.database, upload, reason, service.settings.gc_grace_secs):
        _log.warning("%s: %r", upload.run, text)


def settle_silent(service: Service, project: ProjectKey) -> None:
    """A save may also have all its parts, if the last one's request was cut off and never repeated."""
    for upload, seen, is_over in joint_saves.silent(
        service.database, project, service.settings.parts_wait_secs
    ):
        if not seen.missing:
            try:
                _finish(service, upload, inherited=True)
            except ServiceUnavailable:
                raise
            except RecorderError as error:
                give_up(service, upload, str(error))
        elif is_over:
            give_up(service, upload, f"{seen.describe_missing()} never arrived")


def _finish(service: Service, upload: UploadKey, inherited: bool = False) -> Entry:
    try:
        return _commit(service, upload, inherited)
    except Conflict:
        # Two parts that arrive together may both find that they were the last.
        if (entry := ingest.committed(service, upload)) is None:
            raise
        return entry


def _commit(service: Service, upload: UploadKey, inherited: bool) -> Entry:
    arrived = joint_saves.arrived(service.database, upload)
    root, totals = summaries.make_root(arrived.parts)
    contents = _contents(service, upload.run.project, root, totals)
    check_size(contents.full_bytes)
    digest = write_manifest(root, OwnUpload(service, upload), Scratch())
    uploads.check_complete(service.database, upload, [digest, *root.parts, *arrived.awaited])
    return ingest.publish(
        service,
        dataclasses.replace(upload, run=dataclasses.replace(upload.run, job=arrived.job)),
        arrived.upload_id,
        dataclasses.replace(arrived.commit, manifest=digest, inherited=inherited or arrived.commit.inherited),
        contents,
    )


def _contents(
    service: Service, project: ProjectKey, root: Root, totals: summaries.Totals
) -> commits.Contents:
    """A record counts as what a plain load gives, which takes only a few parts to tell."""
    if root.files is not None:
        return commits.Contents(
            "folder", totals.file_bytes, totals.file_tensors, totals.has_nan, len(root.parts)
        )
    outline = JointView(root, StoredChunks(service, project).manifests().parts).outline
    named = {node.detail["index"] for _, node in tree.stored_nodes(outline.tree)}
    full_bytes = sum(outline.tensors[index].nbytes for index in named)
    return commits.Contents(
        "record", full_bytes, len(outline.named_tensors()), totals.has_nan, len(root.parts)
    )
