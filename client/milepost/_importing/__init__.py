"""Bringing in the checkpoints and logs that were written without Milepost."""

import contextlib
import os
from collections.abc import Callable

from milepost._client.routes import ServiceClient
from milepost._client.settings import endpoint
from milepost._importing.report import Imported, ImportReport
from milepost.errors import InvalidRequest
from milepost_core.protocol.references import Address

__all__ = ["ImportReport", "Imported", "import_run"]


def import_run(
    source: str | os.PathLike[str],
    run: str,
    *,
    url: str | None = None,
    token: str | None = None,
    dry_run: bool = False,
    history: bool = True,
    on_checkpoint: Callable[[Imported, int, int], object] | None = None,
) -> ImportReport:
    """Store the checkpoints of a folder or an S3 prefix in order of step, with the history in their logs.

        report = milepost.import_run("outputs/bert", "nlp/bert")

    It adds only what the run does not have yet, so after an interruption, call it again.

    Args:
        source: A folder, a file, or `s3://bucket/prefix`. It is only read.
        run: `project/run`, which is created if need be.
        url, token: As for `ExperimentRun`.
        dry_run: Report what would be added, and change nothing.
        history: With False, read no logs.
        on_checkpoint: Called after each checkpoint, with its number from 1 and the number of them all.

    Raises:
        NotFound: The source does not exist, or has nothing to import.
        InvalidRequest: A file cannot be read or has changed, or an optional library is missing.
        Conflict: A live job is saving into the run, and an imported checkpoint would become its latest.
    """
    from milepost._importing import destination, driver, sources

    address, source = Address.parse(run), os.fspath(source)
    report = ImportReport(str(address), dry_run)
    with contextlib.ExitStack() as opened:
        store: sources.Store
        if source.lower().startswith("s3://"):
            sources.require("boto3", "s3", "an import from S3")
            from milepost._importing.bucket import Bucket

            store = opened.enter_context(contextlib.closing(Bucket(source, report)))
        elif "://" in source:
            raise InvalidRequest(f"the source must be a folder, a file or s3://bucket/prefix, not {source}")
        else:
            store = sources.Folder(source, report)
        target = destination.Destination(ServiceClient(endpoint(url, token)).run(address))
        try:
            driver.bring_in(store, target, report, history, on_checkpoint)
        except OSError as error:
            raise InvalidRequest(f"cannot import {source}: {error}") from error
    return report
