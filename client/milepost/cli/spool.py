"""`milepost sync`."""

import dataclasses
import itertools
from pathlib import Path
from typing import Annotated

import typer

from milepost._queue.disk import Disk
from milepost._queue.spool import OFFLINE_URL, Spool
from milepost._session import sync as spools
from milepost._session.offline.ledger import folders_in
from milepost.cli.remote import connect
from milepost.cli.terminal import AsJson, Yes, confirm, note, print_json, print_table
from milepost.errors import InvalidRequest
from milepost_core.protocol.references import Address

_RUN = "PROJECT/RUN"


def sync(
    folder: Annotated[
        Path | None,
        typer.Option("--from", help="Another machine's cache folder or spool, in place of this one's."),
    ] = None,
    only_list: Annotated[
        bool, typer.Option("--list", help="Show what is waiting, and send nothing.")
    ] = False,
    discard: Annotated[str | None, typer.Option(metavar=_RUN, help="Delete what waits for a run.")] = None,
    yes: Yes = False,
    as_json: AsJson = False,
    run: Annotated[str | None, typer.Option(metavar=_RUN, help="Only this run.")] = None,
    target: Annotated[
        str | None, typer.Option("--as", metavar=_RUN, help="Store the offline run of --run under this name.")
    ] = None,
) -> None:
    """Send offline runs, and what other jobs left in the spool. Exits 1 if any of that cannot be sent."""
    disk, only = _disk(folder), run and str(Address.parse(run))

    def waiting() -> list[spools.Waiting]:
        return [each for each in spools.waiting(disk) if only in (None, each.run)]

    before, has_failed = waiting(), False
    if target is not None and [each.url for each in before if only].count(OFFLINE_URL) != 1:
        raise InvalidRequest(
            "--as needs --run, with the name of one offline run that `milepost sync --list` shows"
        )
    if discard is not None:
        confirm(f"Delete the unsent saves and telemetry of {discard} for good?", yes)
        spools.discard(disk, str(Address.parse(discard)))
    elif before and not only_list:
        service, renamed = connect(), None if target is None else Address.parse(target)
        for error in itertools.chain(
            spools.send(service, disk, only), spools.send_offline(service, disk, only, renamed)
        ):
            note(f"milepost: {error}")
            has_failed = True
    left = waiting()
    if as_json:
        print_json(left)
    elif left:
        rows = [(w.run, w.saves, w.telemetry_batches, w.refused, f"{w.bytes:,}", w.url) for w in left]
        print_table(("RUN", "SAVES", "TELEMETRY", "REFUSED", "BYTES", "SERVICE"), rows)
    elif before and discard is None:
        print(f"Sent all, with {sum(w.saves for w in before)} save(s).")
    else:
        print(f"Nothing of {only} waits in {disk.spools}." if only else "The spool is empty.")
    # An offline job that is still running has always written a little more.
    if left and not only_list and discard is None and (has_failed or any(w.url != OFFLINE_URL for w in left)):
        raise typer.Exit(1)


def _disk(folder: Path | None) -> Disk:
    if folder is None:
        return Disk.configured()
    if not folder.is_dir():
        raise InvalidRequest(f"{folder} is not a folder")
    inner = folder.absolute() / "spool"
    disk = dataclasses.replace(Disk.configured(), other_spools=inner if inner.is_dir() else folder.absolute())
    # Whoever is told that all has been sent may delete the real folder.
    if disk.spools.name != "spool" and not (any(folders_in(disk.spools)) or Spool.every(disk)):
        raise InvalidRequest(f"{folder} holds no spool; name the job's MILEPOST_CACHE_DIR, or a copy of it")
    return disk
