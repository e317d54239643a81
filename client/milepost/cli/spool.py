"""`milepost sync`."""

from typing import Annotated

import typer

from milepost._queue.disk import Disk
from milepost._session import sync as spools
from milepost.cli.remote import connect
from milepost.cli.terminal import AsJson, Yes, confirm, note, print_json, print_table


def sync(
    only_list: Annotated[
        bool, typer.Option("--list", help="Show what is waiting, and send nothing.")
    ] = False,
    discard: Annotated[
        str | None, typer.Option(metavar="PROJECT/RUN", help="Delete what waits for a run.")
    ] = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Send the saves and telemetry that jobs on this machine left in the spool. Exits 1 if any remain."""
    disk = Disk.configured()
    before = spools.waiting(disk)
    if discard is not None:
        confirm(f"Delete the unsent saves and telemetry of {discard} for good?", yes)
        spools.discard(disk, discard)
    elif before and not only_list:
        for error in spools.send(connect(), disk):
            note(f"milepost: {error}")
    left = spools.waiting(disk)
    if as_json:
        print_json(left)
    elif left:
        rows = [(w.run, w.saves, w.telemetry_batches, w.refused, f"{w.bytes:,}", w.url) for w in left]
        print_table(("RUN", "SAVES", "TELEMETRY", "REFUSED", "BYTES", "SERVICE"), rows)
    else:
        print(
            "The spool is empty."
            if discard or not before
            else f"Sent all, with {sum(w.saves for w in before)} save(s)."
        )
    if left and not only_list and discard is None:
        raise typer.Exit(1)
